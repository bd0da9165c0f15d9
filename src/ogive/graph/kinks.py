"""Where a graph changes branch, where it bends, and where it is undefined."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from ogive.graph import ops
from ogive.graph.calls import inline_calls
from ogive.graph.derivatives import derivative
from ogive.graph.node import NAN, ZERO, Node, flag, is_rare, make, select
from ogive.graph.walk import frontier, ordered, rewrite

MAX_KINKS = 64
_CURVED = frozenset(
    {"exp", "expm1", "log", "log1p", "sqrt", "tanh", "atan", "erf", "erfc", "ndtr"}
    | {"sigmoid", "softplus", "bell", "div", "pow"}
)


def without_guards(roots: Sequence[Node]) -> list[Node]:
    """The graphs without their branches for NaN and overflow, which make no kinks."""
    return rewrite(roots, lambda n: n.args[-1] if n.op == "strict" or is_rare(n) else n)


def split_at_kinks(root: Node, wrt: Node, side: Callable[[int], Node]) -> tuple[Node, list[Node]]:
    """`root` in terms of conditions `side(j)`, and smooth switches with side(j) = switch j > 0."""
    switches: dict[Node, int] = {}
    sides: set[Node] = set()
    moving = set(wrt.free)  # a node varies along the line if it depends on one of these

    @functools.cache
    def positive(switch: Node) -> Node:
        if not moving & switch.free:
            return switch > 0
        # A comparison of something that has branches is one comparison for each branch.
        inner = next((node for node in ordered([switch]) if node in sides), None)
        if inner is not None:
            yes, no = (rewrite([switch], replace={inner: flag(s)})[0] for s in (True, False))
            return (inner & positive(yes)) | (~inner & positive(no))
        test = side(switches.setdefault(switch, len(switches)))
        if len(switches) > MAX_KINKS:
            raise ValueError(
                f"the formula may change branch in more than {MAX_KINKS} places, which is the "
                "limit for kinks and moments. Use fewer comparisons."
            )
        sides.add(test)
        moving.update(test.free)
        return test

    def rule(node: Node) -> Node:
        if node.op not in ("lt", "le", "abs") or not moving & node.free:
            return node
        a, b = node.args[0], node.args[-1]
        if node.op == "abs":
            return select(positive(a), a, -a)
        return positive(b - a) if node.op == "lt" else ~positive(a - b)

    return rewrite(without_guards(inline_calls([root], keep_smooth=True)), rule)[0], list(switches)


def line(node: Node, wrt: Node) -> tuple[Node, Node]:
    """The value at 0 and the slope of an affine function of `wrt`."""
    return rewrite([node], replace={wrt: ZERO})[0], derivative(node, wrt)


def is_affine(node: Node, wrt: Node) -> bool:
    def moves(each: Node) -> bool:
        return wrt.free <= each.free

    def linear(each: Node) -> bool:
        if each.op in ("mul", "damp"):
            return not all(map(moves, each.args))
        if each.op == "div":
            return not moves(each.args[1])
        return each is wrt or each.op in ("add", "sub", "neg")

    return moves(node) and all(map(linear, filter(moves, ordered([node]))))


def turning_switches(switch: Node, wrt: Node) -> list[Node]:
    """A polynomial's derivatives, down to the affine one. Between two of its roots, however close
    they are, lies a root of the next, so a search that stops at these passes over none."""
    moving = [node for node in ordered([switch]) if wrt.free <= node.free and node is not wrt]
    polynomial = all(
        node.op in ("add", "sub", "neg", "mul", "damp")
        or (node.op == "div" and not wrt.free <= node.args[1].free)
        for node in moving
    )
    if not moving or not polynomial or is_affine(switch, wrt):
        return []
    slope = derivative(switch, wrt)
    return [slope, *turning_switches(slope, wrt)]


def bends(root: Node, wrt: Node) -> dict[Node, Node]:
    """Places and widths of features that may be too narrow for a quadrature to come across.

    A curved function changes character where an affine part of its argument is 0, over the
    distance in which the argument changes by about 1.
    """
    widths: dict[Node, Node] = {}
    for argument in dict.fromkeys(n.args[-1] for n in ordered([root]) if n.op in _CURVED):
        first = derivative(argument, wrt)
        second = derivative(first, wrt)
        for part in frontier([argument], lambda node: is_affine(node, wrt)):
            offset, rate = line(part.args[0] if part.op == "neg" else part, wrt)
            place, width = -offset / rate, 1 / abs(rate)
            beside = {wrt: place + 1e-9 * width}  # not on a corner, where slopes are 0
            slope, curvature = rewrite([first, second], replace=beside)
            width = ops.minimum(1 / (abs(slope) + ops.sqrt(abs(curvature))), width)
            widths[place] = ops.minimum(width, widths.get(place, width))
    return widths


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
        if node.op in ("sqrt", "log", "log1p") and not node.args[0].is_never_negative:
            bad[node] |= node.args[0] < (-1 if node.op == "log1p" else 0)
        elif node.op == "pow":
            base, exponent = node.args
            bad[node] |= (base < 0) & (make("round", exponent) != exponent)
    return bad[root]
