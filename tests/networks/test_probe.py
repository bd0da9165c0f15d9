import copy
import math

import pytest
import torch
from matplotlib.figure import Figure
from torch import nn
from torch.nn.utils import prune

import ogive.torch as ot


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def stack(*middle):
    first = [ot.UnitLinear(32, 32), ot.BiasSELUNorm(32)]
    return nn.Sequential(*first, *middle, ot.UnitLinear(32, 32), ot.BiasSELUNorm(32))


def test_reports_what_autograd_gives_despite_an_in_place_layer():
    model, x = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True)), torch.randn(3, 5, 4)
    linear, relu = ot.probe(model, x, loss=lambda y: y.sum()).layers
    hidden = model[0](x)
    assert (linear.name, linear.kind) == ("0", "Linear")
    assert linear.mean == pytest.approx(hidden.mean().item(), abs=1e-6)
    assert linear.std == pytest.approx(hidden.std(correction=0).item())
    assert linear.gradient == pytest.approx((hidden > 0).float().mean().sqrt().item())
    assert relu.gradient == 1


@pytest.mark.parametrize("batch", [1, 16, 500])
def test_a_sound_network_passes(batch):
    report = ot.probe(stack(), torch.randn(batch, 32))
    assert report.first_off is None
    assert "close to standard normal" in str(report)


@pytest.mark.parametrize(
    "spoil", [lambda x: 3 * x, lambda x: x / 3, lambda x: 1 + x / 10, lambda x: x * math.nan]
)
def test_points_to_the_first_bad_input(spoil):
    spoiler = nn.Identity()
    spoiler.register_forward_hook(lambda module, args, output: spoil(output))
    report = ot.probe(stack(spoiler, *stack()), torch.randn(200, 32))
    assert report.first_off.name == "4"
    assert "The input of 4 is far" in str(report)
    mean_axes, *_ = report.plot(Figure().subplots(3))
    assert mean_axes.lines[1].get_xdata()[0] == 4


def test_sees_gradients_behind_a_head_that_starts_at_zero():
    layers = ot.probe(ot.MLP(32, 3, 32, 4), torch.randn(200, 32)).layers
    assert all(0.8 < layer.gradient < 2 for layer in layers)


def test_a_lazy_model_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    assert ot.probe(model, torch.randn(8, 4)).layers[1].std == pytest.approx(1, abs=1e-3)
    assert all(layer.has_uninitialized_params() for layer in model)


def test_leaves_everything_as_it_was():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    model[2].weight.requires_grad_(False)
    x = torch.randn(8, 4)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    ot.probe(model, x, loss=lambda y: y.sum() + model[1].weight.sum())
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model[2].weight.requires_grad
    assert not any(module._forward_hooks or not module.training for module in model.modules())


class Awkward(nn.Module):
    """Integer inputs, tuples, a dict, and a pruned layer that runs twice."""

    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(9, 4), nn.LSTM(4, 4)
        self.attention = nn.MultiheadAttention(4, 2)
        self.twice = prune.l1_unstructured(nn.Linear(4, 4), "weight", 0.5)

    def forward(self, tokens, *, factor):
        x, _ = self.lstm(self.embedding(tokens))
        x, _ = self.attention(x, x, x)
        return {"logits": factor * self.twice(self.twice(x)), "tokens": tokens}


def test_works_on_an_awkward_frozen_model_in_inference_mode():
    model = Awkward().requires_grad_(False)
    with torch.inference_mode():
        layers = ot.probe(model, torch.randint(9, (5, 2)), factor=2.0).layers
    assert [layer.name for layer in layers] == ["embedding", "lstm", "attention", "twice", "twice"]
    assert all(layer.gradient > 0 for layer in layers)
