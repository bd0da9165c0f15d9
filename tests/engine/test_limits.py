"""Graphs that are deep, or that share much, take linear time. Larger ones are refused.

At these sizes a walk without a memo would never finish, and one that recurses would overflow.
"""

import functools
import pickle
import random

import numpy as np
import pytest

import ogive as og
from ogive.graph.derivatives import derivative, partials
from ogive.graph.node import var
from ogive.graph.program import program
from ogive.graph.walk import size
from ogive.targets import arrays


def repeated(step, count):
    def f(x):
        for _ in range(count):
            x = step(x)
        return x

    return f


def test_a_continued_fraction_under_exp():
    inner = repeated(lambda y: y / (1 + y), 60)
    f = og.activation(lambda x: og.math.exp(-inner(abs(x))))
    assert f(np.array([2.0])) == pytest.approx(np.exp(-2 / 121))


def test_derivatives_of_nested_abs():
    f = og.activation(repeated(lambda y: abs(y * y - 1.125), 40))
    for x in (0.3, -0.9):
        y, first, second = x, 1, 0
        for _ in range(40):
            side = np.sign(y * y - 1.125)
            y, first, second = (
                abs(y * y - 1.125),
                side * 2 * y * first,
                side * 2 * (first**2 + y * second),
            )
        assert f.derivative()(x) == pytest.approx(first)
        assert f.derivative().derivative()(x) == pytest.approx(second)


@pytest.mark.slow
def test_a_flat_branch_stays_flat_under_many_others():
    f = og.activation(lambda x: repeated(lambda y: og.relu(1.5 * y), 400)(x) ** 0.5)
    assert f.derivative()(1.0) == pytest.approx(1.5**200 / 2)
    assert f.derivative()(-1.0) == 0  # though the root's slope is infinite there


def test_definitions_nest_deeper_than_pythons_stack():
    f = og.activation(lambda x: x)
    for _ in range(600):
        f = wrapped(f)
    assert f.derivative()(1.0) == pytest.approx(1.001**600)
    assert pickle.loads(pickle.dumps(f)) == f
    assert pickle.loads(pickle.dumps(f._family.program(()))) is f._family.program(())


def test_nested_definitions_are_measured_with_what_they_share():
    f, value, slope = og.identity, 1.0, 1.0
    for _ in range(200):
        f = og.activation(functools.partial(lambda g, x: og.math.sin(g(x)), f), smooth=True)
        value, slope = np.sin(value), slope * np.cos(value)
    assert f.derivative()(1.0) == pytest.approx(slope)


def wrapped(f):
    return og.activation(lambda x: f(x) * 1.001, smooth=True)


@pytest.mark.slow
def test_the_backward_pass_is_linear_in_the_number_of_coefficients():
    def backward(n):
        forward = og.rational._family.program((("p", n), ("q", n)))
        return forward.vjp((True,) * forward.inputs)

    assert size(backward(64).outputs) < 2.1 * size(backward(32).outputs)
    x, (p, q) = np.array([0.5, -0.9, 7.0]), np.random.default_rng(0).normal(size=(2, 64))
    inputs = [x, *(np.full(3, c) for c in (*p, *q)), np.ones(3)]
    with np.errstate(all="ignore"):
        _, *got = arrays.evaluate(backward(64), inputs, arrays.Namespace())
    powers = x ** np.arange(64)[:, None]
    top, inside = p @ powers, q @ powers * x
    bottom = 1 + abs(inside)
    expected = [*(powers / bottom), *(-top * np.sign(inside) * powers * x / bottom**2)]
    np.testing.assert_allclose(got, expected, rtol=1e-9)


STEPS = [
    lambda a, b: a * b,
    lambda a, b: a - b,
    lambda a, b: a / (1 + b * b),
    lambda a, b: og.math.where(a > 0, og.math.log(a) * b, og.relu(b)),
    lambda a, b: og.math.where(a > 0, og.prelu(og.math.sqrt(a), b), b),
    lambda a, b: og.math.sqrt(og.relu(a)) + b,
    lambda a, b: og.snake(a, b),
    lambda a, b: og.math.max(a, abs(b)),
    lambda a, b: a * og.math.precise(og.tanh(var(3))) + og.math.stop_gradient(b),
]


@pytest.mark.parametrize("seed", range(8))
def test_one_sweep_backward_agrees_with_a_sweep_forward_for_each_variable(seed):
    rng, variables = random.Random(seed), [var(i) for i in range(20)]
    nodes = list(variables)
    for _ in range(30):
        nodes.append(rng.choice(STEPS)(*rng.sample(nodes, 2)))
    root = sum(nodes[20:])
    inputs = list(np.random.default_rng(seed).normal(size=(20, 32)))
    results = []
    for slopes in (partials(root, variables), [derivative(root, v) for v in variables]):
        outputs = [*slopes, derivative(sum(slopes), var(1))]
        with np.errstate(all="ignore"):
            results.append(arrays.evaluate(program(20, outputs), inputs, arrays.Namespace()))
    assert np.isfinite(results[1]).mean() > 0.9
    known = np.isfinite(results[1])
    np.testing.assert_allclose(*(np.array(each)[known] for each in results), rtol=1e-7, atol=1e-9)


def doubled(f):
    return og.activation(lambda x: f(f(x)), smooth=True)


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda: og.activation(repeated(lambda y: y * y, 10_001)), "it has 10,001 operations"),
        (lambda: og.activation(repeated(lambda y: y * 1, 10**12)), "150,000 steps"),
        (lambda: repeated(doubled, 60)(og.tanh), "the limit is 10,000"),
        (lambda: og.activation(repeated(og.math.sin, 4000)).derivative(), "the limit is 10,000"),
        (lambda: og.activation(repeated(lambda y: y**1.5, 900))(np.ones(2)), "compiles to more"),
    ],
)
@pytest.mark.sampled(3)
def test_a_formula_that_is_too_large_is_refused(attempt, reason):
    with pytest.raises(og.TraceError, match=f"too large.*{reason}"):
        attempt()
