"""Gaussian expectations as nodes, so that they are differentiated and compiled like the rest.

With U = bias + scale · Z, an `expect` node has the arguments (measure, integrand, terms…) and is

    ∫ integrand φ(Z) dZ  +  Σⱼ Σ_{Z where switch j changes side} (termⱼ after − termⱼ before) φ(Z).

The terms start as 0, and derivatives fill them. The `measure` node has the arguments (bias, scale,
centre, function − centre in pieces, switches…). docs/mathematics.md derives the rules.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.calls import inline_calls
from ogive.graph.derivatives import derivative, push_forward, times, total
from ogive.graph.features import Feature, features
from ogive.graph.node import ONE, ZERO, Node, flag, hole, is_const, is_second_form, make, select
from ogive.graph.pieces import Pieces, U, fill, moves, side
from ogive.graph.walk import ordered, rewrite
from ogive.memo import recent

Z = hole("z")
# Near −1, 0 and 1. A formula is often 0/0 at a round number.
TYPICAL_POINTS = (-0.9871, 0.0113, 1.0097)

Seeds = Mapping[Node, Node | None]


class Integral(NamedTuple):
    """The payload of an `expect` node. Its size is that of the function's std to this `power`."""

    holes: tuple[str, ...]
    power: int | None = None  # None in a pickle of format 1

    def tangent(self, node: Node, seeds: Seeds) -> Node | None:
        return Expectation.of(node).tangent(seeds)


@dataclass(frozen=True, eq=False)
class Measure:
    bias: Node
    scale: Node  # never negative
    centre: Node
    pieces: Pieces

    @property
    def node(self) -> Node:
        parts = self.pieces.function, *self.pieces.given.values()
        return make("measure", self.bias, self.scale, self.centre, *parts)

    @functools.cached_property
    def features(self) -> list[Feature]:
        return features(self.pieces)

    @functools.cached_property
    def switch_slopes(self) -> list[Node]:
        return [_sum(slope) for slope in self.slopes([*self.pieces.switches.values()])]

    @property
    def is_narrow(self) -> Node:
        """Whether dividing by the scale would magnify the function's rounding too much."""
        return self.scale < 1e-3 * (abs(self.bias) + 1)

    def slopes(self, nodes: Sequence[Node]) -> list[Node | None]:
        """Derivatives in Z."""
        return push_forward(nodes, {U: self.scale, Z: ONE}, through_rows=False)


@recent  # each of many parameters asks the same about it
def _measure(node: Node) -> Measure:
    bias, scale, centre, function, *switches = node.args
    return Measure(bias, scale, centre, Pieces(function, switches))


class Expectation(NamedTuple):
    measure: Measure
    power: int
    integrand: Node
    terms: Sequence[Node]

    @classmethod
    def of(cls, node: Node) -> Expectation:
        if node.payload.power is None:
            return _from_format_1(node)
        measure, integrand, *terms = node.args
        return cls(_measure(measure), node.payload.power, integrand, terms)

    @property
    def node(self) -> Node:
        holes = tuple(each.payload for each in (U, Z, *self.measure.pieces.switches))
        parts = self.measure.node, self.integrand, *self.terms
        return make("expect", *parts, payload=Integral(holes, self.power))

    def tangent(self, seeds: Seeds) -> Node | None:
        """The bias and the scale move the density under a function that stays as it is, so nothing
        about the function can spoil their derivatives. Only a narrow density takes it along."""
        measure, own = self.measure, self.node
        seeds = {wrt: seed for wrt, seed in seeds.items() if wrt.free <= own.free}
        if not seeds:
            return None
        bias, scale = push_forward([measure.bias, measure.scale], seeds, through_rows=False)
        shift = total([bias, times(scale, Z)])
        if shift is None:
            parts = self._moved(seeds)
        else:
            narrow, inverse = measure.is_narrow, 1 / measure.scale
            along = self._where(narrow, True)._moved({**seeds, U: shift})
            under = self._where(narrow, False)._moved(
                {**seeds, Z: -(shift * inverse)}, stretch=times(scale, -inverse)
            )
            parts = [ops.rarely(narrow, *pair) for pair in zip(along, under, strict=True)]
        if all(is_const(part, 0) for part in parts):
            return None
        return self._replace(integrand=parts[0], terms=parts[1:]).node

    def _where(self, test: Node, holds: bool) -> Expectation:
        integrand, *terms = rewrite([self.integrand, *self.terms], replace={test: flag(holds)})
        return self._replace(integrand=integrand, terms=terms)

    def _moved(self, seeds: Seeds, stretch: Node | None = None) -> list[Node]:
        """Leibniz's rule: the new integrand, then the new terms. dZ grows at the rate `stretch`."""
        h, switches = self.integrand, list(self.measure.pieces.switches.values())
        slopes = self.measure.slopes
        change, *rest = push_forward([h, *switches, *self.terms], seeds, through_rows=False)
        density = times(seeds.get(Z), -Z)
        flow, jumping = _flow(self.measure, seeds), self.measure.pieces.sides_with_jumps(h)

        def carried(node: Node, speed: Node | None) -> Node | None:
            """The change in node · φ, over φ, for a point that moves along Z."""
            if speed is None or is_const(node, 0):
                return None
            return times(speed, _sum(slopes([node])[0], -(Z * node)))

        spreading = None if flow is None else slopes([flow])[0]
        parts = [_sum(change, times(total([density, stretch, spreading]), h), carried(h, flow))]
        for j, (rate, term) in enumerate(zip(self.measure.switch_slopes, self.terms, strict=True)):
            speed = times(rest[j], -1 / rate)
            is_continuous = flow is None and side(j) not in jumping
            jump = None if is_continuous else times(total([flow, times(speed, -ONE)]), h)
            own = None if is_const(term, 0) else times(density, term)
            parts.append(_sum(jump, rest[len(switches) + j], own, carried(term, speed)))
        return parts


