"""Whole networks on the GPU's kernels, against one layer at a time."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ogive.frameworks.torch import chain
from ogive.torch import MLP
from tests.networks.test_compiled_steps import one_order
from tests.networks.test_whole_steps import mlp, nodes, one_by_one, seeded, two_orders


@pytest.fixture
def device(gpu, monkeypatch):
    monkeypatch.setattr(chain, "is_layered", lambda device: True)
    for cache in "_launch", "_site":
        monkeypatch.setattr(chain, cache, getattr(chain, cache).__wrapped__)
    torch.compiler.reset()
    return gpu.device


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "options", [{"f": "leaky_relu", "alpha": 0.125}, {"f": "prelu"}, {"f": "selu"}]
)
def test_an_mlps_layers_run_together(device, options):
    model = mlp(**options).to(device)
    x = torch.randn(2, 3, 5, dtype=torch.float64, device=device, requires_grad=True)
    model.hidden[4].weight.requires_grad = False
    assert len(nodes(model(x))) < 8
    assert_close(one_order(model, x, model), one_order(one_by_one(model), x, model))
    with torch.inference_mode():
        assert_close(model(x[0, 0]), one_by_one(model)(x[0, 0]))


@pytest.mark.slow
def test_dropout(device):
    model = mlp(dropout=0.25).to(device)
    x = torch.randn(2, 3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert len(nodes(model(x))) < 8
    expected = one_order(seeded(one_by_one(model)), x, model)
    for run in model, torch.compile(model, backend="aot_eager", fullgraph=True):
        assert_close(one_order(seeded(run), x, model), expected)


@pytest.mark.slow
def test_second_derivatives_and_gradients_that_add_up(device):
    model = mlp().to(device)
    x = torch.randn(3, 5, dtype=torch.float64, device=device, requires_grad=True)
    assert_close(two_orders(model, x, model), two_orders(one_by_one(model), x, model))
    _, expected = one_order(one_by_one(model), x.detach(), model)
    for _ in range(2):
        model(x.detach()).sin().sum().backward()
    assert_close([each.grad / 2 for each in model.parameters()], list(expected))


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(3, 1, 2, 1), (70, 33, 3, 130), (9, 160, 2, 17)])
def test_other_sizes_in_float32(device, sizes):
    torch.manual_seed(0)
    fan_in, width, depth, batch = sizes
    model = MLP(fan_in, 2, width, depth, f="leaky_relu", device=device)
    nn.init.normal_(model.head.weight, std=0.1)
    x = torch.randn(batch, fan_in, device=device)
    got, expected = (one_order(run, x, model) for run in (model, one_by_one(model)))
    assert_close(got, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_compiled_mlp(device, backend):
    model = mlp().to(device)
    run = torch.compile(model, backend=backend, fullgraph=True)
    for batch, is_wanted in (3, True), (20, False):
        x = torch.randn(batch, 5, dtype=torch.float64, device=device, requires_grad=is_wanted)
        assert_close(one_order(run, x, model), one_order(one_by_one(model), x, model))
