"""The norms against mpmath over the whole range, and their edges."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import ogive as og
from benchmarks.accuracy import contract, norms, peers
from benchmarks.accuracy.definitions import NORMS

INF, NAN = np.inf, np.nan
every_norm = pytest.mark.parametrize("name", NORMS)


@functools.cache
def reference(name, dtype, eps):
    return norms.Exact(name, norms.rows(dtype, 20), eps=eps)


@every_norm
@pytest.mark.parametrize("eps", [0.0, 1e-6])
@pytest.mark.sampled(9)
def test_two_derivatives(name, eps):
    x = norms.rows(np.float32, 20)
    results = peers.torch_row_derivatives(functools.partial(og.get(name), eps=eps), x)
    for order, got in enumerate(results):
        assert reference(name, np.float32, eps).worst(got, order) <= contract.K[order], order


@every_norm
@pytest.mark.sampled(4)
def test_float64(name):
    got = og.get(name)(norms.rows(np.float64, 20), eps=0.0)
    assert reference(name, np.float64, 0.0).worst(got[:, :1], 0) <= contract.K[0]


@pytest.mark.every_path
def test_every_path(lib):
    got = lib.run(og.layer_norm, norms.rows(np.float32, 20), eps=0.0)
    assert reference("layer_norm", np.float32, 0.0).worst(got[:, :1], 0) <= contract.K[0]


def test_a_row_does_not_depend_on_its_neighbours_or_its_axis():
    x, f = norms.rows(np.float32, 20), functools.partial(og.layer_norm, eps=0.0)
    np.testing.assert_array_equal(f(x), [f(row) for row in x])
    np.testing.assert_allclose(f(x.T.copy(), axis=0).T, f(x), atol=2e-6)


@every_norm
@pytest.mark.parametrize("eps", [0.0, 1e-6])
def test_edges(name, eps):
    f = functools.partial(og.get(name), eps=eps)
    x = np.zeros((4, norms.LENGTH), np.float32)
    x[1:, :2] = [NAN, INF], [-INF, 5], [-1e30, 5]
    zeros, with_nan, limit, far = f(x)
    assert (zeros == f.func.defaults.get("bias", 0)).all()
    assert np.isnan(with_nan).all()
    np.testing.assert_allclose(limit, far, atol=1e-6)
    assert f(x[:0]).shape == (0, norms.LENGTH)


@pytest.mark.parametrize("value", [0.1, 1e6 + 0.1, 1e30, 3e38])
def test_layer_norm_of_a_constant_row_is_zero(value):
    assert not og.layer_norm(np.full((2, 1001), value, np.float32), eps=1e-5).any()


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_squares_do_not_overflow(dtype):
    x = np.random.default_rng(0).normal(0, 3000, (2, 500)).astype(dtype)
    got, wide = og.rms_norm(x), og.rms_norm(x.astype(np.float32))
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype(np.float32), wide, 0.505 * float(jnp.finfo(dtype).eps))
