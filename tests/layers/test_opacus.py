"""Per-sample gradients of every layer, in each of Opacus's modes, against a loop over samples."""

import copy

import pytest
import torch
from opacus.grad_sample import wrap_model
from torch import nn
from torch.testing import assert_close

import ogive.torch as ot
from tests.layers.subjects import cell, scaled

pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook")


def swapped_prelu():
    model = nn.Sequential(nn.PReLU(2))
    ot.swap(model)
    return model


# Each with the shape of a sample.
LAYERS = {
    "Activation": (lambda: ot.Activation("snake", 2), (2, 3)),
    "shared": (lambda: ot.Activation("prelu"), (2,)),
    "groups": (lambda: ot.Activation("snake", 4, groups=2), (4, 3)),
    "rows": (lambda: ot.Activation(scaled, 4, groups=2), (4, 3)),
    "Gated": (lambda: ot.Gated("swish", 2, learn=True), (4,)),
    "Normalized": (lambda: ot.Normalized("silu", 2), (2, 3)),
    "swapped": (swapped_prelu, (2, 3)),
    "UnitLinear": (lambda: ot.UnitLinear(3, 2, bias=True), (2, 3)),
    "UnitConv1d": (lambda: ot.UnitConv1d(2, 2, 2, 1, 1, padding_mode="reflect"), (2, 3)),
    "UnitConv2d": (lambda: ot.UnitConv2d(1, 4, 3, bias=True), (1, 4, 4)),
    "UnitConv3d": (lambda: ot.UnitConv3d(2, 2, 2, groups=2), (2, 3, 2, 2)),
    "Residual": (lambda: ot.Residual(ot.UnitLinear(2, 2)), (2,)),
    "MLP": (lambda: ot.MLP(2, 2, 2, 1, f="relu"), (2,)),
    "plain": (lambda: nn.Sequential(ot.UnitLinear(2, 4), ot.KSparse(3), ot.Maxout(2)), (2,)),
}


def loss(y):
    return y.sin().sum()


def by_loop(model, *inputs):
    parameters = list(model.parameters())
    result = [torch.zeros(len(inputs[0]), *p.shape) for p in parameters]
    for i in range(len(inputs[0])):
        gradients = torch.autograd.grad(loss(model(*(x[i, None] for x in inputs))), parameters)
        for rows, gradient in zip(result, gradients, strict=True):
            rows[i] = gradient
    return result


def by_opacus(model, mode, *inputs):
    wrapped = wrap_model(copy.deepcopy(model), mode, loss_reduction="sum")
    loss(wrapped(*inputs)).backward()
    return [p.grad_sample for p in wrapped.parameters()]


# torch itself refuses expanded weights for an empty batch, whatever the layer.
@pytest.mark.parametrize(
    ("mode", "samples"), [("hooks", 3), ("hooks", 0), ("functorch", 3), ("functorch", 0), ("ew", 3)]
)
@pytest.mark.parametrize("name", LAYERS)
def test_per_sample_gradients(name, mode, samples):
    torch.manual_seed(0)
    build, shape = LAYERS[name]
    model, x = build(), torch.randn(samples, *shape)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    assert_close(by_opacus(model, mode, x), by_loop(model, x))


def test_a_separate_gate_and_value():
    torch.manual_seed(0)
    layer, inputs = ot.Gated("swish", learn=True), torch.randn(2, 3, 2)
    assert_close(by_opacus(layer, "ew", *inputs), by_loop(layer, *inputs))
    with pytest.raises(ValueError, match="first input alone"):
        by_opacus(layer, "hooks", *inputs)


def test_several_outputs_and_an_input_that_the_samples_share():
    torch.manual_seed(0)
    layer, x, potential = ot.Activation(cell, 4, groups=2), torch.randn(3, 4), torch.randn(4)
    layer.register_forward_pre_hook(lambda _, inputs: (*inputs, potential))
    layer.register_forward_hook(lambda _, inputs, outputs: outputs[0] * outputs[1])
    assert_close(by_opacus(layer, "ew", x), by_loop(layer, x))
    with pytest.raises(ValueError, match="for one output"):
        by_opacus(ot.Gated(cell), "hooks", x)
