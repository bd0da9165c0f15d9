"""What a backward pass keeps, and that its gradients are the same wherever it runs."""

import contextlib
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ogive as og
from ogive.targets.handover import LEAST_ELEMENTS
from ogive.torch import Residual
from tests.gpu.interpreter import interpreted

SHAPE = (6, 7, 5, 49)
ELEMENTS = math.prod(SHAPE)
assert ELEMENTS >= LEAST_ELEMENTS
assert_same = partial(assert_close, rtol=0, atol=0, equal_nan=True)

own = og.activation(lambda x: 3 * x if x > 1 else -x if x < -0.5 else x / 4)
PIECEWISE = {
    "relu": (og.relu, F.relu),
    "leaky_relu": (partial(og.leaky_relu, alpha=0.25), partial(F.leaky_relu, negative_slope=0.25)),
    "relu6": (og.relu6, F.relu6),
    "hard_tanh": (og.hard_tanh, F.hardtanh),
    "hard_sigmoid": (og.hard_sigmoid, F.hardsigmoid),
    "threshold": (partial(og.threshold, at=0.5), partial(F.threshold, threshold=0.5, value=0.0)),
    "hard_shrink": (og.hard_shrink, F.hardshrink),
    "soft_shrink": (og.soft_shrink, F.softshrink),
    "own": (own, lambda x: torch.where(x > 1, 3 * x, torch.where(x < -0.5, -x, x / 4))),
}
LAYOUTS = {
    "dense": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "gaps": lambda x: F.pad(x, (0, 2))[..., :-2],
    "repeated": lambda x: x[:, :1].expand(SHAPE),
}


def noise(seed=0, dtype=torch.float32):
    """Halves, so that many lie on a kink."""
    generator = torch.Generator().manual_seed(seed)
    return (torch.randint(-16, 17, SHAPE, generator=generator) / 2).to(dtype)


def kept_bytes(f, *inputs):
    sizes = []
    with saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
        f(*inputs)
    return sum(sizes)


def results(f, x, cotangent, *others):
    x = x.detach().requires_grad_()
    y = f(x, *others)
    return y, *torch.autograd.grad(y, [x, *(p for p in others if p.requires_grad)], cotangent)


@pytest.fixture(params=["cpu", "triton"])
def target(request):
    if request.param == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("the interpreter is off where there is a GPU")
    with interpreted() if request.param == "triton" else contextlib.nullcontext():
        yield


@pytest.mark.parametrize("name", PIECEWISE)
def test_a_slope_with_few_pieces_keeps_two_bits(name):
    (ours, theirs), x, cotangent = PIECEWISE[name], noise().requires_grad_(), noise(1)
    assert kept_bytes(ours, x) <= ELEMENTS / 4 + 128
    assert_close(results(ours, x, cotangent), results(theirs, x, cotangent))
    with torch.no_grad():
        inferred = ours(x)
    assert_same(ours(x), inferred)


