"""Beside a half-precision array, no other argument is rounded to half precision before its use."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ogive as og

LARGE = 100_000  # float16 ends at 65,504


@pytest.fixture(params=[np, jnp], ids=["numpy", "jax"])
def xp(request):
    return request.param


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
@pytest.mark.parametrize("kind", [int, float, np.int32, np.float32, "array"])
def test_a_parameter(xp, dtype, kind):
    def given(value):
        return xp.asarray([value], np.int32) if kind == "array" else kind(value)

    x = xp.asarray([0, 2.0**-14], dtype)
    assert og.swish(x, given(LARGE))[0] == 0
    y = og.prelu(-x, alpha=given(LARGE))
    assert (y.dtype, y[1]) == (dtype, np.asarray(-LARGE * 2.0**-14, dtype))
    assert og.soft_shrink(xp.asarray([2304], dtype), given(2303))[0] == 1


@pytest.mark.parametrize("kind", [int, float])
def test_a_number_as_the_input(xp, kind):
    y = og.prelu(kind(-LARGE), alpha=xp.asarray([2.0**-10], np.float16))
    assert (y.dtype, y[0]) == (np.float16, np.float16(-LARGE * 2.0**-10))
    mean, _ = og.moments("sin", kind(2049), xp.zeros(1, np.float16))
    assert mean[0] == np.float16(np.sin(2049))


def test_integers_in_a_gated_unit(xp):
    large, small = xp.asarray([LARGE], np.int32), xp.asarray([2.0**-10], np.float16)
    with jax.numpy_dtype_promotion("standard"):
        results = og.reglu(large, small), og.reglu(small, large)
    np.testing.assert_allclose(results, LARGE * 2.0**-10, rtol=1e-3)
