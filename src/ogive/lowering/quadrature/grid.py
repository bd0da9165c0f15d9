"""The short way for a smooth function at a moderate scale: the trapezoidal rule on a fixed grid.

Its error falls exponentially with the number of points, and the density at them is a constant.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ogive.graph import ops
from ogive.graph.node import ONE, ZERO, Node, flag, select
from ogive.lowering.quadrature.integrals import Integrals, any_of
from ogive.lowering.quadrature.panels import ROW_LENGTH
from ogive.lowering.quadrature.powers import by_powers
from ogive.lowering.quadrature.tails import NEAR

_SPACING = 2 * NEAR / ROW_LENGTH
_FREQUENCY = 0.85 * 2 * np.pi / _SPACING  # a little under the highest that a round can see
# A round samples a row of points and its mirror image. The second fills the gaps of the first.
_FIRST_ROW = _SPACING * (np.arange(ROW_LENGTH) + 0.25) - NEAR
_SECOND_ROW = _SPACING / 2 * np.arange(ROW_LENGTH)


def on_grid(integrals: Integrals) -> tuple[Node, list[Node]]:
    """Whether the grid is enough, and the integrals if it is."""
    if not integrals.rule.tries_grid or integrals.pieces.switches:
        return flag(False), [ZERO] * len(integrals.integrands)
    may_do = ~integrals.measure.is_narrow
    may_do &= ~any_of(each.is_heavy | ~(each.end <= NEAR) for each in integrals.tails)
    first = _Round(integrals, _FIRST_ROW)
    # A loop of one step, which every target can skip. Only what reads its state stays inside it.
    wrong, *totals = ops.loop(
        "grid",
        first.results(),
        lambda wrong, *_: may_do & (wrong > 0),
        lambda one, *_: _Round(integrals, _SECOND_ROW, first, one).results(),
        limit=1,
    )
    return may_do & (wrong == 0), totals


class _Round(NamedTuple):
    integrals: Integrals
    z: np.ndarray
    before: _Round | None = None
    one: Node = ONE  # a factor of the points

    def results(self) -> list[Node]:
        """1 if the points so far are not enough, and else 0; then each integral."""
        integrals, function = self.integrals, self.integrals.pieces.function
        square = function * function
        std = ops.sqrt(self._total(square))
        # The error of the finer grid is about the square of its estimate.
        allowance = 10 * integrals.allowance(std)
        wrong = ~(self._error(function) + self._error(square) / (std + allowance) <= allowance)
        # That estimate is one phase of a wave, and can be 0 by chance. A slower wave's size cannot.
        waves = self._wave(function) + self._wave(square) / (std + allowance)
        wrong |= ~(waves <= (60 if self.before else 10) * allowance)
        gap = 1.5 * _SPACING / (4 if self.before else 2)  # with a margin
        wrong |= any_of(integrals.may_hide(each, self._points, gap) for each in integrals.features)
        totals = []
        for each in integrals.integrands:
            if each.has_slopes:
                total = self._total(each.usual)
                allowed = 10 * integrals.allowance_with_slopes(each, std, abs(total))
                wrong |= ~(self._error(each.usual) <= allowed)
            else:
                terms = by_powers(each.usual, function).items()
                total = sum((factor * self._total(*term) for term, factor in terms), ZERO)
            totals.append(total)
        return [select(wrong, 1, 0), *totals]

    def _total(self, node: Node, power: int = 0) -> Node:
        """The integral of node · zᵖᵒʷᵉʳ, from all points so far."""
        own = self._sum(node, self.z**power, is_odd=power % 2 == 1)
        return (self.before._total(node, power) + own) / 2 if self.before else own

    def _error(self, node: Node) -> Node:
        """How far the integral from half of those points is from that."""
        if self.before:
            return abs(self._total(node) - self.before._total(node))
        return abs(self._sum(node, 1, is_odd=True))

    def _wave(self, node: Node) -> Node:
        cosine = self._sum(node, np.cos(_FREQUENCY * self.z), is_odd=False)
        return abs(cosine) + abs(self._sum(node, np.sin(_FREQUENCY * self.z), is_odd=True))

    def _sum(self, node: Node, factors: np.ndarray | float, *, is_odd: bool) -> Node:
        """The rule on this round's points, for the node times factors that are even or odd in z."""
        shares = np.where(self.z == 0, 0.25, 0.5)  # the middle is its own mirror image
        weights = shares * _SPACING * ops.NORMAL_PEAK * np.exp(-self.z * self.z / 2) * factors
        a, b = (self.integrals.at([node], z)[0] for z in self._points)
        return ops.row_sum(ops.table(weights.tolist()) * (a - b if is_odd else a + b))

    @property
    def _points(self) -> Sequence[Node]:
        return [self.one * ops.table(z.tolist()) for z in (self.z, -self.z)]
