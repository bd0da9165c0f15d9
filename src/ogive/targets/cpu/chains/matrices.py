"""Products and transposes of blocks that fit the cache, as stages that can be linked with those of
a plan. A call of a BLAS from Python takes longer than such a product."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

from ogive.graph.node import Node, var
from ogive.graph.program import Program, Shape
from ogive.graph.walk import ordered
from ogive.targets.cpu import jit, kernel
from ogive.targets.cpu.chains.linked import Address, Linked
from ogive.targets.cpu.lanes import BIT, INT64, Cell, Lanes, Value, count_to, smaller
from ogive.targets.cpu.operands import CACHE_LINE, Array, Operand, Spot
from ogive.targets.cpu.records import Slot, Stage
from ogive.targets.geometry import ITEM_SIZES, Layout
from ogive.targets.planner import Place

# The heights of the block of sums that stays in registers. Each takes rows up to a multiple of its
# value, so that two rows seldom remain.
_HEIGHTS = {6: 12, 4: 4, 1: 1}
_VECTORS = (4, 2) if jit.VECTOR_BITS == 512 else (2,)  # its widths
FEWEST_COLUMNS = jit.VECTOR_BITS // 16  # that fill such a block in float32
FEW_TERMS = 8  # in a product's sums. Its time then goes to memory, so it writes long rows in order.
_PRODUCTS_PER_COST = 8
_TOTAL = var(0)


class Matrix(NamedTuple):
    layout: Layout
    at: Address

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        """In bytes."""
        return tuple(each * ITEM_SIZES[self.layout.dtype] for each in self.layout.strides)

    @property
    def is_by_rows(self) -> bool:
        return self.layout.strides[1] == 1

    @property
    def T(self) -> Matrix:
        dtype, shape, strides, _ = self.layout
        return Matrix(Layout(dtype, shape[::-1], strides[::-1]), self.at)

    def rows(self, which: range) -> Matrix:
        layout = self.layout._replace(shape=(len(which), self.shape[1]))
        return Matrix(layout, self.at.after(which.start * self.strides[0]))

    def columns(self, which: range) -> Matrix:
        return self.T.rows(which).T

    def repeated(self, columns: int) -> Matrix:
        """This one column, so many times."""
        dtype, (rows, _), (stride, _), _ = self.layout
        return Matrix(Layout(dtype, (rows, columns), (stride, 0)), self.at)


def room(linked: Linked, name: str, like: Matrix) -> Matrix:
    """Scratch in C order, which also holds the whole squares of a transpose."""
    dtype, (rows, columns), *_ = like.layout
    # Rows that begin an odd number of cache lines apart do not push each other out of the cache.
    length = (ceil(columns / 16) | 1) * 16
    size = ceil(rows / 16) * 16 * length * ITEM_SIZES[dtype]
    return Matrix(Layout(dtype, (rows, columns), (length, 1)), linked.room(name, size))


def add_program(
    linked: Linked, source: Program, inputs: Sequence[Matrix], *results: Matrix
) -> None:
    outputs = tuple(each.layout for each in results)
    plan = linked.plan(source, *(each.layout for each in inputs), outputs=outputs)
    linked.add(plan, *(each.at for each in (*inputs, *results)))


def add_product(
    linked: Linked,
    a: Matrix,
    b: Matrix,
    result: Matrix,
    adds: bool = False,
    finish: Node = _TOTAL,
    others: Sequence[Matrix] = (),
) -> None:
    """Write a @ b, or add it. `finish` is arithmetic on that total and the `others`, whose value
    is written in its place. The rows of b and of the result must have no gaps."""
    dtype, (rows, inner), columns = a.layout.dtype, a.shape, b.shape[1]
    # The driver hands on strides as they are, so two more operands carry the inner loop's numbers.
    operands = [
        (a.at, (a.strides[0], 0)),
        (b.at, (0, b.strides[1])),
        *((each.at, each.strides) for each in (result, *others)),
        (a.at, (a.strides[1], b.strides[0])),
        (a.at, (inner, adds)),
    ]
    steps = (0, 1, 1, *(each.layout.strides[1] for each in others))
    code = _code(_emit_product, dtype, steps, finish)
    cost = rows * inner * columns * ITEM_SIZES[dtype] // (4 * _PRODUCTS_PER_COST)
    tile_rows = 4 if inner <= FEW_TERMS and columns > 256 else 48
    _add(linked, code, operands, result.shape, cost, tile_rows)


def add_transpose(linked: Linked, a: Matrix, factors: Matrix, result: Matrix) -> None:
    """Write (a · factors).T to a `room`."""
    operands = [(each.at, each.strides) for each in (a, factors, result.T)]
    code = _code(_emit_transpose, a.layout.dtype, (1, factors.layout.strides[1], 1))
    _add(linked, code, operands, a.shape, a.layout.size // 2, 32)


class _OneStage(NamedTuple):
    """What `Linked` needs of a plan."""

    stages: Sequence[Sequence[int]]
    scratch_bytes: int = 0


def _add(
    linked: Linked,
    code: jit.Code,
    operands: Sequence[tuple[Address, Shape]],
    shape: Shape,
    cost: int,
    tile_rows: int,
) -> None:
    slots = [Slot(Place.POINTER, i, 0, 0, 0, *own[1]) for i, own in enumerate(operands)]
    words, tiles = [word for slot in slots for word in slot], ceil(shape[0] / tile_rows)
    stage = Stage(
        length=len(Stage._fields) + len(words),
        kernel=code.address,
        cost=cost,
        operands=len(slots),
        rows=shape[0],
        columns=shape[1],
        tile_rows=tile_rows,
        tile_columns=shape[1],
        tiles=tiles,
        parts=tiles,
    )
    linked.add(_OneStage([[*stage, *words]]), *(own[0] for own in operands))


@functools.cache  # for good, as they are few
def _code(emit: Callable[..., None], dtype: str, steps: Shape, *options: Node) -> jit.Code:
    builder, bits = kernel.begin(), 8 * ITEM_SIZES[dtype]
    emit(
        Lanes(builder, bits, jit.VECTOR_BITS // bits), [Operand(dtype, n) for n in steps], *options
    )
    return kernel.finish(builder)


def _arrays(lanes: Lanes, operands: Sequence[Operand]) -> list[Array]:
    arrays: list[Array] = []
    for operand in operands:
        arrays.append(Array(lanes, operand, lanes.builder.function.args[0], arrays))
    return arrays


def _word(lanes: Lanes, index: int) -> Value:
    """From the driver's table, which has three for each operand."""
    builder = lanes.builder
    place = builder.gep(builder.function.args[0], [INT64(index)], source_etype=INT64)
    return builder.load(place, typ=INT64)


