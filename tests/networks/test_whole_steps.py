"""An MLP's layers run together, and unit layers that keep no input, against one layer at a time."""

import contextlib
import copy
import random
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from ogive.torch import MLP, Activation, Normalized, UnitConv1d, UnitConv2d, UnitLinear, recomputing


def mlp(f="prelu", dtype=torch.float64, **params):
    torch.manual_seed(0)
    model = MLP(5, 2, 7, 5, f=f, dtype=dtype, **params)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def one_by_one(model):
    """With torch's own products and norms wherever a layer is as it was made."""

    def run(x):
        if model.hidden._forward_pre_hooks:
            return model.head(model.hidden(x))
        for i, layer in enumerate(model.hidden):
            x = plain_linear(layer, x) if type(layer) is UnitLinear else layer(x)
            if i % 2 and model.dropout:
                x = nn.functional.dropout(x, model.dropout) * (1 - model.dropout) ** 0.5
        return model.head(x)

    return run


def seeded(run):
    return lambda x: (torch.manual_seed(1), run(x))[1]


def plain_linear(layer, x):
    weight = layer.weight - layer.weight.mean(1, True) if layer.centre else layer.weight
    return nn.functional.linear(x, weight / weight.norm(dim=1, keepdim=True), layer.bias)


def two_orders(run, x, model):
    wrt = [x, *(each for each in model.parameters() if each.requires_grad)]
    y = run(x)
    once = torch.autograd.grad(y.sin().sum(), wrt, retain_graph=True)
    first = torch.autograd.grad(y.sin().sum(), wrt, create_graph=True)
    return y, once, torch.autograd.grad(sum(each.sin().sum() for each in first), wrt)


def nodes(y):
    found, pending = set(), [y.grad_fn]
    while pending:
        found.add(node := pending.pop())
        pending += [each for each, _ in node.next_functions if each and each not in found]
    return [node for node in found if "Accumulate" not in node.name()]


@pytest.mark.parametrize(
    "options", [{"f": "tanh"}, {"f": "prelu"}, {"f": "leaky_relu", "alpha": 0.125}]
)
@pytest.mark.sampled(3)
def test_layers_run_together_give_the_same_numbers(options):
    model, x = mlp(**options), torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    model.hidden[4].weight.requires_grad = False
    assert len(nodes(model(x))) < len(nodes(one_by_one(model)(x)))
    assert_close(two_orders(model, x, model), two_orders(one_by_one(model), x, model))
    with torch.inference_mode():
        assert_close(model(x[0, 0]), one_by_one(model)(x[0, 0]))


