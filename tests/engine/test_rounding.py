"""floor, ceil, round, // and %, against NumPy, and their moments against sums over the steps."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

import ogive as og
from ogive import math
from tests.catalogue.subjects import DTYPES
from tests.statistics.contract import assert_meets_contract
from tests.statistics.dense import noted
from tests.statistics.test_right_or_refused import refusals


@og.activation
def roundings(x):
    return math.floor(x), math.ceil(x), math.round(x), round(x), round(x, 1)


@og.activation
def division(a, b):
    return a // b, a % b


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_are_numpys(lib, dtype):
    edges = [0.49999997, 2**23 + 1, 2**52 + 1, 1e30, np.inf, np.nan]
    x = np.concatenate([np.arange(-12, 13) / 4, edges, np.negative(edges)]).astype(dtype)
    with np.errstate(all="ignore"):
        expected = np.floor(x), np.ceil(x), np.round(x), np.round(x)
        np.testing.assert_array_equal(lib.run(roundings, x)[:4], expected)
        np.testing.assert_allclose(lib.run(roundings, x[:25])[4], np.round(x[:25], 1), rtol=1e-6)
        a, b = x[:25, None], np.array([0.1, -0.1, 0.75, 3, np.inf, 0], dtype)
        quotient, rest = lib.run(division, a, b)
        np.testing.assert_array_equal(quotient, a // b)
        np.testing.assert_allclose(rest, a % b, rtol=0, atol=4 * np.finfo(dtype).eps)


def test_the_remainders_gradient_is_torchs():
    a, b = (torch.tensor(v, requires_grad=True) for v in ([1.0, -2.5, 6], [0.3, 2.0, 3.0]))
    slopes = [torch.autograd.grad(y.sum(), (a, b)) for y in (division(a, b)[1], a % b)]
    torch.testing.assert_close(*slopes)


@pytest.mark.parametrize("dtype", DTYPES)
def test_moments_of_a_staircase(dtype):
    bias, scale = np.array([0, 0.25, -3, 1], dtype), np.array([1, 0.125, 40, -2], dtype)
    n = np.arange(-600, 600)[:, None]
    mass = np.diff(norm.cdf(np.arange(-600.5, 600)[:, None], bias, abs(scale)), axis=0)
    mean = (n * mass).sum(0)
    exact = mean, np.sqrt(((n - mean) ** 2 * mass).sum(0))
    assert_meets_contract(og.moments(math.round, bias, scale), exact)


def stairs(m, g):
    noted(m, m.sin(np.pi * g))
    return m.floor(g)


@pytest.mark.parametrize(
    "f",
    [
        lambda m, x, a: (1 + a) * stairs(m, x / (1 + a)),
        lambda m, x, a: stairs(m, 2.5 * m.sin(x - a)),
        lambda m, x, a: m.where(noted(m, x - stairs(m, x) - 0.4 - a) > 0, x, 0.0),
    ],
    ids=["a learned step", "curved", "a threshold on the remainder"],
)
def test_moments_and_gradients_across_steps(f):
    assert not any(refusals(f, [(0.1, 0.3, 0.1), (-1, 1.15, -0.2)], [np.float64]))


def test_too_many_steps_are_refused():
    with pytest.raises(ValueError, match="has no moments"):
        og.moments(og.activation(lambda x: math.floor(1e6 * x)))
