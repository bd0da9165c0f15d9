"""Random expressions with branches, against mpmath's numerical derivatives of the same code."""

import random
from types import SimpleNamespace

import mpmath as mp
import numpy as np
import pytest

import ogive as og

EXACT = SimpleNamespace(
    **{f: getattr(mp, f) for f in ("exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh")},
    **{f: getattr(mp, f) for f in ("atan", "erf", "erfc", "sinc")},
    ndtr=mp.ncdf,
    sigmoid=lambda t: 1 / (1 + mp.exp(-t)),
    softplus=lambda t: mp.log1p(mp.exp(t)),
    exprel=lambda t: mp.expm1(t) / t if t else mp.mpf(1),
    log1prel=lambda t: mp.log1p(t) / t if t else mp.mpf(1),
    max=max,
    clip=lambda t, low, high: min(max(t, low), high),
)
TOTAL = ["sin", "cos", "tanh", "atan", "erf", "erfc", "sinc", "ndtr", "sigmoid", "softplus"]
# Each is defined everywhere, and grows slowly enough to be nested.
FORMS = [
    *(lambda m, u, v, f=f: getattr(m, f)(u) + v for f in TOTAL),
    *(lambda m, u, v, f=f: getattr(m, f)(2 * m.sin(u)) * v for f in ("exp", "expm1", "exprel")),
    *(lambda m, u, v, f=f: getattr(m, f)(0.1 + u * u) - v for f in ("log", "log1p", "log1prel")),
    lambda m, u, v: u * v,
    lambda m, u, v: u / (1 + v**2),
    lambda m, u, v: (1 + u * u) ** m.tanh(v),
    lambda m, u, v: abs(u - 0.1) * v,
    lambda m, u, v: m.max(u, v + 0.1),
    lambda m, u, v: m.clip(u, -0.5, 0.7) - v,
    lambda m, u, v: m.sqrt(u - 0.2) if u > 0.2 else v,  # NaN on the side that is not taken
    lambda m, u, v: v if u < 0.3 else m.log(u),
]


def random_tree(rng, forms):
    """A function of (m, x, a) that uses each of the forms once."""
    if not forms:
        slope, shift, kind = rng.uniform(-1.5, 1.5), rng.uniform(-1, 1), rng.randrange(3)
        return lambda m, x, a: slope * (x, a, a * x)[kind] + shift
    cut = rng.randint(1, len(forms))
    left, right = random_tree(rng, forms[1:cut]), random_tree(rng, forms[cut:])
    return lambda m, x, a: forms[0](m, left(m, x, a), right(m, x, a))


def subject(seed):
    """Three seeds in a row use every form."""
    forms = random.Random(seed // 3).sample(FORMS, len(FORMS))[seed % 3 :: 3]
    tree = random_tree(random.Random(seed), forms)
    x, a = np.random.default_rng(seed).uniform(-2, 2, (2, 5))

    def exact(orders):
        with mp.workdps(30):
            points = zip(map(mp.mpf, x), map(mp.mpf, a), strict=True)
            return [float(mp.diff(lambda *at: tree(EXACT, *at), at, orders)) for at in points]

    return og.activation(lambda x, a=1.0: tree(og.math, x, a)), x, a, exact


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(3)
def test_values_and_derivatives(seed):
    f, x, a, exact = subject(seed)
    slope = f.derivative()
    formulas = {(0, 0): f, (1, 0): slope, (0, 1): f.derivative("a"), (2, 0): slope.derivative()}
    for orders, formula in (formulas | {(1, 1): slope.derivative("a")}).items():
        got = [formula(float(u), a=float(v)) for u, v in zip(x, a, strict=True)]
        np.testing.assert_allclose(got, exact(orders), rtol=1e-10, atol=1e-12, err_msg=str(orders))


@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("seed", range(12, 15))
def test_kernels_under_autodiff(lib, seed):
    f, x, a, exact = subject(seed)
    got = lib.run(lambda x, a: (f(x, a), *lib.grad(f, (0, 1))(x, a)), x, a)
    expected = [exact(orders) for orders in ((0, 0), (1, 0), (0, 1))]
    np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-12)
