import equinox as eqx
import jax
import numpy as np
import pytest
import torch
from flax import nnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import kstest

import ogive.equinox
import ogive.flax
import ogive.linen
import ogive.torch
from tests.layers.drivers import normal

X = np.tile(np.float32([-1.0, 2.0]), (2000, 1))


def test_maxout(make):
    x = normal(4, 4, 4)
    axis = make.default_axis % 3
    assert_array_equal(make("Maxout")(x), x.max(axis))
    assert_array_equal(make("Maxout", 2, axis=1)(x), x.reshape(4, 2, 2, 4).max(2))


def test_k_sparse(make):
    x = normal(4, 4, 4)
    second = np.sort(x, make.default_axis).take([-2], make.default_axis)
    assert_array_equal(make("KSparse", 2)(x), np.where(x >= second, x, 0))


@pytest.mark.parametrize("module", [ogive.torch, ogive.flax, ogive.equinox])
@pytest.mark.parametrize(
    ("kind", "args", "message"),
    [("KSparse", [-1], "`k`"), ("Maxout", [0], "`pieces`"), ("RReLU", [0.5, 0.1], "lower <=")],
)
def test_bad_arguments(module, kind, args, message):
    with pytest.raises(ValueError, match=message):
        getattr(module, kind)(*args)


def torch_rrelu(seed):
    torch.manual_seed(seed)
    layer, x = ogive.torch.RReLU(0.1, 0.5), torch.tensor(X)
    return layer(x), layer(x), layer.eval()(x)


def nnx_rrelu(seed):
    layer = ogive.flax.RReLU(0.1, 0.5, rngs=nnx.Rngs(seed))
    call = nnx.jit(lambda layer: layer(X))
    return call(layer), call(layer), nnx.view(layer, deterministic=True)(X)


def linen_rrelu(seed):
    layer = ogive.linen.RReLU(0.1, 0.5).bind({}, rngs={"dropout": jax.random.key(seed)})
    return layer(X, False), layer(X, False), layer(X, True)


def equinox_rrelu(seed):
    layer = ogive.equinox.RReLU(0.1, 0.5)
    first, second = jax.random.split(jax.random.key(seed))
    return layer(X, key=first), layer(X, key=second), eqx.nn.inference_mode(layer)(X)


@pytest.mark.parametrize("run", [torch_rrelu, nnx_rrelu, linen_rrelu, equinox_rrelu])
def test_rrelu(run):
    first, second, evaluated = map(np.asarray, run(seed=0))
    assert kstest(-first[:, 0], "uniform", (0.1, 0.4)).pvalue > 1e-3
    assert_array_equal(first[:, 1], 2)
    assert (first != second)[:, 0].mean() > 0.99
    assert_array_equal(run(seed=0)[0], first)
    assert_allclose(evaluated, X * [0.3, 1], rtol=1e-6)


def test_rrelu_backward_uses_the_slopes_that_were_drawn():
    x = torch.tensor(X, requires_grad=True)
    y = ogive.torch.RReLU()(x)
    y.sum().backward()
    torch.testing.assert_close(x.grad, y / x)


@pytest.mark.parametrize("module", [ogive.flax, ogive.equinox])
def test_randomness_needs_a_key(module):
    with pytest.raises(ValueError, match=r"rngs|key"):
        module.RReLU()(X)
    with pytest.raises(ValueError, match="random key"):
        module.BiasSELUNorm(3, bias_init=jax.nn.initializers.normal())
