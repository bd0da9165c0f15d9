"""A function in any spelling goes wherever a formula goes."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ogive as og
from ogive.torch import Activation, Normalized
from tests.spellings.agreement import label

SPELLINGS = pytest.mark.parametrize("xp", [torch, jnp, np], ids=lambda xp: xp.__name__)
BUILT_INS = [
    (og.gelu, [F.gelu, nn.GELU(), functools.partial(jax.nn.gelu, approximate=False)]),
    (og.gelu_tanh, [nn.GELU("tanh"), jax.nn.gelu]),
    (og.relu, [F.relu, torch.relu, nn.ReLU(inplace=True), jax.nn.relu]),
    (og.silu, [F.silu, jax.nn.silu]),
    (og.mish, [nn.Mish(), jax.nn.mish]),
    (og.tanh, [torch.tanh, F.tanh, jnp.tanh, np.tanh]),
    (og.selu, [F.selu, jax.nn.selu]),
    (og.elu, [F.elu, jax.nn.elu]),
    (og.softplus, [F.softplus, jax.nn.softplus]),
    (og.log_sigmoid, [F.logsigmoid, jax.nn.log_sigmoid]),
    (og.softsign, [nn.Softsign(), jax.nn.soft_sign]),
    (og.hard_swish, [F.hardswish, jax.nn.hard_swish]),
    (og.tanh_shrink, [F.tanhshrink]),
    (og.leaky_relu, [F.leaky_relu]),
    (og.identity, [nn.Identity(), jax.nn.identity]),
]


@pytest.mark.parametrize(("ours", "theirs"), BUILT_INS, ids=[label(f) for f, _ in BUILT_INS])
def test_a_built_in_is_ours(ours, theirs):
    assert [og.get(each) for each in theirs] == [ours] * len(theirs)


@SPELLINGS
def test_a_spelling_mixes_with_branches_lists_and_ogive(xp):
    def function(x, c=(0.1, 2.0)):
        y = og.math.stop_gradient(xp.cos(x)) * c[0] + og.math.max(xp.exp(x), c[-1])
        return og.silu(xp.log(y)) if xp.sin(x) > 0.1 and c[0] < 1 else xp.tanh(y)

    def plain(x, c=(0.1, 2.0)):
        y = og.math.stop_gradient(og.math.cos(x)) * c[0] + og.math.max(og.exp(x), c[-1])
        return og.silu(og.math.log(y)) if og.sin(x) > 0.1 and c[0] < 1 else og.tanh(y)

    x, c = np.linspace(-4, 4, 33), [0.5, 0, 3]
    got, expected = (og.activation(f).derivative()(x, c=c) for f in (function, plain))
    np.testing.assert_allclose(got, expected, rtol=1e-14)


@SPELLINGS
def test_a_spelling_declares_a_derivative(xp):
    rules = {"x": xp.cos, "a": lambda a, output: xp.exp(output) * a}
    step = og.activation(lambda x, a=3.0: x > a, derivative=rules)
    assert step.derivative()(4.0) == pytest.approx(np.cos(4))
    assert step.derivative("a")(4.0) == pytest.approx(3 * np.e)


def test_a_formula_from_torch_runs_on_every_library(lib):
    formula = pickle.loads(pickle.dumps(og.get(lambda x: x * F.softplus(x).tanh())))
    x = np.linspace(-5, 5, 11, dtype=np.float32)
    np.testing.assert_allclose(lib.run(formula, x), F.mish(torch.tensor(x)), rtol=1e-5)


def test_it_is_taken_wherever_a_formula_is():
    x = torch.linspace(-2, 2, 8).reshape(2, 4)
    assert og.gain(nn.Mish()) == og.gain("mish")
    assert og.moments(np.tanh) == og.moments("tanh")
    assert og.gated(F.silu) == og.swiglu
    assert repr(Normalized(jax.nn.silu, 4)) == repr(Normalized("silu", 4))
    layer = Activation(lambda x, a=2.0: torch.sin(a * x), 4, learn=["a"])
    torch.testing.assert_close(layer(x), torch.sin(2 * x))
    assert [name for name, _ in layer.named_parameters()] == ["a"]


def test_a_function_gives_the_same_formula_until_what_it_reads_changes():
    scale = 2

    def function(x):
        return scale * torch.tanh(x)

    first = og.get(function)
    assert og.get(function) is first
    scale = 3
    assert og.get(function)(50.0) == 3


def test_a_class_is_no_activation():
    with pytest.raises(TypeError, match="instance"):
        og.gain(nn.GELU)
