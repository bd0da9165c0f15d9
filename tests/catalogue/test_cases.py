"""Inputs that other libraries get wrong, each with its value from mpmath."""

import numpy as np
import pytest

import ogive as og

f16, f32, f64 = np.float16, np.float32, np.float64

CASES = [
    # A derivative taken from the rounded output.
    ("sigmoid", 1, f32(17), 4.139937376e-8),
    ("tanh", 1, f32(10), 8.244614456e-9),
    ("elu", 1, f32(-18), 1.522997974e-8),
    ("silu", 2, f64(40), -1.614374617e-16),
    # A switch-over point that shows.
    ("softplus", 2, f32(21), 7.582560416e-10),
    # Cancellation in a tail, and near 0.
    ("gelu", 0, f32(-5.5), -1.044425936e-7),
    ("gelu_tanh", 0, f32(-6), -8.439646701e-11),
    ("squareplus", 0, f32(-10000), 9.9999999e-5),
    ("tanh_shrink", 0, f32(2**-10), 3.104407398e-10),
    # A removable singularity.
    ("sinc", 1, f32(2**-14), -2.034505208e-5),
    ("sinc", 2, f32(2**-14), -0.333333333),
    # Overflow on the way to a finite result.
    ("gelu_tanh", 1, f16(300), 1),
    ("bent_identity", 0, f32(2**70), 1.770887431e21),
    ("inv_softplus", 0, f32(100), 100),
    # Infinity times zero.
    ("gelu", 0, f32(-np.inf), 0),
    ("gelu", 0, f32(np.inf), np.inf),
    ("silu", 0, f32(-np.inf), 0),
]


@pytest.mark.parametrize(("name", "order", "x", "right"), CASES)
def test_elementwise(lib, name, order, x, right):
    forms = [og.get(name)] * (2 if "autodiff" in lib.abilities else 1)
    for _ in range(order):
        forms = [forms[0].derivative(), *(lib.grad(form) for form in forms[1:])]
    for got in lib.run(lambda x: [form(x) for form in forms], np.array([x])):
        assert got.dtype == x.dtype
        np.testing.assert_allclose(got, right, rtol=1e-9 if x.dtype == f64 else 4e-6)


def test_removable_points_in_a_parameter(lib):
    near = lib.run(og.soft_exponential, np.array([2.0]), alpha=1e-8)
    np.testing.assert_allclose(near, 2.00000003, rtol=1e-15)
    x = np.float32([-1e30, -2, 0, 1e-30, 3])
    np.testing.assert_array_equal(lib.run(og.snake, x, alpha=0), x)


def test_log_softmax_near_zero(lib):
    np.testing.assert_allclose(lib.run(og.log_softmax, f32([20, 0]))[0], -2.06115362e-9, rtol=1e-6)


def test_log_softmax_of_more_entries_than_float16_can_count(lib):
    np.testing.assert_array_equal(lib.run(og.log_softmax, np.zeros(70_000, f16)), f16(-11.156))


def test_a_fully_masked_row(lib):
    assert lib.run(og.softmax, f32([-np.inf, -np.inf])).tolist() == [0, 0]


def test_ties(lib):
    assert lib.run(og.k_sparse, np.ones(10, f32), k=3).nonzero()[0].tolist() == [0, 1, 2]


def test_python_numbers_are_computed_in_float64():
    assert og.soft_exponential(2, alpha=1e-8) == pytest.approx(2.00000003, rel=1e-15, abs=0)
    assert type(og.inv_softplus(1)) is float
    assert og.inv_softplus(1.0) == pytest.approx(0.5413248546129181, rel=1e-15, abs=0)
