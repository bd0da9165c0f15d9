"""Where a formula changes branch, and where it is undefined."""

from __future__ import annotations

import math

from ogive.graph.calls import inline_calls
from ogive.graph.expectation import value_alone
from ogive.graph.node import NAN, ONE, ZERO, Node, flag, make
from ogive.graph.pieces import Pieces, fill, line, moves
from ogive.graph.primitives import PRIMITIVES
from ogive.graph.walk import ordered

_MAX_CASES = 1024


def linear_kinks(root: Node) -> list[Node]:
    """The values of U at which a comparison that is linear in U changes, in any branch."""
    pieces = Pieces.split(value_alone(root))
    cases = dict.fromkeys(g for side, g in pieces.switches.items() if side not in pieces.steps)
    pending, kinks = list(cases), []
    while pending:
        switch = pending.pop()
        inner = next((each for each in pieces.switches if each.free <= switch.free), None)
        if inner in pieces.steps:
            continue
        if moves(switch) and inner is not None:
            both = (fill([switch], {inner: value})[0] for value in (ZERO, ONE))
            new = [case for case in dict.fromkeys(both) if case not in cases]
            cases.update(dict.fromkeys(new))
            pending += new
        elif moves(switch) and Pieces(switch, []).is_affine(switch):
            offset, rate = line(switch)
            kinks.append(0 - offset / rate)
        if len(cases) > _MAX_CASES:
            raise ValueError(
                f"the formula's nested comparisons make more than {_MAX_CASES} cases, which is "
                "the limit for listing its kinks. Nest fewer of them."
            )
    return kinks


def undefined(root: Node) -> Node:
    """The condition under which the branch taken leaves a function's domain. Overflow is not."""
    (root,) = inline_calls([root])
    bad: dict[Node, Node] = {}
    for node in ordered([root], children=lambda n: () if n.op == "expect" else n.args):
        if node.op == "select":
            test, yes, no = node.args
            bad[node] = (test & bad[yes]) | (~test & bad[no])
            continue
        bad[node] = flag(node is NAN)
        for arg in () if node.op == "expect" else node.args:
            bad[node] |= bad[arg]
        if node.op in PRIMITIVES and not node.args[0].is_never_negative:
            least = PRIMITIVES[node.op].defined_from
            bad[node] |= flag(least > -math.inf) & (node.args[0] < least)
        elif node.op == "pow":
            base, exponent = node.args
            bad[node] |= (base < 0) & (make("round", exponent) != exponent)
    return bad[root]
