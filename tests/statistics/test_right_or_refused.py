"""Moments and gradients of awkward formulas, against a dense quadrature.

`python -m tests.statistics.test_right_or_refused 300` tries that many random ones, and prints the
share that is refused.
"""

import functools
import sys

import jax
import numpy as np
import pytest
import torch
from scipy.stats import norm

import ogive as og
from ogive import math
from ogive.torch import Normalized
from tests.catalogue.subjects import DTYPES
from tests.statistics import dense
from tests.statistics.contract import assert_meets_contract
from tests.statistics.dense import noted


def ours(f, points, dtype):
    """(mean, std) and their Jacobian at each point. Under vmap, what is refused is NaN."""
    formula = og.activation(lambda x, a=0.0: f(math, x, a))
    inputs = [torch.tensor(column, requires_grad=True) for column in np.array(points, dtype).T]
    results = torch.stack(torch.vmap(lambda b, s, a: og.moments(formula, b, s, a=a))(*inputs))
    rows = [torch.stack(torch.autograd.grad(r.sum(), inputs, retain_graph=True)) for r in results]
    return results.detach().numpy().T, torch.stack(rows).numpy().transpose(2, 0, 1)


def refusals(f, points, dtypes):
    """For each dtype and point, whether anything is refused. All else must be right."""
    points = np.float32(points).astype(float)
    exact = [(dense.moments(f, *point), *dense.jacobian(f, point)) for point in points]
    refused = []
    for dtype in dtypes:
        for point, (moments, slopes, noise), value, jacobian in zip(
            points, exact, *ours(f, points, dtype), strict=True
        ):
            refused.append(np.isnan(value).any() or np.isnan(jacobian).any())
            if not np.isnan(value).any():
                assert_meets_contract(value, moments)
            unit = max(moments[1], 1e-3) / min(point[1], 1)
            allowed = (1e-3 if dtype is np.float32 else 1e-6) * (abs(slopes) + unit) + noise
            wrong = abs(jacobian - slopes) > allowed
            # A std under the contract's floor has no digits to differentiate.
            assert not wrong[: 1 + (moments[1] > 1e-3)].any(), (point, dtype, jacobian, slopes)
    return refused


def step(m, g):
    return m.where(noted(m, g) > 0, 1.0, 0.0)


def box(m, g, half_width):
    for edge in (g - half_width, g + half_width):  # which may be too close to be found as a pair
        noted(m, edge)
    return step(m, half_width - m.abs(g))


def cube_root(m, g):
    return m.sign(g) * m.abs(g) ** (1 / 3)


CASES = {
    "straight through": lambda m, x, a: x + m.stop_gradient(m.sign(x - a) - x),
    "a dip under a threshold": lambda m, x, a: step(m, a / 100 - 0.169 - x * m.ndtr(x)),
    "twin peaks": lambda m, x, a: m.exp(-(noted(m, 30 * (x * x - 2 - a)) ** 2)),
    "a hidden jump": lambda m, x, a: m.atan(1 / noted(m, x - a)),
    "a pole in a switch": lambda m, x, a: step(m, 1 / noted(m, x - a) - 1),
    "a triple root": lambda m, x, a: step(m, (x - a) ** 3),
    "steep": lambda m, x, a: m.sigmoid(1e4 * (x * x - 1 - a)),
    "cube root": lambda m, x, a: cube_root(m, x - a),
    "logarithm": lambda m, x, a: m.log(m.abs(x - a)),
    "two singular points": lambda m, x, a: cube_root(m, x * x - 1 - a) + x,
    "nested jumps": lambda m, x, a: step(m, m.abs(x + step(m, x - a)) - 0.9),
    "a notch": lambda m, x, a: step(m, 0.01 - m.erf(noted(m, 5 * (x - a))) ** 2),
    "a peak of squares": lambda m, x, a: ((((1 + noted(m, x - a) ** 2) ** -16) ** 16) ** 16) ** 16,
    "branches that touch": lambda m, x, a: m.max(x - a, m.tanh(x - a)),
    "0/0 at 0": lambda m, x, a: m.sin(x - a) / noted(m, x - a),
}


