"""How large a function can get: rough bounds over an interval, and logarithms far out."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.node import (
    CONDITIONS,
    INF,
    ONE,
    ZERO,
    Node,
    const,
    flag,
    is_const,
    make,
    number,
    select,
)
from ogive.graph.pieces import Pieces, U, moves
from ogive.graph.walk import ordered

_RANGES = {
    **dict.fromkeys(["sigmoid", "ndtr", "bell", "scaled_tail"], (0, 1)),
    **dict.fromkeys(["tanh", "erf", "sin", "cos"], (-1, 1)),
    "atan": (-2, 2),
    "erfc": (0, 2),
}


class Interval(NamedTuple):
    """For a condition, whether it is sure to hold and whether it may."""

    low: Node
    high: Node

    @property
    def size(self) -> Node:
        return ops.maximum(-self.low, self.high)

    @property
    def may_vanish(self) -> Node:
        low = self.low
        floor = low.args[0] if low.op == "add" and low.is_never_negative else low
        return flag(False) if (floor > 0) is flag(True) else ~((low > 0) | (self.high < 0))


def intervals(pieces: Pieces, low: Node = -INF, high: Node = INF) -> dict[Node, Interval]:
    """Bounds on every node, for U from `low` to `high`. They are cheap, and not tight."""
    found: dict[Node, Interval] = {}
    for node in pieces.nodes:
        args = [found[child] for child in pieces.children(node)]
        if node is U:
            found[node] = Interval(low, high)
        elif node in pieces.switches:
            found[node] = Interval(*(number(end > 0) for end in args[0]))
        elif not args:
            found[node] = Interval(node, node)
        elif pieces.is_absolute_value(node):
            found[node] = _absolute(args[1])
        elif node.op == "mul" and node.args[0] is node.args[1]:
            found[node] = _product(*[_absolute(args[0])] * 2)
        else:
            found[node] = (_condition if node.op in CONDITIONS else _number)(node, *args)
    return found


def growing_exponentials(pieces: Pieces) -> list[Node]:
    """Those whose exponent changes along the line, unless they are sure to stay below 1."""
    bounds = intervals(pieces)
    powers = (node for node in pieces.nodes if node.op in ("exp", "expm1", "pow"))
    return [n for n in powers if moves(n.args[-1]) and (bounds[n].high <= 1) is not flag(True)]


def _condition(node: Node, *args: Interval) -> Interval:
    a, b = args[0], args[-1]
    match node.op:
        case "lt" | "le":
            return Interval(make(node.op, a.high, b.low), make(node.op, a.low, b.high))
        case "and" | "or":
            return Interval(make(node.op, a.low, b.low), make(node.op, a.high, b.high))
        case "not":
            return Interval(~a.high, ~a.low)
    return Interval(flag(False), flag(True))


def _number(node: Node, *args: Interval) -> Interval:
    a, b = args[0], args[-1]
    match node.op:
        case "add":
            return Interval(a.low + b.low, a.high + b.high)
        case "sub":
            return Interval(a.low - b.high, a.high - b.low)
        case "neg":
            return Interval(-a.high, -a.low)
        case "abs":
            return _absolute(a)
        case "mul" | "damp":
            return _product(a, b)
        case "div":
            low, high = _product(a, Interval(1 / b.high, 1 / b.low))
            return Interval(select(b.may_vanish, -INF, low), select(b.may_vanish, INF, high))
        case "select":
            ends = zip(args[1], b, (ops.minimum, ops.maximum), strict=True)
            return Interval(
                *(select(a.low, yes, select(a.high, both(yes, no), no)) for yes, no, both in ends)
            )
        case "exp" | "expm1":
            return Interval(ZERO if node.op == "exp" else -ONE, _exp(a.high))
        case "softplus":
            return Interval(ZERO, ops.maximum(a.high, 0) + 1)
        case "sqrt":
            return Interval(ops.sqrt(ops.maximum(a.low, 0)), ops.sqrt(a.high))
        case "log" | "log1p":  # ln t is between 1 − 1/t and t
            least = ops.maximum(a.low + (node.op == "log1p"), 0)
            return Interval(1 - 1 / least, a.high)
        case "pow":
            powers = [make("pow", base, power) for base in _absolute(a) for power in b]
            most = functools.reduce(ops.maximum, dict.fromkeys(powers))
            return Interval(select(a.low >= 0, 0, -most), most)
        case "series":
            coefficients, *ends = node.payload
            most = const(sum(abs(c) * max(map(abs, ends)) ** n for n, c in enumerate(coefficients)))
            return Interval(-most, most)
    return Interval(*map(number, _RANGES.get(node.op, (-INF, INF))))


def _exp(x: Node) -> Node:
    return INF if x is INF else ONE if (x <= 0) is flag(True) else ops.exp(x)


def _absolute(a: Interval) -> Interval:
    return Interval(abs(ops.maximum(ops.maximum(a.low, -a.high), 0)), a.size)


def _product(a: Interval, b: Interval) -> Interval:
    if a.low.is_never_negative and b.low.is_never_negative:
        return Interval(a.low * b.low, _times(a.high, b.high))
    corners = dict.fromkeys(_times(x, y) for x in a for y in b)
    return Interval(*(functools.reduce(pick, corners) for pick in (ops.minimum, ops.maximum)))


def _times(a: Node, b: Node) -> Node:
    """A product of ends, where 0 times an infinite end is 0."""
    a, b = (b, a) if a.op == "const" else (a, b)
    if b.op == "const" and math.isinf(b.payload):
        return select(a == 0, 0, a * b)
    return ZERO if is_const(b, 0) or is_const(a, 0) else a * b


def log_size(root: Node) -> Node:
    """About ln |root|, also where it overflows. A sum counts as its larger term."""

    def children(node: Node) -> tuple[Node, ...]:
        return node.args if moves(node) else ()

    sizes: dict[Node, Node] = {}
    for node in ordered([root], children=children):
        if node.op not in CONDITIONS:
            args = [sizes[arg] for arg in children(node) if arg.op not in CONDITIONS]
            sizes[node] = _log_size(node, *args) if args else ops.log(abs(node))
    return sizes[root]


def _log_size(node: Node, *args: Node) -> Node:
    a, b = args[0], args[-1]

    def unless_overflowed(value: Node, size: Node) -> Node:
        return select(value < INF, value, ops.exp(size))

    match node.op:
        case "add" | "sub":
            return ops.maximum(a, b)
        case "mul" | "damp":
            return select((a == -INF) | (b == -INF), -INF, a + b)
        case "div":
            return a - b
        case "select":
            return select(node.args[0], a, b)
        case "exp":
            return unless_overflowed(node.args[0], a)
        case "expm1":
            return ops.maximum(unless_overflowed(node.args[0], a), 0)
        case "pow":
            return ops.damp(a, unless_overflowed(node.args[1], b))
        case "sqrt":
            return a / 2
        case "log" | "log1p":
            return ops.log(abs(a))
    return ZERO if node.op in _RANGES else b
