import copy
import io
import pickle
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import ogive.torch as ot
from ogive.torch.converting.fixed import FixedNorm
from tests.networks.with_batch_norm import MODELS, NormAct, conv, fresh, head, train, trained

each_model = pytest.mark.parametrize("name", MODELS)


def batch_norms(model):
    return [m for m in model.modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)]


def normalized(model):
    found = model.named_modules()
    return {path for path, m in found if isinstance(m, FixedNorm) and m.plan.activation}


def units(model):
    return {path: m.centre for path, m in model.named_modules() if hasattr(m, "unit_weight")}


def inputs_of(model, x):
    seen = {}
    for norm in model.modules():
        if isinstance(norm, FixedNorm):
            norm.register_forward_pre_hook(
                lambda m, a, k: seen.setdefault(m, []).extend((*a, *k.values())), with_kwargs=True
            )
    with torch.no_grad():
        model(x)
    return {norm: torch.cat(calls) for norm, calls in seen.items()}


@each_model
def test_a_trained_model_computes_the_same_bits_in_both_modes(name):
    model, x = trained(name)
    expected, parameters = model.eval()(x), dict(model.named_parameters())
    state = torch.get_rng_state()
    report = ot.convert(model.train(), x[:1])
    assert torch.equal(model(x), expected)
    assert torch.equal(model.eval()(x), expected)
    assert not batch_norms(model)
    assert report.changed
    assert not report.left
    assert all(model.get_parameter(key) is value for key, value in parameters.items())
    assert torch.equal(torch.get_rng_state(), state)


@each_model
def test_a_fresh_model_trains_and_no_sample_depends_on_another(name):
    model, x = fresh(name)
    ot.convert(model, x)
    assert model.training
    before = model(x)
    train(model, x)
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    assert not torch.allclose(model(x), before)
    assert_close(model(x[:1]), model(x)[:1], atol=1e-4, rtol=1e-4)
    assert torch.equal(model(x), model.eval()(x))


@pytest.mark.parametrize("name", ["resnet", "mobile", "dense", "read twice", "signal", "volume"])
def test_calibration_makes_the_input_of_every_norm_standard(name):
    model, x = fresh(name)
    ot.convert(model, x)
    for norm, seen in inputs_of(model, x).items():
        var, mean = torch.var_mean(seen.movedim(1, 0).flatten(1), 1, correction=0)
        assert_close((norm.mean.data, norm.var.data), (mean, var), atol=1e-4, rtol=1e-4)


def test_a_shared_norm_is_calibrated_on_all_its_calls():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.last = nn.BatchNorm1d(3), nn.BatchNorm1d(3)

        def forward(self, x):
            return self.last(self.shared(x)) + self.shared(x + 10)

    model, x = Towers(), torch.randn(64, 3)
    ot.convert(model, x)
    assert_close(model.shared.mean.data, x.mean(0) + 5)
    assert_close(model.last(model.shared(x)).mean(0), torch.zeros(3), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "activations", "centred"),
    [
        (
            "resnet",
            {"1", "4.bn1"},
            {"0": False, "4.conv1": True, "4.conv2": True, "4.down.0": True},
        ),
        ("mobile", {"1", "3"}, {"0": False, "2": False, "4": True}),
        (
            "dense",
            {"norms.0", "norms.1", "norms.2"},
            {"stem": False, "convs.0": True, "convs.1": True},
        ),
        ("read twice", {"norms.0"}, {"convs.0": False, "convs.1": True, "convs.2": True}),
        ("called twice", {"own"}, {"first": False, "again": True}),
        ("signal", {"2"}, {"1": False}),
    ],
)
def test_it_finds_what_feeds_and_follows_each_norm(name, activations, centred):
    model, x = fresh(name)
    ot.convert(model, x)
    assert (normalized(model), units(model)) == (activations, centred)


