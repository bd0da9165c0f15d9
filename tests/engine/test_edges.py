"""The edges of a power, and NaN in a parameter."""

import itertools

import numpy as np
import pytest

import ogive as og

EDGES = [0.0, 0.5, 1.0, 2.0, 2.5, 3.0, 1e30, np.inf]
SIGNED = [*EDGES, *(-each for each in EDGES)]
SCALAR = {
    name: f
    for name in og.names()
    if (f := og.get(name)).is_unary
    and any(isinstance(default, float) for default in f.defaults.values())
}


@og.activation
def power(x, p=1.0):
    return x**p


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, rtol=1e-6)
    known = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got)[known], np.signbit(expected)[known])


def assert_powers_agree(lib, dtype):
    base, exponent = np.array(list(itertools.product(SIGNED, SIGNED)), dtype).T.copy()
    with np.errstate(all="ignore"):
        assert_same(lib.run(power, base, exponent), np.power(base, exponent))


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_power_follows_the_table_of_ieee_754(lib, dtype):
    assert_powers_agree(lib, dtype)


def test_a_power_of_numbers_follows_it_too():
    for base, exponent in itertools.product(SIGNED, SIGNED):
        with np.errstate(all="ignore"):
            expected = np.array([np.power(base, exponent)])
        assert_same(np.array([power(base, exponent)]), expected)


def test_one_to_a_nan_is_one_unless_the_nan_is_an_input():
    x = np.array([-1.0, np.nan])
    np.testing.assert_array_equal(og.activation(lambda x: 1 ** og.math.log(x))(x), [1, np.nan])
    assert np.isnan(power(np.ones(1), np.nan))


@pytest.mark.parametrize("f", SCALAR.values(), ids=SCALAR)
def test_nan_in_any_argument_gives_nan_in_the_value_and_all_slopes(f):
    for each in (f, *map(f.derivative, ("x", *f.defaults))):
        assert np.isnan(each(np.nan))
        for x, name in itertools.product((-2.0, 2.0), f.defaults):
            assert np.isnan(each(x, **{name: np.nan}))


@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("f", [og.threshold, og.hard_tanh, og.math.clip, og.jump_relu])
def test_autodiff_gives_nan_for_nan_in_any_argument(lib, f):
    inputs = np.where(np.eye(3, 4), np.nan, [[0.5], [0.25], [1.0]])
    expected = [True, True, True, False]
    assert np.isnan(lib.run(f, *inputs)).tolist() == expected
    for i in range(3):
        slope = lib.grad(lambda a, *rest, i=i: f(*rest[:i], a, *rest[i:]))
        got = lib.run(slope, inputs[i], *np.delete(inputs, i, 0))
        assert np.isnan(got).tolist() == expected


def test_choices_on_arrays():
    a, b = np.array([np.nan, 1.0]), np.array([1.0, np.nan])
    assert np.isnan([og.math.max(a, b), og.math.min(a, b)]).all()
    np.testing.assert_array_equal(og.math.where(a, 2.0, b), [np.nan, 2])


def test_a_parameters_guard_keeps_the_sign_of_zero():
    assert np.signbit(og.threshold(np.array([-0.0]), at=np.array([-1.0])))


@pytest.mark.parametrize(
    "formula",
    [
        lambda x, xp: xp.where(x > 0, x, xp.expm1(x)),
        lambda x, xp: xp.where(x <= 0, xp.exp(x), 1 + xp.exp(x)),
        lambda x, xp: xp.where(x < 0, x, xp.exp(x)),
        lambda x, xp: xp.where(x > 0, x, xp.exp(x)) + xp.where(x > 1, xp.expm1(x), 0),
        lambda x, xp: xp.where(x > 0, 1, xp.sum(xp.exp(x), axis=-1, keepdims=True)),
        lambda x, xp: xp.where(x > 0, xp.exp(-x), xp.exp(x)),
    ],
)
@pytest.mark.parametrize("largest", [80, 1e4])
def test_an_exponential_in_a_branch_overflows_only_where_it_counts(formula, largest):
    x = np.float32([[-1e4, -80, -1e-3, 0, 1e-3, 2, largest] * 9])
    with np.errstate(over="ignore"):
        expected = formula(x.astype(float), np).astype(np.float32)
        got = og.activation(lambda x: formula(x, np))(x)
    np.testing.assert_allclose(got, expected, rtol=2e-6)
