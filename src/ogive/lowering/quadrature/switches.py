"""Where a march meets the next switch, and what happens there."""

from __future__ import annotations

from collections.abc import Iterator

from ogive.graph import ops
from ogive.graph.node import INF, ZERO, Node, Operand, const, make, select
from ogive.graph.pieces import Form, fill, line, moves
from ogive.graph.primitives import PRIMITIVES, Kind
from ogive.graph.walk import rewrite
from ogive.lowering.quadrature.integrals import Integrals, Sides, any_of
from ogive.lowering.quadrature.panels import ROW_LENGTH


class Switches:
    def __init__(self, integrals: Integrals) -> None:
        self.integrals, self.pieces = integrals, integrals.pieces
        self.switches = integrals.pieces.switches

    def first_sides(self, z: Node) -> dict[Node, Node]:
        sides: dict[Node, Node] = {}
        for each in self.switches:
            sides[each] = self._side_at(each, z, sides)
        return sides

    def likely_crossings(self) -> int:
        """How many a fixed number of steps allows for."""

        def count(switch: Node) -> int:
            is_nested = any(each.free <= switch.free for each in self.switches)
            return (2 if is_nested else 1) if self.pieces.is_affine(switch) else 4

        return sum(map(count, self.switches.values()))

    def next_crossing(self, left: Node, right: Node, sides: Sides) -> tuple[Node, Node]:
        """Where the panel ends, and the index of the switch that changes side there, or −1."""
        hit, curved = const(-1), {}
        for j, (each, switch) in enumerate(self.switches.items()):
            if not self.pieces.is_affine(switch):
                curved[j] = self.pieces.side_at(each, switch) != each
                continue
            (offset, rate), (low, high) = (
                self._line(switch, sides),
                fill(self.pieces.edges(each), sides),
            )
            crossing = select(rate == 0, INF, (select(rate > 0, high, low) - offset) / rate)
            hit = select(crossing <= right, j, hit)
            right = ops.maximum(left, ops.minimum(crossing, right))
        if not curved:
            return right, hit
        crossing = self._search(any_of(curved.values()), left, right, sides)
        tests = self.integrals.at(list(curved.values()), crossing, sides)
        hit = select(crossing < INF, -1, hit)
        for j, test in reversed(list(zip(curved, tests, strict=True))):
            hit = select((crossing < INF) & test, j, hit)
        return ops.minimum(crossing, right), hit

    def sides_after(self, z: Node, hit: Node, sides: Sides) -> dict[Node, Node]:
        """One switch changes side, and with it may those that are built on it."""
        new: dict[Node, Node] = {}
        for j, (each, switch) in enumerate(self.switches.items()):
            jumped = any_of(new[k] != sides[k] for k in new if k.free <= switch.free)
            found = self._side_at(each, z + self.integrals.resolution, new)
            new[each] = select(
                hit == j, self._next_side(each, z, sides), select(jumped, found, sides[each])
            )
        return new

    def jumps(self, z: Node, hit: Node, before: Sides, after: Sides) -> Iterator[tuple[Node, Node]]:
        """What the terms add to each integral at a switch, and how uncertain that is."""
        integrals, terms = self.integrals, []
        for each in integrals.expectations:
            terms.append(ZERO)
            for j, term in enumerate(each.terms):
                terms[-1] = terms[-1] if term is ZERO else select(hit == j, term, terms[-1])
        terms = rewrite(terms, _mirrored)

        def across(gap: Operand) -> list[Node]:
            ends = integrals.at(terms, z + gap, after), integrals.at(terms, z - gap, before)
            density = ops.normal_density(z)
            return [ZERO if a is ZERO else (a - b) * density for a, b in zip(*ends, strict=True)]

        # On a singular point or a multiple root a term is 0/0, so it is taken beside it, twice.
        is_delicate = any(
            each.form > Form.AFFINE if each.kind is Kind.SWITCH else each.may_be_singular
            for each in integrals.features
        )
        gaps = (integrals.resolution, 4 * integrals.resolution) if is_delicate else (0, 0)
        for near, far in zip(*map(across, gaps), strict=True):
            unsure = ZERO if near is far else abs(far - near)
            yield ops.rarely(hit >= 0, near, 0), ops.rarely(hit >= 0, unsure, 0)

    def _search(self, has_crossed: Node, left: Node, right: Node, sides: Sides) -> Node:
        """The first place where a condition holds, by a scan and bisection; or inf."""

        def crossed(z: Node) -> Node:
            return self.integrals.at([has_crossed], z, sides)[0]

        def halve(low: Node, high: Node) -> list[Node]:
            middle = (low + high) / 2
            return [select(crossed(middle), low, middle), select(crossed(middle), middle, high)]

        def is_open(low: Node, high: Node) -> Node:
            return (high < INF) & (high - low > self.integrals.resolution / 16)

        scan = left + (right - left) * ops.table(n / ROW_LENGTH for n in range(1, ROW_LENGTH + 1))
        beyond = ops.row_min(select(crossed(scan), ops.minimum(scan, right), INF))
        before = ops.maximum(beyond - 1.01 * (right - left) / ROW_LENGTH, left)
        return ops.loop("bisect", [before, beyond], is_open, halve, limit=56)[1]

    def _line(self, switch: Node, sides: Sides) -> tuple[Node, Node]:
        """An affine switch's value at z = 0, and its slope in z."""
        measure = self.integrals.measure
        offset, rate = fill(line(switch, measure.bias), sides)
        return offset, rate * measure.scale

    def _side_at(self, side: Node, z: Node, sides: Sides) -> Node:
        switch = self.switches[side]
        if not self.pieces.is_affine(switch):
            return self.pieces.side_at(side, self.integrals.at([switch], z, sides)[0])
        offset, rate = self._line(switch, sides)  # U itself may be too coarse to tell
        return self.pieces.side_at(side, offset + rate * z)

    def _next_side(self, side: Node, z: Node, sides: Sides) -> Node:
        """That of a switch which changes at z."""
        switch = self.switches[side]
        if side not in self.pieces.steps:
            return 1 - sides[side]
        if not self.pieces.is_affine(switch):
            return self._side_at(side, z, sides)
        return sides[side] + select(self._line(switch, sides)[1] > 0, 1, -1)


def _mirrored(node: Node) -> Node:
    """Switches that coincide change one at a time, so a piece may be asked for a value just past
    its end. A root or a logarithm then gives that of the mirror image."""
    starts_at_zero = node.op in PRIMITIVES and PRIMITIVES[node.op].defined_from == 0
    if not (starts_at_zero or node.op == "pow") or not moves(node.args[0]):
        return node
    base, *rest = node.args
    is_whole = any_of(make("round", power) == power for power in rest)
    return make(node.op, select(is_whole, base, abs(base)), *rest)
