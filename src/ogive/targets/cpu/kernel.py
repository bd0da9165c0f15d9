"""A kernel: the loops over one tile of rows × columns, with a graph as their body.

Its signature is (operands, rows, columns). `operands` holds an address, a row stride and a column
stride for each input and output, in bytes. The vector's lanes always lie along the columns.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from llvmlite import ir

from ogive.graph.node import REDUCTIONS, Node, var
from ogive.graph.walk import frontier, ordered
from ogive.lowering.passes import variables
from ogive.lowering.quadrature import ROW_LENGTH
from ogive.targets.cpu import jit
from ogive.targets.cpu.evaluator import Pass, VectorEvaluator, Visit
from ogive.targets.cpu.lanes import (
    BYTE,
    FLOATS,
    INT32,
    INT64,
    POINTER,
    Cell,
    Lanes,
    Value,
    count_to,
)
from ogive.targets.geometry import ITEM_SIZES

MAX_SUMMED_COLUMNS = 512


class Step(Enum):
    """How an operand moves from one column to the next."""

    STILL = 0
    DENSE = 1
    STRIDED = 2


class Mode(Enum):
    ELEMENTWISE = 0
    ALONG = 1  # each of the tile's rows is a row of the program
    ACROSS = 2  # each of the tile's columns is


class Operand(NamedTuple):
    dtype: str
    step: Step
    # An output that is added up: into a float64 total if elementwise, else once for each row.
    summed: bool = False


@dataclass(frozen=True)
class Kernel:
    """`operands` are the variables of `outputs` in order, then the outputs."""

    outputs: tuple[Node, ...]
    operands: tuple[Operand, ...]
    bits: int
    mode: Mode
    long_rows: bool = False  # sum rows in float64


@functools.cache
def address(kernel: Kernel) -> int:
    text = source(kernel)
    return jit.load(text, lambda: (text, "kernel"))


def source(kernel: Kernel) -> str:
    module = ir.Module()
    signature = ir.FunctionType(ir.VoidType(), [POINTER, INT64, INT64])
    function = ir.Function(module, signature, "kernel")
    function.attributes.add("nounwind")
    entry, start = function.append_basic_block(), function.append_basic_block()
    ir.IRBuilder(entry).branch(start)
    builder = ir.IRBuilder(start)
    tile = _Tile(kernel, builder, *function.args)
    getattr(tile, kernel.mode.name.lower())()
    builder.ret_void()
    return str(module)


class _Array:
    """An operand inside the kernel."""

    def __init__(self, lanes: Lanes, operand: Operand, table: Value, index: int) -> None:
        builder = lanes.builder
        self.lanes, self.operand = lanes, operand
        self.base, self.row_stride, column_stride = (
            builder.load(builder.gep(table, [INT64(3 * index + i)], source_etype=INT64), typ=kind)
            for i, kind in enumerate((POINTER, INT64, INT64))
        )
        self.is_still = operand.step is Step.STILL
        self.gap = column_stride if operand.step is Step.STRIDED else None
        self.column_stride = self.gap or INT64(operand.step.value * ITEM_SIZES[operand.dtype])

    def pointer(self, row: Value, column: Value) -> Value:
        builder = self.lanes.builder
        start = builder.gep(self.base, [builder.mul(row, self.row_stride)], source_etype=BYTE)
        return builder.gep(start, [builder.mul(column, self.column_stride)], source_etype=BYTE)

    def load(self, row: Value, column: Value, mask: Value | None) -> Value:
        if self.is_still:
            return self.lanes.load_one(self.pointer(row, column), self.operand.dtype)
        return self.lanes.load(self.pointer(row, column), self.operand.dtype, self.gap, mask)

    def store(self, value: Value, row: Value, column: Value, mask: Value | None) -> None:
        if self.is_still:
            self.lanes.store_one(value, self.pointer(row, column), self.operand.dtype)
        else:
            self.lanes.store(value, self.pointer(row, column), self.operand.dtype, self.gap, mask)


class _Tile:
    def __init__(
        self, kernel: Kernel, builder: ir.IRBuilder, table: Value, rows: Value, columns: Value
    ) -> None:
        self.kernel, self.builder, self.rows, self.columns = kernel, builder, rows, columns
        nodes = ordered(kernel.outputs)
        self.has_passes = any(node.op in REDUCTIONS for node in nodes)
        # Two registers a value give the processor two chains of dependent operations to overlap.
        registers = 1 if self.has_passes or len(nodes) > 400 else 2
        self.lanes = Lanes(builder, kernel.bits, registers * jit.VECTOR_BITS // kernel.bits)
        arrays = [_Array(self.lanes, each, table, i) for i, each in enumerate(kernel.operands)]
        used = variables(kernel.outputs)
        self.inputs = {var(index): array for index, array in zip(used, arrays, strict=False)}
        self.outputs = list(zip(kernel.outputs, arrays[len(used) :], strict=True))

    def elementwise(self) -> None:
        builder, lanes = self.builder, self.lanes
        by_column = [
            (node, array, _ColumnSums(self, array))
            for node, array in self.outputs
            if array.operand.summed and not array.is_still
        ]
        with count_to(builder, self.rows) as row:
            outside = VectorEvaluator(lanes, Pass(frozenset(["table"]), self._through_tables))
            still = {n: a.load(row, INT64(0), None) for n, a in self.inputs.items() if a.is_still}
            outside.known.update(still)
            fixed = frozenset(node.payload for node in still)
            outside.prepare(frontier(self.kernel.outputs, lambda node: node.free <= fixed))
            by_row = [
                (node, array, Cell(builder, lanes.constant(0)))
                for node, array in self.outputs
                if array.operand.summed and array.is_still
            ]

            def visit(column: Value, mask: Value | None) -> None:
                inside = outside.scope(self._load(row, column, mask, outside))
                inside.mask = mask
                inside.values(self.kernel.outputs)
                for node, array in self.outputs:
                    if not array.operand.summed:
                        array.store(inside.known[node], row, column, mask)
                for node, _, sums in by_column:
                    sums.add(inside.known[node], column)
                for node, _, cell in by_row:
                    value = inside.known[node]
                    value = (
                        value if mask is None else builder.select(mask, value, lanes.constant(0))
                    )
                    cell.set(builder.fadd(cell.get(), value, flags=["contract"]))

            self.each_vector(visit, compact=self.has_passes)
            for _, array, cell in by_row:
                pointer = array.pointer(row, INT64(0))
                added = builder.extract_element(lanes.total(cell.get()), INT32(0))
                added = builder.fpext(added, FLOATS[64])
                builder.store(builder.fadd(builder.load(pointer, typ=FLOATS[64]), added), pointer)
        for _, _, sums in by_column:
            sums.flush()

    def along(self) -> None:
        with count_to(self.builder, self.rows) as row:

            def through_row(visit: Visit) -> None:
                def at(column: Value, mask: Value | None) -> None:
                    start = self.lanes.splat(self._float(column))
                    position = self.builder.fadd(
                        start, self.lanes.indices(FLOATS[self.kernel.bits])
                    )
                    visit(self._reader(row, column, mask, position), mask, (row, column, mask))

                self.each_vector(at)

            self._rows(Pass(_ROW_LEAVES, through_row, lanewise=False), (row, INT64(0), None), None)

    def across(self) -> None:
        def at(column: Value, mask: Value | None) -> None:
            def through_row(visit: Visit) -> None:
                with count_to(self.builder, self.rows) as row:
                    position = self.lanes.splat(self._float(row))
                    visit(self._reader(row, column, mask, position), None, (row, column, mask))

            self._rows(Pass(_ROW_LEAVES, through_row), (INT64(0), column, mask), mask)

        self.each_vector(at, compact=True)

    def each_vector(
        self, visit: Callable[[Value, Value | None], None], compact: bool = False
    ) -> None:
        """Go through the columns. Whole vectors get a loop without masks, unless `compact`."""
        builder, lanes = self.builder, self.lanes

        def masked(column: Value) -> None:
            left = builder.sub(self.columns, column)
            left = builder.select(builder.icmp_signed("<", left, INT64(99)), left, INT64(99))
            limit = lanes.splat(builder.trunc(left, INT32))
            visit(column, builder.icmp_signed("<", lanes.indices(INT32), limit))

        whole = self.columns if compact else builder.and_(self.columns, INT64(-lanes.count))
        with count_to(builder, whole, lanes.count) as column:
            masked(column) if compact else visit(column, None)
        if not compact:
            with builder.if_then(builder.icmp_signed("<", whole, self.columns)):
                masked(whole)

    def _rows(self, row: Pass, first: tuple[Value, Value, Value], mask: Value | None) -> None:
        evaluator = VectorEvaluator(self.lanes, row, long_rows=self.kernel.long_rows)
        evaluator.mask = mask
        evaluator.prepare(self.kernel.outputs)
        full = []
        for node, array in self.outputs:
            if array.operand.summed:
                array.store(evaluator.known[node], *first)
            else:
                full.append((node, array))

        def write(inside: VectorEvaluator, _: Value | None, place: Sequence[Value]) -> None:
            inside.values([node for node, _ in full])
            for node, array in full:
                array.store(inside.known[node], *place)

        if full:
            evaluator.each_element(write)

    def _load(
        self, row: Value, column: Value, mask: Value | None, outside: VectorEvaluator
    ) -> dict[Node, Value]:
        moving = ((n, array) for n, array in self.inputs.items() if n not in outside.known)
        return {node: array.load(row, column, mask) for node, array in moving}

    def _reader(
        self, row: Value, column: Value, mask: Value | None, position: Value
    ) -> Callable[[Node], Value]:
        return lambda leaf: self.inputs[leaf].load(row, column, mask) if leaf.free else position

    def _through_tables(self, visit: Visit) -> None:
        builder, element = self.builder, FLOATS[self.kernel.bits]
        with count_to(builder, INT64(ROW_LENGTH)) as index:

            def read(leaf: Node) -> Value:
                kind = ir.ArrayType(element, ROW_LENGTH)
                table = ir.GlobalVariable(
                    builder.module, kind, builder.module.get_unique_name("table")
                )
                table.initializer, table.global_constant = kind(list(leaf.payload)), True
                return self.lanes.splat(builder.load(builder.gep(table, [INT32(0), index])))

            visit(read, None, ())

    def _float(self, index: Value) -> Value:
        return self.builder.sitofp(index, FLOATS[self.kernel.bits])


_ROW_LEAVES = frozenset(["var", "position"])


class _ColumnSums:
    """Sums over a tile's rows: on the stack in working precision, then into the float64 totals."""

    def __init__(self, tile: _Tile, totals: _Array) -> None:
        self.tile, self.totals = tile, totals
        self.element = FLOATS[tile.kernel.bits]
        with tile.builder.goto_entry_block():
            self.buffer = tile.builder.alloca(self.element, size=MAX_SUMMED_COLUMNS)
            self.buffer.align = 64
        self.buffer.type = POINTER
        with count_to(tile.builder, tile.columns, tile.lanes.count) as column:
            tile.lanes.store_raw(tile.lanes.constant(0), self._pointer(column), None, None)

    def add(self, value: Value, column: Value) -> None:
        total = self.tile.lanes.operation("add", self._load(column), value)
        self.tile.lanes.store_raw(total, self._pointer(column), None, None)

    def flush(self) -> None:
        lanes = self.tile.lanes

        def visit(column: Value, mask: Value | None) -> None:
            pointer = self.totals.pointer(INT64(0), column)
            before = lanes.load_raw(pointer, FLOATS[64], None, mask)
            after = lanes.builder.fadd(before, lanes.convert(self._load(column), FLOATS[64]))
            lanes.store_raw(after, pointer, None, mask)

        self.tile.each_vector(visit)

    def _load(self, column: Value) -> Value:
        return self.tile.lanes.load_raw(self._pointer(column), self.element, None, None)

    def _pointer(self, column: Value) -> Value:
        return self.tile.builder.gep(self.buffer, [column], source_etype=self.element)
