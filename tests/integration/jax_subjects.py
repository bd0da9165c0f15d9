"""The subjects as JAX sees them."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.integration import subjects


def arrays(rows=4, dtype=np.float32):
    return [jnp.asarray(array) for array in subjects.inputs(rows, dtype)]


def with_gradients(functions):
    """One function that gives each one's output, and the gradients of a loss on that output."""

    def one(f, x, p):
        y, pull_back = jax.vjp(f, x, p)
        return y, pull_back(jnp.cos(y))

    return lambda x, p: {name: one(f, x, p) for name, f in functions.items()}


def assert_close(got, expected, tolerance=2e-5):
    def check(path, a, b):
        assert (a.shape, a.dtype) == (b.shape, b.dtype), path
        np.testing.assert_allclose(a, b, tolerance, tolerance, equal_nan=False, err_msg=str(path))

    jax.tree.map_with_path(check, got, expected)
