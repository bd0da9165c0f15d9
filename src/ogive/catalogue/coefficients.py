"""Functions with lists of coefficients. In an array of them, their own axis comes first."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import zip_longest

from ogive import math
from ogive.formulas import Real, activation
from ogive.graph.node import TraceError, flag, number
from ogive.graph.ops import damp, rarely


@activation(learned=["a", "b"])
def apl(x: Real, a: Real = (0.0, 0.0), b: Real = (-1.0, 1.0)) -> Real:
    """max(0, x) + Σⱼ aⱼ max(0, bⱼ − x). Each hinge has slope 0 at its corner.

    The defaults make it ReLU, with two hinges to learn.

    Agostinelli et al. 2015, Learning Activation Functions to Improve Deep Neural Networks.
    """
    if len(a) != len(b):
        raise TraceError(f"a has {len(a)} coefficients and b has {len(b)}. Give one b for each a")
    hinges = (math.where(x < at, damp(at - x, slope), 0) for slope, at in zip(a, b, strict=True))
    far_left = damp(-x, sum(a)) + sum(slope * at for slope, at in zip(a, b, strict=True))
    return rarely(x < -1e30, far_left, math.max(x, 0) + sum(hinges))


def _horner(x: Real, coefficients: Sequence[Real]) -> Real:
    result = coefficients[-1] if coefficients else 0
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def _leading_factor(x: Real, coefficients: Sequence[Real]) -> tuple[Real, list[Real]]:
    """The polynomial over x^degree, and for each power from 1 up whether the degree reaches it."""
    reached = [flag(False)]
    for coefficient in reversed(coefficients[1:]):
        reached.insert(0, reached[0] | (number(coefficient) != 0))
    terms = list(zip(coefficients[1:], reached, strict=False))
    below, above = coefficients[0], 0
    for coefficient, counts in terms:
        below = math.where(counts, below * (1 / x) + coefficient, below)
    for coefficient, counts in reversed(terms):  # these are 0, but have derivatives
        above = math.where(counts, above, damp(x, above + coefficient))
    return below + above, reached[:-1]


def _rational_far_out(x: Real, p: Sequence[Real], q: Sequence[Real]) -> Real:
    """The same function in powers of 1/x, where those of x would overflow or cancel."""
    (top, in_top), (bottom, in_bottom) = _leading_factor(x, p or (0,)), _leading_factor(x, (0, *q))
    sign, small = math.where(x < 0, -1, 1), abs(1 / x)
    one = 1
    for counts in in_bottom:
        one = math.where(counts, one * small, one)
    result = top / (one + abs(bottom))
    for up, down in zip_longest(in_top, in_bottom, fillvalue=flag(False)):
        result = math.where(
            up,
            math.where(down, result * sign, damp(x, result)),
            math.where(down, result * small, result),
        )
    return result


@activation(learned=["p", "q"])
def rational(
    x: Real,
    p: Real = (0.038, 0.9067, 3.1605, 3.8293, 1.7871, 0.2894),
    q: Real = (3.97, 1.9547, 2.9701, 0.0661),
) -> Real:
    """(p₀ + p₁x + …) / (1 + |q₁x + q₂x² + …|). Where the sum in |·| is 0, so is its slope.

    The defaults are a least-squares fit to leaky_relu on [−3, 3].

    Molina et al. 2020, Padé Activation Units.
    """
    near = _horner(x, p) / (1 + abs(x * _horner(x, q)))
    return rarely(abs(x) > 8, _rational_far_out(x, p, q), near)
