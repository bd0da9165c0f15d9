import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ogive.torch as ot
from ogive.torch import swapping
from ogive.torch.backend import regions
from ogive.torch.backend.report import kept_bytes

pytestmark = pytest.mark.kernels
BUILT_INS = [
    *(nn.CELU(0.7), nn.ELU(0.5), nn.GELU(), nn.GELU("tanh"), nn.GLU(-1), nn.LogSigmoid()),
    *(nn.Mish(), nn.PReLU(), nn.PReLU(3, init=0.1), nn.SELU(), nn.SiLU(), nn.Softplus(2)),
    *(nn.Softsign(), nn.Tanhshrink()),
]


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(swapping, "_FEWEST_ENTRIES", 0)
    monkeypatch.setattr(swapping, "_FEWEST_FOR", {})
    monkeypatch.setattr(regions, "LARGE", 1)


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
    shared = nn.SiLU(inplace=True)
    inner = nn.Sequential(nn.Linear(3, 3), nn.PReLU(3), nn.Linear(3, 3), shared)
    model = nn.Sequential(nn.Linear(3, 3), shared, inner)
    before, x = dict(model.named_parameters()), torch.randn(8, 3)
    gradients = torch.autograd.grad(model(x).sum(), list(before.values()))

    assert ot.swap(model, keep_inplace=False) == {
        "1": "SiLU(inplace=True) -> Activation(silu)",
        "2.1": "PReLU(num_parameters=3) -> Activation(prelu, features=3, axis=1, learned=(weight))",
        "2.3": "SiLU(inplace=True) -> Activation(silu)",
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
    assert list(ot.swap(model).left) == ["0"]
    assert_close(residual(), expected)


def test_what_computes_something_else_stays():
    class GELU(nn.GELU):
        def forward(self, x):
            return super().forward(x).flip(0)

    report = ot.swap(nn.Sequential(GELU(), nn.Softplus(threshold=1), nn.Identity(), nn.ReLU()))
    assert report == {}
    assert str(report).splitlines() == [
        "0: left, because it is no elementwise function, as it uses flip",
        "1: left, because with these settings it is another function than ours",
        "3: left, because torch's own is as fast, and keeps no more",
    ]


@pytest.mark.parametrize(
    "module",
    [*BUILT_INS, nn.ReLU(), nn.Tanh(), nn.ELU(inplace=True), nn.Hardswish(inplace=True)],
    ids=repr,
)
def test_a_model_keeps_no_more(module):
    width, x = 8 if isinstance(module, nn.GLU) else 16, torch.randn(4, 3, 16)
    model = nn.Sequential(nn.Linear(16, 16), copy.deepcopy(module), nn.Linear(width, 1))
    before = kept_bytes(model, lambda: model(x))
    ot.swap(model, keep_inplace=False)
    assert kept_bytes(model, lambda: model(x)) <= before


def test_a_small_tensor_goes_to_the_old_code(monkeypatch):
    monkeypatch.undo()
    layer = swapped(nn.GELU())
    names = [type(layer(torch.ones(n, requires_grad=True)).grad_fn).__name__ for n in (64, 1 << 16)]
    assert [name.startswith("Gelu") for name in names] == [True, False]


class Snake(nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha, self.power = nn.Parameter(torch.rand(1, 3, 1) + 0.5), 2

    def forward(self, x):
        flat = x.reshape(x.shape[0], 3, -1)
        wave = (self.alpha + 1e-9).reciprocal() * torch.sin(self.alpha * flat).pow(self.power)
        return (flat + wave).reshape(x.shape) / x.shape[-1]


def xielu():
    activations = pytest.importorskip("transformers.activations")
    return activations.XIELUActivation(dtype=torch.float32)


@pytest.mark.parametrize("build", [Snake, pytest.param(xielu, marks=pytest.mark.slow)])
def test_the_code_of_any_other_activation_is_read(build):
    old = build()
    model = nn.Sequential(copy.deepcopy(old))
    own = dict(model[0].named_parameters())
    assert list(ot.swap(model)) == ["0"]
    assert ot.swap(model) == {}
    assert isinstance(model[0], type(old))
    assert all(own[name] is parameter for name, parameter in model[0].named_parameters())
    assert list(model[0].state_dict()) == list(old.state_dict())
    for new in model[0], pickle.loads(pickle.dumps(model))[0]:
        for shape in (2, 3, 16), (5, 3, 7), (1, 3, 2, 4):
            x = torch.randn(shape, requires_grad=True)
            got, expected = (
                (y := f(x), torch.autograd.grad(y.square().sum(), [x, *f.parameters()]))
                for f in (new, old)
            )
            assert_close(got, expected, rtol=1e-4, atol=1e-5)
    x = torch.randn(8, 3, 64, requires_grad=True)
    assert kept_bytes(new, lambda: new(x)) < kept_bytes(old, lambda: old(x)) / 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_module_that_was_read_follows_its_attributes_and_hooks():
    old, x = Snake(), torch.randn(2, 3, 4)
    new = swapped(old)
    new(x)
    for each in old, new:
        each.power = 4
        each.register_forward_hook(lambda module, inputs, output: 2 * output)
    assert_close(new(x), old(x))
    assert_close(torch.jit.script(nn.Sequential(swapped(old := Snake())))(x), old(x))


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x.sin() * self.calls


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        self.average += 1
        return x.sin() * self.average


class Noisy(nn.Module):
    def forward(self, x):
        return x.sin() * torch.rand(())


class Branching(nn.Module):
    def forward(self, x):
        return x.sin() * 2 if x.sum() > 0 else x


class Asking(nn.Module):
    def forward(self, x):
        return x.sin() * (2 if isinstance(x, torch.Tensor) else 3)


@pytest.mark.parametrize("kind", [Counting, Averaging, Noisy, Branching, Asking])
def test_code_that_a_graph_cannot_hold_runs_as_it_did(kind):
    def two_calls(model):
        torch.manual_seed(0)
        return model(torch.ones(8)), model(torch.ones(8))

    model = nn.Sequential(kind())
    assert bool(ot.swap(model).left) == (kind is not Asking)
    assert_close(two_calls(model), two_calls(kind()))


def test_a_module_with_hooks_stays_with_a_warning():
    model = nn.Sequential(nn.GELU())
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
    layer, x = swapped(nn.ELU(0.1)), torch.tensor([-100.0])
    assert_close(layer(x), torch.tensor([-0.1]))
    layer.alpha = 0.5
    assert layer(x) == -0.5


def test_dense_floats_get_our_accuracy():
    assert nn.GELU("tanh")(torch.tensor(-6.0)) == 0
    assert_close(
        swapped(nn.GELU("tanh"))(input=torch.tensor(-6.0)).item(), -8.44e-11, rtol=1e-3, atol=0
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.slow
def test_a_swapped_model_scripts_traces_and_compiles():
    model, x = nn.Sequential(nn.PReLU(3), nn.ELU(0.5), nn.GLU(0)), torch.randn(2, 3)
    expected = model(x)
    ot.swap(model)
    assert_close(torch.fx.symbolic_trace(model)(x), expected)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), expected)
    assert_close(torch.jit.script(model)(x), expected)
