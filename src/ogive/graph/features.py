"""Where a function can change so abruptly that samples of it would show nothing.

Samples of a sum or a product are as good as those of its parts. Only a curved operation can turn a
plain argument into a narrow peak, and it does so near one value of that argument. So it is enough
to watch arguments: each is a `Feature`.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.bounds import growing_exponentials, intervals
from ogive.graph.derivatives import derivative
from ogive.graph.node import INF, ONE, ZERO, Node, flag
from ogive.graph.pieces import Form, Pieces, U, moves
from ogive.graph.primitives import PRIMITIVES, Kind

_HIGH_DEGREE = 32
_MOST_CHANGE = 1.5


class Feature(NamedTuple):
    kind: Kind
    argument: Node
    form: Form
    used: Node  # the condition under which it matters
    may_vanish: Node
    is_astray: Node  # whether a switch is not on the side that the piece assumes
    is_corner: bool  # whether it is a switch at which the function does not jump

    @property
    def may_be_singular(self) -> bool:
        return self.kind in (Kind.POLE, Kind.ROOT) and self.may_vanish is not flag(False)

    @property
    def is_harmless(self) -> bool:
        """What only rises or only falls has no dip, and a piece ends where a root's meets 0."""
        is_plain = self.kind is Kind.POLE and not self.may_be_singular
        return self.form <= Form.MONOTONE and (is_plain or self.kind in (Kind.SWITCH, Kind.ROOT))

    def misses(self, gap: Node) -> list[Node]:
        """Conditions at a sample that is `gap` from its neighbours. The feature cannot hide between
        the samples if one of these holds at none of them.

        A root of the argument, or a dip toward one, makes it change by more than its size.
        """
        value, slope = self.argument, derivative(self.argument, U)
        room = _MOST_CHANGE * (ONE if self.kind is Kind.WAVE else abs(value))
        if self.kind is Kind.BEND:
            room = ONE if self.form is Form.AFFINE else room + 1
        misses = [(abs(slope) * gap > room) | self.is_astray]
        if self.kind in (Kind.SWITCH, Kind.POWER):  # a root does no harm where the slope has none
            misses.append(abs(derivative(slope, U)) * gap > _MOST_CHANGE * abs(slope))
        return misses


def features(pieces: Pieces) -> list[Feature]:
    """A `call` is not entered: one that is left in the pieces is promised to be smooth."""
    used: dict[tuple[Kind, Node], Node] = {}
    for node, kind, argument in _arguments(pieces):
        if moves(argument) and pieces.used[node] is not flag(False):
            used[kind, argument] = used.get((kind, argument), flag(False)) | pieces.used[node]
    more = Pieces(pieces.function, [*pieces.given.values()], [each for _, each in used])
    left, right = intervals(more, -INF, ZERO), intervals(more, ZERO, INF)
    astray = {
        distance: pieces.side_at(side, g) != side
        for side, g in pieces.switches.items()
        for distance in _distances(pieces, side)
    }
    jumping = pieces.sides_with_jumps(pieces.function)
    corners = {g for side, g in pieces.switches.items() if side not in jumping}
    return [
        Feature(
            kind,
            g,
            more.forms[g],
            condition,
            left[g].may_vanish | right[g].may_vanish,
            astray[g] if kind is Kind.SWITCH else flag(False),
            kind is Kind.SWITCH and g in corners,
        )
        for (kind, g), condition in used.items()
    ]


def may_diverge(pieces: Pieces) -> bool:
    """Whether a function has a pole, or an exponential that may outgrow the Gaussian."""
    return any(each.kind is Kind.POLE and each.may_be_singular for each in features(pieces)) or any(
        not pieces.is_affine(node.args[-1]) for node in growing_exponentials(pieces)
    )


def _distances(pieces: Pieces, side: Node) -> list[Node]:
    """What passes through 0 where a switch changes side."""
    switch = pieces.switches[side]
    return [switch - edge for edge in pieces.edges(side)] if side in pieces.steps else [switch]


def _arguments(pieces: Pieces) -> Iterator[tuple[Node, Kind, Node]]:
    degrees: dict[Node, int] = {}
    for node in pieces.nodes:
        degrees[node] = int(moves(node))
        if node in pieces.switches:
            yield from ((node, Kind.SWITCH, distance) for distance in _distances(pieces, node))
        if not moves(node) or not node.args:
            continue
        first, last = node.args[0], node.args[-1]
        if record := PRIMITIVES.get(node.op):
            edge = record.defined_from if record.kind in (Kind.POLE, Kind.ROOT) else 0
            yield node, record.kind, first - edge
        elif node.op == "div" and moves(last):
            yield node, Kind.POLE, last
        elif node.op == "pow":
            yield node, Kind.POLE if (last < 0) is flag(True) else Kind.ROOT, first
            if last.op != "const" or abs(last.payload) > _HIGH_DEGREE:
                yield node, Kind.BEND, ops.damp(ops.log(abs(first)), last)
        else:
            parts = [degrees[arg] for arg in node.args]
            degrees[node] = sum(parts) if node.op in ("mul", "damp") else max(parts)
            if degrees[node] > _HIGH_DEGREE:
                degrees[node] = 1
                yield node, Kind.POWER, node
