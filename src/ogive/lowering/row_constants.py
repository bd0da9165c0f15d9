"""Reductions of what is the same all along a row, which need no pass over it."""

from __future__ import annotations

from ogive.graph.node import REDUCTIONS, Node, make, var
from ogive.graph.ops import POSITION
from ogive.graph.rows import as_total
from ogive.graph.walk import rewrite
from ogive.memo import recent

LENGTH = make("length")  # of the row


@recent
def without_passes(roots: tuple[Node, ...], per_row: frozenset[int]) -> tuple[Node, ...]:
    """`roots` in terms of `LENGTH`, given the variables that have one value for each row."""
    constant = {var(index) for index in per_row}

    def is_one_constant(terms: Node) -> bool:
        is_choice = terms.op == "select" and terms.args[1] not in varying
        return is_choice and terms is as_total(terms.args[1])

    def rule(node: Node) -> Node:
        if node.op == "row_max" and node.args[0] is POSITION:
            node = LENGTH - 1
        elif node.op == "row_sum" and is_one_constant(node.args[0]):
            node = node.args[0].args[1]
        elif node.op in REDUCTIONS and node.args[0] not in varying:
            node = node.args[0] * LENGTH if node.op == "row_sum" else node.args[0]
        elif node.op in ("var", "position"):
            varying.update({node} - constant)
        elif node.op not in REDUCTIONS and not varying.isdisjoint(node.args):
            varying.add(node)
        return node

    varying: set[Node] = set()
    return tuple(rewrite(roots, rule))
