"""Functions along axes. Their programs work on the last axis, and a call makes the row that."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from numpy.exceptions import AxisError

from ogive import frameworks
from ogive.formulas.formula import Real
from ogive.frameworks import shapes
from ogive.frameworks.views import ONE_MORE_AXIS, SAME, View
from ogive.graph import ops
from ogive.graph.node import Node, select, var
from ogive.graph.program import FULL, ROW, Family, Program, Shape, program

Axis: TypeAlias = int | Sequence[int] | None

_NUMBERS, _SEQUENCES = (int, float), (tuple, list)
_MOVED = tuple(View(depth=depth) for depth in range(64))  # as many axes as an array can have


class RowFunction:
    """`body(*inputs)`, on rows that lie along any axes of inputs that broadcast.

    `body` returns a node for each entry of `like`, or just the node if there is one. An output
    that is `ROW` is summed along the row, whose axes it drops. With `needs_entries`, an empty row
    is an error.
    """

    def __init__(
        self,
        name: str,
        body: Callable[..., Node | Sequence[Node]],
        like: Shape = (FULL,),
        *,
        needs_entries: bool = False,
    ) -> None:
        def build(variant: tuple[int, int]) -> Program:
            count, depth = variant
            outputs = body(*map(var, range(count)))
            return program(count, [outputs] if isinstance(outputs, Node) else outputs, like, depth)

        self.name, self.like, self._needs_entries = name, like, needs_entries
        self.family = Family(f"rows:{name}", build)  # by the number of inputs and `row_depth`
        self._keeps_shape = ROW not in like

    def run(self, values: Sequence[Real], axis: Axis) -> Sequence[Any]:
        """`values` are an array, then arrays or numbers. `axis` counts in their broadcast shape."""
        shape = values[0].shape
        ndim = least = len(shape)
        for value in values[1:]:
            if not isinstance(value, _NUMBERS):
                ndim, least = max(ndim, value.ndim), min(least, value.ndim)
        is_one = type(axis) is int and -ndim <= axis < ndim
        depth = ~operator.index(axis) % ndim if is_one else ndim  # type: ignore[arg-type]
        if depth >= least or (shape[-1 - depth] > 0) is not True:
            return self._on_any_axes(values, row_axes(axis, ndim))
        # One axis that is not empty, and that all arrays have. It is the usual call, so kept short.
        if self._keeps_shape and not depth:
            return frameworks.call(self.family, (len(values), 0), values)
        views = (_MOVED[depth],) * len(values)
        for each in self.like:
            views += (ONE_MORE_AXIS if each == ROW else views[0],)
        return frameworks.call_on_views(self.family, (len(values), depth), values, views)

    def _on_any_axes(self, values: Sequence[Any], axes: Shape) -> Sequence[Any]:
        steps = shapes.strides(values[0]) if len(axes) > 1 else None
        if steps and len(steps) >= -axes[0] and self._is_symmetric(len(values)):
            axes = tuple(sorted(axes, key=lambda axis: -abs(steps[axis])))  # which spares a copy
        lengths = [_length(values, axis) for axis in axes]
        if self._needs_entries and not all(shapes.holds(length > 0) for length in lengths):
            raise ValueError(
                f"{self.name} needs at least one entry along its axis, which is empty."
            )
        if self._keeps_shape and shapes.is_surely(math.prod(lengths) == 0):
            axes, lengths = (), []  # an empty row has no maximum, so take no rows of one entry
        if len(axes) > 1:
            values = [_spanning(value, axes, lengths) for value in values]
        whole = _row_view(axes, lengths)
        views = (
            *[SAME if isinstance(v, _NUMBERS) else _input_view(v, axes) for v in values],
            *[ONE_MORE_AXIS if each == ROW else whole for each in self.like],
        )
        return frameworks.call_on_views(self.family, (len(values), whole.depth), values, views)

    def _is_symmetric(self, inputs: int) -> bool:
        """Whether the order of a row's entries makes no difference."""
        return not self.family.program((inputs, 0)).operations & {"position", "top"}