@pytest.mark.parametrize(
    ("call", "f", "params"),
    [
        (F.relu, "relu", {}),
        (nn.ReLU(inplace=True), "relu", {}),
        (lambda x: F.leaky_relu_(x, 0.3), "leaky_relu", {"alpha": 0.3}),
        (nn.ReLU6(), "relu6", {}),
        (nn.SiLU(), "silu", {}),
        pytest.param(nn.GELU("tanh"), "gelu_tanh", {}, marks=pytest.mark.slow),
        pytest.param(F.gelu, "gelu", {}, marks=pytest.mark.slow),
        pytest.param(nn.ELU(0.5), "elu", {"alpha": 0.5}, marks=pytest.mark.slow),
        pytest.param(nn.CELU(0.5), "celu", {"alpha": 0.5}, marks=pytest.mark.slow),
        pytest.param(torch.selu, "selu", {}, marks=pytest.mark.slow),
        pytest.param(nn.Mish(), "mish", {}, marks=pytest.mark.slow),
        pytest.param(nn.Hardswish(), "hard_swish", {}, marks=pytest.mark.slow),
    ],
)
def test_an_activation_is_applied_once_and_normalized(call, f, params):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.call, self.last = nn.BatchNorm1d(3), call, nn.Linear(3, 2)

        def forward(self, x):
            return self.last(self.call(self.norm(x)).clone())  # which fold cannot merge across

    model, x = Model(), 2 + 3 * torch.randn(50, 3)
    ot.convert(model, x)
    nn.init.constant_(model.norm.bias, 0.4)
    z = F.batch_norm(x, None, None, training=True)
    with torch.no_grad():
        expected = model.last(ot.Normalized(f, 3, bias_init=0.4, **params)(z))
        assert_close(model(x), expected, atol=1e-5, rtol=1e-5)
        assert_close(ot.fold(model)(x), expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("after", [nn.Identity(), nn.Hardtanh(), nn.LPPool1d(2, 1)])
def test_an_activation_whose_sign_may_matter_stays(after):
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.ReLU(), after)
    ot.convert(model, x := torch.randn(8, 2, 5))
    assert model(x).min() == 0


def test_what_only_training_does_is_seen():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.aux, self.last = nn.BatchNorm1d(3), nn.BatchNorm1d(3), nn.Linear(3, 3)
            self.unused, self.calls = nn.BatchNorm1d(3), 0
            self.register_buffer("seen", torch.zeros(()))

        def forward(self, x):
            self.calls += 1 + random.random()
            self.seen += 1
            y = self.norm(x.mul_(2))
            if self.training:
                return self.last(F.relu(y * torch.rand(3))), self.aux(x)
            return self.last(F.relu(y))

    model, x = Model(), 5 + torch.randn(32, 3)
    kept, state = x.clone(), random.getstate()
    report = ot.convert(model, x)
    assert not normalized(model)
    assert_close(model.aux.mean.data, 2 * x.mean(0))
    assert list(report.left) == ["unused"]
    assert not batch_norms(model)
    assert (model.calls, model.seen, random.getstate()) == (0, 0, state)
    assert torch.equal(x, kept)


def test_a_fused_layer_keeps_its_dropout():
    norm = NormAct(4, nn.ReLU(), nn.Dropout(0.5))
    model, x = nn.Sequential(conv(2, 4), norm, head(4)), torch.randn(16, 2, 6, 6)
    ot.convert(model, x)
    assert normalized(model) == {"1"}
    assert (model[:2](x) == 0).float().mean() == pytest.approx(0.5, abs=0.05)
    assert model.eval()[:2](x).all()


def test_only_the_fresh_part_of_a_model_is_changed():
    backbone, x = trained("resnet")
    expected = backbone.eval()(x)
    frozen = nn.Linear(3, 4).requires_grad_(False)
    model = nn.Sequential(backbone[:-1], backbone[-1], nn.ReLU(), frozen, nn.BatchNorm1d(4))
    model.extend([nn.Linear(4, 4), nn.BatchNorm1d(4)])
    ot.convert(model, x)
    assert list(units(model)) == ["5"]
    assert torch.equal(model[:2](x), expected)


def test_trained_weights_stay_although_the_statistics_were_reset():
    model, x = trained("volume")
    model[1].reset_running_stats()
    expected = model(x)
    model[1].reset_running_stats()
    ot.convert(model, x)
    assert_close(model(x), expected, atol=1e-5, rtol=1e-5)


def test_tied_weights_keep_their_values():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    weight = model[0].weight.clone()
    ot.convert(model, torch.randn(32, 4))
    assert torch.equal(model[2].weight, weight)


@pytest.mark.parametrize("affine", [True, False])
def test_without_running_statistics_a_trained_norm_takes_those_of_the_batch(affine):
    norm = nn.BatchNorm1d(4, affine=affine, track_running_stats=False)
    model, x = nn.Sequential(nn.Linear(3, 4), norm, nn.ReLU(), nn.Linear(4, 2)), torch.randn(6, 3)
    expected = train(model, x)(x)
    ot.convert(model, x)
    assert_close(model(x[:2]), expected[:2])


