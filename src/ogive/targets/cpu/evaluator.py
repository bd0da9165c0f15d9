"""A graph as LLVM code, where every level of reductions is one pass over the rows.

What a whole row shares takes one lane, so a vector serves as many rows as it has lanes.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Self

from ogive.graph.node import NAN, REDUCTIONS, ZERO, Node, flag, is_rare
from ogive.graph.walk import frontier, ordered, rewrite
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

_LIGHT_PASS = 16  # operations
_SUMS_IN_FLIGHT = 8  # what the processor can add at once, and its registers can hold

# (what reads a leaf, the place, the chain of additions that it joins)
Visit = Callable[[Callable[[Node], Value], Spot, int], None]
Adder = Callable[[Value, Spot], None]
Stored = Sequence[tuple[Node, Array]]


class Pass(NamedTuple):
    """How to go through a row."""

    leaves: frozenset[str]  # the operations whose value changes on the way
    # (visit, the row's first place, start, stop, the number of chains to take in turn)
    run: Callable[[Visit, Spot, Value, Value, int], None]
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
        self._has_exponentials = False
        self._stashed: dict[Node, Array] = {}
        self._read: Callable[[Node], Value] | None = None  # set inside a pass
        self._varies: dict[Node, bool] = {}

    def write(self, outputs: Stored, per_row: Mapping[Node, Value]) -> None:
        """All the passes for these outputs, given the inputs that have one value for each row."""
        self.known.update(per_row)
        self._varies.update(dict.fromkeys(per_row, False))
        roots, arrays = zip(*outputs, strict=True)
        tests = (node.args[0] for node in ordered(roots) if is_rare(node))
        if (test := next(filter(self.is_available, tests), None)) is None:
            self._write(outputs)
            return

        # Rare rows get passes of their own, so that the others pay nothing for them.
        def write_rows(chosen: Value, *, are_rare: bool) -> None:
            graphs = rewrite(roots, replace={test: flag(are_rare)})
            self._only(chosen, may_spill=not are_rare)._write(
                list(zip(graphs, arrays, strict=True))
            )

        self._outputs = ()  # nothing is stashed for passes that may not come
        (rare,) = self.values([test])
        write_rows(self.lanes.operation("not", rare), are_rare=False)
        with self.builder.if_then(self.lanes.any(self._among_rows(rare)), likely=False):
            write_rows(rare, are_rare=True)

    def _among_rows(self, chosen: Value) -> Value:
        return chosen if self.mask is None else self.builder.and_(chosen, self.mask)

    def _only(self, chosen: Value, *, may_spill: bool) -> Self:
        """An evaluator for some of the rows. If it `may_spill`, it may write to the others too."""
        some = self.scope({})
        some.mask, some._stashed = self._among_rows(chosen), {}
        return some

    def _write(self, outputs: Stored) -> None:
        self._outputs = outputs
        roots = [node for node, _ in outputs]
        self._has_exponentials = any(node.op == "ldexp" for node in ordered(roots))
        whole = [(node, array) for node, array in outputs if not array.per_row]
        # Sums that no entry needs share the pass that writes the entries.
        needed = {*ordered(arg for root in roots for arg in root.args), *(n for n, _ in whole)}
        last = dict.fromkeys(n for n in roots if n.op == "row_sum" and n not in needed)
        self.prepare(root.args[0] if root in last else root for root in roots)
        if whole or last:
            self.known.update(zip(last, self.reductions(list(last), whole), strict=True))
        if len(whole) < len(outputs):
            self.write_per_row([(node, array) for node, array in outputs if array.per_row])

    def write_per_row(self, outputs: Stored) -> None:
        for node, array in outputs:
            self._put(array, self.known[node], self.first)

    def add(self, totals: Array, value: Value, spot: Spot) -> None:
        """Add a value of the rows that are being worked on to their totals."""
        totals.add(value, spot)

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
        if node.op == "select" and node.args[1] is ZERO and node.args[2] is NAN:
            return lanes.nan_unless(args[0])
        if node.op == "ldexp":
            return lanes.ldexp(*args, reach=node.payload)
        return lanes.operation(node.op, *args)

    def rare_selects(self, test: Value, nodes: Sequence[Node]) -> list[Value]:
        cells = [Cell(self.builder, self.known[node.args[2]]) for node in nodes]
        with self.builder.if_then(self.lanes.any(test), likely=False):
            values = self.scope({}).values([node.args[1] for node in nodes])
            for cell, value in zip(cells, values, strict=True):
                cell.set(self.builder.select(test, value, cell.get()))
        return [cell.get() for cell in cells]

    def reductions(self, nodes: Sequence[Node], stored: Stored = ()) -> list[Value]:
        """One pass, which also writes the outputs in `stored`."""
        lanes, builder, row = self.lanes, self.builder, self.row
        roots = [*(node.args[0] for node in nodes), *(node for node, _ in stored)]
        fresh = ordered(roots, skip={*self.known, *self._stashed})
        exponentials = [node for node in fresh if node.op == "ldexp"]
        stash = {} if stored else self._worth_stashing(exponentials, nodes)
        # The next rows are fetched in the pass with most to do. Others would wait for them.
        is_busiest = exponentials if self._has_exponentials else stored
        chains = self._chains(nodes) if len(fresh) <= _LIGHT_PASS and not stored else 1
        cells = {n: [Cell(builder, self._neutral(n)) for _ in range(chains)] for n in nodes}

        def visit(inside: VectorEvaluator, spot: Spot, chain: int) -> None:
            inside.values(roots)
            for node in nodes:
                cell = cells[node][chain]
                after = self.combine(node, cell.get(), inside.known[node.args[0]])
                cell.set(builder.select(spot.mask, after, cell.get()) if spot.mask else after)
            if row.prefetch and is_busiest:
                row.prefetch(spot)
            for node, array in stash.items():
                array.store(inside.known[node], spot)
            for node, array in stored:
                self._put(array, inside.known[node], spot)

        def joined(node: Node) -> Value:
            values = [cell.get() for cell in cells[node]]
            return functools.reduce(functools.partial(self.combine, node), values)

        zero = lanes.constant(0, lanes.vector(FLOATS[64]))
        totals = {n: Cell(builder, zero) for n in nodes if n.op == "row_sum" and row.is_long}
        if totals:  # in runs, which are added up in float64
            most = row.step * MAX_SERIAL_TERMS * max(1, chains // 2)
            with count_to(builder, row.length, most) as start:
                stop = smaller(builder, builder.add(start, INT64(most)), row.length)
                self._go_through(visit, start, stop, chains)
                for node, total in totals.items():
                    total.set(builder.fadd(total.get(), lanes.convert(joined(node), FLOATS[64])))
                    for cell in cells[node]:
                        cell.set(lanes.constant(0))
        else:
            self._go_through(visit, INT64(0), row.length, chains)
        self._stashed.update(stash)
        return [
            lanes.convert(totals[n].get(), FLOATS[lanes.bits]) if n in totals else joined(n)
            for n in nodes
        ]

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

    def _put(self, array: Array, value: Value, spot: Spot) -> None:
        if array.summed:
            self.add(array, value, spot)
        elif array in self._stashed.values():  # it is in the cache already
            array.store(value, spot)
        else:
            array.store_final(value, spot)

    def _neutral(self, reduction: Node) -> Value:
        return self.lanes.constant(0 if reduction.op == "row_sum" else -math.inf)

    def _chains(self, reductions: Sequence[Node]) -> int:
        """How many partial results each reduction of a light pass keeps, so as not to wait."""
        return 1

    def _go_through(
        self, visit: Callable[[Self, Spot, int], None], start: Value, stop: Value, chains: int = 1
    ) -> None:
        def enter(read: Callable[[Node], Value], spot: Spot, chain: int) -> None:
            inside = self.scope({node: array.load(spot) for node, array in self._stashed.items()})
            inside._read = read
            visit(inside, spot, chain)

        self.row.run(enter, self.first, start, stop, chains)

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


class AcrossEvaluator(VectorEvaluator):
    """For a row in each lane, of which those that are `new` have not joined the totals yet."""

    def __init__(self, lanes: Lanes, row: Pass, first: Spot, new: Value) -> None:
        super().__init__(lanes, row, first)
        self._new = new

    def _only(self, chosen: Value, *, may_spill: bool) -> Self:
        some = super()._only(chosen, may_spill=may_spill)
        some._new = self.builder.and_(self._new, chosen)
        if not may_spill:  # masked stores are slow
            some.first = self.first._replace(mask=some.mask)
        return some

    def add(self, totals: Array, value: Value, spot: Spot) -> None:
        value = self.builder.select(self._new, value, self.lanes.constant(0))
        totals.add(value if totals.step else self.lanes.fold(value, self.builder.fadd), spot)


class AlongEvaluator(VectorEvaluator):
    """For rows that lie along the lanes, and `height` of them below each other.

    A pass takes one row after the other. They do not wait for each other, so their steps overlap.
    """

    def __init__(
        self, lanes: Lanes, row: Pass, first: Spot, height: Value, adders: Mapping[Array, Adder]
    ) -> None:
        """`adders` stand in for the totals that rows should not add to one by one."""
        super().__init__(lanes, row, first)
        self._height, self.mask, self._adders = height, lanes.first(height), adders

    def write_per_row(self, outputs: Stored) -> None:
        with self._each_row([node for node, _ in outputs]) as (one, _):
            VectorEvaluator.write_per_row(one, outputs)

    def add(self, totals: Array, value: Value, spot: Spot) -> None:
        self._adders.get(totals, totals.add)(value, spot)

    def _chains(self, reductions: Sequence[Node]) -> int:
        return next((n for n in (4, 2) if n * len(reductions) <= _SUMS_IN_FLIGHT), 1)

    def reductions(self, nodes: Sequence[Node], stored: Stored = ()) -> list[Value]:
        lanes, builder = self.lanes, self.builder
        tables = [on_stack(builder, lanes.floats, lanes.count) for _ in nodes]

        def entry(table: Value, lane: Value) -> Value:
            return builder.gep(table, [lane], source_etype=lanes.floats)

        roots = [*(node.args[0] for node in nodes), *(node for node, _ in stored)]
        with self._each_row(roots) as (one, lane):
            values = VectorEvaluator.reductions(one, nodes, stored)
            for table, value in zip(tables, values, strict=True):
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
