"""Cases in which a compiler is easily wrong."""

import copy
import importlib.metadata
import tomllib
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ogive as og
from ogive.torch import explain
from ogive.torch.backend import regions
from ogive.torch.backend.compiler import compile_graph
from tests.backend.comparing import assert_as_eager, compiled


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def block():
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU(), nn.Dropout(), nn.Linear(8, 8))


def test_the_entry_point_names_the_backend():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text("utf-8"))
    value = project["project"]["entry-points"]["torch_dynamo_backends"]["ogive"]
    assert importlib.metadata.EntryPoint("ogive", value, "").load() is compile_graph


def test_a_mode_is_refused():
    with pytest.raises(Exception, match="takes no mode"):
        compiled(lambda x: x.sin(), mode="max-autotune")(torch.ones(2))


def test_a_graph_that_cannot_be_read_still_runs(monkeypatch):
    monkeypatch.setattr(regions, "Partition", None)
    with pytest.warns(RuntimeWarning, match="could not read a graph"):
        assert_as_eager(block(), leaf(6, 8))


def test_a_cast_to_half_precision_rounds():
    def error(x):
        return ((x.sin().bfloat16().float() - x.sin()) * 256).tanh()

    x = torch.randn(64)
    assert error(x).abs().max() > 0.1
    assert_as_eager(error, x, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.sampled(2)
def test_autocast_and_half_precision(dtype):
    class Model(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", dtype):
                h = super().forward(x)
                return x + h.sigmoid() * (h > 0.1), F.silu(h) * h

    assert_as_eager(Model(*block()), leaf(6, 8), tolerance=0.03)


@pytest.mark.parametrize("masking", ["none", "causal", "booleans", "numbers"])
@pytest.mark.kernels
def test_attention_with_dropout(masking):
    allowed = torch.rand(5, 6) < 0.7
    allowed[0] = False
    options = {
        "causal": {"is_causal": True, "scale": 0.3},
        "booleans": {"attn_mask": allowed},
        "numbers": {"attn_mask": torch.randn(2, 1, 5, 6)},
    }.get(masking, {})

    def attend(query, key, value):
        return F.scaled_dot_product_attention(query, key, value, dropout_p=0.2, **options)

    args = leaf(2, 3, 5, 4), leaf(2, 3, 6, 4), leaf(2, 3, 6, 4)
    assert_as_eager(attend, *args, order=2)
    assert explain(attend, *args).fused["dropout"] == 1


def test_a_tensor_that_lends_its_dtype_need_not_broadcast():
    def function(x, other):
        held = (x * 2).detach_()
        return (x.sin().type_as(other) * held).to(other).exp()

    assert_as_eager(function, leaf(4, 1), torch.randn(3, 5))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("compiled_autograd", [False, True])
def test_a_whole_step_may_be_compiled(compiled_autograd):
    def step(model, optimizer):
        model(x).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    x, first = torch.randn(6, 8), nn.Sequential(nn.BatchNorm1d(8), block())
    second = copy.deepcopy(first)
    with torch._dynamo.config.patch(compiled_autograd=compiled_autograd):
        for model, run in (first, step), (second, compiled(step)):
            torch.manual_seed(0)
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for _ in range(3):
                run(model, optimizer)
    assert_close(second.state_dict(), first.state_dict())


def test_a_nan_that_is_masked_later_reaches_no_gradient():
    def loss(x, target):
        return (F.relu(x - target) * 2 + x)[:2].sum()

    assert_as_eager(loss, leaf(3), torch.tensor([0.0, 1.0, torch.nan]))


def test_what_torch_does_not_keep_may_be_overwritten():
    def function(x, state):
        hidden = x * 2
        result = (hidden + state).tanh() * 3
        hidden.zero_()
        return result

    assert_as_eager(function, leaf(4, 8), torch.randn(8), afterwards=lambda _, s: s.zero_())


def test_what_torch_keeps_may_not():
    x = leaf(4, 8) * 1
    y = compiled(lambda x: x.sin() * 2)(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


def test_inputs_may_come_to_share_memory():
    def function(a, b):
        before = a.sin()
        b.add_(1)
        return before * 2

    ours, x = compiled(function), torch.randn(2, 8)
    ours(x[0], x[1])
    expected = x[0].sin() * 2
    assert_close(ours(x[0], x[0]), expected)


def test_dropout_that_is_off_returns_its_input_itself():
    def function(x):
        h = x * 2
        F.dropout(h, 0.5, False).sigmoid_()
        return h.exp() + 1

    assert_as_eager(function, torch.randn(4, 8))


def test_a_returned_value_lies_on_the_way_to_the_others():
    def function(x):
        h = x.sin() * 2
        return h, h.cos() * 2

    h, y = compiled(function)(leaf(8))
    assert_close(torch.autograd.grad(y.sum(), h)[0], -2 * h.sin())


@pytest.mark.parametrize("momentum", [0.3, pytest.param(None, marks=pytest.mark.slow)])
def test_batch_norm_used_twice_with_a_large_mean(momentum):
    norm = nn.BatchNorm1d(3, momentum=momentum)
    model = nn.Sequential(norm, nn.SiLU(), norm)
    assert_as_eager(model, (torch.randn(16, 3, 9) + 100).requires_grad_(), tolerance=2e-4)


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("inside", [False, True])
def test_a_checkpoint_draws_the_same_dropout_again(inside, reentrant):
    def gradient(function):
        torch.manual_seed(0)
        function(x).square().sum().backward()
        result, x.grad = x.grad, None
        return result

    def around(function):
        return lambda x: checkpoint(function, x, use_reentrant=reentrant)

    model, x = block(), leaf(6, 8)
    ours = compiled(around(model)) if inside else around(compiled(model))
    assert_close(gradient(ours), gradient(model))


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.exp()
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, cotangent):
        x, y = ctx.saved_tensors
        return cotangent * (y + x * x)


def test_a_custom_function_has_its_second_derivative():
    assert_as_eager(lambda x: Square.apply(x.sin() * 2).cos(), leaf(8), order=2)


def residual(net, x):
    u = net(x)
    (slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
    (curvature,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    return curvature[:, :1] + u * slope[:, 1:]


class Physics(nn.Sequential):
    def forward(self, x):
        return residual(super().forward, x)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("f", [nn.Tanh(), og.torch.Activation("snake", 8)], ids=["tanh", "snake"])
@pytest.mark.sampled(2)
def test_derivatives_inside_the_compiled_function(f):
    model = Physics(nn.Linear(2, 8), f, nn.Linear(8, 8), f, nn.Linear(8, 1)).double()
    assert_as_eager(model, leaf(6, 2, dtype=torch.float64), tolerance=1e-11)


@pytest.mark.slow
def test_five_derivatives_of_a_long_formula():
    def function(x, a, b):
        for _ in range(3):
            x = (a * x).sin() * x.tanh() + F.softplus(x * b) / (1 + x * x)
        return x

    args = [leaf(5, dtype=torch.float64) for _ in range(3)]
    assert_as_eager(function, *args, order=5, tolerance=1e-9)


@pytest.mark.parametrize("create_graph", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_batched_backward_pass(create_graph):
    model, x = nn.Sequential(nn.BatchNorm1d(3), nn.SiLU(), nn.Linear(2, 2)), torch.randn(4, 3, 2)
    options = {"vectorize": True, "create_graph": create_graph}
    got, expected = (
        torch.autograd.functional.jacobian(f, x, **options) for f in (compiled(model), model)
    )
    assert_close(got, expected)
    if create_graph:
        assert_close(
            *(torch.autograd.grad(j.square().sum(), model[0].weight) for j in (got, expected))
        )


@pytest.mark.slow
def test_transforms_inside_and_forward_mode_outside():
    def function(x):
        return (x.sin() * x).exp().sum()

    x = torch.randn(4)
    assert_close(compiled(torch.func.hessian(function))(x), torch.func.hessian(function)(x))
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(x, x)
        pairs = (
            torch.autograd.forward_ad.unpack_dual(f(dual)) for f in (compiled(function), function)
        )
        assert_close(*pairs)


def test_inference_and_an_empty_batch():
    model, x = block().eval(), torch.randn(6, 8)
    ours = compiled(model)
    with torch.inference_mode():
        assert_close(ours(x), model(x))
    assert ours(x[:0]).shape == (0, 8)


def test_a_graph_may_be_walked_twice():
    model, x = block().eval(), leaf(6, 8)
    y = compiled(model)(x).sum()
    first = torch.autograd.grad(y, model[-1].weight, retain_graph=True)
    assert_close(torch.autograd.grad(y, model[-1].weight), first)
    assert_close(first, torch.autograd.grad(model(x).sum(), model[-1].weight))


@pytest.mark.kernels
def test_the_report_tells_what_happened_and_changes_nothing():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.ReLU(True), *block(), nn.ReLU())
    before, x, state = copy.deepcopy(model.state_dict()), torch.randn(64, 8), torch.get_rng_state()
    report = explain(model, x)
    assert report.fused == {"batch_norm relu": 1, "layer_norm gelu dropout": 1}
    assert list(report.left) == ["relu: it keeps its result, which leaves the graph anyway"]
    assert report.compiled_bytes < report.eager_bytes
    assert "1 × batch_norm relu" in str(report)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)
