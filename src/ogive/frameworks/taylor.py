"""Derivatives that a value's own operations do not give, written out as a Taylor series.

The value and its derivatives are detached. Added to the value are the terms of its series in the
steps δ = x − detach(x), which are 0, but give a framework's autodiff our first two derivatives.
Whatever they cannot give is NaN.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from itertools import combinations

from ogive.graph import ops
from ogive.graph.derivatives import derivative
from ogive.graph.node import NAN, ZERO, Node, flag, make, select, var
from ogive.graph.walk import ordered, substitute

_HUGE = 1e38  # a float32 whose ninth power overflows in float64 too


def detach(node: Node) -> Node:
    """Unlike `stop`, which only our own rules read, this reaches the framework."""
    return make("detach", node) if node.free else node


def finite(node: Node) -> Node:
    return select(ops.is_finite(node), node, 0)


def step(node: Node) -> Node:
    """0, with slope 1 where `node` is finite."""
    return finite(node) - detach(finite(node))


def nan_slope(where: Node, x: Node) -> Node:
    """0, with a slope in x that is NaN `where`, and else 0."""
    product = x * select(where, NAN, 0)
    return select(product == 0, product, 0)


def series(function: Node, point: Sequence[Node], moving: Sequence[int]) -> Node:
    """`function` of its variables at `point`, of which those at `moving` have derivatives."""

    def at_point(graph: Node) -> Node:
        return detach(substitute(graph, point))

    slopes = {i: derivative(function, var(i)) for i in moving}
    value = result = at_point(function)
    unknown = dict.fromkeys(moving, flag(False))  # where a derivative cannot be carried

    def usable(coefficient: Node, *wrts: int, excused: Node | None = None) -> Node:
        for i in wrts:
            is_lost = ~ops.is_finite(coefficient) | (~ops.is_finite(point[i]) & (coefficient != 0))
            unknown[i] |= is_lost if excused is None else is_lost & ~excused
        return finite(coefficient)

    curved = []
    for i, graph in slopes.items():
        if _is_zero(graph):
            continue
        slope, move = at_point(graph), step(point[i])
        # An infinite step is harmless where the value is that same infinity.
        passes = ~ops.is_finite(point[i]) & (slope * point[i] == value)
        result += usable(slope, i, excused=passes) * select(passes, point[i], move)
        if not _is_zero(curvature := derivative(graph, var(i))):
            result += usable(at_point(curvature), i) * move * move / 2
            curved.append(i)
    for i, j in combinations(moving, 2):
        one_way, other_way = derivative(slopes[i], var(j)), derivative(slopes[j], var(i))
        if _is_zero(one_way) and _is_zero(other_way):
            continue
        mixed = usable(at_point(one_way), i, j)
        result += step(point[i]) * mixed * step(point[j])
        if one_way is not other_way and _has_surrogate(function):
            result += _unless_equal(mixed, at_point(other_way), step(point[i]), step(point[j]))
        curved += [i, j]
    if curved:  # the third derivative of 0 · δ^2.5 is NaN
        result += ZERO * sum((step(point[i]) for i in dict.fromkeys(curved)), ZERO) ** 2.5
    return sum((nan_slope(unknown[i], point[i]) for i in moving if unknown[i].free), result)


def _unless_equal(a: Node, b: Node, first: Node, second: Node) -> Node:
    """0, with a mixed derivative in two steps that is NaN where a and b differ.

    Surrogates can make the order of two derivatives matter, which in no graph it does.
    """
    factor = select(abs(a - b) > 1e-4 * (abs(a) + abs(b)) + 1e-12, _HUGE, 0)
    first, second = (functools.reduce(Node.__mul__, [factor] * 5, each) for each in (first, second))
    return first * (second * factor) - (first * factor) * second


def _has_surrogate(function: Node) -> bool:
    calls = (node.payload for node in ordered([function]) if node.op == "call")
    return any(not call.smooth and any(p is not None for p in call.partials) for call in calls)


def _is_zero(node: Node) -> bool:
    def branches(node: Node) -> tuple[Node, ...]:
        return node.args[1:] if node.op in ("select", "passing_nan") else ()

    return all(branches(each) or each is ZERO for each in ordered([node], children=branches))
