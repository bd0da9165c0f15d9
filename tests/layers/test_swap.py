import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ogive.torch as ot

BUILT_INS = [
    *(nn.CELU(0.7), nn.ELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.GLU(-1), nn.Hardshrink(0.3)),
    *(nn.Hardsigmoid(), nn.Hardswish(), nn.Hardtanh(-2, 0.5), nn.LeakyReLU(0.3), nn.LogSigmoid()),
    *(nn.Mish(), nn.PReLU(), nn.PReLU(3, init=0.1), nn.RReLU(0.1, 0.2), nn.ReLU(), nn.ReLU6()),
    *(nn.SELU(), nn.SiLU(), nn.Sigmoid(), nn.Softplus(2), nn.Softshrink(0.3), nn.Softsign()),
    *(nn.Tanh(), nn.Tanhshrink(), nn.Threshold(0.5, -1)),
]


@pytest.mark.parametrize("module", BUILT_INS, ids=repr)
def test_outputs_agree(module):
    x = torch.linspace(-8, 8, 48).reshape(4, 3, 4)
    model = nn.Sequential(copy.deepcopy(module)).eval()
    assert list(ot.swap(model)) == ["0"]
    assert type(model[0]).__module__.startswith("ogive.")
    assert_close(model(x), module.eval()(x))
    assert list(model[0].state_dict()) == list(module.state_dict())


def test_a_model_keeps_its_parameters_and_gradients():
    torch.manual_seed(0)
    shared = nn.ReLU(inplace=True)
    inner = nn.Sequential(nn.Linear(3, 3), nn.PReLU(3), nn.Linear(3, 3), shared)
    model = nn.Sequential(nn.Linear(3, 3), shared, inner)
    before, x = dict(model.named_parameters()), torch.randn(8, 3)
    gradients = torch.autograd.grad(model(x).sum(), list(before.values()))

    assert ot.swap(model, keep_inplace=False) == {
        "1": "ReLU(inplace=True) -> Activation(relu)",
        "2.1": "PReLU(num_parameters=3) -> Activation(prelu, features=3, axis=1, learned=(weight))",
        "2.3": "ReLU(inplace=True) -> Activation(relu)",
    }
    assert model[1] is model[2][3]
    assert all(before[name] is parameter for name, parameter in model.named_parameters())
    assert_close(torch.autograd.grad(model(x).sum(), list(model.parameters())), gradients)
    assert ot.swap(model) == {}


@pytest.mark.parametrize("module", [nn.SiLU(inplace=True), nn.RReLU(inplace=True)], ids=repr)
def test_a_model_that_relies_on_inplace_computes_the_same(module):
    model = nn.Sequential(module).eval()

    def residual():
        x = torch.linspace(-2, 2, 8, requires_grad=True)
        skip = 2 * x
        y = model(skip) + skip
        return y, torch.autograd.grad(y.sum(), x)

    expected = residual()
    assert ot.swap(model)
    assert_close(residual(), expected)


def test_what_computes_something_else_stays():
    class ReLU(nn.ReLU):
        def forward(self, x):
            return 2 * super().forward(x)

    assert ot.swap(nn.Sequential(ReLU(), nn.Softplus(threshold=1), nn.Identity())) == {}


def test_a_module_with_hooks_stays_with_a_warning():
    model = nn.Sequential(nn.ReLU())
    model[0].register_forward_hook(lambda module, inputs, output: 2 * output)
    with pytest.warns(UserWarning, match="hooks"):
        assert ot.swap(model) == {}


def test_a_bare_activation_cannot_be_swapped_in_place():
    with pytest.raises(ValueError, match="Sequential"):
        ot.swap(nn.ReLU())
