import copy
import math
import pickle

import pytest
import torch
from torch import nn

import ogive.torch as ot

LAYERS = {
    "linear": (ot.UnitLinear, nn.Linear, (12, 5), {}, (3, 12)),
    "conv1d": (ot.UnitConv1d, nn.Conv1d, (4, 6, 3, 2), {"dilation": 2}, (2, 4, 9)),
    "conv2d": (
        ot.UnitConv2d,
        nn.Conv2d,
        (4, 6, (3, 2)),
        {"padding": 1, "groups": 2, "padding_mode": "reflect"},
        (2, 4, 5, 5),
    ),
    "same": (
        ot.UnitConv2d,
        nn.Conv2d,
        (2, 3, (4, 2)),
        {"padding": "same", "dilation": (1, 2), "padding_mode": "circular"},
        (2, 2, 5, 6),
    ),
    "conv3d": (ot.UnitConv3d, nn.Conv3d, (2, 3, 3), {"padding": "same"}, (2, 3, 4, 3)),
}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("kind", LAYERS)
def test_unit_layer_is_torchs_weight_norm_with_unit_gain(kind):
    unit, plain, sizes, options, shape = LAYERS[kind]
    ours = unit(*sizes, **options)
    theirs = nn.utils.parametrizations.weight_norm(plain(*sizes, bias=False, **options))
    gain, direction = theirs.parameters()
    nn.init.ones_(gain)
    ours.load_state_dict({"weight": direction})
    x = torch.randn(shape)
    torch.testing.assert_close(ours(x), theirs(x))
    for layer in (ours, theirs):
        layer(x).sin().sum().backward()
    torch.testing.assert_close(ours.weight.grad, direction.grad)


def test_centred_filters_ignore_an_offset_and_keep_unit_norm():
    layer, x = ot.UnitConv1d(3, 4, 2, centre=True), torch.randn(2, 3, 5)
    torch.testing.assert_close(layer(x + 2), layer(x))
    impulses = torch.eye(6).reshape(6, 3, 2)
    torch.testing.assert_close(layer(impulses).norm(dim=0), torch.ones(4, 1))


def test_each_group_starts_orthogonal():
    layer = ot.UnitConv2d(8, 16, 2, groups=4, init_norm=3)
    for group in layer.weight.flatten(1).chunk(4):
        torch.testing.assert_close(group @ group.T, 9 * torch.eye(4))


def test_a_widening_layer_keeps_unit_variance():
    y = ot.UnitLinear(4, 32)(torch.randn(20_000, 4))
    torch.testing.assert_close(y.std(0), torch.ones(32), atol=0.03, rtol=0)


def test_half_precision_and_a_bias_on_request():
    layer = ot.UnitLinear(4, 3, bias=True, dtype=torch.bfloat16)
    assert layer.bias.tolist() == [0, 0, 0]
    assert layer(torch.ones(4, dtype=torch.bfloat16)).dtype == torch.bfloat16


def test_residual_weights_its_two_paths():
    x = torch.randn(3, 4)
    expected = math.sqrt(0.75) * x + 0.5 * x.tanh()
    torch.testing.assert_close(ot.Residual(nn.Tanh(), share=0.25)(x), expected)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: ot.Residual(nn.Tanh(), share=2), "from 0 to 1"),
        (lambda: ot.Residual(nn.Linear(4, 1))(torch.ones(2, 4)), "cannot be added"),
        (lambda: ot.UnitLinear(2, 2, init_norm=0), "positive"),
        (lambda: ot.UnitLinear(2, 2, init_norm=1e31), "to 1e30"),
        (lambda: ot.UnitConv2d(2, 2, 1, groups=2, centre=True), "one weight"),
        (lambda: ot.MLP(4, 2, 8, depth=0), "depth"),
        (lambda: ot.MLP(4, 2, 8, 3, f="identity"), "straight line"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_deep_mlp_starts_with_steady_signals_and_gradients():
    model = ot.MLP(256, 3, width=256, depth=50, zeta=3)
    x = torch.randn(128, 256, requires_grad=True)
    hidden = model.hidden(x)
    hidden.backward(torch.randn_like(hidden))
    assert abs(hidden.mean()) < 0.1
    assert hidden.std().item() == pytest.approx(1, abs=0.1)
    assert x.grad.var().item() == pytest.approx(3, rel=0.15)
    assert not model(x).any()


def test_an_outlier_does_not_blow_up_in_a_deep_mlp():
    with torch.no_grad():
        hidden = ot.MLP(32, 3, width=32, depth=300).hidden(4 * torch.randn(100, 32))
    assert hidden.square().mean(1).max() < 100


def test_a_deep_mlp_learns_xor_one_sample_at_a_time():
    model = ot.MLP(8, 2, width=16, depth=12)
    corners = torch.tensor([[1.0, 1], [-1, -1], [1, -1], [-1, 1]]).repeat(1, 4)
    labels = torch.tensor([0, 0, 1, 1])
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(200):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(corners[step % 4]), labels[step % 4]).backward()
        optimizer.step()
    assert nn.functional.cross_entropy(model(corners), labels) < 0.1


