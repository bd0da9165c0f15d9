"""The static description of a layer, and its call."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from ogive.formulas import Formula, GatedUnit
from ogive.frameworks.views import Views
from ogive.graph.program import Program, ProgramFamily, Shape
from ogive.layers import channels
from ogive.layers.storage import Defaults, Readings, reader
from ogive.memo import Memo, recent

Array = Any
_shared_memo = recent(Memo)


class PlainCall(NamedTuple):
    """A program that takes x, the arrays with these `names`, and the `numbers`."""

    program: Program
    names: tuple[str, ...]
    numbers: tuple[float, ...]
    views: Views


@dataclass(frozen=True)
class Spec:
    """Everything about a layer but its arrays. Hashable, so JAX can treat it as static.

    A new field needs a default, which older pickles then get.
    """

    activation: Formula
    """The formula that the user named."""
    defaults: Defaults
    """The value of each parameter that is neither stored nor listed below."""
    function: Any
    """The whole layer as one fused call on the input and the stored values."""
    features: int | None
    axis: Any
    """The channels' axis, and the row's. Without `features`, a row may have several."""
    learned: tuple[tuple[str, tuple[int, ...]], ...]
    """The name and shape of each learned array. Its last length is 1, `groups` or `features`."""
    fixed: tuple[tuple[str, Any], ...]
    """Fixed values that all channels share, where they differ from the formula's defaults."""
    fixed_per_channel: tuple[tuple[str, Any], ...]
    """Fixed values for each group or channel, as nested tuples."""
    readings: Readings
    """How a stored value becomes the value in use, where the two can differ."""
    gate_first: bool = False
    groups: int | None = None

    @property
    def inputs(self) -> list[str]:
        """The names of the arrays that a call takes."""
        return [name for name in self.function.inputs if name not in dict(self.fixed)]

    @functools.cached_property
    def keeps_its_input(self) -> bool:
        """Whether one output follows from one input that the backward pass holds anyway."""
        f = self.function
        if len(f.inputs) > 1 or f.outputs is not None:
            return False
        return bool(self.learned) or not f._family.program(()).is_cheap

    @property
    def in_family(self) -> tuple[ProgramFamily, tuple[str, ...], tuple[float, ...]] | None:
        """A layer of one number as a program of x, its arrays and some numbers: the program's
        family, its signature, and those numbers."""
        f, values = self.function, (*self.learned, *self.fixed_per_channel, *self.fixed)
        if not f._is_plain or self.groups is not None:
            return None
        return f._family, tuple(name for name, _ in values), tuple(n for _, n in self.fixed)

    @functools.cached_property
    def memo(self) -> Memo:
        """Equal specs share one, which then stays in the processor's cache."""
        return _shared_memo(self)

    def plain_call(self, shape: Shape) -> PlainCall | None:
        """For the shape of an x, the call as a program, or None if that needs `apply`."""
        rank, axis = len(shape), self.axis
        if not (rank and (found := self.in_family)):
            return None
        family, signature, numbers = found
        names = tuple(dict(self.learned + self.fixed_per_channel))
        views: Views = ()
        if self.features is not None:
            if not -rank <= axis < rank or shape[axis] != self.features:
                return None
            views = channels.views_of_arrays(len(names) + len(numbers), ~axis % rank)
        return PlainCall(family.program(signature), names, numbers, views)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def apply(self, x: Array, arrays: dict[str, Array], others: Sequence[Array] = ()) -> Any:
        """Compute the layer. `arrays` has the learned and the fixed per-channel values, and
        `others` are the inputs after the first."""
        f, features, groups, axis = self.function, self.features, self.groups, self.axis
        is_packed = len(f.inputs) != 1 + len(others) and self._is_packed(others)
        if features is not None:
            shape = x.shape
            rank, expected = len(shape), 2 * features if is_packed else features
            if not -rank <= axis < rank or shape[axis] != expected:
                raise ValueError(
                    f"This layer has features={features}, so it expects {expected} channels "
                    f"on axis {axis}, but the input has shape {tuple(shape)}. Set `features` to "
                    "the channel count, or `axis` to where the channels are."
                )
            axis = axis % rank - rank
            if groups is not None and not channels.should_split(f, features, groups):
                arrays = {n: channels.for_each_channel(a, features) for n, a in arrays.items()}
                groups = None
        elif arrays and x.ndim == 0:
            arrays = {name: array[..., 0] for name, array in arrays.items()}

        params = dict(self.fixed, **arrays) if self.fixed else arrays
        views: Views = ()
        if arrays and features is not None and (axis != -1 or groups is not None):
            rest = (None,) if is_packed else others
            views = channels.views(f, rest, params, features, groups, -1 - axis)
        if is_packed:
            return f.on_packed(x, params, axis, self.gate_first, views)
        if others:
            params = dict(zip(f.inputs[1:], others, strict=True), **params)
        if views:
            return f.on_views(x, params, views)
        if others:
            return f.apply(x, params, axis)
        return f(x, axis=axis, **params) if f.has_rows else f(x, **params)

    def in_use(self, arrays: dict[str, Array]) -> dict[str, Any]:
        """The value of every parameter as the activation sees it."""
        values = dict(self.defaults + self.fixed) | arrays
        return values | {name: reader(how)(values[name]) for name, how in self.readings}

    def describe(self) -> str:
        """The arguments worth showing in a layer's repr."""
        parts = [self.activation.name]
        if self.features is not None:
            parts.append(f"features={self.features}")
        if self.features is not None or self.function.has_rows:
            parts.append(f"axis={self.axis}")
        if self.groups is not None:
            parts.append(f"groups={self.groups}")
        parts += [f"{name}={value}" for name, value in self.fixed]
        if self.learned:
            parts.append(f"learned=({', '.join(name for name, _ in self.learned)})")
        shared = [name for name, shape in self.learned if shape[-1] == 1]
        if shared and (self.groups or self.features or 1) > 1:
            parts.append(f"shared=({', '.join(shared)})")
        return ", ".join(parts)

    def _is_packed(self, others: Sequence[Array]) -> bool:
        """Whether the first input holds two. It raises if the call has the wrong number."""
        if isinstance(self.function, GatedUnit) and not others:
            return True
        names = self.inputs
        if len(names) != 1 + len(others):
            fits_gated = len(names) == 2 and not others
            raise TypeError(
                f"{self.activation.name} takes {' and '.join(names)}, so call this layer as "
                f"layer({', '.join(names)})."
                + (" For the two halves of one array, use Gated." if fits_gated else "")
            )
        return False
