"""The integrals over one measure, and the errors that they may have."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.expectation import TYPICAL_POINTS, Expectation, Z
from ogive.graph.features import Feature
from ogive.graph.node import ZERO, Node, Operand, flag, is_rare, number, select
from ogive.graph.pieces import U, fill
from ogive.graph.walk import ordered
from ogive.lowering.quadrature.tails import FAR, NEAR, Tail, tail

_NEAR_WEIGHT = 1e-10  # of what lies beyond NEAR, with room for growth
_SMALL_STD = 1e-3  # below it the tolerance is absolute

Sides = Mapping[Node, Node]


@dataclass(frozen=True)
class Rule:
    """How finely to integrate."""

    reach: float  # z runs from −reach to reach, or further if the function may have weight there
    tolerance: float  # on a coarser rule's error, relative to the std; the result's is far smaller
    doubt: float = 0  # the same for all that slivers may get wrong
    tries_grid: bool = False
    fixed_panels: int = 0  # if set, this many between switches, and no step depends on the data


class Integrand(NamedTuple):
    """`careful` where `is_narrow` holds, else `usual`."""

    is_narrow: Node
    careful: Node
    usual: Node
    has_slopes: bool  # whether `usual` has the function's, and so needs its own error estimate
    power: int


class Integrals:
    def __init__(self, expectations: Sequence[Expectation], rule: Rule) -> None:
        self.rule, self.expectations = rule, expectations
        self.measure = measure = expectations[0].measure
        self.pieces = measure.pieces
        self.features = measure.features
        self.integrands = [self._integrand(each) for each in expectations]
        low, _, high = (self.at([self.pieces.whole], z)[0] for z in TYPICAL_POINTS)
        self.spread = (abs(low) + abs(high)) / 2
        negligible = self.allowance(self.spread) * (self.spread + self.allowance(self.spread))
        self.tails = [self._tail(direction, negligible) for direction in (-1, 1)]
        # Some hundreds of roundings of U, as a distance along z.
        self.resolution = 2.0**-47 * (8 + ops.minimum(abs(measure.bias) / measure.scale, 2.0**40))

    def at(self, nodes: Sequence[Node], z: Operand, sides: Sides | None = None) -> list[Node]:
        u = self.measure.bias + self.measure.scale * z
        return fill(nodes, {U: u, Z: number(z), **(sides or {})})

    def may_hide(
        self, feature: Feature, rows: Sequence[Node], gap: Operand, sides: Sides | None = None
    ) -> Node:
        """Whether a feature may lie between these rows of points, which are `gap` apart."""
        result = flag(not feature.is_harmless)
        for miss in () if feature.is_harmless else feature.misses(self.measure.scale * gap):
            missed = any_of(self.at([feature.used & miss], z, sides)[0] for z in rows)
            result &= ops.row_max(missed) > 0
        return result

    def allowance(self, std: Node) -> Node:
        """The error that one estimate may show in the mean."""
        return self.rule.tolerance * sized(std) + 1e-16 * abs(self.measure.centre)

    def allowance_with_slopes(self, integrand: Integrand, std: Node, size: Node) -> Node:
        """The same for a derivative of about this size. It is looser, so that a gradient seldom
        moves the points at which the value is computed."""
        own = 10 * self.allowance(std) * sized(std) ** (integrand.power - 1)
        return own + self.rule.tolerance / 10 * size

    def _tail(self, direction: int, negligible: Node) -> Tail:
        """The function's, unless a derivative has weight further out than it does."""
        own = tail(self.measure, direction, negligible)
        slopes = [each for each in self.integrands if each.has_slopes]
        values = self.at(self.pieces.joined([each.usual for each in slopes]), direction * NEAR)
        is_heavy = any_of(
            abs(value) * _NEAR_WEIGHT > self.allowance_with_slopes(each, self.spread, ZERO)
            for each, value in zip(slopes, values, strict=True)
        )
        return own._replace(end=select(is_heavy, FAR, own.end))

    def _integrand(self, expectation: Expectation) -> Integrand:
        whole = expectation.integrand
        is_split = is_rare(whole) and not self.pieces.varies(whole.args[0])
        test, careful, usual = whole.args if is_split else (flag(False), ZERO, whole)
        has_slopes = U in set(ordered([usual], skip={self.pieces.function}))
        return Integrand(test, careful, usual, has_slopes, expectation.power)


def sized(std: Node) -> Node:
    return ops.maximum(std, _SMALL_STD)


def any_of(conditions: Iterable[Node]) -> Node:
    return functools.reduce(Node.__or__, conditions, flag(False))
