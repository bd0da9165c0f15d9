"""The general way: Gauss–Kronrod panels that march along z, and stop at each switch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.derivatives import derivative
from ogive.graph.features import Feature
from ogive.graph.node import INF, NAN, ZERO, Node, Operand, const, flag, select
from ogive.graph.pieces import Form, U, moves
from ogive.graph.primitives import Kind
from ogive.lowering.quadrature.integrals import Integrals, Integrand, Sides, any_of, sized
from ogive.lowering.quadrature.panels import Tables, tables
from ogive.lowering.quadrature.switches import Switches
from ogive.lowering.quadrature.tails import FAR

_FIRST_STEP = 3.2
_TAIL_STRETCH = 1.66  # with these, a mild function takes four panels
_MAX_RADIANS = 10  # of a sine, in one panel
_MAX_SWEEP = 16  # the change in an argument, in a panel that holds its bend
_MAX_STEPS = 2**16


class _State(NamedTuple):
    """Followed by the side of each switch, and then by each integral so far."""

    left: Node
    step: Node
    square: Node  # the mean square so far
    sliver: Node  # the width at which a panel is divided no more; it grows in a run of failures
    doubt: Node  # what slivers may have got wrong in the mean square


class _Panel(NamedTuple):
    """One attempt at a step."""

    integrals: Integrals
    left: Node
    width: Node
    sides: Sides

    def integral(self, node: Node) -> tuple[Node, Node]:
        """Kronrod's result, and how far Gauss's is from it."""
        (samples,) = self.integrals.at([node], self._z, self.sides)
        weights, weighted = self._tables, ops.normal_density(self._z) * samples
        # Between switches that coincide, a panel is empty and its sides may be impossible.
        value, even, odd = (
            ops.damp(ops.row_sum(each * weighted), self.width)
            for each in (weights.kronrod, weights.excess, weights.odd_excess)
        )
        return value, abs(even) + abs(odd)

    def may_hide(self, feature: Feature) -> Node:
        gaps = self.width * self._tables.gaps
        return self.integrals.may_hide(feature, [self._z], gaps, self.sides)

    @property
    def _tables(self) -> Tables:
        return tables(self.integrals.rule.fixed_panels or 1)

    @property
    def _z(self) -> Node:
        return self.left + self.width * self._tables.points


class March:
    def __init__(self, integrals: Integrals) -> None:
        self.integrals, self.switches = integrals, Switches(integrals)
        self.is_fixed = bool(integrals.rule.fixed_panels)
        self.start, self.end = (ops.maximum(integrals.rule.reach, t.end) for t in integrals.tails)

    def results(self, is_known: Node, known: Sequence[Node]) -> list[Node]:
        """The integrals. Where they are known already, the march takes no step."""
        integrals, first_step, limit = self.integrals, const(_FIRST_STEP), _MAX_STEPS
        if self.is_fixed:
            first_step, limit = INF, 1 + self.switches.likely_crossings()
        left = select(is_known, self.end, -self.start)
        start = [
            *_State(left, first_step, ZERO, integrals.resolution, ZERO),
            *self.switches.first_sides(left).values(),
            *(select(is_known, total, 0) for total in known),
        ]
        values = ops.loop("march", start, lambda z, *_: z < self.end, self._step, limit)
        state = _State(*values[: len(_State._fields)])
        complete = (state.left >= self.end) & ~any_of(each.is_heavy for each in integrals.tails)
        if not self.is_fixed:
            std = ops.sqrt(state.square)
            allowed = integrals.rule.doubt * sized(std)
            complete &= state.doubt <= allowed * (std + allowed)
        return [select(complete, total, NAN) for total in values[-len(known) :]]

    def _step(self, *values: Node) -> list[Operand]:
        integrals, rest = self.integrals, iter(values[len(_State._fields) :])
        state = _State(*values[: len(_State._fields)])
        sides, totals = dict(zip(integrals.pieces.switches, rest, strict=False)), list(rest)
        left, function = state.left, integrals.pieces.function
        stretch = select((left < -6) | (left > 3), _TAIL_STRETCH, 1)
        longest, wanted = self._longest_panel(left, sides), stretch * state.step
        if not self.is_fixed:
            wanted = ops.maximum(ops.minimum(longest, wanted), state.sliver)
        right, hit = self.switches.next_crossing(left, ops.minimum(left + wanted, self.end), sides)
        part = _Panel(integrals, left, right - left, sides)

        (_, mean_error), (added, square_error) = map(part.integral, (function, function * function))
        is_finite, density = ops.is_finite(added), ops.damp(1 / part.width, added)
        square = state.square + select(is_finite, added, 0)
        std = ops.sqrt(integrals.spread**2 + square)
        allowance = integrals.allowance(std)
        error = mean_error + square_error / (std + allowance)
        steep, singular, corner = self._hidden(part)
        steep |= flag(not self.is_fixed) & (longest < state.sliver)
        is_smooth = (error <= allowance) & ~steep & ~singular
        sound = is_smooth & ~corner
        is_sliver = flag(not self.is_fixed) & (part.width <= 1.5 * state.sliver)

        new_sides = self.switches.sides_after(right, hit, sides)
        jumps = self.switches.jumps(right, hit, sides, new_sides)
        new_totals, rough = [], flag(False)
        for each, total, (jump, unsure) in zip(integrals.integrands, totals, jumps, strict=True):
            gain, gain_error = _gain(part, each)
            gain = select(is_sliver & ~ops.is_finite(gain), 0, gain)
            allowed = integrals.allowance_with_slopes(each, std, abs(total) + abs(gain))
            allowed += 1e-13 * (density if each.power == 2 else ops.sqrt(density))  # rounding
            inexact = flag(False) if gain_error is ZERO else gain_error > allowed
            rough |= inexact
            lost = inexact & (is_sliver | self.is_fixed)
            lost |= (each.is_narrow | each.has_slopes) & steep & ~singular
            if each.has_slopes:
                lost |= (ops.maximum(-left, right) >= FAR) & (abs(gain) > allowed)
            if unsure is not ZERO:
                lost |= unsure > allowed + 1e-6 * (abs(jump) + sized(std) ** each.power)
            new_totals.append(select(lost, NAN, total + gain + jump))
        accept = sound if self.is_fixed else (sound & ~rough) | is_sliver

        # A sliver counts as it is. If it has no finite value, the panels after it speak for it.
        forced, resolution = is_sliver & ~sound, integrals.resolution
        # A missed corner costs only the square of the width.
        at_stake = select(is_smooth, part.width, 1) * part.width * ops.normal_density(left)
        too_wide = forced & (at_stake > integrals.rule.doubt)
        follows = (
            (state.sliver > resolution)
            & (resolution <= part.width)
            & (part.width < 8 * state.sliver)
        )
        doubt = select(forced, 16 * square_error, select(follows, density * resolution, 0))
        # The error goes with a high power of the width, so aim at a quarter of the allowance.
        room = ops.sqrt(ops.sqrt(ops.sqrt(ops.sqrt(allowance / (4 * error)))))
        fitting = part.width / stretch * select(room > 0.25, ops.minimum(room, 2), 0.25)
        shorter = part.width / stretch * select(error <= allowance, 0.5, 0.7)
        after = _State(
            select(too_wide, NAN, right),
            ops.maximum(fitting, state.step),
            square,
            select(forced, 2 * state.sliver, ops.maximum(state.sliver / 2, resolution)),
            state.doubt + select(is_finite, doubt, 0),
        )
        again = [*state._replace(step=ops.minimum(fitting, shorter)), *sides.values(), *totals]
        pairs = zip([*after, *new_sides.values(), *new_totals], again, strict=True)
        return [select(accept, new, old) for new, old in pairs]

    def _is_foreseen(self, feature: Feature) -> bool:
        """An affine argument bounds a panel beforehand. Any other is judged by its samples."""
        is_affine = feature.form is Form.AFFINE and not self.is_fixed
        return is_affine and feature.kind in (Kind.BEND, Kind.WAVE)

    def _longest_panel(self, left: Node, sides: Sides) -> Node:
        integrals, longest = self.integrals, INF
        for each in integrals.features:
            if each.kind is Kind.WAVE or self._is_foreseen(each):
                used = flag(True) if moves(each.used) else each.used
                slope = derivative(each.argument, U) * integrals.measure.scale
                value, rate, used = integrals.at([each.argument, slope, used], left, sides)
                # Panels shrink toward a bend and grow away from it.
                sweep = ops.maximum(select(value * rate < 0, 7 / 8, 3) * abs(value), _MAX_SWEEP)
                # Over many waves, both rules can agree by chance.
                length = (_MAX_RADIANS if each.kind is Kind.WAVE else sweep) / abs(rate)
                longest = select(used & (length < longest), length, longest)
        return longest

    def _hidden(self, part: _Panel) -> tuple[Node, Node, Node]:
        """What may hide in the panel: a steep feature; a singularity or a jump; a corner."""
        steep = singular = corner = flag(False)
        for each in self.integrals.features:
            hidden = flag(False) if self._is_foreseen(each) else part.may_hide(each)
            is_singular = (each.may_vanish & each.may_be_singular) | (each.kind is Kind.SWITCH)
            if each.is_corner:
                corner |= hidden
            else:
                steep, singular = steep | (hidden & ~is_singular), singular | (hidden & is_singular)
        return steep, singular, corner


def _gain(part: _Panel, integrand: Integrand) -> tuple[Node, Node]:
    """A panel's share of an integral, and its error where that of the function does not show it."""
    value, error = part.integral(integrand.usual)
    usual = value, error if integrand.has_slopes else ZERO
    value, error = (
        ops.rarely(integrand.is_narrow, *pair)
        for pair in zip(part.integral(integrand.careful), usual, strict=True)
    )
    return value, error
