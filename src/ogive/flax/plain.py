"""Layers that hold no parameters. Each accepts `rngs`, so that all layers are built alike."""

from flax import nnx
from jax import Array

from ogive import k_sparse, maxout
from ogive._jax_layers import rrelu
from ogive.layers import plain
from ogive.layers.arguments import integer


class RReLU(nnx.Module):
    """`prelu` with a uniform random slope for each element, and the mean slope in evaluation.

    `deterministic`, `rng_collection` and `rngs` work as for `nnx.Dropout`, and so do `train()`,
    `eval()` and `nnx.view`.
    """

    def __init__(
        self,
        lower: float = 1 / 8,
        upper: float = 1 / 3,
        *,
        deterministic: bool = False,
        rng_collection: str = "dropout",
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.lower, self.upper = plain.slope_range(lower, upper)
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.rngs = nnx.data(None if rngs is None else rngs[rng_collection].fork())

    def __call__(
        self, x: Array, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Array:
        if self.deterministic if deterministic is None else deterministic:
            return rrelu(x, self.lower, self.upper, key=None)
        stream = self.rngs if rngs is None else rngs[self.rng_collection]
        if stream is None:
            raise ValueError(
                "RReLU draws its slopes at random in training. Pass `rngs` when you build or call "
                "it, or call `eval()`."
            )
        return rrelu(x, self.lower, self.upper, stream())

    def set_view(self, deterministic: bool | None = None) -> None:
        """The hook of `nnx.view`.

        Args:
            deterministic: If True, use the mean slope.
        """
        if deterministic is not None:
            self.deterministic = deterministic


class Maxout(nnx.Module):
    """The maximum of each run of `pieces` channels, or with None of the axis, which is dropped."""

    def __init__(
        self, pieces: int | None = None, *, axis: int = -1, rngs: nnx.Rngs | None = None
    ) -> None:
        self.pieces = plain.maxout_pieces(pieces)
        self.axis = integer("axis", axis)

    def __call__(self, x: Array) -> Array:
        return maxout(x, pieces=self.pieces, axis=self.axis)


class KSparse(nnx.Module):
    """Keeps the `k` largest channels and zeroes the rest. Ties go to the lowest indices."""

    def __init__(self, k: int, *, axis: int = -1, rngs: nnx.Rngs | None = None) -> None:
        self.k = plain.kept_count(k)
        self.axis = integer("axis", axis)

    def __call__(self, x: Array) -> Array:
        return k_sparse(x, k=self.k, axis=self.axis)
