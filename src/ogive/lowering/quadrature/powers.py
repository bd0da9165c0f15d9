"""An integrand as a polynomial in Z, as the derivatives in a bias and a scale are.

On a fixed grid the powers of Z then join the weights, and all those derivatives share a few sums.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

from ogive.graph.expectation import Z
from ogive.graph.node import ONE, ZERO, Node
from ogive.graph.pieces import moves
from ogive.graph.walk import ordered

type Term = tuple[Node, int]  # what has to be sampled, and the power of Z beside it


def by_powers(integrand: Node, function: Node) -> dict[Term, Node]:
    """The factor of each term, which is the same at all points. `function` is kept whole."""

    def varies(node: Node) -> bool:
        return moves(node) or Z.free <= node.free

    def parts(node: Node) -> Sequence[Node]:
        is_open = node.op in ("add", "sub", "neg", "mul") and node is not function
        return node.args if is_open and varies(node) else ()

    found: dict[Node, dict[Term, Node]] = {Z: {(ONE, 1): ONE}}
    for node in ordered([integrand], skip=found, children=parts):
        args = [list(found[each].items()) for each in parts(node)]
        if not args:
            found[node] = {(node, 0): ONE} if varies(node) else {(ONE, 0): node}
        elif node.op == "mul":
            pairs = itertools.product(*args)
            found[node] = _collected(((f * g, m + n), a * b) for ((f, m), a), ((g, n), b) in pairs)
        else:
            last = args.pop()
            last = last if node.op == "add" else [(term, -factor) for term, factor in last]
            found[node] = _collected(itertools.chain(*args, last))
    return found[integrand]


def _collected(terms: Iterable[tuple[Term, Node]]) -> dict[Term, Node]:
    total: dict[Term, Node] = {}
    for term, factor in terms:
        total[term] = total.get(term, ZERO) + factor
    return total
