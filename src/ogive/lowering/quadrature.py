"""Expectations as loops: adaptive Gauss–Kronrod panels that march along z and stop at each kink.

The loop is a graph like any other, so one algorithm runs in every target.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ogive.graph import ops
from ogive.graph.derivatives import Z, derivative
from ogive.graph.kinks import is_affine, line
from ogive.graph.node import INF, NAN, Node, Operand, const, hole, is_const, number, select
from ogive.graph.walk import ordered, rewrite

# The 21-point Kronrod extension of the 10-point Gauss rule on [−1, 1], from the right end to the
# middle: each point, its Kronrod weight and its Gauss weight.
_HALF_RULE = (
    (0.9956571630258081, 0.011694638867371874, 0.0),
    (0.9739065285171717, 0.032558162307964725, 0.06667134430868814),
    (0.9301574913557082, 0.054755896574351995, 0.0),
    (0.8650633666889845, 0.07503967481091996, 0.1494513491505806),
    (0.7808177265864169, 0.0931254545836976, 0.0),
    (0.6794095682990244, 0.10938715880229764, 0.21908636251598204),
    (0.5627571346686047, 0.12349197626206584, 0.0),
    (0.4333953941292472, 0.13470921731147334, 0.26926671930999635),
    (0.2943928627014602, 0.14277593857706009, 0.0),
    (0.14887433898163122, 0.14773910490133849, 0.29552422471475287),
    (0.0, 0.1494455540029169, 0.0),
)

ROW_LENGTH = 21  # of every table in a kernel
_FIRST_STEP = 3.2
_TAIL_STRETCH = 1.66  # with these, a mild function takes four panels
_MAX_RADIANS = 10  # of a sine, in one panel
_MAX_STEPS = 2**16
_SMALLEST_PANEL = 1e-13
_FAR_REACH = 34  # for functions that grow exponentially; φ is 10⁻²⁵¹ there


@dataclass(frozen=True)
class Rule:
    """How finely to integrate."""

    reach: float  # z runs from −reach to reach, unless the function has weight beyond
    tolerance: float  # on the Gauss rule's error, relative to the std; Kronrod's is far smaller
    fixed_panels: int = 0  # if set, this many between kinks, and no step depends on the data


ADAPTIVE = {32: Rule(8.5, 1e-5), 64: Rule(12, 1e-12)}
FIXED = {32: Rule(8.5, 1e-4, fixed_panels=64), 64: Rule(12, 1e-8, fixed_panels=160)}


def expand_expectations(roots: Sequence[Node], rule: Rule) -> list[Node]:
    """The graphs with one loop for all the expectations that share a measure."""
    groups: dict[Node, list[Node]] = {}
    for node in ordered(roots):
        if node.op == "expect":
            groups.setdefault(node.args[0], []).append(node)
    if not groups:
        return list(roots)
    first = next(iter(groups.values()))  # later ones may be built on these
    values = _March(first, rule).results()
    return expand_expectations(rewrite(roots, replace=dict(zip(first, values, strict=True))), rule)


class _March:
    """The state is (z, step, mean square so far, side of each switch…, each integral so far…)."""

    def __init__(self, expectations: Sequence[Node], rule: Rule) -> None:
        self.rule = rule
        self.integrands = [node.args[1:] for node in expectations]
        self.side_holes = [hole(name) for name in expectations[0].payload.holes[1:]]
        self.function, self.centre, self.centred, *rest = expectations[0].args[0].args
        self.switches, bends = rest[: len(self.side_holes)], rest[len(self.side_holes) :]
        self.bends = [] if rule.fixed_panels else list(zip(bends[::2], bends[1::2], strict=True))
        angles = {n.args[0]: 0 for n in ordered([self.function]) if n.op in ("sin", "cos")}
        self.frequencies = [] if rule.fixed_panels else [derivative(a, Z) for a in angles]
        self.spread = (abs(self._deviation(-1)) + abs(self._deviation(1))) / 2
        light = self._weight_at(const(rule.reach)) <= self._allowance(self.spread) ** 2
        self.end = select(light, rule.reach, _FAR_REACH)

    def results(self) -> list[Node]:
        sides = [number(self._first_side(switch)) for switch in self.switches]
        first_step = INF if self.rule.fixed_panels else const(_FIRST_STEP)
        start: list[Operand] = [-self.end, first_step, 0, *sides, *[0] * len(self.integrands)]
        limit = _MAX_STEPS
        if self.rule.fixed_panels:
            limit = 1 + sum(1 if is_affine(switch, Z) else 4 for switch in self.switches)
        z, _, square, *rest = ops.loop(
            "march", start, lambda z, *_: z < self.end, self._step, limit
        )
        negligible = self.rule.tolerance * square + self._allowance(self.spread) ** 2
        complete = (z >= self.end) & (self._weight_at(self.end) <= negligible)
        return [select(complete, total, NAN) for total in rest[len(sides) :]]

    def _weight_at(self, reach: Node) -> Node:
        """The variance's integrand at ±reach, which bounds what lies beyond."""
        return (self._deviation(-reach) ** 2 + self._deviation(reach) ** 2) * ops.normal_density(
            reach
        )

    def _deviation(self, z: Operand) -> Node:
        return _at(self.function, z) - self.centre

    def _allowance(self, std: Node) -> Node:
        """The error that a panel may add to the mean."""
        return self.rule.tolerance * ops.maximum(std, 1e-3) + 1e-16 * abs(self.centre)

    def _step(self, left: Node, step: Node, square: Node, *rest: Node) -> list[Operand]:
        sides, totals = rest[: len(self.switches)], rest[len(self.switches) :]
        stretch = select((left < -6) | (left > 3), _TAIL_STRETCH, 1)
        right, hit = self._panel_end(left, stretch * step, sides)
        width = right - left
        points, kronrod, excess = _tables(self.rule.fixed_panels or 1)
        z = left + width * points
        density = ops.normal_density(z)

        def on_side(node: Node, z: Node) -> Node:
            return rewrite(
                [node], replace={Z: z, **dict(zip(self.side_holes, sides, strict=True))}
            )[0]

        def integral(weights: Node, node: Node) -> Node:
            # Between kinks that coincide, a panel is empty and its sides may be impossible.
            return ops.damp(ops.row_sum(weights * density * on_side(node, z)), width)

        squared = self.centred * self.centred
        added = integral(kronrod, squared)
        std = ops.sqrt(self.spread * self.spread + square + added)
        allowance = self._allowance(std)
        error = abs(integral(excess, self.centred)) + abs(integral(excess, squared)) / (
            std + allowance
        )
        accept = error <= allowance
        failed = ~ops.is_finite(error) | (~accept & (width < _SMALLEST_PANEL))

        def advanced(total: Node, integrand: Node, *at_kinks: Node) -> Node:
            gain = integral(kronrod, integrand)
            for j, term in enumerate(at_kinks):
                if not is_const(term, 0):
                    gain += select(hit == j, on_side(term, right) * ops.normal_density(right), 0)
            return select(accept, total + gain, total)

        # The error goes with a high power of the width, so aim at a quarter of the allowance.
        room = ops.sqrt(ops.sqrt(ops.sqrt(ops.sqrt(allowance / (4 * error)))))
        fitting = width / stretch * ops.clip(room, 0.25, 2)
        return [
            select(failed, NAN, select(accept, right, left)),
            select(accept, ops.maximum(fitting, step), ops.minimum(fitting, 0.7 * width / stretch)),
            select(accept, square + added, square),
            *(select(accept & (hit == j), 1 - side, side) for j, side in enumerate(sides)),
            *(
                advanced(total, *parts)
                for total, parts in zip(totals, self.integrands, strict=True)
            ),
        ]

    def _panel_end(self, left: Node, step: Node, sides: Sequence[Node]) -> tuple[Node, Node]:
        """Where the panel ends, and the index of the switch that flips there, or −1."""
        right = ops.minimum(left + step, self.end)
        for place, width in self.bends:  # panels shrink toward a bend and grow away from it
            ahead, near = place - left, 4 * ops.maximum(width, _SMALLEST_PANEL)
            approach = place - ops.maximum(ahead / 8, near)
            bound = select(ahead > 2 * near, approach, left + ops.maximum(-3 * ahead, 4 * near))
            right = ops.minimum(bound, right)
        for frequency in self.frequencies:  # over many waves, both rules can agree by chance
            right = ops.minimum(left + _MAX_RADIANS / abs(_at(frequency, left)), right)
        hit = const(-1)
        # Last first: a polynomial's turning points come after it, and must shorten its search.
        for j, (switch, side) in reversed(list(enumerate(zip(self.switches, sides, strict=True)))):
            crossing = _crossing(switch, side > 0, left, right)
            hit = select(crossing <= right, j, hit)
            right = ops.maximum(left, ops.minimum(crossing, right))
        return right, hit

    def _first_side(self, switch: Node) -> Node:
        if not is_affine(switch, Z):
            return _at(switch, -self.end) > 0
        offset, rate = line(switch, Z)
        passed = -offset / rate < -self.end
        return ((rate == 0) & (offset > 0)) | ((rate > 0) & passed) | ((rate < 0) & ~passed)


