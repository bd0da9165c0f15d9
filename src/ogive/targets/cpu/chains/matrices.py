"""Products and transposes of small matrices, as stages that can be linked with those of a plan.

A call of a BLAS from Python takes longer than such a product. The second factor should fit the
cache, so a caller cuts a large one into blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

from ogive.graph.program import Shape
from ogive.targets.cpu import jit, kernel
from ogive.targets.cpu.lanes import BIT, INT64, Cell, Lanes, Value, count_to
from ogive.targets.cpu.operands import Array, Operand, Spot
from ogive.targets.cpu.records import Slot, Stage
from ogive.targets.geometry import ITEM_SIZES, Layout
from ogive.targets.planner import Place

_ROWS = 4  # of the block of sums that stays in registers
_VECTORS = (4, 2) if jit.VECTOR_BITS == 512 else (2,)  # its widths
_TILE_ROWS = 32
_PRODUCTS_PER_COST = 8


class OneStage(NamedTuple):
    """What `Linked` needs of a plan."""

    stages: Sequence[Sequence[int]]
    scratch_bytes: int = 0


def product(a: Layout, b: Layout, *, row_length: int = 0, adds: bool = False) -> OneStage:
    """Writes or `adds` a @ b to its third argument, which is in C order and may be a part of rows
    of `row_length`. The rows of b must have no gaps."""
    item, (rows, inner), columns = ITEM_SIZES[a.dtype], a.shape, b.shape[1]
    # The driver hands on strides as they are, so two more operands carry the inner loop's numbers.
    operands = [
        (0, a.strides[0] * item, 0),
        (1, 0, item),
        (2, (row_length or columns) * item, item),
        (0, a.strides[1] * item, b.strides[0] * item),
        (0, inner, adds),
    ]
    cost = rows * inner * columns * item // (4 * _PRODUCTS_PER_COST)
    return _stage(_code("product", a.dtype), operands, (rows, columns), cost)


def transpose(a: Layout) -> tuple[OneStage, Layout]:
    """Writes a.T to its second argument, with this layout. Both need `padded_bytes`."""
    item, result = ITEM_SIZES[a.dtype], padded(a.moveaxis(0, 1))
    operands = [(0, a.strides[0] * item, item), (1, item, result.strides[0] * item)]
    return _stage(_code("transpose", a.dtype), operands, a.shape, a.size // 2), result


def padded(a: Layout) -> Layout:
    """The same shape in C order, with gaps between the rows."""
    return a._replace(strides=(_padded(a.shape[1]), 1))


def padded_bytes(a: Layout) -> int:
    """The room for a matrix that is transposed, which goes in whole squares."""
    return _padded(a.shape[0]) * _padded(a.shape[1]) * ITEM_SIZES[a.dtype]


def _padded(length: int) -> int:
    """Rows that begin an odd number of cache lines apart do not push each other out of it."""
    return (ceil(length / 16) | 1) * 16


def _stage(code: jit.Code, operands: Sequence[Shape], shape: Shape, cost: int) -> OneStage:
    slots = [Slot(Place.POINTER, at, 0, 0, 0, *strides) for at, *strides in operands]
    words, tiles = [word for slot in slots for word in slot], ceil(shape[0] / _TILE_ROWS)
    stage = Stage(
        length=len(Stage._fields) + len(words),
        kernel=code.address,
        cost=cost,
        operands=len(slots),
        rows=shape[0],
        columns=shape[1],
        tile_rows=_TILE_ROWS,
        tile_columns=shape[1],
        tiles=tiles,
        parts=tiles,
    )
    return OneStage([[*stage, *words]])


@functools.cache  # for good, as there are four
def _code(name: str, dtype: str) -> jit.Code:
    builder, bits = kernel.begin(), 8 * ITEM_SIZES[dtype]
    emit = _emit_product if name == "product" else _emit_transpose
    emit(Lanes(builder, bits, jit.VECTOR_BITS // bits), dtype, *builder.function.args[:3])
    return kernel.finish(builder)


def _arrays(lanes: Lanes, dtype: str, table: Value, steps: Sequence[int]) -> list[Array]:
    arrays: list[Array] = []
    for step in steps:
        arrays.append(Array(lanes, Operand(dtype, step), table, arrays))
    return arrays


def _emit_product(one: Lanes, dtype: str, table: Value, rows: Value, columns: Value) -> None:
    builder = one.builder
    a_step, b_step, inner, adds = (
        builder.load(builder.gep(table, [INT64(i)], source_etype=INT64), typ=INT64)
        for i in (10, 11, 13, 14)
    )

    def block(lanes: Lanes, first: Spot, height: int) -> None:
        a, b, c = _arrays(lanes, dtype, table, (0, 1, 1))
        a.column_stride, b.row_stride = a_step, b_step
        places = [builder.add(first.row, INT64(i)) for i in range(height)]
        sums = [Cell(builder, lanes.constant(0)) for _ in places]
        with builder.if_then(builder.trunc(adds, BIT)):
            for row, total in zip(places, sums, strict=True):
                total.set(c.load(first._replace(row=row)))
        with count_to(builder, inner) as k:
            right = b.load(first._replace(row=k))
            for row, total in zip(places, sums, strict=True):
                term = lanes.operation("mul", a.load(Spot(row, k)), right)
                total.set(lanes.operation("add", total.get(), term))
        for row, total in zip(places, sums, strict=True):
            c.store(total.get(), first._replace(row=row))

    def strip(lanes: Lanes, column: Value, mask: Value | None) -> None:
        whole = builder.and_(rows, INT64(-_ROWS))
        for height, start, stop in ((_ROWS, INT64(0), whole), (1, whole, rows)):
            with count_to(builder, stop, height, start) as row:
                block(lanes, Spot(row, column, mask), height)

    start = INT64(0)
    for vectors in _VECTORS:
        lanes = Lanes(builder, one.bits, vectors * one.count)
        stop = builder.and_(columns, INT64(-lanes.count))
        with count_to(builder, stop, lanes.count, start) as column:
            strip(lanes, column, None)
        start = stop
    with count_to(builder, columns, one.count, start) as column:
        strip(one, column, one.first(builder.sub(columns, column)))


def _emit_transpose(lanes: Lanes, dtype: str, table: Value, rows: Value, columns: Value) -> None:
    builder, count = lanes.builder, lanes.count
    source, result = _arrays(lanes, dtype, table, (1, 1))
    result.row_stride = builder.load(builder.gep(table, [INT64(5)], source_etype=INT64), typ=INT64)
    halves = [range(first, 2 * count, 2) for first in (0, 1)]
    with count_to(builder, rows, count) as row, count_to(builder, columns, count) as column:
        square = [source.load(Spot(builder.add(row, INT64(i)), column)) for i in range(count)]
        for _ in range(count.bit_length() - 1):  # a round turns the bits of each index by one
            pairs = list(zip(square[::2], square[1::2], strict=True))
            square = [lanes.pick(a, b, half) for half in halves for a, b in pairs]
        for i, vector in enumerate(square):
            result.store(vector, Spot(builder.add(column, INT64(i)), row))