def _sum(*terms: Node | None) -> Node:
    result = total(terms)
    return ZERO if result is None else result


def _flow(measure: Measure, seeds: Seeds) -> Node | None:
    """A velocity along Z that, at each singular point, is the velocity of that point.

    Seen from points that move so, an infinite slope or a hidden jump stands still.
    """
    singular = [each for each in measure.features if each.may_be_singular]
    arguments = [each.argument for each in singular]
    changes = push_forward(arguments, seeds, through_rows=False)
    pulls, weights, needed = [], [], flag(False)
    for each, change, slope in zip(singular, changes, measure.slopes(arguments), strict=True):
        counts, nearness = each.used & (each.argument != 0), _sum(slope) / each.argument
        weights.append(select(counts, nearness * nearness, 0))
        if change is not None:
            pulls.append(select(counts, change / each.argument * nearness, 0))
            needed |= each.may_vanish
    return ops.rarely(needed, -_sum(*pulls) / _sum(ONE, *weights), 0) if pulls else None


def mean_and_variance(f: Callable[[Node], Node], bias: Node, scale: Node) -> tuple[Node, Node]:
    """The mean and variance of f(scale · z + bias)."""
    value, scale = value_alone(f(U)), select(scale < 0, -scale, scale)
    if any(node.op == "precise" and moves(node) for node in ordered([value])):
        raise ValueError(
            "the formula has no moments here, because it takes moments of something that depends "
            "on x. Give the inner moments parameters only."
        )
    low, middle, high = (fill([value], {U: bias + scale * z})[0] for z in TYPICAL_POINTS)
    # About a typical value, here a median, the variance is no difference of large numbers.
    centre = ops.stop_gradient(ops.clip(middle, ops.minimum(low, high), ops.maximum(low, high)))
    pieces = Pieces.split(value - centre)
    measure, centred = Measure(bias, scale, centre, pieces), pieces.function
    first, second = (
        Expectation(measure, power, centred**power, [ZERO] * len(pieces.switches)).node
        for power in (1, 2)
    )
    return centre + first, second - first * first


def value_alone(root: Node) -> Node:
    """The graph without its surrogates, and without its branches for NaN and overflow in U."""

    def rule(node: Node) -> Node:
        if node.op == "stop" or (
            moves(node) and (node.op == "passing_nan" or is_second_form(node))
        ):
            return node.args[-1]
        return ZERO if node.op == "derivative_only" else node

    (root,) = inline_calls([root], keep_smooth=True)
    inner = [node for node in ordered([root]) if node.op == "expect"]
    kept = [*inner, *(Expectation.of(node).measure.centre for node in inner)]
    return rewrite([root], rule, {node: node for node in kept})[0]


def _from_format_1(node: Node) -> Expectation:
    """There the bias and the scale were part of the function, the measure was (function, centre,
    function − centre in pieces, switches…, more), and a term counted once at its switch."""
    measure, *parts = node.args
    count = len(parts) - 1
    centre, centred, *rest = fill([*measure.args[1 : 3 + count], *parts], {Z: U})
    switches, integrand, terms = rest[:count], rest[count], rest[count + 1 :]
    for j, switch in enumerate(switches):
        if not is_const(terms[j], 0):
            terms[j] = select(side(j) > 0, select(derivative(switch, U) < 0, -1, 1) * terms[j], 0)
    return Expectation(Measure(ZERO, ONE, centre, Pieces(centred, switches)), 1, integrand, terms)
