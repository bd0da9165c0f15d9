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
    is_never_positive,
    make,
    select,
)
from ogive.graph.pieces import Pieces, U, moves
from ogive.graph.primitives import PRIMITIVES, Growth
from ogive.graph.walk import ordered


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
            found[node] = Interval(*(pieces.side_at(node, end) for end in args[0]))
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
    powers = (
        node for node in pieces.nodes if node.op == "pow" or _growth(node) is Growth.EXPONENTIAL
    )
    return [
        node
        for node in powers
        if pieces.varies(node.args[-1])
        and (bounds[node].high <= 1) is not flag(True)
        and (node.op == "pow" or not is_never_positive(node.args[0]))
    ]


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
        case "pow":
            powers = [make("pow", base, power) for base in _absolute(a) for power in b]
            most = functools.reduce(ops.maximum, dict.fromkeys(powers))
            return Interval(select(a.low >= 0, 0, -most), most)
        case "series":
            coefficients, *ends = node.payload
            most = const(sum(abs(c) * max(map(abs, ends)) ** n for n, c in enumerate(coefficients)))
            return Interval(-most, most)
    return _primitive(node.op, a) if node.op in PRIMITIVES else Interval(-INF, INF)


def _primitive(op: str, a: Interval) -> Interval:
    record = PRIMITIVES[op]
    least, most = map(const, record.values)
    match record.growth:
        case Growth.EXPONENTIAL:
            most = _exp(a.high)
        case Growth.LINEAR:
            least, most = least if least is ZERO else a.low - 1, ops.maximum(a.high, least) + 1
        case Growth.SQUARE_ROOT:
            least, most = ops.sqrt(ops.maximum(a.low, 0)), ops.sqrt(a.high)
        case Growth.LOGARITHMIC:  # ln t is between 1 − 1/t and t
            least, most = 1 - 1 / ops.maximum(a.low - record.defined_from, 0), a.high
    return Interval(least, most)


def _growth(node: Node) -> Growth | None:
    return PRIMITIVES[node.op].growth if node.op in PRIMITIVES else None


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
        case "pow":
            return ops.damp(a, unless_overflowed(node.args[1], b))
    match _growth(node):
        case Growth.EXPONENTIAL:
            floor = ops.log(abs(const(PRIMITIVES[node.op].values[0])))
            return ops.maximum(unless_overflowed(node.args[0], a), floor)
        case Growth.SQUARE_ROOT:
            return a / 2
        case Growth.LOGARITHMIC:
            return ops.log(abs(a))
    return ZERO if _growth(node) is Growth.BOUNDED else b
