"""The points of a quadrature's panel, and their weights."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from ogive.graph import ops
from ogive.graph.node import Node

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


class Tables(NamedTuple):
    """For the interval [0, 1]."""

    points: Node
    kronrod: Node
    excess: Node  # the Kronrod weights less the Gauss weights
    odd_excess: Node  # like those, but odd, so that the two are not both 0 by chance
    gaps: Node  # from each point to the further of its neighbours


@functools.cache
def tables(parts: int) -> Tables:
    """The rule, repeated on this many equal parts."""
    mirrored = [(-point, *weights) for point, *weights in _HALF_RULE[:-1]]
    points, kronrod, gauss = np.array([*mirrored, *reversed(_HALF_RULE)]).T

    def repeated(values: np.ndarray) -> Node:
        return ops.table((values / (2 * parts)).tolist() * parts)

    steps = np.diff(points)
    return Tables(
        ops.table((n + (1 + p) / 2) / parts for n in range(parts) for p in points.tolist()),
        repeated(kronrod),
        repeated(kronrod - gauss),
        repeated((kronrod - gauss) * points / 2),
        repeated(np.maximum([0, *steps], [*steps, 0])),
    )
