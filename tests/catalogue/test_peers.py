"""Agreement with torch and jax.nn, on ordinary inputs and at kinks; and their names for things."""

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F

import ogive as og
from benchmarks.accuracy import peers

ORDINARY = np.random.default_rng(0).uniform(-7, 7, 500)
KINKS = np.array([-3, -1, -0.5, -0.0, 0, 0.5, 1, 3, 6])


def ours(name, x, **params):
    return peers.torch_derivatives(lambda x: og.get(name)(x, **params), x)


@pytest.mark.parametrize("name", peers.TORCH)
def test_torch(name):
    # torch's hardsigmoid has the slope 1/6 rounded to float32.
    for got, theirs in zip(
        ours(name, ORDINARY), peers.torch_derivatives(peers.TORCH[name], ORDINARY), strict=False
    ):
        np.testing.assert_allclose(got, theirs, rtol=1e-7, atol=1e-13)
    at_kinks = peers.torch_derivatives(peers.TORCH[name], KINKS)
    np.testing.assert_allclose(ours(name, KINKS)[:2], at_kinks[:2], rtol=1e-7, atol=1e-13)


@pytest.mark.parametrize("name", peers.JAX)
@pytest.mark.sampled(4)
def test_jax(name):
    theirs = peers.jax_derivatives(peers.JAX[name], ORDINARY)
    np.testing.assert_allclose(ours(name, ORDINARY), theirs, rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "params", "theirs"),
    [
        ("elu", {"alpha": 1.75}, F.elu),
        ("celu", {"alpha": 0.375}, F.celu),
        ("leaky_relu", {"alpha": -0.75}, F.leaky_relu),
        ("softplus", {"beta": 2.5}, F.softplus),
        ("hard_tanh", {"low": -0.5, "high": 3.0}, F.hardtanh),
        ("hard_shrink", {"lambd": 1.0}, F.hardshrink),
        ("soft_shrink", {"lambd": 1.0}, F.softshrink),
        ("soft_shrink", {"lambd": 0.0}, F.softshrink),
        ("threshold", {"at": 0.5, "value": -2.0}, F.threshold),
    ],
)
def test_torch_with_parameters(name, params, theirs):
    x = np.concatenate([ORDINARY, KINKS])
    expected = peers.torch_derivatives(lambda x: theirs(x, *params.values()), x)
    np.testing.assert_allclose(ours(name, x, **params)[:2], expected[:2], rtol=1e-7, atol=1e-13)


@pytest.mark.parametrize(
    "name",
    [
        "CELU",
        "ELU",
        "GELU",
        "GLU",
        "Hardshrink",
        "Hardsigmoid",
        "Hardswish",
        "Hardtanh",
        "Identity",
        "LeakyReLU",
        "LogSigmoid",
        "Mish",
        "PReLU",
        "ReLU",
        "ReLU6",
        "SELU",
        "SiLU",
        "Sigmoid",
        "Softplus",
        "Softshrink",
        "Softsign",
        "Tanh",
        "Tanhshrink",
    ],
)
def test_names_of_torch_modules(name):
    x = torch.from_numpy(ORDINARY)
    torch.testing.assert_close(og.get(name)(x), getattr(torch.nn, name)().double()(x))


@pytest.mark.parametrize(
    "name", ["hard_silu", "soft_sign", "swish", "log_softmax", "glu", "identity"]
)
def test_names_in_jax(name):
    with jax.enable_x64():
        np.testing.assert_allclose(og.get(name)(ORDINARY), getattr(jax.nn, name)(ORDINARY), 1e-12)


@pytest.mark.parametrize(
    ("alias", "name"),
    [
        ("logistic", "sigmoid"),
        ("linear", "identity"),
        ("exponential", "exp"),
        ("gelu_new", "gelu_tanh"),
        ("gelu_fast", "gelu_tanh"),
        ("gelu_pytorch_tanh", "gelu_tanh"),
        ("gelu_python", "gelu"),
        ("QuickGELU", "quick_gelu"),
        ("Hard_Swish", "hard_swish"),
        ("relu_squared", "relu2"),
        ("SwiGLU", "swiglu"),
    ],
)
def test_aliases(alias, name):
    assert og.get(alias) is getattr(og, name)


def test_every_name_finds_the_attribute_of_that_name():
    for name in og.names():
        assert og.get(name) is og.get(name.upper().replace("_", "")) is getattr(og, name)
