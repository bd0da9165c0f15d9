"""A graph as LLVM code, where every level of reductions is one pass over the row."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ogive.graph.node import REDUCTIONS, Node
from ogive.graph.walk import ordered
from ogive.targets.cpu.lanes import BIT, FLOATS, INT64, Cell, Lanes, Value, repeat
from ogive.targets.cpu.operands import Array, Spot
from ogive.targets.evaluator import Evaluator, LoopBody

# (what reads a leaf, the lanes that count, the place in the tile)
Visit = Callable[[Callable[[Node], Value], Value, Spot], None]


class Pass(NamedTuple):
    """How to go through a row."""

    leaves: frozenset[str]  # the operations whose value changes on the way
    run: Callable[[Visit], None]
    lanewise: bool = True  # whether each lane has a row of its own


class VectorEvaluator(Evaluator):
    def __init__(self, lanes: Lanes, row: Pass, *, long_rows: bool = False) -> None:
        super().__init__()
        self.lanes, self.builder, self.row, self.long_rows = lanes, lanes.builder, row, long_rows
        self.mask: Value | None = None  # the lanes that hold data
        self.stash: Array | None = None  # room for one value of each element, between passes
        self._stashed: list[Node] = []
        self._read: Callable[[Node], Value] | None = None  # set inside a pass
        self._varies: dict[Node, bool] = {}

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

    def each_element(self, visit: Callable[[VectorEvaluator, Value, Spot], None]) -> None:
        def enter(read: Callable[[Node], Value], mask: Value, spot: Spot) -> None:
            inside = self.scope(
                {node: self.stash.load(spot) for node in self._stashed if self.stash}
            )
            inside._read = read
            visit(inside, mask, spot)

        self.row.run(enter)

    def reductions(self, nodes: Sequence[Node]) -> list[Value]:
        lanes, builder = self.lanes, self.builder
        summed = FLOATS[64 if self.long_rows else lanes.bits]

        def add(a: Value, b: Value) -> Value:
            return lanes.operation("add", a, b)

        def larger(a: Value, b: Value) -> Value:
            return builder.select(builder.fcmp_ordered(">", b, a), b, a)

        ways = {
            "row_sum": (add, lanes.constant(0, lanes.vector(summed))),
            "row_max": (larger, lanes.constant(-math.inf)),
        }
        combines = [ways[node.op][0] for node in nodes]
        cells = [Cell(builder, ways[node.op][1]) for node in nodes]

        def visit(inside: VectorEvaluator, mask: Value | None, spot: Spot) -> None:
            values = inside.values([node.args[0] for node in nodes])
            for value, combine, cell in zip(values, combines, cells, strict=True):
                before = cell.get()
                after = combine(before, lanes.convert(value, before.type.element))
                cell.set(after if mask is None else builder.select(mask, after, before))
            if self.stash and costly:
                self.stash.store(inside.known[costly[0]], spot)

        fresh = ordered([node.args[0] for node in nodes], skip=self.known)
        costly = [n for n in fresh if n.op == "ldexp" and not self._stashed and not _has_holes(n)]
        self.each_element(visit)
        self._stashed += costly[:1]
        results = [
            cell.get() if self.row.lanewise else lanes.fold(cell.get(), combine)
            for cell, combine in zip(cells, combines, strict=True)
        ]
        return [lanes.convert(result, FLOATS[lanes.bits]) for result in results]

    def loop(self, loop: LoopBody, start: list[Value]) -> Sequence[Value]:
        builder = self.builder
        cells = [Cell(builder, value) for value in start]
        steps = Cell(builder, INT64(0))

        def test() -> Value:
            running = loop.test([cell.get() for cell in cells])
            running = running if self.mask is None else builder.and_(running, self.mask)
            allowed = builder.icmp_signed("<", steps.get(), INT64(loop.limit))
            return builder.and_(self.lanes.any(running), allowed)

        with repeat(builder, test):
            for cell, value in zip(cells, loop.step([cell.get() for cell in cells]), strict=True):
                cell.set(value)
            steps.set(builder.add(steps.get(), INT64(1)))
        return [cell.get() for cell in cells]


def _has_holes(node: Node) -> bool:
    return any(isinstance(name, str) for name in node.free)
