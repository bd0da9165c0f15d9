"""S-shaped functions, and x times such a function."""

from __future__ import annotations

from math import pi, sqrt

from ogive import math
from ogive.catalogue.domains import POSITIVE
from ogive.formulas import Real, activation
from ogive.graph import ops
from ogive.graph.ops import damp


@activation
def sigmoid(x: Real) -> Real:
    """σ(x) = 1 / (1 + e^−x)."""
    return ops.sigmoid(x)


@activation
def tanh(x: Real) -> Real:
    """The hyperbolic tangent."""
    return ops.tanh(x)


@activation
def atan(x: Real) -> Real:
    """The inverse tangent."""
    return ops.atan(x)


def _tanh_series(terms: int) -> list[float]:
    """The coefficients of x, x³, x⁵ and so on, from tanh′ = 1 − tanh²."""
    c = [1.0]
    for n in range(1, terms):
        c.append(-sum(c[k] * c[n - 1 - k] for k in range(n)) / (2 * n + 1))
    return c


@activation(derivative=lambda x: ops.tanh(x) ** 2, smooth=True)
def tanh_shrink(x: Real) -> Real:
    """x − tanh(x)."""
    if x * x < 0.5:
        return x * (x * x) * ops.series(x * x, (-c for c in _tanh_series(28)[1:]), 0, 0.5)
    return x - ops.tanh(x)


def _soft_cap_slope(x: Real, cap: Real) -> Real:
    return math.tanh.derivative()(x * (1 / cap))


def _soft_cap_in_cap(x: Real, cap: Real) -> Real:
    t = x * (1 / cap)
    if abs(t) < 1:  # the two terms of the other form cancel near 0
        return t * math.tanh(t) ** 2 - tanh_shrink(t)
    return math.tanh(t) - math.product_or_zero(t, _soft_cap_slope(x, cap))


@activation(
    derivative={"x": _soft_cap_slope, "cap": _soft_cap_in_cap},
    smooth=True,
    domains={"cap": POSITIVE},
)
def soft_cap(x: Real, cap: Real = 30.0) -> Real:
    """cap · tanh(x / cap), which is x for an infinite cap. Gemma 2 limits its logits with it."""
    t = x * (1 / cap)
    return x if abs(t) < 1e-10 else cap * math.tanh(t)


def _score_residual(x: Real, mu: Real, sigma: Real, z: Real) -> Real:
    """(x − μ)/σ − z. Near x = 0, where z's roundings outweigh those of x, no step here rounds."""
    centre = mu / sigma
    coarse = (centre + 2.0**40) - 2.0**40  # constants fold in float64, to what float32 can hold
    residual = (x * (1 / sigma) - (centre - coarse)) - (z + coarse)
    return math.where(abs(x) < abs(mu) / 2, residual, 0)


@activation(smooth=True, domains={"sigma": POSITIVE})
def laplace(x: Real, mu: Real = 0.707107, sigma: Real = 0.282095) -> Real:
    """Φ((x − μ) / σ).

    Ma et al. 2022, Mega: Moving Average Equipped Gated Attention.
    """
    z = (x - mu) * (1 / sigma)
    return ops.ndtr(z) + ops.stop_gradient(_score_residual(x, mu, sigma, z) * ops.normal_density(z))


@activation
def silu(x: Real) -> Real:
    """x σ(x).

    Elfwing et al. 2017, Sigmoid-Weighted Linear Units for Neural Network Function Approximation
    in Reinforcement Learning.
    """
    return damp(x, ops.sigmoid(x))


@activation
def swish(x: Real, beta: Real = 1.0) -> Real:
    """x σ(βx).

    Ramachandran et al. 2017, Searching for Activation Functions.
    """
    return damp(x, ops.sigmoid(damp(x, beta)))


@activation
def gelu(x: Real) -> Real:
    """x Φ(x).

    Hendrycks and Gimpel 2016, Gaussian Error Linear Units.
    """
    return damp(x, ops.ndtr(x))


_LINEAR, _CUBIC = sqrt(8 / pi), sqrt(8 / pi) * 0.044715


def _gelu_logit(x: Real) -> tuple[Real, Real]:
    """The u with gelu_tanh(x) = x σ(u), and u′."""
    return x * (_LINEAR + _CUBIC * (x * x)), _LINEAR + 3 * _CUBIC * (x * x)


def _gelu_tanh_curvature(x: Real) -> Real:
    u, rate = _gelu_logit(x)
    # σ′(u) as two factors, since XLA flushes it to 0 while the whole product still counts.
    root = ops.exp(math.where(u > 0, -u, u) / 2) * ops.sigmoid(math.where(u > 0, u, -u))
    return damp(
        damp(2 * _LINEAR + 12 * _CUBIC * (x * x) - x * rate * rate * ops.tanh(u / 2), root), root
    )


@activation(derivative=_gelu_tanh_curvature, smooth=True)
def _gelu_tanh_slope(x: Real) -> Real:
    u, rate = _gelu_logit(x)
    return ops.sigmoid(u) + damp(x * rate, ops.bell(u))


@activation(derivative=_gelu_tanh_slope, smooth=True)
def gelu_tanh(x: Real) -> Real:
    """x/2 · (1 + tanh(√(2/π) (x + 0.044715 x³))), which jax.nn calls gelu.

    Hendrycks and Gimpel 2016, Gaussian Error Linear Units.
    """
    return damp(x, ops.sigmoid(_gelu_logit(x)[0]))


@activation
def quick_gelu(x: Real) -> Real:
    """x σ(1.702 x).

    Hendrycks and Gimpel 2016, Gaussian Error Linear Units.
    """
    return swish(x, 1.702)


def _mish_parts(x: Real) -> tuple[Real, Real, Real]:
    """a and b, at most 1, with a / b = e^x; and 1 / ((a + b)² + b²)."""
    small = ops.exp(math.where(x > 0, -x, x))
    a, b = math.where(x > 0, 1, small), math.where(x > 0, small, 1)
    return a, b, 1 / (a * (a + 2 * b) + 2 * b * b)


def _mish_gate_slope(x: Real) -> Real:
    a, b, share = _mish_parts(x)
    return 4 * a * (a + b) * (b * share) ** 2


@activation(derivative=_mish_gate_slope, smooth=True)
def _mish_gate(x: Real) -> Real:
    """tanh(softplus(x)), from one exponential."""
    a, b, share = _mish_parts(x)
    return a * (a + 2 * b) * share


@activation
def mish(x: Real) -> Real:
    """x tanh(softplus(x)).

    Misra 2019, Mish: A Self Regularized Non-Monotonic Activation Function.
    """
    return damp(x, _mish_gate.inline(x, {}))
