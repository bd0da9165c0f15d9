"""How far out a quadrature has to go, and whether what lies beyond is negligible."""

from __future__ import annotations

import math
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.bounds import growing_exponentials, intervals, log_size
from ogive.graph.expectation import Measure
from ogive.graph.node import Node, Operand, flag, select
from ogive.graph.pieces import U, fill
from ogive.lowering.quadrature.panels import ROW_LENGTH

NEAR = 7  # no quadrature stops sooner
FAR = 34  # φ is 10⁻²⁵¹ there, so only what grows exponentially has weight beyond
_HORIZON = 1e9
_HUGE = 1e100
_PROBE_RATIO = 1.17


class Tail(NamedTuple):
    end: Node  # as a distance from the middle, in units of the scale
    is_heavy: Node  # whether the function has weight beyond


def tail(measure: Measure, direction: int, negligible: Node) -> Tail:
    """One side's end, from which on bounds show that the variance gains nothing."""
    pieces = measure.pieces

    def place(z: Operand) -> Node:
        return measure.bias + direction * measure.scale * z

    def largest(far: float) -> Node:
        ends = [place(NEAR), place(far)][::direction]
        return intervals(pieces, *ends)[pieces.function].size

    # From NEAR on, the weight beyond z is less than exp(−z²/2) / 16.
    excess = largest(FAR) ** 2 / (16 * negligible)
    end = ops.rarely(~(excess <= math.exp(NEAR**2 / 2)), ops.sqrt(2 * ops.log(excess)), NEAR)
    if not growing_exponentials(pieces):
        return Tail(ops.minimum(end, FAR), flag(False))

    # Go only as far as the square fits a float, and judge the rest by logarithms.
    near = [NEAR * _PROBE_RATIO**n for n in range(ROW_LENGTH - 4)]
    z = ops.table([*near, 500, 1e4, 1e6, _HORIZON])
    (value,) = fill([pieces.whole], {U: place(z * _PROBE_RATIO)})
    last = ops.row_min(select(ops.is_finite(value * value), FAR, ops.minimum(z, FAR)))
    probe = ops.maximum(z, last)
    (size,) = fill([log_size(pieces.whole)], {U: place(probe)})
    heavy = ops.row_max(~(2 * size - probe * probe / 2 <= ops.log(negligible)))
    unsure = ~(largest(_HORIZON) < _HUGE)
    return Tail(ops.minimum(end, ops.rarely(unsure, last, FAR)), ops.rarely(unsure, heavy, 0) > 0)