def axes_behind(axis: int, ndim: int) -> int:
    """How many axes follow `axis`, which must exist."""
    axis = operator.index(axis)  # which also turns a compiler's symbol into a constant
    if not -ndim <= axis < ndim:
        raise AxisError(axis, ndim)
    return ndim - 1 - axis % ndim


def row_axes(axis: Axis, ndim: int) -> Shape:
    """The axes of a row in order, counted from the last. That of a 0-d array has none."""
    if axis is None:
        return tuple(range(-ndim, 0))
    if not isinstance(axis, _SEQUENCES):
        last = -1 - axes_behind(axis, ndim or 1)  # type: ignore[arg-type]
        return (last,) if ndim else ()
    axes = sorted([-1 - axes_behind(each, ndim or 1) for each in axis])
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis} has one axis twice. Name each axis once.")
    return tuple(axes) if ndim else ()


def _own_length(value: Any, axis: int) -> int:
    return 1 if isinstance(value, _NUMBERS) or value.ndim < -axis else value.shape[axis]


def _length(values: Sequence[Any], axis: int) -> int:
    """The length of an axis once the values are broadcast."""
    for value in values:
        length = _own_length(value, axis)
        if not shapes.is_surely(length == 1):
            break
    return length


def _spanning(value: Any, axes: Shape, lengths: Sequence[int]) -> Any:
    """`value` with the row's length on all of its axes, unless it has length 1 on all."""
    own = [_own_length(value, axis) for axis in axes]
    if all(shapes.is_surely(length == 1) for length in own):
        return value
    if value.ndim < -min(axes):
        value = value[(None,) * (-min(axes) - value.ndim)]
    for axis, length, wanted in zip(axes, own, lengths, strict=True):
        if shapes.is_surely(length == 1) and not shapes.is_surely(wanted == 1):
            value = shapes.repeated(value, axis, wanted)
        elif not shapes.holds(length == wanted):
            raise ValueError(
                f"the arguments have lengths {wanted} and {length} on axis {axis}, which do not "
                "broadcast. Give an argument length 1 where it is shared."
            )
    return value


def _input_view(value: Any, axes: Shape) -> View:
    padding = max(0, -min(axes) - value.ndim) if axes else 0
    return _row_view(axes, [_own_length(value, axis) for axis in axes], padding)


def _row_view(axes: Shape, lengths: Sequence[int], padding: int = 0) -> View:
    after = -1 - max(axes) if axes else 0
    if len(axes) == 1:
        return View(depth=after, padding=padding)
    in_place = axes == tuple(range(-after - len(axes), -after))
    return View(
        tuple(lengths), (math.prod(lengths),), after, after, () if in_place else axes, padding
    )


def _unit_norm(w: Node) -> Node:
    square = ops.row_sum(w * w)
    return w * select(square == 0, 0, 1 / ops.sqrt(square))


_UNIT = RowFunction("unit_norm", _unit_norm)
_CENTRED = RowFunction(
    "centred_unit_norm", lambda w: _unit_norm(w - ops.row_sum(w) / ops.row_sum(1))
)


def unit_weights(w: Real, *, outputs_first: bool, centre: bool) -> Real:
    """Each output's weights divided by their norm, less their mean first if `centre`.

    The outputs are on the first or the last axis. Zeros stay zeros.
    """
    family, depth = (_CENTRED if centre else _UNIT).family, 0 if outputs_first else 1
    if w.ndim == 2 and outputs_first:
        return frameworks.call(family, (1, 0), (w,))[0]
    inputs = tuple(w.shape[1:] if outputs_first else w.shape[:-1])
    view = View(inputs, (math.prod(inputs),), depth, depth)
    return frameworks.call_on_views(family, (1, depth), (w,), (view, view))[0]
