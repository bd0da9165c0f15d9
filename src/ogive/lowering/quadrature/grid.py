"""The short way for a smooth function at a moderate scale: the trapezoidal rule on a fixed grid.

Its error falls exponentially with the number of points, and the density at them is a constant.
"""

from __future__ import annotations

import functools

import numpy as np

from ogive.graph import ops
from ogive.graph.node import ZERO, Node, flag, select
from ogive.lowering.quadrature.integrals import Integrals, any_of
from ogive.lowering.quadrature.panels import ROW_LENGTH
from ogive.lowering.quadrature.tails import NEAR

_SPACING = 2 * NEAR / ROW_LENGTH
_FREQUENCY = 0.85 * 2 * np.pi / _SPACING  # a little under the highest that a round can see
# Each round adds two rows of points, at these shares of the spacing.
_OFFSETS = ((0.25, 0.75), (0.0, 0.5))


def on_grid(integrals: Integrals) -> tuple[Node, list[Node]]:
    """Whether the grid is enough, and the integrals if it is."""
    integrands = integrals.integrands
    if not integrals.rule.tries_grid or integrals.pieces.switches:
        return flag(False), [ZERO] * len(integrands)
    may_do = ~integrals.measure.is_narrow
    may_do &= ~any_of(each.is_heavy | ~(each.end <= NEAR) for each in integrals.tails)

    def running(rounds: Node, settled: Node, *_: Node) -> Node:
        return may_do & (settled == 0)

    start = [ZERO] * (4 + len(integrands))
    step = functools.partial(_round, integrals)
    _, settled, _, _, *totals = ops.loop("grid", start, running, step, len(_OFFSETS))
    return settled > 0, totals


def _round(integrals: Integrals, rounds: Node, _: Node, *before: Node) -> list[Node]:
    """The state is (rounds, settled, mean, mean square, each integral…)."""
    is_first, function = rounds == 0, integrals.pieces.function
    nodes = [function, function * function, *(each.usual for each in integrals.integrands)]
    rows = []
    for first, second in zip(*_OFFSETS, strict=True):
        pairs = zip(_tables(first), _tables(second), strict=True)
        rows.append([select(is_first, *pair) for pair in pairs])
    samples = [integrals.at(nodes, z) for z, *_ in rows]
    halves = [[ops.row_sum(row[1] * v) for v in vs] for row, vs in zip(rows, samples, strict=True)]

    totals, errors = [], []
    for old, a, b in zip(before, *halves, strict=True):
        new = (a + b) / 2
        totals.append(select(is_first, new, (old + new) / 2))
        errors.append(abs(select(is_first, a - b, old - new)) / 2)
    std = ops.sqrt(totals[1])
    # The error of the finer grid is about the square of this estimate.
    allowance = 10 * integrals.allowance(std)
    wrong = ~(errors[0] + errors[1] / (std + allowance) <= allowance)
    # That estimate is one phase of a wave, and can be 0 by chance. A slower wave's size cannot.
    waves = [
        sum(abs(ops.row_sum(rows[0][k] * a + rows[1][k] * b)) / 2 for k in (2, 3))
        for a, b in zip(samples[0][:2], samples[1][:2], strict=True)
    ]
    wrong |= ~(waves[0] + waves[1] / (std + allowance) <= select(is_first, 10, 60) * allowance)
    for each, total, error in zip(integrals.integrands, totals[2:], errors[2:], strict=True):
        if each.has_slopes:
            wrong |= ~(error <= 10 * integrals.allowance_with_slopes(each, std, abs(total)))
    gap = 1.5 * select(is_first, _SPACING / 2, _SPACING / 4)  # with a margin
    points = [z for z, *_ in rows]
    wrong |= any_of(integrals.may_hide(each, points, gap) for each in integrals.features)
    return [rounds + 1, select(wrong, 0, 1), *totals]


@functools.cache
def _tables(offset: float) -> list[Node]:
    """A row of points, their weights, and those times the two phases of a wave."""
    z = _SPACING * (np.arange(ROW_LENGTH) + offset) - NEAR
    weights = _SPACING * ops.NORMAL_PEAK * np.exp(-z * z / 2)
    rows = z, weights, weights * np.cos(_FREQUENCY * z), weights * np.sin(_FREQUENCY * z)
    return [ops.table(row.tolist()) for row in rows]
