"""Our networks under torch.compile, against one layer at a time in eager mode."""

import pickle

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ogive.torch import Normalized, Residual, UnitConv2d
from tests.networks.test_whole_steps import CHANGES, mlp, one_by_one, seeded, two_orders


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def samples(count):
    return torch.randn(5, count, dtype=torch.float64).T.requires_grad_()


def one_order(run, x, model):
    wrt = [each for each in (x, *model.parameters()) if each.requires_grad]
    y = run(x)
    return y, torch.autograd.grad(y.sin().sum(), wrt)


def compiled(f, backend="aot_eager"):
    return torch.compile(f, backend=backend, fullgraph=True)


@pytest.mark.kernels
def test_an_mlp_is_one_operator_each_way_at_any_batch_size():
    model, graphs = mlp("leaky_relu", alpha=0.125), []
    model.hidden[3].bias.requires_grad = False
    run = compiled(
        model,
        aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph) or make_boxed_func(graph)),
    )
    for x in samples(3), samples(20), samples(20).detach():
        assert_close(one_order(run, x, model), one_order(one_by_one(model), x, model))
    for graph in graphs:
        assert sum("ogive" in str(node.target) for node in graph.graph.nodes) == 1
    with torch.inference_mode():
        assert_close(run(x), one_by_one(model)(x))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "ogive", "inductor"])
def test_dropout_at_any_rate_and_batch_size(backend):
    model = mlp()
    options = {"fallback_random": True} if backend == "inductor" else None  # eager mode's numbers
    run = seeded(torch.compile(model, backend=backend, fullgraph=True, options=options))
    for model.dropout, x in (0.25, samples(3)), (0.5, samples(20)), (0.125, samples(7).detach()):
        assert_close(one_order(run, x, model), one_order(seeded(one_by_one(model)), x, model))


@pytest.mark.parametrize("backend", ["ogive", pytest.param("eager", marks=pytest.mark.slow)])
def test_a_backend_on_torchs_own_autograd_has_second_derivatives(backend):
    model, x = mlp(), samples(3)
    got = two_orders(compiled(model, backend), x, model)
    assert_close(got, two_orders(one_by_one(model), x, model))


@pytest.mark.sampled(4)
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_hidden_layer_takes_effect(change):
    model, x = mlp(), samples(3)
    run = compiled(model, "eager")
    if change not in CHANGES[:2]:  # Dynamo misses a later hook on any module
        run(x)
    change(model.hidden)
    assert_close(run(x), one_by_one(model)(x))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "use",
    [
        lambda f: torch.vmap(lambda x: f(x)),
        lambda f: torch.func.grad(lambda x: f(x).sum()),
        lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),))[1],
        lambda f: lambda x: f(x[x[:, 0] > 0]),
    ],
)
def test_transforms_and_sizes_that_depend_on_data(use):
    model, x = mlp(), samples(6).detach().contiguous()
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(compiled(use(model))(x), use(one_by_one(model))(x))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_an_export_has_only_standard_operators(strict):
    model, x = mlp(), samples(3).detach()
    with torch.inference_mode():
        exported = torch.export.export(model, (x,), strict=strict).run_decompositions()
    assert not any("ogive" in str(node.target) for node in exported.graph.nodes)
    assert_close(exported.module()(x), model(x))


@pytest.mark.slow
def test_a_checkpoint_around_layers_that_were_pickled_one_by_one():
    model, x = mlp(), samples(3)
    model.hidden = nn.Sequential(*(pickle.loads(pickle.dumps(each)) for each in model.hidden))
    run = compiled(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_close(one_order(run, x, model), one_order(one_by_one(model), x, model))


@pytest.mark.slow
def test_inductor_on_an_mlp_whose_weights_are_in_another_order():
    model = mlp()
    model.hidden[2].weight.data = model.hidden[2].weight.data.T.contiguous().T
    run = compiled(model, "inductor")
    for x in samples(3), samples(40):
        assert_close(one_order(run, x, model), one_order(one_by_one(model), x, model))


@pytest.mark.slow
def test_inductor_may_put_the_channels_of_images_last():
    torch.manual_seed(0)
    branch = nn.Sequential(Normalized("silu", 80), UnitConv2d(80, 80, 3, padding=1, centre=True))
    layers = UnitConv2d(3, 80, 3), Residual(branch), Normalized("relu", 80), UnitConv2d(80, 96, 3)
    model, x = nn.Sequential(*layers), torch.randn(4, 3, 13, 11, requires_grad=True)
    got, expected = (one_order(run, x, model) for run in (compiled(model, "inductor"), model))
    assert_close(got, expected, rtol=1e-3, atol=1e-3)
    assert got[0].stride() == expected[0].stride()