def test_mlp_keeps_its_stored_names_and_survives_copying():
    model = ot.MLP(5, 2, width=4, depth=2)
    assert {name: tuple(value.shape) for name, value in model.state_dict().items()} == {
        "hidden.0.weight": (4, 5),
        "hidden.1.bias": (4,),
        "hidden.1.scale": (4,),
        "hidden.2.weight": (4, 4),
        "hidden.3.bias": (4,),
        "hidden.3.scale": (4,),
        "head.weight": (2, 4),
        "head.bias": (2,),
    }
    x = torch.randn(2, 3, 5)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(twin.hidden(x), model.hidden(x))


def test_mlp_built_on_the_meta_device_resets_to_the_same_start():
    model = ot.MLP(5, 2, width=4, depth=2, device="meta").to_empty(device="cpu")
    torch.manual_seed(1)
    for layer in (*model.hidden, model.head):
        layer.reset_parameters()
    torch.manual_seed(1)
    torch.testing.assert_close(model.state_dict(), ot.MLP(5, 2, width=4, depth=2).state_dict())


def test_torch_fx_traces_the_layers():
    model, x = nn.Sequential(ot.Residual(ot.UnitConv1d(2, 2, 1))), torch.randn(3, 2, 4)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))


def test_a_shortcut_takes_the_place_of_the_input():
    x, branch, shortcut = torch.randn(3, 4), nn.Linear(4, 2), nn.Linear(4, 2)
    block = ot.Residual(branch, 0.36, shortcut=shortcut)
    torch.testing.assert_close(block(x), 0.8 * shortcut(x) + 0.6 * branch(x))
    assert "shortcut.weight" in block.state_dict()


def test_dropout_keeps_the_variance_and_the_checkpoint():
    torch.manual_seed(0)
    model, plain, x = (
        ot.MLP(64, 64, 64, 6, dropout=0.3),
        ot.MLP(64, 64, 64, 6),
        torch.randn(999, 64),
    )
    nn.init.eye_(model.head.weight)
    assert (model(x) == 0).float().mean().item() == pytest.approx(0.3, abs=0.02)
    assert model(x).var().item() == pytest.approx(1, abs=0.1)
    plain.load_state_dict(model.state_dict())
    assert torch.equal(model.eval()(x), plain(x))
    with pytest.raises(ValueError, match="less than 1"):
        ot.MLP(2, 2, 2, 2, dropout=1)


def test_a_wide_mlp_learns_with_sgd_at_an_ordinary_rate():
    torch.manual_seed(0)
    model, x = ot.MLP(8, 2, 256, 4), torch.randn(60, 64, 8)
    optimizer = torch.optim.SGD(model.hidden[::2].parameters(), 0.03, momentum=0.9)
    nn.init.normal_(model.head.weight, std=1 / 16)
    for batch in x:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(batch), (batch[:, 0] * batch[:, 1] > 0).long())
        loss.backward()
        optimizer.step()
    assert loss < 0.3


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("dtype", "reach"), [(torch.float32, 100), (torch.float64, 900)])
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: ot.UnitLinear(40, 50), (2, 40)),
        (lambda: ot.UnitLinear(40, 50, bias=True, centre=True), (30, 40)),
        (lambda: ot.UnitLinear(5000, 50), (3, 5000)),
        (lambda: ot.UnitConv1d(8, 50, 3), (4, 8, 9)),
        (lambda: ot.UnitConv2d(3, 50, 3, centre=True), (2, 3, 5, 4)),
        (lambda: ot.MLP(3, 2, 50, 3), (600, 3)),
    ],
)
def test_a_row_of_any_length_gives_the_same_output_and_an_inverse_gradient(
    build, shape, dtype, reach
):
    torch.manual_seed(0)
    model, x = build().to(dtype), torch.randn(shape, dtype=dtype)
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    weights = [layer.weight for layer in model.modules() if hasattr(layer, "unit_weight")]

    def results(lengths):
        lengths = lengths.view(-1, *[1] * (weights[0].ndim - 1))
        with torch.no_grad():
            for weight in weights:
                weight *= lengths
            inferred = model(x)
        y = model(x)
        return inferred, y, [g * lengths for g in torch.autograd.grad(y.mean(), weights)]

    expected = results(torch.ones(50, dtype=dtype))
    powers = torch.linspace(-reach, reach, 50, dtype=dtype).round()[torch.randperm(50)]
    torch.testing.assert_close(results(2**powers), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("batch", [1, 8])
def test_weights_that_have_decayed_to_nothing_count_as_zeros(batch):
    layer = ot.UnitLinear(4, 3)
    layer.weight.data[0] = 1e-43
    y = layer(torch.ones(batch, 4))
    y.sum().backward()
    assert not y[:, 0].any()
    assert not layer.weight.grad[0].any()
