"""A graph as LLVM code, where every level of reductions is one pass over the rows.

What a whole row shares takes one lane, so a vector serves as many rows as it has lanes.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from ogive.graph.node import REDUCTIONS, Node
from ogive.graph.walk import frontier, ordered
from ogive.targets.cpu.lanes import (
    BIT,
    FLOATS,
    INT64,
    Cell,
    Lanes,
    Value,
    count_to,
    on_stack,
    repeat,
    smaller,
)
from ogive.targets.cpu.operands import Array, Spot
from ogive.targets.evaluator import Evaluator, LoopBody

MAX_SERIAL_TERMS = 32  # of a row, that one lane may add in working precision

Visit = Callable[[Callable[[Node], Value], Spot], None]  # (what reads a leaf, the place)
Stored = Sequence[tuple[Node, Array]]


class Pass(NamedTuple):
    """How to go through a row."""

    leaves: frozenset[str]  # the operations whose value changes on the way
    run: Callable[[Visit, Spot, Value, Value], None]  # (visit, the row's first place, start, stop)
    length: Value
    step: int = 1  # the positions in one visit
    is_long: bool = False  # whether there are more visits than MAX_SERIAL_TERMS
    prefetch: Callable[[Spot], None] | None = None  # the same place in the rows that come next


class VectorEvaluator(Evaluator):
    """For rows that lie side by side, from `first` on, so that one pass goes through them all."""

    def __init__(self, lanes: Lanes, row: Pass, first: Spot) -> None:
        super().__init__()
        self.lanes, self.builder, self.row, self.first = lanes, lanes.builder, row, first
        self.mask = first.mask  # the lanes that count
        self._outputs: Stored = ()
        self._stashed: dict[Node, Array] = {}
        self._read: Callable[[Node], Value] | None = None  # set inside a pass
        self._varies: dict[Node, bool] = {}

    def write(self, outputs: Stored, per_row: Mapping[Node, Value]) -> None:
        """All the passes for these outputs, given the inputs that have one value for each row."""
        self._outputs = outputs
        self.known.update(per_row)
        self._varies.update(dict.fromkeys(per_row, False))
        self.prepare(node for node, _ in outputs)
        self.last_pass(outputs)

    def last_pass(self, outputs: Stored) -> None:
        whole = [(node, array) for node, array in outputs if not array.per_row]
        for node, array in outputs:
            if array.per_row:
                self._put(array, self.known[node], self.first)

        def visit(inside: VectorEvaluator, spot: Spot) -> None:
            values = inside.values([node for node, _ in whole])
            for value, (_, array) in zip(values, whole, strict=True):
                self._put(array, value, spot)

        if whole:
            self._go_through(visit, INT64(0), self.row.length)

    def sum_of_rows(self, value: Value, spot: Spot) -> Value:
        """In the first lane, the sum of a value over the rows that are being worked on."""
        if spot.mask:
            value = self.builder.select(spot.mask, value, self.lanes.constant(0))
        return self.lanes.fold(value, self.builder.fadd)

    def _put(self, array: Array, value: Value, spot: Spot) -> None:
        if not array.summed:
            array.store(value, spot)
        else:
            array.add(value if array.step else self.sum_of_rows(value, spot), spot)

    def is_available(self, node: Node) -> bool:
        for each in ordered([node], skip=self._varies):
            through = each.op not in REDUCTIONS and any(self._varies[arg] for arg in each.args)
            self._varies[each] = through or each.op in self.row.leaves
        return not self._varies[node] and super().is_available(node)

    def operation(self, node: Node, *args: Value) -> Value:
        lanes = self.lanes
        if node.op == "const":
            return lanes.constant(node.payload)
        if node.op == "flag":
            return lanes.constant(node.payload, lanes.vector(BIT))
        if node.op == "length":
            return lanes.splat(self.builder.sitofp(self.row.length, FLOATS[lanes.bits]))
        if self._read is not None and node.op in self.row.leaves:
            return self._read(node)
        return lanes.operation(node.op, *args)

    def rare_selects(self, test: Value, nodes: Sequence[Node]) -> list[Value]:
        cells = [Cell(self.builder, self.known[node.args[2]]) for node in nodes]
        with self.builder.if_then(self.lanes.any(test), likely=False):
            values = self.scope({}).values([node.args[1] for node in nodes])
            for cell, value in zip(cells, values, strict=True):
                cell.set(self.builder.select(test, value, cell.get()))
        return [cell.get() for cell in cells]

    def reductions(self, nodes: Sequence[Node]) -> list[Value]:
        lanes, builder, row = self.lanes, self.builder, self.row
        fresh = ordered((node.args[0] for node in nodes), skip={*self.known, *self._stashed})
        exponentials = [node for node in fresh if node.op == "ldexp"]
        stash = self._worth_stashing(exponentials, nodes)
        cells = [Cell(builder, self._neutral(node)) for node in nodes]

        def visit(inside: VectorEvaluator, spot: Spot) -> None:
            values = inside.values([node.args[0] for node in nodes])
            for node, value, cell in zip(nodes, values, cells, strict=True):
                after = self.combine(node, cell.get(), value)
                cell.set(builder.select(spot.mask, after, cell.get()) if spot.mask else after)
            if exponentials and row.prefetch:  # other passes would only wait for memory
                row.prefetch(spot)
            for node, array in stash.items():
                array.store(inside.known[node], spot)

        sums = [cell for node, cell in zip(nodes, cells, strict=True) if node.op == "row_sum"]
        if row.is_long and sums:  # in runs, which are added up in float64
            totals = [Cell(builder, lanes.constant(0, lanes.vector(FLOATS[64]))) for _ in sums]
            most = row.step * MAX_SERIAL_TERMS
            with count_to(builder, row.length, most) as start:
                stop = smaller(builder, builder.add(start, INT64(most)), row.length)
                self._go_through(visit, start, stop)
                for cell, total in zip(sums, totals, strict=True):
                    total.set(builder.fadd(total.get(), lanes.convert(cell.get(), FLOATS[64])))
                    cell.set(lanes.constant(0))
            for cell, total in zip(sums, totals, strict=True):
                cell.set(lanes.convert(total.get(), FLOATS[lanes.bits]))
        else:
            self._go_through(visit, INT64(0), row.length)
        self._stashed.update(stash)
        return [cell.get() for cell in cells]

    def combine(self, reduction: Node, a: Value, b: Value) -> Value:
        if reduction.op == "row_sum":  # with no −0 to care for, adding a select is one instruction
            return self.builder.fadd(a, b, flags=["contract", "nsz"])
        return self.builder.select(self.builder.fcmp_ordered(">", b, a), b, a)

    def loop(self, loop: LoopBody, start: list[Value]) -> Sequence[Value]:
        builder, outer = self.builder, self.mask
        cells = [Cell(builder, value) for value in start]
        steps = Cell(builder, INT64(0))

        def test() -> Value:
            running = loop.test([cell.get() for cell in cells])
            self.mask = running if outer is None else builder.and_(running, outer)
            allowed = builder.icmp_signed("<", steps.get(), INT64(loop.limit))
            return builder.and_(self.lanes.any(self.mask), allowed)

        with repeat(builder, test):
            for cell, value in zip(cells, loop.step([cell.get() for cell in cells]), strict=True):
                cell.set(value)
            steps.set(builder.add(steps.get(), INT64(1)))
        self.mask = outer
        return [cell.get() for cell in cells]

    def _neutral(self, reduction: Node) -> Value:
        return self.lanes.constant(0 if reduction.op == "row_sum" else -math.inf)

    def _go_through(self, visit: Callable[[Self, Spot], None], start: Value, stop: Value) -> None:
        def enter(read: Callable[[Node], Value], spot: Spot) -> None:
            inside = self.scope({node: array.load(spot) for node, array in self._stashed.items()})
            inside._read = read
            visit(inside, spot)

        self.row.run(enter, self.first, start, stop)

    def _worth_stashing(
        self, costly: Sequence[Node], reductions: Sequence[Node]
    ) -> dict[Node, Array]:
        """A value that a later pass needs too, and an output whose memory can hold it."""
        if self._stashed or any(isinstance(name, str) for n in reductions for name in n.free):
            return {}
        later = set(ordered((node for node, _ in self._outputs), skip=set(reductions)))
        exact = f"float{self.lanes.bits}", 1, False, False
        rooms = [a for _, a in self._outputs if (a.dtype, a.step, a.summed, a.per_row) == exact]
        return dict(zip([node for node in costly if node in later][:1], rooms, strict=False))


class AlongEvaluator(VectorEvaluator):
    """For rows that lie along the lanes, and `height` of them below each other.

    A pass takes one row after the other. They do not wait for each other, so their steps overlap.
    """

    def __init__(self, lanes: Lanes, row: Pass, first: Spot, height: Value) -> None:
        super().__init__(lanes, row, first)
        self._height, self.mask = height, lanes.first(height)

    def last_pass(self, outputs: Stored) -> None:
        with self._each_row([node for node, _ in outputs]) as (one, _):
            VectorEvaluator.last_pass(one, outputs)

    def sum_of_rows(self, value: Value, spot: Spot) -> Value:
        return value  # there is one at a time

    def reductions(self, nodes: Sequence[Node]) -> list[Value]:
        lanes, builder = self.lanes, self.builder
        tables = [on_stack(builder, lanes.floats, lanes.count) for _ in nodes]

        def entry(table: Value, lane: Value) -> Value:
            return builder.gep(table, [lane], source_etype=lanes.floats)

        with self._each_row([node.args[0] for node in nodes]) as (one, lane):
            for table, value in zip(tables, VectorEvaluator.reductions(one, nodes), strict=True):
                builder.store(value, entry(table, lane))
        return [
            lanes.fold_each(
                [
                    builder.load(entry(table, INT64(i)), typ=lanes.floats)
                    for i in range(lanes.count)
                ],
                functools.partial(self.combine, node),
            )
            for node, table in zip(nodes, tables, strict=True)
        ]

    @contextlib.contextmanager
    def _each_row(self, roots: Sequence[Node]) -> Iterator[tuple[Self, Value]]:
        """For each row that counts: an evaluator with that row's values in all lanes; its lane."""
        builder = self.builder
        with (
            count_to(builder, self._height) as lane,
            builder.if_then(builder.extract_element(self.mask, lane)),
        ):
            one = self.scope({})
            one.first, one.mask = Spot(builder.add(self.first.row, lane), INT64(0)), None
            one.known = {
                node: self.lanes.splat(builder.extract_element(self.known[node], lane))
                for node in frontier(roots, self.known.__contains__)
            }
            yield one, lane
