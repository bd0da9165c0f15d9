"""Rows along any axes. A program works on the last axis, and a call makes the row that."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

from numpy.exceptions import AxisError

from ogive import frameworks
from ogive.formulas.parameters import Signature
from ogive.frameworks import labelled, shapes
from ogive.frameworks.views import SAME, View, Views
from ogive.graph.program import ROW, ProgramFamily, Shape

type Axis = int | Sequence[int] | None
# The parameters, how far the row's axis moves, and the inputs with one value along each row.
type RowSignature = tuple[Signature, int, Shape]

_NUMBERS, _SEQUENCES = (int, float), (tuple, list)
_MOVED = tuple(View(depth=depth) for depth in range(64))  # as many axes as an array can have


def along(
    family: ProgramFamily, signature: Signature, values: Sequence[Any], axis: Axis, outputs: int
) -> Sequence[Any]:
    """The outputs for inputs that broadcast. `axis` counts in the shape that they broadcast to."""
    x = values[0]
    arrays = [frameworks.asarray(x)]
    ndim = least = arrays[0].ndim
    for value in values[1:]:
        if not isinstance(value, _NUMBERS):
            value = frameworks.asarray(value if arrays[0] is x else labelled.aligned(value, x))
            ndim, least = max(ndim, value.ndim), min(least, value.ndim)
        arrays.append(value)
    is_one = type(axis) is int and -ndim <= axis < ndim
    depth = ~operator.index(axis) % ndim if is_one else ndim  # type: ignore[arg-type]
    if depth < least and (arrays[0].shape[-1 - depth] > 0) is True:
        # One axis that is not empty, and that all arrays have. It is the usual call, so kept short.
        chosen = signature, depth, shared_inputs(arrays, [(-1 - depth,)] * len(arrays))
        results = on_views(family, chosen, arrays, (_MOVED[depth],) * (len(arrays) + outputs))
    else:
        results = _on_any_axes(family, signature, arrays, row_axes(axis, ndim))
    if arrays[0] is x:
        return results
    axes = row_axes(axis, ndim)
    return [labelled.relabelled(x, y, () if y.shape == arrays[0].shape else axes) for y in results]


def on_views(
    family: ProgramFamily, signature: Any, values: Sequence[Any], views: Views
) -> Sequence[Any]:
    if views.count(SAME) == len(views):
        return frameworks.call(family, signature, values)
    return frameworks.call_on_views(family, signature, values, views)


def shared_inputs(values: Sequence[Any], axes: Sequence[Shape]) -> Shape:
    """The inputs after the first that have one value along the row, given the axes of each."""
    shared: Shape = ()
    for i in range(1, len(values)):
        length = 1
        for axis in axes[i]:
            length *= _own_length(values[i], axis)
        if (is_one := length == 1) is not False and shapes.is_surely(is_one):
            shared += (i,)
    return shared


def _on_any_axes(
    family: ProgramFamily, signature: Signature, values: Sequence[Any], axes: Shape
) -> Sequence[Any]:
    shared = shared_inputs(values, [axes] * len(values))
    per_row, is_symmetric = frameworks.untraced(_traits, family.key, (signature, 0, shared))
    steps = shapes.strides(values[0]) if len(axes) > 1 else None
    if steps and len(steps) >= -axes[0] and is_symmetric:
        axes = tuple(sorted(axes, key=lambda axis: -abs(steps[axis])))  # which spares a copy
    lengths = [_length(values, axis) for axis in axes]
    if any(per_row) and not all(shapes.holds(length > 0) for length in lengths):
        raise ValueError(
            "a result with one value for each row needs at least one entry along the axis, which "
            "is empty. Choose another axis, or leave out empty input."
        )
    if shapes.is_surely(math.prod(lengths) == 0):
        axes, lengths, shared = (), [], ()  # an empty row has no maximum, so take no rows of one
    if len(axes) > 1:
        values = [_spanning(value, axes, lengths) for value in values]
    whole, one = _row_view(axes, lengths), _row_view(axes, [1] * len(axes))
    views = (
        *[SAME if isinstance(v, _NUMBERS) else _input_view(v, axes) for v in values],
        *[one if is_statistic else whole for is_statistic in per_row],
    )
    return frameworks.call_on_views(family, (signature, whole.depth, shared), values, views)


def _traits(key: str, signature: RowSignature) -> tuple[tuple[bool, ...], bool]:
    """Which outputs have one value a row, and whether the order of the entries is of no matter."""
    program = ProgramFamily.find(key).program(signature)
    per_row = tuple(shaped_as == ROW for shaped_as in program.shaped_as)
    return per_row, not program.operations & {"position", "top"}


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
