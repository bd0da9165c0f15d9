"""float16 and bfloat16 are computed in float32 and rounded once."""

import jax.numpy as jnp
import numpy as np
import pytest

import ogive as og

HALVES = [np.float16, jnp.bfloat16]
pytestmark = [pytest.mark.every_path, pytest.mark.parametrize("dtype", HALVES)]


def assert_rounded_once(got, wide, dtype):
    """Within half a spacing of the float32 result, give or take that result's own error."""
    assert got.dtype == dtype
    info = jnp.finfo(dtype)
    with np.errstate(all="ignore"):
        wide = np.where(np.abs(wide) > float(info.max), wide.astype(dtype).astype(wide.dtype), wide)
    floor = max(float(info.smallest_subnormal) / 2, 1e-34)
    np.testing.assert_allclose(got.astype(np.float32), wide, 0.505 * float(info.eps), 1.01 * floor)


@pytest.mark.parametrize("name", ["identity", "gelu_tanh", "exp"])
@pytest.mark.sampled(4)
def test_every_bit_pattern(lib, name, dtype):
    x, f = np.arange(2**16, dtype=np.uint16).view(dtype), og.get(name)
    with np.errstate(invalid="ignore"):
        wide = x.astype(np.float32)
    for form in [f, lib.grad(f) if "autodiff" in lib.abilities else f.derivative()]:
        assert_rounded_once(lib.run(form, x), lib.run(form, wide), dtype)


@pytest.mark.parametrize("name", ["softmax", "entmax15", "swiglu"])
@pytest.mark.sampled(4)
def test_rows_accumulate_in_float32(lib, name, dtype):
    x = np.random.default_rng(0).normal(0, 0.1, (3, 5000)).astype(dtype)
    assert_rounded_once(
        lib.run(og.get(name), x), lib.run(og.get(name), x.astype(np.float32)), dtype
    )


def test_a_wider_parameter_is_neither_rounded_nor_widens_the_result(lib, dtype):
    x, alpha = np.linspace(-60, 0, 200).astype(dtype), np.full(200, 1.0009, np.float32)
    assert_rounded_once(lib.run(og.prelu, x, alpha), x.astype(np.float32) * alpha, dtype)


@pytest.mark.needs("autodiff")
def test_a_parameters_gradient_is_summed_in_float32(lib, dtype):
    gradient = lib.run(lib.grad(og.prelu, 1), np.full((10_000, 3), -0.25, dtype), np.ones(3, dtype))
    assert_rounded_once(gradient, np.full(3, -2500, np.float32), dtype)
