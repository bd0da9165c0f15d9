"""Exponentials that only count where their argument is at most 0, as on the left of `elu`.

They cannot overflow, which spares an expansion several steps.
"""

from __future__ import annotations

from collections.abc import Sequence

from ogive.graph.node import REDUCTIONS, ZERO, Node, make
from ogive.graph.walk import ordered, rewrite_into

_EXPONENTIALS = ("exp", "expm1")
_MOST_ARGUMENTS = 8  # each takes a walk through the graphs


def marked(roots: Sequence[Node]) -> list[Node]:
    """The graphs, in which each such exponential has the payload (True,)."""
    exponentials = [node for node in ordered(roots) if node.op in _EXPONENTIALS]
    new: dict[Node, Node] = {}
    for x in [*dict.fromkeys(node.args[0] for node in exponentials)][:_MOST_ARGUMENTS]:
        own = [node for node in exponentials if node.args[0] is x]
        if _used_where_positive(roots, x).isdisjoint(own):
            (argument,) = rewrite_into(new, [x], _same)
            new |= {node: make(node.op, argument, payload=(True,)) for node in own}
    return rewrite_into(new, roots, _same)


def _used_where_positive(roots: Sequence[Node], x: Node) -> set[Node]:
    taken = {ZERO < x: 1, ZERO <= x: 1, x < ZERO: 2, x <= ZERO: 2}  # noqa: SIM300

    def used(node: Node) -> Sequence[Node]:
        if node.op == "select" and node.args[0] in taken:
            return node.args[0], node.args[taken[node.args[0]]]
        return node.args

    # What goes along a row counts whatever the sign of one entry.
    along = [node for node in ordered(roots) if node.op in REDUCTIONS or node.op == "top"]
    return set(ordered([*roots, *along], children=used))


def _same(node: Node) -> Node:
    return node
