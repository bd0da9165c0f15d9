"""`rarely`, `product_or_zero` and `straight_through`, as a user's formula has them."""

import numpy as np
import pytest

import ogive as og
from ogive.math import product_or_zero, rarely, straight_through

X = np.array([-np.inf, -2.0, 0.5, 3.0, np.nan])


@pytest.mark.parametrize("test", [lambda x: x > 1, lambda x: ~(x <= 1)])
def test_rarely_is_a_choice_to_values_slopes_and_moments(test):
    f = og.activation(lambda x: rarely(test(x), 5 * x, 0))
    np.testing.assert_array_equal(
        [f(X), f.derivative()(X)], [[0, 0, 0, 15, np.nan], [0, 0, 0, 5, np.nan]]
    )
    assert og.moments(f)[0] == pytest.approx(5 * np.exp(-0.5) / np.sqrt(2 * np.pi), rel=1e-12)


def test_a_product_with_zero_is_zero():
    np.testing.assert_array_equal(product_or_zero(X, 0.0), [0, 0, 0, 0, np.nan])
    np.testing.assert_array_equal(product_or_zero(X, 2.0), 2 * X)


def test_straight_through_takes_the_value_from_one_and_the_slope_from_the_other():
    f = og.activation(lambda x: straight_through(og.math.sign(x), x * x))
    np.testing.assert_array_equal([f(X), f.derivative()(X)], [np.sign(X), 2 * X])
    assert og.moments(f) == pytest.approx((0, 1), abs=1e-12)
