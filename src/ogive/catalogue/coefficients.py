"""Functions with lists of coefficients. In an array of them, their own axis comes first."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat, zip_longest

from ogive import math
from ogive.formulas import Real, activation
from ogive.graph.derivatives import derivative
from ogive.graph.node import TraceError, flag, number
from ogive.graph.ops import damp, derivative_only, horner, rarely, stop_gradient

_FAR = 5  # beyond it, the plain quotient's derivative can cancel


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


@activation(learned=["a"], shared=["a"])
def poly_relu(x: Real, a: Real = (0.0, 1 / 3, 1 / 3, 1 / 3)) -> Real:
    """Σᵢ aᵢ max(0, x)ⁱ for i = 0, 1, …. The slope at 0 is 0.

    Zhuo et al. 2024, Polynomial Composition Activations.
    """
    positive, total = math.max(x, 0), 0
    for coefficient in reversed(a):
        total = math.product_or_zero(positive, total) + coefficient
    return total


def _dominant_power(y: Real, q: Sequence[Real]) -> list[Real]:
    """For each j from 1 up, whether j ≤ k, where the largest term of 1 + Σ |qⱼ| yʲ has power k."""
    largest, records = 1, []
    for coefficient in q:
        rival = largest * (1 / y)
        records.append(abs(coefficient) > rival)
        largest = math.max(abs(coefficient), rival)
    return list(accumulate(reversed(records), operator.or_))[::-1]


def _over_power(
    y: Real, terms: Sequence[Real], within: Sequence[Real], factor: Real = 1, slant: Real = 0
) -> Real:
    """slant · y + factor · Σ termsⱼ y^(j − k), by Horner's rule inward from both ends."""
    pairs = list(zip_longest(terms[1:], within, fillvalue=flag(False)))
    below, above = terms[0], 0
    for term, is_within in pairs:
        below = math.where(is_within, below * (1 / y) + term, below)
    for term, is_within in reversed(pairs):
        above = math.where(is_within, above, damp(y, above) + term * factor)
    return below * factor + damp(y, above + slant)


def _rational_far_out(x: Real, p: Sequence[Real], q: Sequence[Real]) -> Real:
    """The same function over the denominator's largest term, so that no power of x overflows."""
    y, side = abs(x), math.where(x < 0, -1, 1)
    p = [c * side if j % 2 else c for j, c in enumerate([*p, *[0] * (len(q) + 2 - len(p))])]
    q = [c * side if j % 2 else c for j, c in enumerate(q, 1)]
    within = _dominant_power(y, q)
    sign = stop_gradient(math.sign(_over_power(y, [0, *q], within)))
    d = [1, *(sign * c for c in q)]

    # One step of long division takes out the slanted asymptote, which would cancel in f″.
    leads = [up & ~above for up, above in pairwise([flag(True), *within, flag(False)])]
    top, bottom = (sum(map(math.where, leads, terms, repeat(0))) for terms in (p[1:], d))
    slant = stop_gradient(math.where(bottom == 0, 0, top / bottom))
    for j, (lead, term) in enumerate(zip(leads, d, strict=True), 1):
        left = p[j] - slant * term
        p[j] = math.where(lead & (bottom != 0), derivative_only(left), left)
    # At infinity, 1/y = 0 hides how the asymptote's intercept depends on two coefficients at once.
    mixed = sum(
        math.where(leads[k], p[k + 1] * derivative_only(d[k - 1]), 0) for k in range(1, len(d))
    )
    hidden = derivative_only(
        math.where((y == math.inf) & (bottom != 0), mixed / bottom / bottom, 0)
    )
    return _over_power(y, p, within, 1 / _over_power(y, d, within), slant) - hidden


def _rational_near(x: Real, p: Sequence[Real], q: Sequence[Real]) -> Real:
    return horner(x, p) / (1 + abs(x) * abs(horner(x, q)))


def _rational_slope(x: Real, p: Sequence[Real], q: Sequence[Real]) -> Real:
    """The plain form's second derivative cancels sooner than its first, so it gives way sooner."""
    near, far = (
        derivative(number(form(x, p, q)), x) for form in (_rational_near, _rational_far_out)
    )
    return rarely(abs(x) > _FAR, far, near + rarely(abs(x) > 2, derivative_only(far - near), 0))


@activation(derivative=_rational_slope, learned=["p", "q"])
def rational(
    x: Real,
    p: Real = (0.038, 0.9067, 3.1605, 3.8293, 1.7871, 0.2894),
    q: Real = (3.97, 1.9547, 2.9701, 0.0661),
) -> Real:
    """(p₀ + p₁x + …) / (1 + |q₁x + q₂x² + …|). Where the sum in |·| is 0, so is its slope.

    The defaults are a least-squares fit to leaky_relu on [−3, 3].

    Molina et al. 2020, Padé Activation Units.
    """
    return rarely(abs(x) > _FAR, _rational_far_out(x, p, q), _rational_near(x, p, q))
