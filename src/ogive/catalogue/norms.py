"""Norms along a row, and the elementwise functions that were made to replace them.

A usual row gets its statistics from one pass. In a row that is `hard`, squares would overflow,
underflow or cancel, so it is first moved and scaled by constants, which changes no norm.
"""

from __future__ import annotations

import functools
import operator

from ogive import math
from ogive.catalogue.domains import NON_NEGATIVE
from ogive.formulas import Real, activation
from ogive.math import mean, product_or_zero, rarely, stop_gradient, straight_through


def _is_extreme(square: Real) -> Real:
    """Whether float32 cannot hold the powers of a mean square that two derivatives need."""
    return (square < 2.0**-40) | (square > 2.0**40) | (square != square)


def _sign_if_infinite(x: Real, otherwise: Real) -> Real:
    return math.where(abs(x) == math.inf, math.sign(x), otherwise)


def _size(x: Real, eps: Real) -> Real:
    """The row's largest magnitude, unless that is lost beside eps."""
    return math.max(math.min(math.sqrt(eps), 1), math.amax(abs(x)))


def _scaled(x: Real, eps: Real, hard: Real) -> tuple[Real, Real]:
    """The row, with entries of at most 1 if it is hard; and the factor that made them so."""
    size = _size(x, eps)
    root = stop_gradient(rarely(hard, math.where(size == 0, 1, 1 / math.sqrt(size)), 1))
    return rarely(hard, _sign_if_infinite(x, x * root * root), x), root * root


def _centred(x: Real, eps: Real, hard: Real) -> tuple[Real, Real]:
    """The row, less its mean if it is hard; and the factor that kept that difference in range."""
    size = _size(x, eps)
    power_of_two = math.where(size > 1e18, 2.0**-40, math.where(size < 1e-18, 2.0**60, 1))
    factor = rarely(hard, math.where(size == math.inf, 0, power_of_two), 1)
    exact = _sign_if_infinite(x, x * factor)
    rough = mean(exact)  # the second step makes it exact in a constant row
    centre = stop_gradient(rarely(hard, rough + mean(exact - rough), 0))
    return rarely(hard, exact - centre, x), factor


def _inverse_root(square: Real, eps: Real, factor: Real, hard: Real, power: int = 1) -> Real:
    """1 / √(square + eps), where `square` is of a power of entries that were scaled by `factor`."""
    for _ in range(2 * power):
        eps = product_or_zero(factor, eps)
    inverse = 1 / math.sqrt(square + eps)
    return rarely(hard, math.where(square + eps == 0, 0, inverse), inverse)


def _mean_square(u: Real, hard: Real, usual: Real) -> Real:
    """mean(u²), which takes no further pass where it is known to be `usual`."""
    return straight_through(rarely(hard, mean(u * u), usual), mean(u * u))


@activation(learned=["weight"], domains={"eps": NON_NEGATIVE})
def rms_norm(x: Real, weight: Real = 1.0, eps: Real = 1e-6) -> Real:
    """weight · x / √(mean(x²) + eps), with the mean along `axis`.

    Zhang and Sennrich 2019, Root Mean Square Layer Normalization.
    """
    square = mean(x * x)
    hard = _is_extreme(square + eps)
    u, factor = _scaled(x, eps, hard)
    return weight * (u * _inverse_root(_mean_square(u, hard, square), eps, factor, hard))


@activation(learned=["weight", "bias"], domains={"eps": NON_NEGATIVE})
def layer_norm(x: Real, weight: Real = 1.0, bias: Real = 0.0, eps: Real = 1e-5) -> Real:
    """weight · (x − mean(x)) / √(var(x) + eps) + bias, with both statistics along `axis`.

    Ba et al. 2016, Layer Normalization.
    """
    variance = mean(x * x) - mean(x) ** 2
    hard = _is_extreme(variance + eps) | (mean(x) ** 2 > 4 * variance)
    centred, first_factor = _centred(x, eps, hard)
    eps = eps * first_factor * first_factor
    u, factor = _scaled(centred, eps, hard)
    u -= stop_gradient(rarely(hard, mean(u), mean(x)))
    drift = straight_through(0, mean(u))  # the mean is 0 now, but moves with x
    variance = _mean_square(u, hard, variance) - drift**2
    return weight * ((u - drift) * _inverse_root(variance, eps, factor, hard)) + bias


@activation(learned=["weight", "bias"], shared=["weight", "bias"], domains={"eps": NON_NEGATIVE})
def poly_norm(
    x: Real, weight: Real = (1 / 3, 1 / 3, 1 / 3), bias: Real = 1.0, eps: Real = 1e-6
) -> Real:
    """Σᵢ weightᵢ · xⁱ / √(mean(x²ⁱ) + eps) + bias for i = 1, 2, …, with the means along `axis`.

    The first weight is that of x. The authors' code stores them the other way round.

    Zhuo et al. 2024, Polynomial Composition Activations.
    """
    squares = [mean(x**i * x**i) for i in range(1, len(weight) + 1)] or [mean(x * x)]
    hard = functools.reduce(operator.or_, (_is_extreme(square + eps) for square in squares))
    u, factor = _scaled(x, eps, hard)
    total = 0
    for i in range(len(weight), 0, -1):
        inverse = _inverse_root(_mean_square(u**i, hard, squares[i - 1]), eps, factor, hard, i)
        total = (total + weight[i - 1] * inverse) * u
    return total + bias


@activation(learned=["alpha", "weight", "bias"], shared=["alpha"])
def dyt(x: Real, alpha: Real = 0.5, weight: Real = 1.0, bias: Real = 0.0) -> Real:
    """weight · tanh(αx) + bias.

    Zhu et al. 2025, Transformers without Normalization.
    """
    return weight * math.tanh(product_or_zero(x, alpha)) + bias


@activation(learned=["alpha", "shift", "weight", "bias"], shared=["alpha", "shift"])
def derf(
    x: Real, alpha: Real = 0.5, shift: Real = 0.0, weight: Real = 1.0, bias: Real = 0.0
) -> Real:
    """weight · erf(αx + shift) + bias.

    Chen et al. 2025, Stronger Normalization-Free Transformers.
    """
    return weight * math.erf(product_or_zero(x, alpha) + shift) + bias