@pytest.mark.parametrize(("index", "f"), [*enumerate(CASES.values())], ids=CASES)
@pytest.mark.sampled(9)
def test_awkward_formulas_are_right(index, f):
    points = [(0, 1, 0), (0.25, 1.15, 0.3), (-1, 1.15, 0), (2, 7, -0.05)]
    assert not any(refusals(f, points, [DTYPES[index % 2]]))


def random_formula(rng):
    """A smooth part, and one or two parts that are hard to see or to differentiate."""

    def argument():
        c = rng.uniform(-1, 1)
        return rng.choice(
            [
                lambda m, x, a: x - a - c,
                lambda m, x, a: x * x - 1.5 - a * c,
                lambda m, x, a: (x - c) * (x * x - 2) - a,
                lambda m, x, a: m.sin(3 * x) + 0.9 * c + a / 10,
                lambda m, x, a: x * m.sigmoid(x) + 0.2 + 0.07 * c + a / 10,
                lambda m, x, a: m.tanh(x - c) * (1 + a * a) - 0.5,
                lambda m, x, a: m.abs(x - a) - 1 - c / 2,
            ]
        )

    def part():
        g, k, height = argument(), 10 ** rng.uniform(0, 4), 10 ** rng.uniform(-2, 1)
        outer = rng.choice(
            [
                step,
                lambda m, g: box(m, g, 1 / k),
                lambda m, g: m.exp(-((k * g) ** 2)),
                lambda m, g: 1 / (1 + (k * g) ** 2),
                lambda m, g: m.tanh(k * g),
                lambda m, g: m.atan(1 / g),
                lambda m, g: step(m, 1 / g - 1),
                lambda m, g: step(m, g**3),
                lambda m, g: g + m.stop_gradient(m.sign(g) - g),
                lambda m, g: m.log(1e-6 + m.abs(g)),
                cube_root,
            ]
        )
        return lambda m, x, a: height * outer(m, noted(m, g(m, x, a)))

    parts, slope = [part() for _ in range(rng.integers(1, 3))], rng.choice([0, 1])
    return lambda m, x, a: slope * x + sum(each(m, x, a) for each in parts)


def random_refusals(seed, dtypes):
    rng = np.random.default_rng(seed)
    f = random_formula(rng)
    points = np.transpose(
        [rng.normal(0, 1, 4), 10 ** rng.uniform(-1, 1, 4), rng.uniform(-0.4, 0.4, 4)]
    )
    return refusals(f, points, dtypes)


@pytest.mark.slow
def test_random_formulas_are_right_or_refused():
    refused = [random_refusals(seed, [DTYPES[seed % 2]]) for seed in range(4)]
    assert np.mean(refused) < 0.1


@pytest.mark.parametrize(
    "f",
    [
        og.laplace,
        og.activation(lambda x: x + 1 / (1 + 9 * x * x)),
        og.activation(lambda x: math.exp(-((30 * (x * x - 2)) ** 2))),
    ],
)
def test_float32_agrees_with_float64_at_very_many_points(f):
    """Two rules agree by chance, or a peak falls just past the last point, only now and then."""
    rng = np.random.default_rng(0)
    bias, scale = np.float32([rng.normal(0, 2, 20_000), 10 ** rng.uniform(-1.3, 1.7, 20_000)])
    assert_meets_contract(og.moments(f, bias, scale), og.moments(f, *np.float64([bias, scale])))


@pytest.mark.parametrize("f", [og.tanh, og.mish])
def test_two_derivatives_on_the_grid_agree_with_those_of_the_panels(f):
    """Only float32 tries the grid. These scales need one round of it, or two, or the panels."""
    rng = np.random.default_rng(0)
    points = np.float32([rng.normal(0, 1, 500), np.geomspace(0.05, 4, 500)])

    def results(dtype):
        inputs = [torch.tensor(each, dtype=dtype, requires_grad=True) for each in points]
        mean, std = og.moments(f, *inputs)
        first = torch.autograd.grad((mean + 2 * std).sum(), inputs, create_graph=True)
        second = torch.autograd.grad((first[0] + 2 * first[1]).sum(), inputs)
        return torch.stack([mean, std, *first, *second]).detach().numpy()

    np.testing.assert_allclose(results(torch.float32), results(torch.float64), 1e-4, 1e-4)


