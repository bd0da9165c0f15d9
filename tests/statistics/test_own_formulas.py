"""Moments of users' formulas that are hard for a quadrature, against closed forms derived here."""

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy.special import ndtr

import ogive as og
from ogive import math
from tests.catalogue.subjects import DTYPES
from tests.statistics.contract import assert_meets_contract

_rng = np.random.default_rng(0)
BIAS = _rng.normal(0, 5, 1000).astype(np.float32).astype(float)
SCALE = _rng.uniform(0.05, 50, 1000).astype(np.float32).astype(float)
SIGNS = _rng.choice([-1, 1], 1000)


def indicator(*intervals):
    """The moments of 1 on the intervals and 0 between them."""

    def mass(low, high):  # from the nearer tail
        low, high = (low - BIAS) / SCALE, (high - BIAS) / SCALE
        return np.where(low > 0, ndtr(-low) - ndtr(-high), ndtr(high) - ndtr(low))

    ends = [-np.inf, *np.ravel(intervals), np.inf]
    inside = sum(mass(*interval) for interval in intervals)
    outside = sum(map(mass, ends[::2], ends[1::2]))
    return inside, np.sqrt(inside * outside)


def bump(sharpness, centre):
    def mean(k):
        spread = 1 + 2 * k * SCALE**2
        return np.exp(-k * (BIAS - centre) ** 2 / spread) / np.sqrt(spread)

    return mean(sharpness), np.sqrt(mean(2 * sharpness) - mean(sharpness) ** 2)


def ripple(height, frequency):
    """The moments of x + height · cos(frequency · x)."""
    kept, angle = np.exp(-((frequency * SCALE) ** 2) / 2), frequency * BIAS
    covariance = -frequency * SCALE**2 * kept * np.sin(angle)
    own = (1 - kept**2) * (1 - kept**2 * np.cos(2 * angle)) / 2
    variance = SCALE**2 + 2 * height * covariance + height**2 * own
    return BIAS + height * kept * np.cos(angle), np.sqrt(variance)


WAVES = [(2 * k * np.pi, (2 * k + 1) * np.pi) for k in range(-120, 120)]
CASES = {
    "jump": (lambda x: 1.0 if x > 0.3 else 0.0, indicator((0.3, np.inf))),
    "narrow box": (lambda x: 1.0 if abs(x - 0.3) < 0.01 else 0.0, indicator((0.29, 0.31))),
    "close roots": (lambda x: 1.0 if (x - 1) ** 2 < 1e-4 else 0.0, indicator((0.99, 1.01))),
    "cubic": (lambda x: 1.0 if x**3 > x / 4 else 0.0, indicator((-0.5, 0), (0.5, np.inf))),
    "curved": (lambda x: 1.0 if math.tanh(x) > 0.5 else 0.0, indicator((np.arctanh(0.5), np.inf))),
    "square wave": (lambda x: 1.0 if math.sin(x) > 0 else 0.0, indicator(*WAVES)),
    "narrow bump": (lambda x: math.exp(-1e4 * (x - 1.3) ** 2), bump(1e4, 1.3)),
    "small ripple": (lambda x: x + 0.1 * math.cos(6 * x), ripple(0.1, 6)),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("f", "exact"), CASES.values(), ids=CASES)
@pytest.mark.sampled(4)
def test_scales_to_fifty_of_either_sign(f, exact, dtype):
    got = og.moments(og.activation(f), BIAS.astype(dtype), (SIGNS * SCALE).astype(dtype))
    assert_meets_contract(got, exact)


@pytest.mark.parametrize(
    ("f", "place"),
    [
        (lambda x, at=0.3: 2.0 if x > at else 0.0, lambda at: at),
        (lambda x, at=0.3: 2.0 if math.exp(x) > at else 0.0, torch.log),
    ],
    ids=["linear", "curved"],
)
def test_two_derivatives_across_a_jump_that_moves(f, place):
    def exact(bias, scale, at):
        p = torch.special.ndtr((bias - place(at)) / scale.abs())
        return 2 * p, 2 * (p * (1 - p)).sqrt()

    def ours(bias, scale, at):
        return og.moments(og.activation(f), bias, scale, at=at)

    def derivatives(moments):
        jacobian = torch.func.jacrev(lambda point: torch.stack(moments(*point)))
        point = torch.tensor([0.1, -1.5, 0.3], dtype=torch.float64)
        return jacobian(point), torch.func.jacrev(jacobian)(point)

    torch.testing.assert_close(derivatives(ours), derivatives(exact), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize(
    ("f", "power", "left"),
    [
        (lambda x: math.sqrt(x) if x > 0 else 0.0, 1 / 2, 0),
        (lambda x: math.sign(x) * abs(x) ** (1 / 3), 1 / 3, -1),
    ],
    ids=["square root", "cube root"],
)
@pytest.mark.sampled(3)
def test_an_infinite_slope_at_a_kink(f, power, left):
    def exact(b, s):  # by the parabolic cylinder function
        right, mirrored = (mp.pcfd(-power - 1, side * b / s) for side in (-1, 1))
        factor = s**power * mp.gamma(power + 1) * mp.npdf(b / s / mp.sqrt(2))
        return factor * (right + left * mirrored)

    def mean(point):
        return og.moments(og.activation(f), *point)[0]

    point = torch.tensor([0.25, 1.5], dtype=torch.float64)
    gradient = torch.func.grad(mean)
    got = [mean(point), *gradient(point), *torch.func.jacrev(gradient)(point).ravel()]
    orders = [(0, 0), (1, 0), (0, 1), (2, 0), (1, 1), (1, 1), (0, 2)]
    np.testing.assert_allclose(got, [float(mp.diff(exact, (0.25, 1.5), n)) for n in orders], 1e-9)