@pytest.mark.parametrize("batch", [(), (2, 19), (300,)])
def test_a_seed_drops_the_same_entries_either_way(batch):
    model = mlp(dropout=0.25)
    x = torch.randn(*batch, 5, dtype=torch.float64, requires_grad=True)
    ours, theirs = seeded(model), seeded(one_by_one(model))
    assert_close(two_orders(ours, x, model), two_orders(theirs, x, model))
    with torch.no_grad():
        assert_close(ours(x), theirs(x))
    again = seeded(lambda x: checkpoint(model, x, use_reentrant=False))
    assert_close(*(torch.autograd.grad(run(x).sin().sum(), x) for run in (again, theirs)))
    model.bfloat16()
    assert_close(ours(x.bfloat16()), theirs(x.bfloat16()), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("way", ["plainly", "checkpoint", "offloaded"])
def test_large_layers_are_computed_again_through_dropout(way, monkeypatch):
    model, x = mlp(dropout=0.3), torch.randn(10_000, 5, dtype=torch.float64)
    model.hidden[0].register_forward_hook(lambda *_: None)  # so that the layers run one by one
    outputs = []
    model.hidden[4].register_forward_pre_hook(
        lambda _, inputs: outputs.append(StorageWeakRef(inputs[0].untyped_storage()))
    )
    run = seeded(partial(checkpoint, model, use_reentrant=False) if way == "checkpoint" else model)

    def gradients():
        with torch.autograd.graph.save_on_cpu() if way == "offloaded" else contextlib.nullcontext():
            loss = run(x).sin().sum()
        return outputs[-1].expired(), torch.autograd.grad(loss, [*model.parameters()])

    is_freed, got = gradients()
    monkeypatch.setattr(recomputing, "FEWEST_ENTRIES", 1 << 30)
    was_freed, expected = gradients()
    assert (is_freed, was_freed) == (True, way == "checkpoint")
    assert_close(got, expected, rtol=1e-12, atol=1e-12)


@pytest.mark.kernels
def test_an_mlp_with_dropout_is_one_node_too():
    x = torch.randn(3, 5, dtype=torch.float64)
    assert len(nodes(mlp(dropout=0.25)(x))) == len(nodes(mlp()(x))) < 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_products_of_any_size_agree_with_torch(dtype):
    rng = random.Random(0)
    for _ in range(40):
        batch, fan_in, width = (rng.choice([1, 2, 5, 16, 33, 64, 131, 521]) for _ in range(3))
        centre, bias = fan_in > 2 and rng.random() < 0.3, rng.random() < 0.3
        layer = UnitLinear(fan_in + 1, width, bias, dtype=dtype, centre=centre)
        x = torch.randn(fan_in + 1, batch, dtype=dtype).T.requires_grad_()
        cotangent, wrt = torch.randn(width, batch, dtype=dtype).T, [x, *layer.parameters()]
        got, expected = (
            (y, *torch.autograd.grad(y, wrt, cotangent)) for y in (layer(x), plain_linear(layer, x))
        )
        allowed = 1000 * torch.finfo(dtype).eps
        assert_close(got, expected, rtol=allowed, atol=allowed)


@pytest.mark.parametrize(
    "sizes",
    [
        *[(300, 256, 3, 2), (3, 1, 2, 1), (20, 40, 1, 700), (9, 21, 5, 37), (30, 7, 2, 259)],
        *[(1000, 530, 3, 5), (700, 96, 3, 20), (700, 96, 3, 300)],  # weights in several blocks
        *[(5, 60, 11, 500), (5, 200, 9, 450)],  # backward passes of several rounds
        *[(5, 60, 11, 1000), (5, 30, 4, 9000)],  # parts with gradients of their own
        *[(1500, 96, 3, 1000), (3, 4, 2, 33000)],  # a first layer, and a batch, that are too large
    ],
)
def test_wide_inputs_single_layers_and_large_batches(sizes):
    fan_in, width, depth, batch = sizes
    model, x = MLP(fan_in, 2, width, depth, f="tanh").double(), torch.randn(batch, fan_in).double()
    nn.init.normal_(model.head.weight)
    wrt = [x.requires_grad_(), *model.parameters()]
    got, expected = (
        (y, torch.autograd.grad(y.sin().sum(), wrt)) for y in (model(x), one_by_one(model)(x))
    )
    assert_close(got, expected)
    with torch.no_grad():
        assert_close(model(x), expected[0])


@pytest.mark.parametrize(("width", "batch"), [(32, 300), (32, 17), (600, 7)])
def test_gradients_do_not_depend_on_the_number_of_threads(width, batch):
    model, x = MLP(8, 2, width, 4, f="tanh"), torch.randn(batch, 8)
    before = torch.get_num_threads()
    model.head = nn.Identity()  # torch's own product makes no such promise
    results = []
    try:
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            results.append(torch.autograd.grad(model(x).sin().sum(), list(model.parameters())))
    finally:
        torch.set_num_threads(before)
    assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda weight: weight.T.contiguous().T,
        lambda weight: torch._neg_view(-weight),
        lambda weight: weight.repeat_interleave(2, 1)[:, ::2],
    ],
)
def test_the_same_weights_in_another_form_give_the_same_result(change):
    model, x = mlp("tanh"), torch.randn(3, 5, dtype=torch.float64)
    expected = model(x), model.hidden(x)
    model.hidden[2].weight = nn.Parameter(change(model.hidden[2].weight.detach()))
    assert_close((model(x), model.hidden(x)), expected)


