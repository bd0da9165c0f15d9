"""Functions built on quotients and square roots, arranged so that no square overflows into them."""

from __future__ import annotations

from ogive import math
from ogive.catalogue.domains import NON_NEGATIVE, POSITIVE
from ogive.formulas import Real, activation
from ogive.graph import ops
from ogive.graph.ops import damp, rarely

_HUGE = 1e18  # its square fits float32, and float64 cannot tell 1 + _HUGE from it


@activation(derivative=lambda x: (1 / (1 + abs(x))) ** 2)
def softsign(x: Real) -> Real:
    """x / (1 + |x|). The second derivative at 0 is 0.

    Bergstra et al. 2009, Quadratic Polynomials Learn Better Image Features.
    """
    return rarely(abs(x) > _HUGE, math.sign(x), x / (1 + abs(x)))


def _isru(x: Real, alpha: Real) -> Real:
    square = damp(x, damp(x, alpha))
    return rarely(square > _HUGE**2, math.sign(x) / ops.sqrt(alpha), x / ops.sqrt(1 + square))


@activation(
    derivative={"alpha": lambda x, alpha, output: -1.5 * damp(_isru(x, alpha) ** 2, output)},
    smooth=True,
)
def _isru_slope(x: Real, alpha: Real = 1.0) -> Real:
    base = 1 / (1 + damp(x, damp(x, alpha)))
    return base * ops.sqrt(base) if base != 0 else 0


@activation(
    derivative={"x": _isru_slope, "alpha": lambda x, output: -0.5 * output * output * output},
    smooth=True,
    domains={"alpha": NON_NEGATIVE},
)
def isru(x: Real, alpha: Real = 1.0) -> Real:
    """x / √(1 + αx²).

    Carlile et al. 2017, Improving Deep Learning by Inverse Square Root Linear Units.
    """
    limit = 1 / ops.sqrt(alpha)  # XLA's reciprocal root can round the quotient past it
    return math.clip(_isru(x, alpha), -limit, limit)


@activation(domains={"alpha": NON_NEGATIVE})
def isrlu(x: Real, alpha: Real = 1.0) -> Real:
    """x if x ≥ 0, else x / √(1 + αx²).

    Carlile et al. 2017, Improving Deep Learning by Inverse Square Root Linear Units.
    """
    return x if x >= 0 else isru(x, alpha)


@activation(derivative=lambda x: 1 + isru(x) / 2, smooth=True)
def bent_identity(x: Real) -> Real:
    """(√(x² + 1) − 1) / 2 + x."""
    near = math.clip(x, -_HUGE, _HUGE)
    return x * (1 + near / (2 + 2 * ops.sqrt(1 + near * near)))


@activation(
    derivative={"x": lambda x, b, output: x / output, "b": lambda x, output: 0.5 / output},
    smooth=True,
)
def _hypot(x: Real, b: Real = 4.0) -> Real:
    """√(x² + b)."""
    return rarely(abs(x) > _HUGE, abs(x), ops.sqrt(x * x + b))


def _squareplus_curvature(x: Real, b: Real) -> Real:
    inverse = 1 / _hypot(x, b)
    return damp(inverse * inverse * inverse, b / 2)


def _squareplus_slope_in_b(x: Real, b: Real) -> Real:
    inverse = 1 / _hypot(x, b)
    return damp(damp(x, inverse), inverse * inverse) / -4


@activation(derivative={"x": _squareplus_curvature, "b": _squareplus_slope_in_b}, smooth=True)
def _squareplus_slope(x: Real, b: Real = 4.0) -> Real:
    root = _hypot(x, b)
    left = (b / 2) / (root * (root + math.where(x > 0, x, -x)))
    return 1 - left if x > 0 else left


@activation(
    derivative={"x": _squareplus_slope, "b": lambda x, b: 0.25 / _hypot(x, b)},
    smooth=True,
    domains={"b": POSITIVE},
)
def squareplus(x: Real, b: Real = 4.0) -> Real:
    """(x + √(x² + b)) / 2.

    Barron 2021, Squareplus: A Softplus-Like Algebraic Rectifier.
    """
    return math.max(x, 0) + (b / 2) / (_hypot(x, b) + abs(x))
