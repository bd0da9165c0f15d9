"""The subjects as torch sees them, and a network with a layer of every kind."""

import os

import torch
from torch import nn

import ogive.torch as ogt
from tests.integration import subjects

IS_FULL = bool(os.environ.get("OGIVE_FULL_MATRIX"))  # adds the combinations that take minutes


def tensors(rows=4, dtype=torch.float32):
    return [torch.from_numpy(a).to(dtype).requires_grad_() for a in subjects.inputs(rows)]


def loss(y):
    """Weighted, because the plain sum of a row of probabilities is constant."""
    return (y * torch.arange(1, y.shape[-1] + 1).sin()).sin().sum()


def gradients(y, inputs, **options):
    total = y.sum() + 0 * inputs[0].flatten()[:0].sum()  # a constant has no graph
    return torch.autograd.grad(total, inputs, retain_graph=True, materialize_grads=True, **options)


def with_gradients(f, *inputs):
    """f's named outputs, and their joint gradient in every input."""
    outputs = f(*inputs)
    return outputs, torch.autograd.grad(sum(map(loss, outputs.values())), inputs)


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(6, 8),
        ogt.BiasSELUNorm(8, bias_init=nn.init.normal_),
        ogt.UnitLinear(8, 8),
        ogt.Normalized("silu", 8),
        ogt.Activation(subjects.root, 8, learn=True),
        ogt.Residual(ogt.Activation(subjects.spike)),
        ogt.Gated("silu"),
        ogt.Maxout(2),
        nn.Linear(2, 3),
    )


def step(model, x, parameters=None):
    """The output and every parameter's gradient."""
    y = model(x)
    return y, torch.autograd.grad(loss(y), list(parameters or model.parameters()))


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, p):
        return self.function(x, p)