def _emit_product(one: Lanes, operands: Sequence[Operand], finish: Node) -> None:
    builder = one.builder
    rows, columns = builder.function.args[1:3]
    a_step, b_step, inner, adds = (_word(one, 3 * len(operands) + i) for i in (1, 2, 4, 5))

    def block(lanes: Lanes, first: Spot, height: int) -> None:
        a, b, c, *others = _arrays(lanes, operands)
        a.column_stride, b.row_stride = a_step, b_step
        spots = [first._replace(row=builder.add(first.row, INT64(i))) for i in range(height)]
        sums = [Cell(builder, lanes.constant(0)) for _ in spots]
        if others:  # then the result and the first of them come from memory, while the loop runs
            lines = range(0, lanes.count * lanes.bits // 8, CACHE_LINE)
            for array, spot, line in itertools.product((c, others[0]), spots, lines):
                array.prefetch(spot, line)
        with count_to(builder, inner) as k:
            right = b.load(first._replace(row=k))
            for spot, total in zip(spots, sums, strict=True):
                term = lanes.operation("mul", a.load(Spot(spot.row, k)), right)
                total.set(lanes.operation("add", total.get(), term))
        with builder.if_then(builder.trunc(adds, BIT)):
            for spot, total in zip(spots, sums, strict=True):
                total.set(lanes.operation("add", total.get(), c.load(spot)))
        for spot, total in zip(spots, sums, strict=True):
            inputs = total.get(), *(each.load(spot) for each in others)
            values = {var(i): value for i, value in enumerate(inputs)}
            for node in ordered([finish], skip=values):
                values[node] = lanes.operation(node.op, *map(values.get, node.args))
            c.store(values[finish], spot)

    def strip(lanes: Lanes, column: Value, mask: Value | None) -> None:
        start = INT64(0)
        for height, multiple in _HEIGHTS.items():
            stop = builder.sub(rows, builder.urem(rows, INT64(multiple)))
            with count_to(builder, stop, height, start) as row:
                block(lanes, Spot(row, column, mask), height)
            start = stop

    start = INT64(0)
    for vectors in _VECTORS:
        lanes = Lanes(builder, one.bits, vectors * one.count)
        stop = builder.and_(columns, INT64(-lanes.count))
        with count_to(builder, stop, lanes.count, start) as column:
            strip(lanes, column, None)
        start = stop
    with count_to(builder, columns, one.count, start) as column:
        strip(one, column, one.first(builder.sub(columns, column)))


def _emit_transpose(lanes: Lanes, operands: Sequence[Operand]) -> None:
    builder, count = lanes.builder, lanes.count
    rows, columns = builder.function.args[1:3]
    source, factors, result = _arrays(lanes, operands)
    result.row_stride, last = _word(lanes, 8), builder.sub(rows, INT64(1))
    halves = [range(first, 2 * count, 2) for first in (0, 1)]

    def square(row: Value, column: Value, mask: Value | None) -> None:
        places = (smaller(builder, builder.add(row, INT64(i)), last) for i in range(count))
        spots = [Spot(place, column, mask) for place in places]
        vectors = [lanes.operation("mul", source.load(at), factors.load(at)) for at in spots]
        for _ in range(count.bit_length() - 1):  # a round turns the bits of each index by one
            pairs = list(zip(vectors[::2], vectors[1::2], strict=True))
            vectors = [lanes.pick(a, b, half) for half in halves for a, b in pairs]
        for i, vector in enumerate(vectors):
            result.store(vector, Spot(builder.add(column, INT64(i)), row))

    whole = builder.and_(columns, INT64(-count))
    with count_to(builder, rows, count) as row:
        with count_to(builder, whole, count) as column:
            square(row, column, None)
        with builder.if_then(builder.icmp_signed("<", whole, columns)):
            square(row, whole, lanes.first(builder.sub(columns, whole)))
