"""The module that holds the parameters of a spec."""

from typing import Any

from flax import nnx
from jax import Array
from jax.typing import DTypeLike

from ogive._jax_layers import first_value, mark_traced, with_constants
from ogive.layers import arguments
from ogive.layers.arguments import Trainable
from ogive.layers.build import Built


def mark(value: Any) -> Any:
    """A start as it is, or marked if it is a parameter or JAX is tracing it."""
    if isinstance(value, nnx.Param):
        return Trainable(value, mark_traced(value[...]))
    return mark_traced(value[...] if isinstance(value, nnx.Variable) else value)


def mark_all(params: dict[str, Any]) -> dict[str, Any]:
    """`mark` for each of a formula's parameters."""
    return {name: mark(value) for name, value in params.items()}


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

        for name, shape in self.spec.learned:
            start = starts[name]
            if isinstance(start, Trainable):
                setattr(self, name, start.parameter)
            else:
                key = next_key() if callable(start) else None
                setattr(self, name, nnx.Param(first_value(key, start, shape, param_dtype)))

    @property
    def features(self) -> int | None:
        """The number of channels, or None if they share all parameters."""
        return self.spec.features

    @property
    def groups(self) -> int | None:
        """The number of values of a parameter that is not shared, or None for one a channel."""
        return self.spec.groups

    @property
    def axis(self) -> Any:
        """The input's channel axis."""
        return self.spec.axis

    def values_in_use(self) -> dict[str, Any]:
        """Each parameter as the activation sees it: after softplus, and inside its domain."""
        return self.spec.in_use(self._arrays())

    def _arrays(self) -> dict[str, Array]:
        learned = {name: getattr(self, name)[...] for name, _ in self.spec.learned}
        return with_constants(self.spec, learned)
