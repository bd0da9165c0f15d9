"""How kernels go through broadcast, strided arrays: in memory order, in the fewest loops."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ogive.graph.program import Program, Shape

PACKED, PER_BYTE = "uint2", 4
FLOAT_SIZES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
# With what a backward pass keeps. A packed array's addresses count its elements.
ITEM_SIZES = FLOAT_SIZES | {"uint8": 1, PACKED: 1}


class Layout(NamedTuple):
    """An array without its data. Strides count elements."""

    dtype: str
    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return prod(self.shape)

    def strides_in(self, full: Shape) -> Shape:
        """The strides once broadcast to `full`."""
        own = (stride * (size != 1) for size, stride in zip(self.shape, self.strides, strict=True))
        return (0,) * (len(full) - len(self.shape)) + tuple(own)

    def reshape(self, shape: Shape) -> Layout:
        """The same elements in another shape. It must have some."""
        runs = loop_nest([self], self.shape, range(len(self.shape)), least=0)
        strides: Shape = ()
        left = step = 1
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, (step,) = runs.pop()
            if left % size:
                raise NeedsCopy
            strides, left, step = (step, *strides), left // size, step * size
        return self._replace(shape=shape, strides=strides)

    def moveaxis(self, source: int | Shape, destination: int | Shape) -> Layout:
        ndim = len(self.shape)
        sources, destinations = (normalize_axis_tuple(axes, ndim) for axes in (source, destination))
        order = [axis for axis in range(ndim) if axis not in sources]
        for place, axis in sorted(zip(destinations, sources, strict=True)):
            order.insert(place, axis)
        shape, strides = (
            tuple(each[axis] for axis in order) for each in (self.shape, self.strides)
        )
        return self._replace(shape=shape, strides=strides)


class NeedsCopy(Exception):
    """No strides give the elements in the shape that was asked for."""


NUMBER = Layout("number", (), ())  # a Python float, passed by value


def broadcast(shapes: Sequence[Shape]) -> Shape:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise broadcast_error(shapes) from None


def broadcast_error(shapes: Sequence[Shape]) -> ValueError:
    first, *others = map(tuple, shapes)
    return ValueError(
        f"the input's shape {first} and the parameters' shapes "
        f"{', '.join(str(shape) for shape in others if shape)} do not broadcast. Shapes are "
        "matched from the last axis: one value for each C of (N, C, H, W) has shape (C, 1, 1)."
    )


def working_bits(program: Program, full: Shape, *, is_double: bool) -> int:
    """The precision to compute in. float32 cannot count the entries of a very long row."""
    is_long = program.has_rows and isinstance(full[-1], int) and full[-1] > 2**24
    return 64 if is_double or is_long else 32


def memory_order(layouts: Sequence[Layout], full: Shape) -> list[int]:
    """The axes from slowest to fastest in the first array that has all of them."""
    for layout in layouts:
        if layout.shape == full and all(
            s or n == 1 for n, s in zip(full, layout.strides, strict=True)
        ):
            return sorted(range(len(full)), key=lambda axis: -abs(layout.strides[axis]))
    return list(range(len(full)))


def dense(dtype: str, shape: Shape, order: Sequence[int]) -> Layout:
    """A gapless array whose axes, counted from the last, lie in memory in this order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        own = axis - (len(order) - len(shape))
        if own >= 0:
            strides[own], step = step, step * max(shape[own], 1)
    return Layout(dtype, shape, tuple(strides))


def output_layouts(program: Program, inputs: Sequence[Layout], full: Shape) -> list[Layout]:
    order = memory_order(inputs, full)
    shapes = program.output_shapes(full, [layout.shape for layout in inputs])
    return [
        dense(inputs[max(shaped_as, 0)].dtype, shape, order)
        for shaped_as, shape in zip(program.shaped_as, shapes, strict=True)
    ]


class Dimension(NamedTuple):
    """What one loop goes through: one or more merged axes, with a stride for each operand."""

    size: int
    strides: Shape


def loop_nest(
    layouts: Sequence[Layout], full: Shape, axes: Sequence[int], least: int
) -> list[Dimension]:
    """Loops over `axes`, outermost first, merged where every operand allows; at least `least`."""
    strides = [layout.strides_in(full) for layout in layouts]
    loops: list[Dimension] = []
    for axis in axes:
        inner = Dimension(full[axis], tuple(each[axis] for each in strides))
        if loops and loops[-1].strides == tuple(s * inner.size for s in inner.strides):
            loops[-1] = Dimension(loops[-1].size * inner.size, inner.strides)
        elif inner.size != 1:
            loops.append(inner)
    return [Dimension(1, (0,) * len(layouts))] * (least - len(loops)) + loops


def row_loop(layouts: Sequence[Layout], full: Shape) -> Dimension:
    return Dimension(full[-1], tuple(layout.strides_in(full)[-1] for layout in layouts))