@pytest.mark.parametrize("x", [torch.zeros(8, 5), torch.ones(1, 5), torch.eye(2, 5)])
def test_a_poor_batch_gives_no_huge_gains(x):
    layers = [(nn.Linear(n, 16), nn.BatchNorm1d(16), nn.ReLU()) for n in (5, 16, 16)]
    model = nn.Sequential(nn.BatchNorm1d(5), *(each for layer in layers for each in layer))
    ot.convert(model, x)
    assert model(torch.randn(100, 5)).std() < 10


def test_inputs_by_keyword_and_in_a_dictionary():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(3)

        def forward(self, batch, model):
            return {"y": self.norm(batch["x"] * model)}

    model, x = Model(), torch.randn(20, 3)
    ot.convert(model, {"x": x}, model=4)
    assert_close(model.norm.mean.data, 4 * x.mean(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model, x = trained("resnet")
    expected = model.to(dtype).eval()(x := x.to(dtype))
    ot.convert(model, x)
    assert torch.equal(model(x), expected)
    model, _ = fresh("resnet")
    ot.convert(model.to(dtype), x)
    assert {p.dtype for p in model.parameters()} == {model(x).dtype} == {dtype}
    assert_close(model(x).float(), model.float()(x.float()), atol=0.05, rtol=0)


def test_the_model_may_be_a_batch_norm_itself():
    model, x = nn.BatchNorm1d(3), torch.randn(20, 3)
    with torch.inference_mode():
        ot.convert(model, x)
    assert_close(model(x), F.batch_norm(x, None, None, training=True))
    model(x).sum().backward()
    model.load_state_dict(model.state_dict())


@each_model
def test_checkpoints_go_between_fresh_and_trained_conversions(name):
    (first, x), (second, _) = trained(name), fresh(name, seed=1)
    ot.convert(first, x)
    ot.convert(second, 0 * x[:1])
    train(second, x)
    states = [copy.deepcopy(each.state_dict()) for each in (first, second)]
    shapes = [{key: value.shape for key, value in state.items()} for state in states]
    assert shapes[0] == shapes[1]
    expected = first(x), second(x)
    first, second = copy.deepcopy(first), pickle.loads(pickle.dumps(second))
    for order in (1, 0), (0, 1):
        first.load_state_dict(states[order[0]])
        nn.Sequential(second).load_state_dict({f"0.{k}": v for k, v in states[order[1]].items()})
        assert torch.equal(first(x), expected[order[0]])
        assert torch.equal(second(x), expected[order[1]])


def test_a_checkpoint_loads_whichever_branch_the_batch_took():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.ways = nn.ModuleList(MODELS["resnet"][0]() for _ in range(2))

        def forward(self, x):
            return self.ways[int(x.mean() > 0)](x)

    first, second, x = Routed(), Routed(), 1 + torch.randn(8, 2, 6, 6)
    ot.convert(first, x)
    ot.convert(second, -x)
    torch.save(first.state_dict(), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(first(x), second(x))
    assert torch.equal(first(-x), second(-x))
    ot.convert(third := Routed(), -x)
    with pytest.raises(ValueError, match="whole model"):
        third.ways[1].load_state_dict(first.ways[1].state_dict())


def test_a_stored_checkpoint_keeps_its_meaning():
    model = nn.Sequential(nn.Linear(2, 1, bias=False), nn.BatchNorm1d(1), nn.ReLU())
    ot.convert(model, torch.zeros(1, 2))
    plan = b'{"activation":["relu",[]],"slot":".2","units":[[".0",false]]}'
    state = {"0.weight": [[3.0, 4.0]], "1.weight": [1.0], "1.bias": [0.0], "1.mean": [1.0]}
    state |= {"1.var": [4.0], "1._extra_state": [*plan]}
    model.load_state_dict({key: torch.tensor(value) for key, value in state.items()})
    mean, std = (2 * torch.pi) ** -0.5, (0.5 - 0.5 / torch.pi) ** 0.5
    assert model(torch.tensor([[3.0, 4.0]])).item() == pytest.approx((2 - mean) / std, rel=1e-5)


def test_the_statistics_stay_fixed_when_everything_is_unfrozen():
    model, x = fresh("resnet")
    ot.convert(model, x)
    kept = model[1].var.clone(), model[4].bn2.mean.clone()
    train(model.requires_grad_(), x)
    assert_close((model[1].var, model[4].bn2.mean), kept, atol=0, rtol=0)


@pytest.mark.parametrize("fault", ["shape", "nan", "interrupt"])
def test_a_failure_leaves_no_trace(fault):
    model, x = fresh("resnet")
    model[1].eval()
    batch = {"shape": x[:, :1], "nan": x * torch.nan, "interrupt": x}[fault]

    def interrupt(*_):
        if units(model):
            raise KeyboardInterrupt

    model[4].register_forward_hook(interrupt)
    state, twin, rng = (
        copy.deepcopy(model.state_dict()),
        copy.deepcopy(model),
        torch.get_rng_state(),
    )
    with pytest.raises((RuntimeError, ValueError, KeyboardInterrupt)):
        ot.convert(model, batch)
    assert torch.equal(torch.get_rng_state(), rng)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    for ours, theirs in zip(model.modules(), twin.modules(), strict=True):
        assert (type(ours), vars(ours).keys()) == (type(theirs), vars(theirs).keys())
        assert len(ours._forward_pre_hooks) == 0
    assert torch.equal(model(x), twin(x))


def test_it_says_what_it_left():
    class FrozenBatchNorm1d(nn.Identity):
        pass

    class Functional(nn.Module):
        def forward(self, x):
            return F.batch_norm(x, None, None, training=True)

    model = nn.Sequential(FrozenBatchNorm1d(), Functional(), nn.BatchNorm1d(3))
    with pytest.warns(UserWarning, match="in 1 of the model's modules"):
        report = ot.convert(model, torch.randn(20, 3))
    assert (list(report.left), list(report.changed)) == (["0", "1"], ["2"])
    assert "2: BatchNorm1d(3) -> FixedNorm" in str(report)


def test_converting_twice_changes_nothing():
    model, x = fresh("resnet")
    ot.convert(model, x)
    expected = model(x)
    assert not ot.convert(model, 2 * x).changed
    assert torch.equal(model(x), expected)


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="Pass a batch"):
        ot.convert(nn.BatchNorm1d(2))
    with pytest.raises(ValueError, match="lazy"):
        ot.convert(nn.LazyBatchNorm1d(), torch.ones(2, 2))
    with pytest.raises(ValueError, match="meta device"):
        ot.convert(nn.BatchNorm1d(2, device="meta"), torch.ones(2, 2))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", [fresh, trained])
@pytest.mark.parametrize("mode", ["hooks", pytest.param("ew", marks=pytest.mark.slow)])
def test_opacus_gets_the_gradient_of_each_sample(start, mode):
    from opacus.grad_sample.utils import wrap_model
    from opacus.validators import ModuleValidator

    model, x = start("resnet")
    ot.convert(model, x)
    assert ModuleValidator.validate(model) == []
    learned = [p for p in model.parameters() if p.requires_grad]
    expected = torch.autograd.grad(model(x[1:2]).square().sum(), learned)
    model.zero_grad()
    wrap_model(model, mode, loss_reduction="sum")(x[:3]).square().sum().backward()
    assert_close([p.grad_sample[1] for p in learned], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "way",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: lambda x: torch.vmap(model)(x[:, None])[:, 0],
        lambda model, x: ot.probe(model, x) and model,
        pytest.param(lambda model, x: torch.jit.trace(model, x), marks=pytest.mark.slow),
        pytest.param(
            lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            lambda model, x: torch.export.export(model, (x,)).module(), marks=pytest.mark.slow
        ),
    ],
    ids=["fx", "vmap", "probe", "trace", "compile", "export"],
)
def test_torchs_tools_take_a_converted_and_a_folded_model(way):
    model, x = fresh("resnet")
    ot.convert(model, x)
    for each in model, ot.fold(model):
        assert_close(way(each, x)(x), model(x), atol=1e-4, rtol=1e-4)


def _rank(rank, file):
    torch.distributed.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
    for is_wrapped_first in False, True:
        model, x = fresh("resnet", seed=rank)
        if not is_wrapped_first:
            ot.convert(model, x)
        model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
        if is_wrapped_first:
            ot.convert(model, x)
        states = [None, None]
        torch.distributed.all_gather_object(states, train(model, x).state_dict())
        assert_close(*states, atol=0, rtol=0)
    torch.distributed.destroy_process_group()


@pytest.mark.slow
def test_all_ranks_end_up_the_same(tmp_path):
    torch.multiprocessing.spawn(_rank, (tmp_path / "store",), nprocs=2)