@pytest.mark.parametrize("kinds", [(UnitConv1d, nn.Conv1d), (UnitConv2d, nn.Conv2d)])
def test_convolutions_of_any_size_and_layout_agree_with_torch(kinds):
    rng, image = random.Random(0), (7, 9) if UnitConv2d in kinds else (11,)

    def in_any_order(x):
        return x if rng.random() < 0.7 else x.movedim(1, -1).contiguous().movedim(-1, 1)

    for _ in range(60):
        channels, batch = rng.choice([1, 4, 6]), rng.choice([1, 2, 9, 40])
        window, stride, padding = ([rng.randint(n, n + 2) for _ in image] for n in (1, 1, 0))
        options = {"bias": rng.random() < 0.5, "padding_mode": rng.choice(["zeros", "reflect"])}
        sizes = channels, 5, tuple(window), tuple(stride), tuple(padding)
        ours, theirs = (each(*sizes, **options) for each in kinds)
        theirs.load_state_dict(ours.state_dict())
        ours.weight.data = theirs.weight.data = in_any_order(ours.weight.data)
        x = in_any_order(torch.randn(batch, channels, *image)).requires_grad_()
        norms = torch.linalg.vector_norm(ours.weight, dim=[*range(1, x.ndim)], keepdim=True)
        arrays = dict(ours.named_parameters(), weight=ours.weight / norms)
        got, expected = (
            (y, *torch.autograd.grad(y.sin().sum(), [x, *ours.parameters()]))
            for y in (ours(x), torch.func.functional_call(theirs, arrays, x))
        )
        assert_close(got, expected, rtol=1e-4, atol=1e-4)
        if x.ndim == 4:  # only images have a memory format to keep
            assert got[0].stride() == theirs(x).stride()


@pytest.mark.parametrize("stride", [2, [2, 2], (2,)])
def test_a_stride_may_be_assigned_in_any_form_that_torch_takes(stride):
    layer, x = UnitConv2d(2, 3, 3), torch.randn(2, 2, 9, 9)
    expected, layer.stride = layer(x)[..., ::2, ::2], stride
    assert_close(layer(x), expected)


def test_inference_follows_every_change_of_a_parameter():
    model, x = MLP(5, 2, 64, 4, f="tanh").double().eval(), torch.randn(3, 5).double()
    with torch.no_grad():
        for parameter in reversed(list(model.parameters())):
            before = model(x)
            parameter.data.numpy().flat[0] += 0.5  # which torch cannot notice
            assert_close(model(x), one_by_one(model)(x))
            assert not torch.equal(model(x), before)


@pytest.mark.parametrize("width", [260, 5000])
def test_a_large_layer_in_inference_follows_its_weights(width):
    layer, x = UnitLinear(300, width, bias=True, init_norm=50), torch.randn(2, 3, 300)
    with torch.no_grad():
        for _ in range(2):
            layer.weight.data[3] += 1
            layer.bias.normal_()
            assert_close(layer(x), plain_linear(layer, x))
        layer.weight[5] = 0
        assert layer(x)[..., 5].eq(layer.bias[5]).all()


@pytest.mark.parametrize("centre", [False, True])
def test_second_derivatives_of_a_lone_layer(centre):
    torch.manual_seed(0)
    layer, x = UnitLinear(5, 4, centre=centre).double(), torch.randn(3, 5).double().requires_grad_()

    def penalized(y):
        slopes = torch.autograd.grad(y.sin().sum(), [x, layer.weight], create_graph=True)
        return slopes, torch.autograd.grad(sum(n.sin().sum() for n in slopes), [x, layer.weight])

    assert_close(penalized(layer(x)), penalized(plain_linear(layer, x)))


def test_a_weight_changed_before_the_backward_pass_is_refused():
    model = mlp("tanh")
    total = model(torch.randn(3, 5).double()).sum()
    with torch.no_grad():
        model.hidden[2].weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()


@pytest.mark.slow
def test_compiled_autograd_through_layers_that_run_together():
    model, x = mlp("tanh"), torch.randn(3, 5, dtype=torch.float64)
    expected = torch.autograd.grad(one_by_one(model)(x).sum(), list(model.parameters()))
    total = model(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager", fullgraph=True)):
        total.backward()
    assert_close([each.grad for each in model.parameters()], list(expected))


def test_batched_cotangents_checkpointing_and_a_changed_output():
    model, x = mlp(), torch.randn(3, 5, dtype=torch.float64, requires_grad=True)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(model, x, vectorize=True), jacobian(one_by_one(model), x))
    model.head = nn.ReLU(inplace=True)
    outputs = checkpoint(model, x, use_reentrant=False), one_by_one(model)(x)
    assert_close(*(torch.autograd.grad(y.sum(), list(model.parameters())) for y in outputs))


