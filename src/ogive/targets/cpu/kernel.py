"""A kernel: the loops over one tile of rows × columns, with a graph as their body.

Its signature is (operands, rows, columns, streams). `operands` holds an address, a row stride and a
column stride for each input and output, in bytes. If `streams` is 1, results go past the caches.
The vector's lanes always lie along the columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import chain

from llvmlite import ir

from ogive.graph.node import REDUCTIONS, Node, var
from ogive.graph.walk import frontier, ordered
from ogive.lowering.passes import variables
from ogive.lowering.quadrature.panels import ROW_LENGTH
from ogive.memo import Registry
from ogive.targets.cpu import jit
from ogive.targets.cpu.evaluator import (
    AcrossEvaluator,
    AlongEvaluator,
    Pass,
    VectorEvaluator,
    Visit,
)
from ogive.targets.cpu.lanes import (
    BIT,
    FLOATS,
    INT32,
    INT64,
    POINTER,
    Cell,
    Lanes,
    Value,
    count_to,
    on_stack,
    smaller,
)
from ogive.targets.cpu.operands import CACHE_LINE, Array, Operand, PackedArray, Spot
from ogive.targets.geometry import ITEM_SIZES, PACKED, PER_BYTE

MAX_SUMMED_COLUMNS = 512
_LIGHT_GRAPH, _SHORT_GRAPH = 24, 60
_LARGE_GRAPH = 400  # a second copy would cost more to compile than it saves
_BLOCK_BYTES = 24 << 10  # of rows, that stay in the first cache from pass to pass
_ROW_LEAVES = frozenset(["var", "position"])


class Mode(Enum):
    ELEMENTWISE = 0
    ALONG = 1  # each of the tile's rows is a row of the program
    ACROSS = 2  # each of the tile's columns is


@dataclass(frozen=True)
class Kernel:
    """`operands` are the variables of `outputs` in order, then the outputs."""

    outputs: tuple[Node, ...]
    operands: tuple[Operand, ...]
    bits: int
    mode: Mode
    long_rows: bool = False  # sum rows in float64
    block: int = 0  # the columns that a pass takes at once, which every tile has; 0 for a vector
    summed_columns: int = 0  # room for each of ALONG's sums over a tile's rows; 0 if it keeps none


_loaded: Registry[jit.Code] = Registry()


def load(kernel: Kernel) -> jit.Code:
    return _loaded.intern(kernel, lambda: _compiled(kernel))


def begin() -> ir.IRBuilder:
    """A builder at the start of a new kernel."""
    signature = ir.FunctionType(ir.VoidType(), [POINTER, INT64, INT64, INT64])
    function = ir.Function(ir.Module(), signature, "kernel")
    function.attributes.add("nounwind")
    function.attributes.alignstack = 64  # or spilled vectors straddle cache lines, and even pages
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    return ir.IRBuilder(start)


def finish(builder: ir.IRBuilder) -> jit.Code:
    builder.ret_void()
    text = str(builder.module)
    return jit.load(text, lambda: (text, "kernel"))


def _compiled(kernel: Kernel) -> jit.Code:
    builder = begin()
    table, rows, columns, streams = builder.function.args
    least = PER_BYTE if any(operand.dtype == PACKED for operand in kernel.operands) else 1

    def width(registers: int) -> int:
        return max(least, registers * jit.VECTOR_BITS // kernel.bits)

    def strip(registers: int, start: Value, stop: Value, *, ragged: bool = True) -> _Strip:
        lanes = Lanes(builder, kernel.bits, width(registers))
        return _Strip(kernel, lanes, table, rows, (start, stop), ragged=ragged)

    # Several registers a value give the processor independent chains of operations to overlap.
    nodes = ordered(kernel.outputs)
    registers = max(1, kernel.block * kernel.bits // jit.VECTOR_BITS)
    if kernel.mode is Mode.ALONG:
        strip(registers, INT64(0), columns).along()
    elif kernel.mode is Mode.ACROSS:
        strip(registers, INT64(0), columns, ragged=not kernel.block).across()
    elif len(nodes) > _LARGE_GRAPH or any(node.op in REDUCTIONS for node in nodes):
        _elementwise(builder, rows, [strip(2, INT64(0), columns)])
    else:
        # A light graph waits for memory, which is quickest in order.
        is_wide = any(operand.interleaved_at for operand in kernel.operands)
        is_light = len(nodes) <= _LIGHT_GRAPH or is_wide
        registers = 4 if not is_light else 1 if is_wide else 8 * CACHE_LINE // jit.VECTOR_BITS
        if len(nodes) <= _SHORT_GRAPH and any(operand.summed for operand in kernel.operands):
            registers = min(registers, 2)  # as its sums need registers too
        whole = builder.and_(columns, INT64(-width(registers)))
        strips = [strip(registers, INT64(0), whole, ragged=False), strip(1, whole, columns)]
        _elementwise(builder, rows, strips)
    with builder.if_then(builder.trunc(streams, BIT)):
        builder.fence("seq_cst")  # such stores may otherwise arrive late
    return finish(builder)


def _elementwise(builder: ir.IRBuilder, rows: Value, strips: Sequence[_Strip]) -> None:
    """Each row through all the strips, so that memory is read in order."""
    sums = [
        [(node, _ColumnSums(strip, a)) for node, a in strip.outputs if a.summed and a.step]
        for strip in strips
    ]
    with count_to(builder, rows) as row:
        for strip, by_column in zip(strips, sums, strict=True):
            with builder.if_then(builder.icmp_signed("<", strip.start, strip.stop)):
                strip.elementwise(row, by_column)
    for _, each in chain(*sums):
        each.flush()


class _Strip:
    """The loops over some of a tile's columns. Unless `ragged`, those fill whole vectors."""

    def __init__(
        self,
        kernel: Kernel,
        lanes: Lanes,
        table: Value,
        rows: Value,
        columns: tuple[Value, Value],
        *,
        ragged: bool,
    ) -> None:
        self.kernel, self.lanes, self.builder = kernel, lanes, lanes.builder
        self.rows, (self.start, self.stop), self.ragged = rows, columns, ragged
        self.arrays: list[Array] = []
        for operand in kernel.operands:
            kind = PackedArray if operand.dtype == PACKED else Array
            self.arrays.append(kind(lanes, operand, table, self.arrays))
        used = variables(kernel.outputs)
        self.inputs = {var(index): array for index, array in zip(used, self.arrays, strict=False)}
        self.outputs = list(zip(kernel.outputs, self.arrays[len(used) :], strict=True))

    def elementwise(self, row: Value, by_column: Sequence[tuple[Node, _ColumnSums]]) -> None:
        start = Spot(row, INT64(0))
        tables = Pass(frozenset(["table"]), self._through_tables, INT64(ROW_LENGTH))
        outside = VectorEvaluator(self.lanes, tables, start)
        still = {node: array.load(start) for node, array in self.inputs.items() if not array.step}
        outside.known.update(still)
        fixed = frozenset(node.payload for node in still)
        outside.prepare(frontier(self.kernel.outputs, lambda node: node.free <= fixed))
        by_row = [(n, _RowSum(self.lanes, a)) for n, a in self.outputs if a.summed and not a.step]

        def visit(spot: Spot) -> None:
            inside = outside.scope({n: a.load(spot) for n, a in self.inputs.items() if a.step})
            inside.mask = spot.mask
            inside.values(self.kernel.outputs)
            # Sums come first. A store has a branch, across which no product is fused with a sum.
            for node, sums in by_column:
                sums.add(inside.known[node], spot)
            for node, total in by_row:
                total.add(inside.known[node], spot)
            for node, array in self.outputs:
                if not array.summed:
                    array.store_final(inside.known[node], spot)

        self.each_vector(row, visit)
        for _, total in by_row:
            total.flush(start)

    def along(self) -> None:
        builder, lanes = self.builder, self.lanes

        def through_row(visit: Visit, first: Spot, start: Value, stop: Value, chains: int) -> None:
            def at(spot: Spot, chain: int = 0) -> None:
                offsets = lanes.indices(FLOATS[lanes.bits])
                position = builder.fadd(self._splat_index(spot.column), offsets)
                visit(self._reader(spot, position), spot, chain)

            if chains > 1:
                whole = builder.and_(stop, INT64(-chains * lanes.count))
                with count_to(builder, whole, chains * lanes.count, start) as column:
                    for i in range(chains):
                        at(Spot(first.row, builder.add(column, INT64(i * lanes.count))), i)
                start = whole
            self._vectors(first.row, at, start, stop)

        streams = [a for a in self.arrays if a.step == 1 and not (a.shared or a.summed)]

        def prefetch(spot: Spot) -> None:
            for array in streams:
                array.prefetch(spot._replace(row=builder.add(spot.row, most)))

        # As many rows as there are lanes, or fewer if they would not stay in the first cache.
        entries = _BLOCK_BYTES // max(1, sum(ITEM_SIZES[array.dtype] for array in streams))
        fitting = builder.add(builder.udiv(INT64(entries), self.stop), INT64(1))
        most = smaller(builder, fitting, INT64(lanes.count))
        row = Pass(
            _ROW_LEAVES, through_row, self.stop, lanes.count, self.kernel.long_rows, prefetch
        )
        room = self.kernel.summed_columns
        sums = {
            a: _ColumnSums(self, a, room) for _, a in self.outputs if room and a.summed and a.step
        }
        adders = {array: each.add for array, each in sums.items()}
        with count_to(builder, self.rows, most) as top:
            first, height = Spot(top, INT64(0)), smaller(builder, builder.sub(self.rows, top), most)
            per_row = {n: a.load_down(first, height) for n, a in self.inputs.items() if a.per_row}
            AlongEvaluator(lanes, row, first, height, adders).write(self.outputs, per_row)
        for each in sums.values():
            each.flush()

    def across(self) -> None:
        builder, lanes = self.builder, self.lanes

        def through_row(visit: Visit, first: Spot, start: Value, stop: Value, _: int) -> None:
            with count_to(builder, stop, start=start) as position:
                spot = first._replace(row=position)
                visit(self._reader(spot, self._splat_index(position)), spot, 0)

        def prefetch(spot: Spot) -> None:
            for array in self.arrays:
                if array.step == 1 and not (array.per_row or array.summed):
                    size = lanes.count * ITEM_SIZES[array.dtype]
                    for ahead in range(size, 2 * size, CACHE_LINE):
                        array.prefetch(spot, ahead)

        row = Pass(_ROW_LEAVES, through_row, self.rows, 1, self.kernel.long_rows, prefetch)
        with count_to(builder, self.stop, lanes.count) as column:
            if self.ragged:
                first = Spot(INT64(0), column, lanes.first(builder.sub(self.stop, column)))
                new = first.mask
            else:  # the last block overlaps the one before, as masked stores are slow
                start = smaller(builder, column, builder.sub(self.stop, INT64(lanes.count)))
                first = Spot(INT64(0), start)
                new = lanes.operation("not", lanes.first(builder.sub(column, start)))
            per_row = {n: a.load(first) for n, a in self.inputs.items() if a.per_row}
            AcrossEvaluator(lanes, row, first, new).write(self.outputs, per_row)

    def each_vector(self, row: Value, visit: Callable[[Spot], None]) -> None:
        self._vectors(row, visit, self.start, self.stop)

    def _vectors(
        self, row: Value, visit: Callable[[Spot], None], start: Value, stop: Value
    ) -> None:
        builder, lanes = self.builder, self.lanes
        # Whole vectors need no mask, and only AVX-512's masks cost next to nothing.
        gains = jit.VECTOR_BITS < 512 and lanes.count * lanes.bits == jit.VECTOR_BITS
        if not self.ragged or self.kernel.mode is Mode.ALONG or gains:
            whole = builder.and_(stop, INT64(-lanes.count))
            with count_to(builder, whole, lanes.count, start) as column:
                visit(Spot(row, column))
            start = whole
        if self.ragged:
            with count_to(builder, stop, lanes.count, start) as column:
                visit(Spot(row, column, lanes.first(builder.sub(stop, column))))

    def _reader(self, spot: Spot, position: Value) -> Callable[[Node], Value]:
        return lambda leaf: self.inputs[leaf].load(spot) if leaf.free else position

    def _through_tables(self, visit: Visit, _: Spot, start: Value, stop: Value, __: int) -> None:
        builder, kind = self.builder, ir.ArrayType(FLOATS[self.kernel.bits], ROW_LENGTH)
        with count_to(builder, stop, start=start) as index:

            def read(leaf: Node) -> Value:
                table = ir.GlobalVariable(
                    builder.module, kind, builder.module.get_unique_name("table")
                )
                table.initializer, table.global_constant = kind(list(leaf.payload)), True
                return self.lanes.splat(builder.load(builder.gep(table, [INT32(0), index])))

            visit(read, Spot(index, INT64(0)), 0)

    def _splat_index(self, index: Value) -> Value:
        return self.lanes.splat(self.builder.sitofp(index, FLOATS[self.kernel.bits]))


