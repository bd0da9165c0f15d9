import copy
import pickle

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


def swapped(module):
    model = nn.Sequential(copy.deepcopy(module)).eval()
    assert ot.swap(model)
    return model[0]


def unusual_inputs():
    x = torch.linspace(-4, 4, 24).reshape(2, 3, 4)
    return {
        "integers": x.long(),
        "bytes": x.abs().byte(),
        "booleans": x > 0,
        "complex": x + 0.5j,
        "sparse": x.relu().to_sparse(),
        "compressed": x[0].to_sparse_csr(),
        "nested": torch.nested.nested_tensor([x[0], x[1, :2]]),
        "jagged": torch.nested.nested_tensor([x[0], x[1, :2]], layout=torch.jagged),
        "quantized": torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        "mkldnn": x.to_mkldnn() if torch.backends.mkldnn.is_available() else x,
        "empty": x[:0],
        "0-d": x[0, 0, 0],
    }


def dense(y):
    return y.unbind() if y.is_nested else y.to_dense()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("module", BUILT_INS, ids=repr)
def test_it_accepts_what_it_did_before(module):
    ours, accepted = swapped(module), 0
    for name, x in unusual_inputs().items():
        try:
            expected = module.eval()(x)
        except (RuntimeError, ValueError, TypeError):
            continue
        got = ours(input=x)
        assert (got.layout, got.dtype) == (expected.layout, expected.dtype), name
        assert_close(dense(got), dense(expected), msg=name)
        accepted += 1
    assert accepted


@pytest.mark.parametrize("module", BUILT_INS, ids=repr)
def test_it_keeps_its_attributes(module):
    module = copy.deepcopy(module)
    module.tag = "mine"
    module.register_buffer("calls", torch.zeros(1))
    ours = pickle.loads(pickle.dumps(swapped(module)))
    for name in [*getattr(module, "__constants__", ()), "tag", "calls"]:
        assert getattr(ours, name) == getattr(module, name)


def test_a_changed_attribute_takes_effect():
    layer, x = swapped(nn.LeakyReLU(0.1, inplace=True)), torch.tensor([-2.0])
    layer.inplace = False
    assert_close((layer(x), x), (torch.tensor([-0.2]), torch.tensor([-2.0])))
    layer.negative_slope = 0.5
    assert layer(x) == -1


def test_dense_floats_get_our_accuracy():
    assert nn.GELU("tanh")(torch.tensor(-6.0)) == 0
    assert_close(
        swapped(nn.GELU("tanh"))(input=torch.tensor(-6.0)).item(), -8.44e-11, rtol=1e-3, atol=0
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_swapped_model_scripts_traces_and_compiles():
    model, x = nn.Sequential(nn.PReLU(3), nn.ELU(0.5, True), nn.GLU(0)), torch.randn(2, 3)
    expected = model(x)
    ot.swap(model)
    assert_close(torch.fx.symbolic_trace(model)(x), expected)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(torch.jit.script(model)(x), expected)
