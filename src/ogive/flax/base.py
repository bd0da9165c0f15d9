"""The module that holds the parameters of a spec."""

from typing import Any

from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ogive._jax_layers import first_values, with_constants
from ogive.layers import arguments
from ogive.layers.build import Built


class FormulaLayer(nnx.Module):
    """Each learned value is an `nnx.Param` under its own name."""

    def __init__(
        self, built: Built, dtype: DTypeLike | None, param_dtype: DTypeLike, rngs: nnx.Rngs | None
    ) -> None:
        self.spec, starts = built
        self.dtype = dtype
        arguments.check_names_are_free(
            self.spec.activation, starts, lambda name: hasattr(self, name)
        )

        def next_key() -> Array:
            if rngs is None:
                raise ValueError("An initializer needs a random key. Pass `rngs=nnx.Rngs(seed)`.")
            return rngs.params()

        for name, value in first_values(self.spec, starts, param_dtype, next_key).items():
            setattr(self, name, nnx.Param(value))

    @property
    def features(self) -> int | None:
        """The number of channels, or None if they share all parameters."""
        return self.spec.features

    @property
    def axis(self) -> int:
        """The input's channel axis."""
        return self.spec.axis

    def values_in_use(self) -> dict[str, Any]:
        """Each parameter as the activation sees it: after softplus, and inside its domain."""
        return self.spec.in_use(self._arrays())

    def _arrays(self) -> dict[str, Array]:
        learned = {name: getattr(self, name)[...] for name, _ in self.spec.learned}
        return with_constants(self.spec, learned)