class _RowSum:
    """A sum over one of a tile's rows: in a register, then into the float64 total."""

    def __init__(self, lanes: Lanes, totals: Array) -> None:
        self.lanes, self.totals = lanes, totals
        self.cell = Cell(lanes.builder, lanes.constant(0))

    def add(self, value: Value, spot: Spot) -> None:
        after = self.lanes.operation("add", self.cell.get(), value)
        self.cell.set(
            after
            if spot.mask is None
            else self.lanes.builder.select(spot.mask, after, self.cell.get())
        )

    def flush(self, spot: Spot) -> None:
        self.totals.add(self.lanes.fold(self.cell.get(), self.lanes.builder.fadd), spot)


class _ColumnSums:
    """Sums over a tile's rows: on the stack in working precision, then into the float64 totals."""

    def __init__(self, strip: _Strip, totals: Array, room: int = MAX_SUMMED_COLUMNS) -> None:
        self.strip, self.builder, self.totals = strip, strip.builder, totals
        self.element = FLOATS[strip.kernel.bits]
        self.buffer = on_stack(self.builder, self.element, room)
        with count_to(self.builder, strip.stop, strip.lanes.count, strip.start) as column:
            self._store(strip.lanes.constant(0), column)

    def add(self, value: Value, spot: Spot) -> None:
        self._store(self.strip.lanes.operation("add", self._load(spot.column), value), spot.column)

    def flush(self) -> None:
        self.strip.each_vector(INT64(0), lambda at: self.totals.add(self._load(at.column), at))

    def _load(self, column: Value) -> Value:
        return self.builder.load(self._pointer(column), typ=self.strip.lanes.floats, align=1)

    def _store(self, value: Value, column: Value) -> None:
        self.builder.store(value, self._pointer(column), align=1)

    def _pointer(self, column: Value) -> Value:
        return self.builder.gep(self.buffer, [column], source_etype=self.element)