def test_a_triple_root_at_many_biases():
    f = og.activation(lambda x: 1 if x**3 > 0 else 0)
    bias = torch.linspace(-1, 1, 201, requires_grad=True)
    (slope,) = torch.autograd.grad(og.moments(f, bias, 1.15)[0].sum(), bias)
    np.testing.assert_allclose(slope, norm.pdf(bias.detach() / 1.15) / 1.15, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_second_derivatives_of_a_steep_step(dtype):
    """σ(200x) is a step at a logistic place, so its mean is a logistic average of Φ."""
    f, scale = og.activation(lambda x: math.sigmoid(200 * x)), 40
    bias = torch.tensor([-30.0, 5.0], dtype=dtype)
    got = torch.func.hessian(lambda b: og.moments(f, b, scale)[0].sum())(bias).diagonal()
    place = np.linspace(-40, 40, 4001)
    t = (bias.double().numpy()[:, None] - place / 200) / scale
    exact = -np.trapezoid(t * norm.pdf(t) / (2 + 2 * np.cosh(place)), place) / scale**2
    np.testing.assert_allclose(got, exact, rtol=1e-5 if dtype is torch.float32 else 1e-10)


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 1e-4])
def test_a_tiny_scale_across_a_kink_and_a_hidden_jump(scale):
    bias = torch.tensor(0.3 * scale, dtype=torch.float64, requires_grad=True)
    kink, jump = (og.activation(f) for f in (lambda x: 1 + abs(x), lambda x: math.atan(1 / x)))
    slopes = [torch.autograd.grad(og.moments(f, bias, scale)[0], bias)[0] for f in (kink, jump)]
    exact = [2 * norm.cdf(0.3) - 1, np.pi * norm.pdf(0.3) / scale - 1]
    np.testing.assert_allclose(slopes, exact, rtol=1e-7)


@pytest.mark.parametrize(
    ("f", "scale"),
    [
        (lambda x: math.exp(x**3 / 200), 1),
        (lambda x: math.exp(x**3 / 1e6), 1),
        (lambda x: x + math.exp(math.exp(x - 50)), 1),
        (lambda x: x + math.exp(x - 600), 50),
        (lambda x: 2.0 ** (x * x), 1),
        (lambda x: math.exp(x * x / 3), 1),
        (lambda x: abs(x) ** -0.5, 1),
        (lambda x: x + 1e-3 / (x * x - 2), 1),
        (lambda x: math.sin(x) / math.cos(x), 1),
    ],
)
@pytest.mark.sampled(4)
def test_infinite_moments_are_refused(f, scale):
    with pytest.raises(ValueError, match="has no moments"):
        og.moments(og.activation(f), np.float32(0), scale)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_weight_far_in_a_tail(dtype):
    far = og.activation(lambda x: 1e30 if 13 < x < 13.5 else 0.0)
    mass = norm.sf(13) - norm.sf(13.5)
    assert_meets_contract(og.moments(far, dtype(0)), (1e30 * mass, 1e30 * np.sqrt(mass)))


def test_a_formula_that_overflows_only_where_there_is_no_weight():
    scale = np.array([1.0, 25, 50])
    naive = og.activation(lambda x: math.log(1 + math.exp(x)))
    assert_meets_contract(og.moments(naive, 0.0, scale), og.moments(og.softplus, 0.0, scale))


def test_a_gradient_that_cannot_be_found_is_nan():
    f = og.activation(lambda x, a=0.0: math.sigmoid(1e20 * (x - a)))
    bias, a = jax.grad(lambda b, a: og.moments(f, b, a=a)[0], (0, 1))(0.0, 0.5)
    assert np.isnan(a)
    assert np.isclose(bias, norm.pdf(0.5), rtol=1e-4)


def test_a_threshold_on_ten_steps_of_the_logistic_map():
    """In the angle θ with x = sin²θ, each step doubles θ."""

    def f(x):
        y = math.clip(x, 0, 1)
        for _ in range(10):
            y = 4 * y * (1 - y)
        return 1 if y > 0.5 else 0

    edges = np.sin((np.arange(1024) + 0.5) * np.pi / 2048) ** 2
    mass = (norm.cdf(edges[1::2]) - norm.cdf(edges[::2])).sum()
    got = og.moments(og.activation(f), np.float32(0))
    assert_meets_contract(got, (mass, np.sqrt(mass * (1 - mass))))


