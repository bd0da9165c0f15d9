"""Gated units, on two arrays and on one packed array."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ogive as og
from benchmarks.accuracy import contract
from benchmarks.accuracy.definitions import CATALOGUE
from tests.catalogue.subjects import assert_meets_contract

GATES = {"glu": "sigmoid", "reglu": "relu", "geglu": "gelu", "swiglu": "silu"}


def draw():
    gate = contract.inputs(np.float32, 90)
    return gate, np.random.default_rng(0).uniform(-1, 1, gate.shape).astype(np.float32)


@functools.cache
def reference(name):
    gate, value = draw()
    f = CATALOGUE[GATES[name]]
    return contract.exact(lambda x, value: f(x) * value, gate, {"value": value}, in_params=True)


@pytest.mark.every_path
@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("packed", [False, True], ids=["separate", "packed"])
@pytest.mark.parametrize("name", GATES)
@pytest.mark.sampled(4)
def test_accuracy(lib, name, packed):
    def f(gate, value):
        unit = og.get(name)
        return unit(lib.xp.concatenate([value, gate])) if packed else unit(gate, value)

    forms = [f, lib.grad(f, (0, 1)), lib.grad(lib.grad(f), (0, 1))]
    y, first, second = lib.run(lambda *arrays: [form(*arrays) for form in forms], *draw())
    assert_meets_contract(reference(name), y)
    for i, wrt in enumerate(["x", "value"]):
        assert_meets_contract(reference(name), first[i], (wrt,))
        assert_meets_contract(reference(name), second[i], ("x", wrt))


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_packed_order_is_that_of_torch(lib, axis):
    x = np.random.default_rng(0).normal(size=(2, 6, 38))
    expected = F.glu(torch.from_numpy(x), axis).numpy()
    np.testing.assert_allclose(lib.run(og.glu, x, axis=axis), expected, rtol=1e-14)
    swapped = np.roll(x, x.shape[axis] // 2, axis)
    np.testing.assert_allclose(
        lib.run(og.glu, swapped, axis=axis, gate_first=True), expected, 1e-14
    )


@pytest.mark.needs("autodiff")
def test_any_formula_with_its_parameters(lib):
    rng = np.random.default_rng(0)
    x, alpha, unit = rng.normal(size=(5, 8)), rng.normal(size=4), og.gated("prelu")
    value, gate = x[:, :4], x[:, 4:]
    for f in (lambda x, a: unit(x, alpha=a), lambda x, a: unit(x[:, 4:], x[:, :4], alpha=a)):
        np.testing.assert_allclose(
            lib.run(f, x, alpha), np.where(gate > 0, 1, alpha) * gate * value
        )
        in_alpha = lib.run(lib.grad(f, 1), x, alpha)
        np.testing.assert_allclose(in_alpha, (np.minimum(gate, 0) * value).sum(0))


def test_limits_and_nan(lib):
    gate, value = np.float32([-np.inf, np.inf, np.nan, 1]), np.float32([2, -2, 1, np.nan])
    expected = [0, -np.inf, np.nan, np.nan]
    np.testing.assert_array_equal(lib.run(og.swiglu, gate, value), expected)
    np.testing.assert_array_equal(lib.run(og.swiglu, np.concatenate([value, gate])), expected)


@pytest.mark.needs("autodiff")
def test_nan_in_the_value_reaches_the_gradient_where_the_gate_is_flat(lib):
    x = np.float32([np.nan, -1])
    assert np.isnan(lib.run(lib.grad(og.reglu), x)).all()
    assert np.isnan(lib.run(lib.grad(og.reglu, (0, 1)), x[1:], x[:1])).all()
