"""Functions built on the exponential and the logarithm."""

from __future__ import annotations

from ogive import math
from ogive.catalogue.domains import NON_NEGATIVE, POSITIVE
from ogive.formulas import Real, activation
from ogive.graph import ops
from ogive.graph.derivatives import derivative
from ogive.graph.ops import damp, rarely
from ogive.lowering.polynomials import EXPM1_REST

SELU_SCALE = 1.0507009873554804934
SELU_ALPHA = 1.6732632423543772848


@activation
def exp(x: Real) -> Real:
    """e^x."""
    return ops.exp(x)


@activation
def gaussian(x: Real) -> Real:
    """e^(−x²)."""
    return ops.exp(-(x * x))


@activation
def elu(x: Real, alpha: Real = 1.0) -> Real:
    """x if x > 0, else α(e^x − 1). The slope at 0 is α.

    Clevert et al. 2016, Fast and Accurate Deep Network Learning by Exponential Linear Units.
    """
    return x if x > 0 else alpha * ops.expm1(x)


@activation
def selu(x: Real) -> Real:
    """λ · elu(x, α), with λ ≈ 1.0507 and α ≈ 1.6733. The slope at 0 is λα.

    Klambauer et al. 2017, Self-Normalizing Neural Networks.
    """
    return SELU_SCALE * x if x > 0 else SELU_SCALE * SELU_ALPHA * ops.expm1(x)


@activation(derivative=lambda t: -damp(t, ops.exp(t)), smooth=True)
def _celu_in_alpha(t: Real) -> Real:
    """e^t − 1 − t e^t."""
    if t * t < 1:
        return -(t * t) * ops.series(t, ((n + 1) * c for n, c in enumerate(EXPM1_REST)), -1, 1)
    return damp(1 - t, ops.exp(t)) - 1


@activation(
    derivative={
        "x": lambda x, alpha: ops.exp(x / alpha),
        "alpha": lambda x, alpha: _celu_in_alpha(x / alpha),
    },
    smooth=True,
)
def _scaled_expm1(x: Real, alpha: Real = 1.0) -> Real:
    return alpha * ops.expm1(x / alpha)


@activation(domains={"alpha": POSITIVE})
def celu(x: Real, alpha: Real = 1.0) -> Real:
    """x if x > 0, else α(e^(x/α) − 1). The second derivative at 0 is 1/α.

    Barron 2017, Continuously Differentiable Exponential Linear Units.
    """
    return x if x > 0 else _scaled_expm1(x, alpha)


@activation(smooth=True)
def _xielu_left(x: Real, alpha: Real = 1.0, beta: Real = 1.0) -> Real:
    if x > -1:
        return x * (beta + alpha * x * ops.series(x, EXPM1_REST, -1, 0))
    return damp(x, beta - alpha) + alpha * ops.expm1(x)


@activation(learned=["alpha_p", "alpha_n"])
def xielu(x: Real, alpha_p: Real = 0.8, alpha_n: Real = 0.8, beta: Real = 0.5) -> Real:
    """βx + (α_p x² if x > 0, else α_n (e^x − 1 − x)). The second derivative at 0 is α_n.

    Huang and Schlag 2024, Deriving Activation Functions Using Integration.
    """
    return damp(x, beta + damp(x, alpha_p)) if x > 0 else _xielu_left(x, alpha_n, beta)


def _softplus_in_beta(x: Real, beta: Real) -> Real:
    return -_entropy(beta * x) / (beta * beta)


@activation(derivative=lambda t: -damp(t, ops.bell(t)), smooth=True)
def _entropy(t: Real) -> Real:
    """softplus(t) − t σ(t), the entropy of a coin with log-odds t."""
    return ops.softplus(-abs(t)) + damp(abs(t), ops.sigmoid(-abs(t)))


@activation(
    derivative={"x": lambda x, beta: ops.sigmoid(beta * x), "beta": _softplus_in_beta},
    smooth=True,
    domains={"beta": POSITIVE},
)
def softplus(x: Real, beta: Real = 1.0) -> Real:
    """ln(1 + e^βx) / β.

    Dugas et al. 2000, Incorporating Second-Order Functional Knowledge for Better Option Pricing.
    """
    return x if beta * x > 50 else ops.softplus(beta * x) / beta


def _rise(x: Real) -> Real:
    """1 − e^−x for x ≥ 0, with all its digits even where it is nearly or wholly subnormal."""
    small = math.where(x == 0, ops.derivative_only(x), x)  # never −0
    return math.where(x < 1e-30, small, -ops.expm1(-x))


@activation(derivative=lambda x: 1 / _rise(x), smooth=True)
def _inv_softplus(x: Real) -> Real:
    return x + ops.log(_rise(x))


@activation
def inv_softplus(x: Real) -> Real:
    """ln(e^x − 1), the inverse of softplus. It is NaN below 0, so it has no moments."""
    return math.nan if x < 0 else _inv_softplus(x)


@activation
def log_sigmoid(x: Real) -> Real:
    """ln σ(x)."""
    return -ops.softplus(-x)


@activation(derivative={"x": lambda x, alpha: ops.exp(damp(x, alpha))}, smooth=True)
def _growth(x: Real, alpha: Real = 0.0) -> Real:
    """(e^αx − 1) / α."""
    t = damp(x, alpha)
    if t * t < 1:
        return x * ops.series(t, (1, *EXPM1_REST), -1, 1)
    return rarely(t > 64, ops.exp(t - ops.log(alpha)), ops.expm1(t) / alpha)


def _decay_slope(x: Real, alpha: Real) -> Real:
    return math.nan if -alpha * x < -1 else 1 / (1 - alpha * x)


def _decay_log(x: Real, alpha: Real) -> Real:
    """ln(1 − αx), also where αx overflows."""
    return rarely(-alpha * x > 1e30, ops.log(x) + ops.log(-alpha), ops.log1p(-alpha * x))


def _decay_in_alpha(x: Real, alpha: Real) -> Real:
    t = -alpha * x
    if t * t < 0.25:
        return x * (-x * derivative(math.log1prel(t), t))
    return (_decay_log(x, alpha) - 1 + 1 / (1 + t)) / alpha / alpha


@activation(derivative={"x": _decay_slope, "alpha": _decay_in_alpha}, smooth=True)
def _decay(x: Real, alpha: Real = 0.0) -> Real:
    """−ln(1 − αx) / α."""
    t = -alpha * x
    return x * math.log1prel(t) if t * t < 0.25 else _decay_log(x, alpha) / -alpha


@activation(learned=["alpha"], moment_domains={"alpha": NON_NEGATIVE})
def soft_exponential(x: Real, alpha: Real = 0.0) -> Real:
    """−ln(1 − α(x + α)) / α if α < 0; x if α = 0; (e^αx − 1) / α + α if α > 0.

    It is NaN outside its domain. At α = 0, higher derivatives in α are those of α > 0.

    Godfrey and Gashler 2015, A Continuum among Logarithmic, Linear, and Exponential Functions, and
    Its Potential to Improve Generalization in Neural Networks.
    """
    return _decay(x + alpha, alpha) if alpha < 0 else _growth(x, alpha) + alpha
