"""A call that follows one of the same shape takes a short way, and must notice all that differs."""

import random

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

import ogive as og
from ogive.torch import Activation, UnitLinear

SIDE = 6
LAYOUTS = [torch.clone] * 4 + [
    torch.t,
    lambda x: x[:1].expand_as(x),
    lambda x: (x * 1j).conj().imag,
]


def leaky(rng, dtype):
    alpha = rng.choice([0.0, 0.25, 0.5, torch.tensor(0.75, dtype=dtype)])
    return lambda x: og.leaky_relu(x, alpha=alpha), lambda x: x.where(x > 0, alpha * x), []


def softmax(rng, dtype):
    axis = rng.choice([0, 1])
    return lambda x: og.softmax(x, axis=axis), lambda x: x.softmax(axis), []


def learned(rng, dtype):
    layer = Activation("prelu", SIDE, alpha=rng.random(), dtype=dtype)
    return layer, lambda x: functional.prelu(x, layer.alpha), [layer.alpha]


def linear(rng, dtype):
    layer = UnitLinear(SIDE, SIDE, centre=rng.random() < 0.2, dtype=dtype)

    def plain(x):
        return x @ functional.normalize(layer.weight - layer.centre * layer.weight.mean(1, True)).T

    return layer, plain, [layer.weight]


@pytest.mark.parametrize("draw", [leaky, softmax, learned, linear])
def test_calls_that_differ_in_one_way_at_a_time(draw):
    rng = random.Random(0)
    torch.manual_seed(0)
    for _ in range(150):
        dtype = rng.choice([torch.float32] * 5 + [torch.float64])
        ours, theirs, parameters = draw(rng, dtype)
        x, cotangent = (rng.choice(LAYOUTS)(torch.randn(SIDE, SIDE, dtype=dtype)) for _ in "xy")
        wanted = [n for n in (x, *parameters) if n.requires_grad_(rng.random() < 0.8).requires_grad]
        with rng.choice([torch.enable_grad] * 4 + [torch.no_grad, torch.inference_mode])():
            y, expected = ours(x), theirs(x)
        assert_close(y, expected)
        assert y.requires_grad == expected.requires_grad
        if y.requires_grad:
            assert_close(*(torch.autograd.grad(n, wanted, cotangent) for n in (y, expected)))


def test_autocast_is_noticed_between_equal_calls():
    layer, x = UnitLinear(SIDE, SIDE), torch.randn(3, SIDE)
    for is_on in False, False, True, False:
        with torch.autocast("cpu", torch.bfloat16, is_on):
            assert layer(x).dtype is functional.linear(x, layer.weight).dtype


def test_a_missing_cotangent_gives_no_gradient():
    class Blocking(torch.autograd.Function):
        forward = staticmethod(lambda ctx, y: y.clone())
        backward = staticmethod(lambda ctx, cotangent: None)

    x, layer = torch.ones(2, SIDE, requires_grad=True), UnitLinear(SIDE, SIDE)
    Blocking.apply(layer(og.gelu(x))).sum().backward()
    assert x.grad is layer.weight.grad is None


def test_a_sparse_cotangent_is_refused_clearly():
    rows = og.gelu(torch.ones(3, SIDE, requires_grad=True))
    with pytest.raises(TypeError, match="dense"):
        functional.embedding(torch.tensor([1]), rows, sparse=True).sum().backward()
