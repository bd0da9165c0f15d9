"""Derivatives that a formula declares replace the derived ones, everywhere and to every order."""

import functools

import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import norm

import ogive as og

X = np.array([-2.0, -0.25, 0.0, 0.5])


def sigmoid_slope(x, sharpness):
    return sharpness * og.math.sigmoid(sharpness * x) * og.math.sigmoid(-sharpness * x)


@og.activation(derivative=sigmoid_slope)
def spike(x, sharpness=4.0):
    return 1 if x >= 0 else 0


@pytest.mark.needs("autodiff")
def test_autodiff_uses_the_surrogate_to_second_order(lib):
    p = expit(4 * X)
    np.testing.assert_array_equal(lib.run(spike, X), X >= 0)
    np.testing.assert_allclose(lib.run(lib.grad(spike), X), 4 * p * (1 - p))
    second = lib.run(lib.grad(lib.grad(spike)), X)
    np.testing.assert_allclose(second, 16 * p * (1 - p) * (1 - 2 * p), atol=1e-15)


def test_a_surrogate_takes_part_in_the_chain_rule():
    outer = og.activation(lambda x: x * spike(3 * x - 1, sharpness=1))
    p = expit(3 * X - 1)
    np.testing.assert_allclose(outer.derivative()(X), (3 * X >= 1) + 3 * X * p * (1 - p))


def test_each_argument_has_its_own_rule_and_the_rest_are_derived():
    rules = {"x": lambda x, output: output, "a": lambda x, **everything: everything["b"] + 7}
    f = og.activation(derivative=rules)(lambda x, a=2.0, b=3.0: a * b * x)
    assert [f.derivative(wrt)(5.0) for wrt in ("x", "a", "b")] == [30, 10, 10]
    assert f.derivative().derivative("a")(5.0) == 10  # the output's, by its own rule


@pytest.mark.needs("autodiff")
def test_moments_ignore_a_surrogate(lib):
    slope = lib.run(lib.grad(lambda bias: og.moments(spike, bias=bias)[0]), X)
    np.testing.assert_allclose(slope, norm.pdf(X), rtol=1e-9)


def test_smooth_hides_a_branch_from_the_kinks():
    def pieced(x):
        return og.math.expm1(x) if x < 1 else og.math.exp(x) - 1

    assert og.activation(pieced).kinks() == (1,)
    assert og.activation(smooth=True)(pieced).kinks() == ()


@pytest.mark.needs("autodiff")
def test_moments_do_not_rely_on_a_false_claim_of_smoothness(lib):
    f = og.activation(lambda x: 1 if x > 0 else 0, derivative=lambda x: 7, smooth=True)
    slope = lib.run(lib.grad(lambda bias: og.moments(f, bias=bias)[0]), X)
    np.testing.assert_allclose(slope, norm.pdf(X), rtol=1e-9)


def test_stop_gradient_passes_the_value_only():
    f = og.activation(lambda x: x * og.math.stop_gradient(x))
    assert (f(3.0), f.derivative()(3.0), f.derivative().derivative()(3.0)) == (9, 3, 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"derivative": {"alpah": lambda x: x}}, "Did you mean alpha"),
        ({"derivative": {"c": lambda x: x}}, "cannot be declared for the list c"),
        ({"derivative": lambda x, beta: x}, "its derivative in x.*beta"),
        ({"derivative": lambda x: np.sort(x)}, "its derivative in x"),
        ({"learned": ["beta"]}, "no parameter 'beta'"),
        ({"domains": {"beta": (0, 1)}}, "no parameter 'beta'"),
    ],
)
def test_bad_declarations_fail_at_the_decorator(options, message):
    with pytest.raises(ValueError, match=message):
        og.activation(**options)(lambda x, alpha=1.0, c=(1.0,): alpha * x + c[0])


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        (lambda output: output * (1 - output), 6 * -5),
        (lambda output, x: output - x, 4),
        (lambda alpha: alpha, 3),
        (lambda alpha, t: alpha - t, 1),
        (lambda u, alpha: alpha - u, 1),
        (lambda *, output, alpha: output - alpha, 3),
        (lambda alpha, output, /: output - alpha, 3),
        (lambda x, k=7, alpha=100: k * alpha, 21),
        (lambda **all: all["output"] + all["x"], 8),
        (lambda *args: args[0], 2),
        (lambda: 1, 1),
        (functools.partial(lambda x, alpha, output: alpha + output, alpha=10), 16),
        (og.swish, 2 * expit(2)),
    ],
)
def test_a_rules_arguments_are_what_they_are_named(rule, expected):
    f = og.activation(lambda t, alpha=3.0: alpha * t, derivative=rule)
    assert f.derivative()(2.0) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("function", "rule", "message"),
    [
        (lambda x: x, lambda y: y * (1 - y), "x for the formula's input, or output"),
        (lambda x: x, lambda ouptut: ouptut, "Did you mean output"),
        (lambda x: x, lambda g, x: g * x, "g is no parameter"),
        (lambda x, alpha=1.0: x, lambda x, alpah=1.0: alpah, "Did you mean alpha"),
        (lambda x, output=1.0: x, lambda x, output: output, "could mean"),
        (lambda output: output, lambda output: output, "could mean"),
    ],
)
def test_an_unclear_argument_of_a_rule_is_refused(function, rule, message):
    with pytest.raises(og.TraceError, match=message):
        og.activation(function, derivative=rule)