CHANGES = [
    lambda hidden: hidden[3].register_forward_hook(lambda _, x, y: 2 * y),
    lambda hidden: hidden.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    lambda hidden: hidden.insert(2, nn.Tanh()),
    lambda hidden: hidden.__setitem__(5, Normalized("gelu", 7, axis=-1).double()),
    lambda hidden: hidden.__setitem__(4, UnitLinear(7, 7, centre=True).double()),
    lambda hidden: setattr(hidden[4], "bias", nn.Parameter(torch.ones(7).double())),
    lambda hidden: setattr(hidden[5], "forward", torch.sin),
    lambda hidden: nn.utils.parametrize.register_parametrization(hidden[2], "weight", nn.Tanh()),
]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_a_hidden_layer_takes_effect(change):
    model, x = mlp(), torch.randn(3, 5, dtype=torch.float64)
    before = model(x)
    change(model.hidden)
    assert_close(model(x), one_by_one(model)(x))
    assert not torch.allclose(model(x), before)


def pair(kind):
    torch.manual_seed(0)
    if kind == "rows":
        return Normalized("silu", 8, axis=-1), UnitLinear(8, 3), torch.randn(2, 4096, 8)
    x = torch.randn(8, 8, 32, 32).contiguous(memory_format=torch.channels_last)
    return Activation("snake", 8), UnitConv2d(8, 3, 3), x


@pytest.mark.parametrize("kind", ["rows", "images"])
@pytest.mark.parametrize("hooks", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_an_activations_output_is_freed_and_computed_again_exactly(kind, hooks):
    activation, layer, x = pair(kind)
    model, x = nn.Sequential(activation, layer), x.requires_grad_()
    with hooks():
        y = activation(x)
        memory, result = StorageWeakRef(y.untyped_storage()), layer(y)
    del y
    assert memory.expired()
    expected = two_orders(lambda x: layer(activation(x).clone()), x, model)
    got = two_orders(lambda x: result, x, model)
    assert_close(got[:2], expected[:2], rtol=0, atol=0)
    assert_close(got[2], expected[2], rtol=1e-4, atol=1e-3)


def test_recomputing_under_checkpointing_keeps_nothing():
    activation, layer, x = pair("rows")
    model, inner = nn.Sequential(nn.Tanh(), activation, layer), []
    model[0].register_forward_hook(lambda _, x, y: inner.append(weakref.ref(y)))
    y = checkpoint(model, x.requires_grad_(), use_reentrant=False)
    assert inner[0]() is None
    twin = copy.deepcopy(model).insert(2, nn.Identity())
    twin[2].register_forward_hook(lambda _, x, y: y.clone())
    slopes = [
        torch.autograd.grad(out.sum(), m[-1].weight) for out, m in [(y, model), (twin(x), twin)]
    ]
    assert_close(*slopes, rtol=0, atol=0)


def test_changes_in_place_are_respected_or_refused():
    activation, layer, x = pair("rows")
    slopes = [
        torch.autograd.grad(layer(double(activation(x))).sum(), layer.weight)
        for double in (lambda y: y.mul_(2), lambda y: y * 2)
    ]
    assert_close(*slopes, rtol=0, atol=0)
    for changed in (x, activation.bias):
        total = layer(activation(x)).sum()
        with torch.no_grad():
            changed.add_(1)
        with pytest.raises(RuntimeError, match="inplace"):
            torch.autograd.grad(total, layer.weight)


@pytest.mark.sampled(4)
@pytest.mark.parametrize("f", ["relu", "selu", "silu", "prelu"])
@pytest.mark.parametrize("where", ["x", "bias", "scale"])
def test_nan_reaches_its_own_channel_and_no_other(f, where):
    torch.manual_seed(0)
    layer = Normalized(f, 3, scale_init=torch.ones(3))
    x = torch.randn(4000, 3, requires_grad=True)
    (x if where == "x" else getattr(layer, where)).data[..., 1] = torch.nan
    y = layer(x)
    for result in y, *torch.autograd.grad(y.sum(), [x, *layer.parameters()]):
        assert result.isnan().eq(torch.tensor([False, True, False])).all()
