"""The static description of a layer, and its call."""

from dataclasses import dataclass
from typing import Any

from ogive.formulas import Formula
from ogive.layers.storage import Defaults, Readings, reader

Array = Any


@dataclass(frozen=True)
class Spec:
    """Everything about a layer but its arrays. Hashable, so JAX can treat it as static."""

    activation: Formula
    """The formula that the user named."""
    defaults: Defaults
    """The value of each parameter that is neither stored nor listed below."""
    function: Any
    """The whole layer as one fused call on the input and the stored values."""
    features: int | None
    axis: int
    learned: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of each learned array. The last axis is the channels', or 1 if shared."""
    fixed: tuple[tuple[str, Any], ...]
    """Fixed values that all channels share, where they differ from the formula's defaults."""
    fixed_per_channel: tuple[tuple[str, Any], ...]
    """Fixed values with a channel axis, as nested tuples."""
    readings: Readings
    """How a stored value becomes the value in use, where the two can differ."""
    gate_first: bool = False

    def apply(self, x: Array, arrays: dict[str, Array]) -> Array:
        """Compute the layer. `arrays` has the learned and the fixed per-channel values."""
        arguments, after = self._arguments(x, arrays, self.features)
        if after and arrays:
            return self.function.per_channel(x, arguments, after)
        return self.function(x, **arguments)

    def apply_gated(self, x: Array, value: Array | None, arrays: dict[str, Array]) -> Array:
        """Compute a gated layer, on one packed array or on a gate and a value."""
        channels = self.features and self.features * (2 if value is None else 1)
        arguments, after = self._arguments(x, arrays, channels)
        if after:
            arguments |= {name: a.reshape(*a.shape, *[1] * after) for name, a in arrays.items()}
        if value is not None:
            return self.function(x, value, **arguments)
        return self.function(x, axis=self.axis, gate_first=self.gate_first, **arguments)

    def in_use(self, arrays: dict[str, Array]) -> dict[str, Any]:
        """The value of every parameter as the activation sees it."""
        values = dict(self.defaults + self.fixed) | arrays
        return values | {name: reader(how)(values[name]) for name, how in self.readings}

    def describe(self) -> str:
        """The arguments worth showing in a layer's repr."""
        parts = [self.activation.name]
        if self.features is not None:
            parts.append(f"features={self.features}, axis={self.axis}")
        parts += [f"{name}={value}" for name, value in self.fixed]
        if self.learned:
            parts.append(f"learned=({', '.join(name for name, _ in self.learned)})")
        return ", ".join(parts)

    def _arguments(
        self, x: Array, arrays: dict[str, Array], channels: int | None
    ) -> tuple[dict[str, Any], int]:
        """Check the input's channels. Returns all parameters, and the axes behind the channels."""
        after = 0
        if channels is not None:
            shape, axis = x.shape, self.axis
            rank = len(shape)
            if not -rank <= axis < rank or shape[axis] != channels:
                raise ValueError(
                    f"This layer has features={self.features}, so it expects {channels} channels "
                    f"on axis {axis}, but the input has shape {tuple(shape)}. Set `features` to "
                    "the channel count, or `axis` to where the channels are."
                )
            after = rank - 1 - axis % rank
        elif arrays and x.ndim == 0:
            arrays = {name: a[..., 0] for name, a in arrays.items()}
        return dict(self.fixed, **arrays), after