def _at(node: Node, z: Operand) -> Node:
    return rewrite([node], replace={Z: number(z)})[0]


def _crossing(switch: Node, positive: Node, left: Node, right: Node) -> Node:
    """The next place where `switch` leaves its side, or inf if that is not by `right`."""
    if is_affine(switch, Z):
        offset, rate = line(switch, Z)
        return select((positive & (rate < 0)) | (~positive & (rate > 0)), -offset / rate, INF)

    def crossed(z: Node) -> Node:
        return number(_at(switch, z) > 0) != number(positive)

    def halve(low: Node, high: Node) -> list[Node]:
        middle = (low + high) / 2
        return [select(crossed(middle), low, middle), select(crossed(middle), middle, high)]

    scan = left + (right - left) * ops.table(n / ROW_LENGTH for n in range(1, ROW_LENGTH + 1))
    beyond = ops.row_min(select(crossed(scan), ops.minimum(scan, right), INF))
    return ops.loop("bisect", [left, beyond], lambda _, high: high < INF, halve, limit=56)[1]


@functools.cache
def _tables(panels: int) -> tuple[Node, Node, Node]:
    """Points in [0, 1], their Kronrod weights, and those less the Gauss weights."""
    mirrored = [(-point, *weights) for point, *weights in _HALF_RULE[:-1]]
    points, kronrod, gauss = zip(*mirrored, *reversed(_HALF_RULE), strict=True)
    return (
        ops.table((n + (1 + p) / 2) / panels for n in range(panels) for p in points),
        ops.table([k / (2 * panels) for k in kronrod] * panels),
        ops.table([(k - g) / (2 * panels) for k, g in zip(kronrod, gauss, strict=True)] * panels),
    )
