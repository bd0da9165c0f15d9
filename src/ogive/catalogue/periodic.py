"""Functions built on the sine."""

from __future__ import annotations

from ogive import math
from ogive.catalogue.domains import POSITIVE
from ogive.formulas import Real, activation
from ogive.graph import ops
from ogive.graph.ops import damp


@activation
def sin(x: Real) -> Real:
    """The sine.

    Sitzmann et al. 2020, Implicit Neural Representations with Periodic Activation Functions.
    """
    return ops.sin(x)


@activation
def sinc(x: Real) -> Real:
    """sin(x) / x, and 1 at 0. There is no factor π."""
    return math.sinc(x)


def _angle(x: Real, alpha: Real) -> Real:
    """αx. Where that overflows, any angle is as good as another."""
    return math.where(ops.is_finite(alpha * x), alpha * x, 0 * alpha)


def _snake_slope(x: Real, alpha: Real) -> Real:
    unseen = (alpha == 0) & ~ops.is_finite(x)  # the angle is 0 there, but moves with α
    t = _angle(x, alpha) + ops.derivative_only(math.where(unseen, damp(x, alpha), 0))
    return (ops.sin(t) + ops.cos(t)) ** 2  # 1 + sin 2t would cancel at its double zeros


def _snake_in_alpha(x: Real, alpha: Real) -> Real:
    t = _angle(x, alpha)
    return (x * math.sinc(t)) * (x * (2 * ops.cos(t) - math.sinc(t)))


@activation(
    derivative={"x": _snake_slope, "alpha": _snake_in_alpha}, smooth=True, learned=["alpha"]
)
def snake(x: Real, alpha: Real = 1.0) -> Real:
    """x + sin²(αx) / α, which is x at α = 0.

    Ziyin et al. 2020, Neural Networks Fail to Learn Periodic Functions and How to Fix It.
    """
    sine = ops.sin(_angle(x, alpha))
    return x + damp(sine / alpha, sine)


def _snake_beta_in_alpha(x: Real, alpha: Real, beta: Real) -> Real:
    t = _angle(x, alpha)
    return damp(x, ops.sin(t) * ops.cos(t) * (2 / beta))


def _snake_beta_slope(x: Real, alpha: Real, beta: Real) -> Real:
    t = _angle(x, alpha)
    sine, cosine, ratio = ops.sin(t), ops.cos(t), alpha / beta
    if ratio * sine * cosine > -0.25 or sine * sine < 0.1 or cosine * cosine < 0.1:
        return 1 + 2 * ratio * sine * cosine
    # Near a trough, as a square plus the trough's own height.
    square = (sine + math.where(ratio > 0, cosine, -cosine)) ** 2
    return (abs(beta) - abs(alpha)) / abs(beta) + abs(ratio) * square


@activation(
    derivative={"x": _snake_beta_slope, "alpha": _snake_beta_in_alpha},
    smooth=True,
    learned=["alpha", "beta"],
    domains={"beta": POSITIVE},
)
def snake_beta(x: Real, alpha: Real = 1.0, beta: Real = 1.0) -> Real:
    """x + sin²(αx) / β.

    The code of Lee et al. 2022, BigVGAN: A Universal Neural Vocoder with Large-Scale Training.
    """
    return x + ops.sin(_angle(x, alpha)) ** 2 / beta


@activation
def finer(x: Real, omega: Real = 30.0) -> Real:
    """sin(ω (|x| + 1) x). The second derivative at 0 is 0.

    The derivative is exact, as in the authors' code with `scale_req_grad=True`.

    Liu et al. 2024, FINER: Flexible Spectral-Bias Tuning in Implicit Neural Representation by
    Variable-Periodic Activation Functions.
    """
    angle = omega * (abs(x) * x + x)
    return math.where(abs(angle) < math.inf, math.sin(angle), 0)