def test_many_nested_comparisons():
    def folded(count, m, x, a=None):
        for _ in range(count):
            x = m.abs(x) - 0.1
        return x

    exact = dense.moments(functools.partial(folded, 20), 0.0, 1.0, 0.0)
    assert_meets_contract(og.moments(og.activation(lambda x: folded(20, math, x))), exact)
    with pytest.raises(ValueError, match="more than 64 ways"):
        og.moments(og.activation(lambda x: folded(65, math, x)))


@pytest.mark.slow
def test_rational_with_the_most_coefficients():
    rng, sizes = np.random.default_rng(0), np.cumprod(1 / np.arange(1.0, 65))
    p, q = rng.normal(size=(2, 64)) * sizes

    def exact(m, x, a):
        below = 1 + m.abs(x) * m.abs(np.polyval(q[::-1], x) + a)
        return np.polyval(p[::-1], x) / below

    given = [torch.tensor(each, dtype=torch.float32, requires_grad=True) for each in (p, q)]
    got = og.moments(og.rational, p=given[0], q=given[1])
    assert_meets_contract([each.detach().numpy() for each in got], dense.moments(exact, 0, 1, 0))
    slope = dense.jacobian(exact, np.array([0.0, 1, 0]))[0][0, 2]
    assert torch.autograd.grad(got[0], given)[1][0].item() == pytest.approx(slope, rel=1e-3)


def test_a_derivative_with_weight_further_out_than_the_value():
    a = torch.zeros((), dtype=torch.float32, requires_grad=True)
    f = og.activation(lambda x, a=0.0: x + a * x**16 * x**16)
    (slope,) = torch.autograd.grad(og.moments(f, a=a)[0], a)
    assert slope.item() == pytest.approx(norm.moment(32), rel=1e-5)


def test_layers_and_calls_refuse_infinite_moments():
    f = og.activation(lambda x: math.exp(x * x))
    with pytest.raises(ValueError, match="has no moments"):
        Normalized(f, 4)
    with pytest.raises(ValueError, match="has no moments"):
        og.normalized(f)(torch.ones(2), scale=torch.tensor([0.1, 1]))
    exact = (1 - 0.98**-0.5) / np.sqrt(0.96**-0.5 - 1 / 0.98)
    assert og.normalized(f)(0.0, scale=0.1) == pytest.approx(exact)


def test_a_parameter_named_like_the_gaussians():
    f = og.activation(lambda x, scale=1.0: scale * math.tanh(x))
    assert og.gain(f, scale=3) == pytest.approx(og.gain(og.tanh) / 3)
    assert og.moments(f, 0.0, 2.0, scale=3)[1] == pytest.approx(3 * og.moments("tanh", scale=2)[1])
    with pytest.raises(TypeError, match="by position"):
        og.moments(f, scale=3)
    with pytest.raises(TypeError, match="Give it once"):
        og.moments(og.tanh, 1.0, bias=2.0)
    with pytest.raises(ValueError, match="named zeta"):
        og.tailor(og.activation(lambda x, zeta=1.0: math.tanh(zeta * x)), 10, zeta=2.0)


def test_half_precision_parameters_narrow_nothing_else(lib):
    alpha = np.float16([400])
    assert lib.run(og.gain, "prelu", alpha=alpha) == np.float16(np.sqrt(2 / (1 + 400**2)))
    mean, _ = lib.run(lambda a: og.moments("prelu", -1e5, alpha=a), np.float16([2**-10]))
    assert mean == np.float16(-1e5 / 2**10)


if __name__ == "__main__":
    count, *first = map(int, sys.argv[1:])
    results = []
    for seed in range(*first, sum(first) + count):
        try:
            results.append(random_refusals(seed, DTYPES))
            print(seed, np.flatnonzero(results[-1]), flush=True)
        except AssertionError as error:
            print(seed, "WRONG", error, flush=True)
    print("refused in float32 and float64:", np.reshape(results, (-1, 2, 4)).mean((0, 2)))