def test_a_slope_with_many_pieces_keeps_its_input():
    stairs = og.activation(lambda x: sum(og.relu(x - at) for at in range(4)))
    x = noise().requires_grad_()
    assert kept_bytes(stairs, x) == x.nbytes
    assert_same(results(stairs, x, noise(1))[1], x.detach().ceil().clamp(0, 4) * noise(1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_packing_with_any_strides(target, layout):
    x = LAYOUTS[layout](noise())
    for arrange in LAYOUTS.values() if layout == "dense" else [LAYOUTS["dense"], LAYOUTS[layout]]:
        cotangent = arrange(noise(1))
        assert_same(results(og.relu6, x, cotangent), results(F.relu6, x, cotangent))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_nan_gives_nan_and_a_slope_of_zero_stops_anything(dtype):
    x, cotangent = noise(dtype=dtype), noise(1, dtype)
    x[0, 0, 0, :4] = torch.tensor([math.nan, math.inf, -math.inf, -1])
    cotangent[0, 0, 0, :4] = torch.tensor([0, 2, math.nan, math.inf])
    expected = torch.where(x > 0, cotangent, torch.where(x.isnan(), x, 0))
    assert_same(results(og.relu, x, cotangent)[1], expected)


def test_pieces_that_hang_on_a_learned_parameter(target):
    x, tau = noise(), torch.linspace(-1, 1, 7).reshape(7, 1, 1).requires_grad_()
    assert kept_bytes(og.tlu, x.requires_grad_(), tau) <= ELEMENTS / 4 + 128 + tau.nbytes
    expected = results(lambda x, tau: torch.where(x <= tau, tau, x), x, noise(1), tau)
    assert_same(results(og.tlu, x, noise(1), tau), expected)


def test_the_input_and_the_output_may_be_changed_in_place():
    leaf = noise().requires_grad_()
    x = leaf * 1
    y = og.relu(x).neg_()
    x.detach().fill_(-1)
    for _ in range(2):
        y.backward(noise(1), retain_graph=True)
    assert_same(leaf.grad, -2 * noise(1) * (leaf > 0))


def test_higher_derivatives_reach_an_input_that_was_let_go():
    def derivatives(f):
        leaf, cotangent = noise(dtype=torch.float64).requires_grad_(), noise(1).double()
        y, found = f(leaf * leaf - 3 * leaf), []
        for _ in range(3):
            (y,) = torch.autograd.grad(y * y, leaf, cotangent, create_graph=True)
            found.append(y)
        return found

    assert_close(*map(derivatives, PIECEWISE["own"]))
    x = noise().flatten().index_fill(0, torch.tensor(3), math.nan).requires_grad_()
    (slope,) = torch.autograd.grad(og.relu(x).sum(), x, create_graph=True)
    assert_same(torch.autograd.grad(slope.sum(), x)[0], x.detach().abs() * 0)


def test_a_slope_with_a_derivative_of_its_own_keeps_its_input():
    ramp = og.activation(derivative=lambda x: og.spike(x))(lambda x: 0 if x <= 0 else x)
    x = noise().requires_grad_()
    (slope,) = torch.autograd.grad(ramp(x).sum(), x, create_graph=True)
    assert_close(torch.autograd.grad(slope.sum(), x)[0], 1 / (1 + (math.pi * x) ** 2))


def test_a_weighted_sum_keeps_nothing():
    mixed = og.activation(lambda x, y, a=0.5: (a * x + y, x - y))
    x, y = (noise(seed)[0, 0].requires_grad_() for seed in (0, 1))
    assert kept_bytes(mixed, x, y) == kept_bytes(Residual(torch.nn.Identity()), x) == 0
    cotangent = noise(2)[0, 0]
    first, _ = mixed(x, y)
    assert_same(torch.autograd.grad(first, (x, y), cotangent), (cotangent / 2, cotangent))
    assert mixed(torch.ones(2), torch.ones(2), math.nan)[0].isnan().all()


def test_a_batch_of_cotangents():
    x, cotangents = LAYOUTS["channels last"](noise()).requires_grad_(), torch.stack([noise(1)] * 2)
    (got,) = torch.autograd.grad(og.relu(x), x, cotangents, is_grads_batched=True)
    assert_same(got, cotangents * (x > 0))


@pytest.mark.parametrize("name", ["relu", "softmax"])
def test_a_checkpoint_whose_input_comes_back_in_another_order(name):
    ours, theirs = getattr(og, name), partial(F.softmax, dim=-1) if name == "softmax" else F.relu
    x = LAYOUTS["channels last"](noise())
    expected = results(theirs, x, noise(1))
    for f in (ours, partial(checkpoint, ours, use_reentrant=False)):
        with saved_tensors_hooks(
            lambda t: torch.empty(t.shape, dtype=t.dtype).copy_(t), lambda t: t
        ):
            assert_close(results(f, x, noise(1)), expected)


def test_a_row_keeps_its_statistics(target):
    axis = (1, 2)
    x, f = noise().requires_grad_(), partial(og.log_softmax, axis=axis)
    assert x.nbytes < kept_bytes(f, x) < 1.2 * x.nbytes
    expected = results(lambda x: x - x.logsumexp(axis, keepdim=True), x.double(), noise(1).double())
    assert_close(results(f, x, noise(1)), expected, check_dtype=False, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("f", [og.softmax, og.sparsemax])
def test_kept_statistics_change_no_result(f):
    x = (noise() + noise(2) / 17).requires_grad_()
    y, gradient = results(f, x, noise(1))
    assert_same(y, f(x.detach()))
    assert_close(gradient, torch.autograd.grad(f(x), x, noise(1), create_graph=True)[0])


@pytest.mark.skipif(torch.__version__ < (2, 13), reason="torch 2.11 keeps the inputs instead")
def test_a_compiled_graph_keeps_the_same():
    def f(x):
        return og.relu(x) + og.softmax(x)

    torch.compiler.reset()
    compiled = torch.compile(f, backend="aot_eager", fullgraph=True, dynamic=True)
    x = noise().requires_grad_()
    assert kept_bytes(compiled, x) == kept_bytes(f, x) > x.nbytes + ELEMENTS / 4
    for rows in (6, 3):
        inputs = noise()[:rows].clone(), noise(1)[:rows].clone()
        assert_close(results(compiled, *inputs), results(f, *inputs))


@pytest.mark.slow
def test_compiled_autograd():
    from torch._dynamo import compiled_autograd

    torch.compiler.reset()
    x = LAYOUTS["channels last"](noise()).requires_grad_()
    y = og.softmax(og.relu(x))
    with compiled_autograd._enable(torch.compile(fullgraph=True, backend="aot_eager")):
        y.backward(noise(1))
    assert_close(x.grad, results(lambda x: x.relu().softmax(-1), x, noise(1))[1])
