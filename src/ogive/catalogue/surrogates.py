"""Functions that jump, with gradients that let a network learn through them."""

from __future__ import annotations

from ogive import math
from ogive.catalogue.domains import NON_NEGATIVE, POSITIVE
from ogive.formulas import Real, activation


def _spike_slope(x: Real, alpha: Real) -> Real:
    return (alpha / 2) / (1 + math.product_or_zero(x, math.pi / 2 * alpha) ** 2)


@activation(derivative=_spike_slope, domains={"alpha": NON_NEGATIVE})
def spike(x: Real, alpha: Real = 2.0) -> Real:
    """1 if x > 0, else 0. The derivative is a surrogate: (α/2) / (1 + (παx/2)²).

    Fang et al. 2021, Incorporating Learnable Membrane Time Constant to Enhance Learning of Spiking
    Neural Networks.
    """
    return 1 if x > 0 else 0


def _level(x: Real, step: Real, low: Real, high: Real) -> Real:
    clipped = math.min(high, math.max(low, x / step))
    return math.straight_through(math.round(clipped), clipped)


def _quantize_slope(x: Real, step: Real, low: Real, high: Real) -> Real:
    return (low <= x / step) & (x / step <= high)


def _quantize_in_step(x: Real, step: Real, low: Real, high: Real) -> Real:
    return _level(x, step, low, high) - math.where(_quantize_slope(x, step, low, high), x / step, 0)


@activation(
    derivative={"x": _quantize_slope, "step": _quantize_in_step},
    learned=["step"],
    shared=["step"],
    domains={"step": POSITIVE},
)
def quantize(x: Real, step: Real = 1.0, low: Real = -128.0, high: Real = 127.0) -> Real:
    """step · round(clip(x / step, low, high)), with ties rounded to even.

    Derivatives pass straight through the rounding, so the slope is 1 for low ≤ x / step ≤ high, and
    0 outside. torch's fake quantization has the same values, but keeps the slope 1 for half a step
    beyond each end. The gradient of `step` is not scaled by the number of entries.

    Esser et al. 2020, Learned Step Size Quantization.
    """
    return step * _level(x, step, low, high)
