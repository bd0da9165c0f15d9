"""Shared, grouped and per-channel parameters, and formulas with rows, inputs and outputs."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softmax
from torch.testing import assert_close

import ogive as og
import ogive.torch as ot
from tests.layers.drivers import Torch, normal
from tests.layers.subjects import cell, scaled

PAIR = np.float32([0.5, 2.0])


def shapes(layer):
    return {name: p.shape for name, p in layer.params.items()}


@pytest.mark.parametrize(
    ("f", "options", "expected"),
    [
        ("snake_beta", {"shared": ["beta"], "groups": 2}, {"alpha": (2,), "beta": (1,)}),
        ("snake_beta", {"shared": True}, {"alpha": (1,), "beta": (1,)}),
        ("apl", {"shared": "a", "groups": 3, "a": [1.0], "b": [0.0]}, {"a": (1, 1), "b": (1, 3)}),
        (scaled, {}, {"weight": (6,), "bias": (1,)}),
        (scaled, {"shared": False}, {"weight": (6,), "bias": (6,)}),
        (scaled, {"shared": "weight", "groups": 3}, {"weight": (1,), "bias": (3,)}),
        ("dyt", {}, {"alpha": (1,), "weight": (6,), "bias": (6,)}),
        ("poly_norm", {}, {"weight": (3, 1), "bias": (1,)}),
        ("softmax", {"learn": True}, {}),
    ],
)
def test_the_shapes_of_the_parameters(make, f, options, expected):
    assert shapes(make("Activation", f, 6, **options)) == expected


def test_a_normalized_layers_bias_and_scale_stay_per_channel(make):
    for options, count in (({"shared": True}, 1), ({"groups": 2}, 2)):
        layer = make("Normalized", "prelu", 6, **options)
        assert shapes(layer) == {"bias": (6,), "scale": (6,), "alpha": (count,)}


@pytest.mark.parametrize("learn", [True, False])
def test_a_group_is_a_run_of_neighbours(make, learn):
    x = normal(2, 6, 3)
    layer = make("Activation", "prelu", 6, axis=1, groups=2, alpha=PAIR, learn=learn)
    assert_allclose(layer(x), np.where(x > 0, x, PAIR.repeat(3)[:, None] * x))


def test_many_short_groups(compute):
    x = normal(3, 64)
    gradient = compute("Activation", "prelu", 64, groups=32).gradients(x)["alpha"]
    assert_allclose(gradient, x.clip(max=0).reshape(3, 32, 2).sum((0, 2)), rtol=1e-5)


def test_an_initializer_draws_one_value_a_group(make):
    alpha = make("Activation", "prelu", 6, groups=3, alpha=make.uniform).params["alpha"]
    assert alpha.shape == np.unique(alpha).shape == (3,)


def test_the_row_is_the_layers_axis(make):
    x = normal(2, 6, 3)
    layer = make("Activation", scaled, 6, axis=1, groups=2, weight=PAIR, bias=3.0)
    expected = PAIR.repeat(3)[:, None] * x / np.sqrt((x * x).mean(1, keepdims=True) + 1) + 3
    assert_allclose(layer(x), expected, rtol=1e-5)
    assert_allclose(make("Activation", "softmax")(x), softmax(x, make.default_axis), rtol=1e-5)


def test_a_norm_loads_the_checkpoint_of_torchs_own():
    torch.manual_seed(0)
    theirs, ours = torch.nn.LayerNorm(12), ot.Activation("layer_norm", 12, axis=-1)
    ours.load_state_dict({n: torch.nn.init.normal_(p) for n, p in theirs.named_parameters()})
    inputs = [torch.randn(2, 5, 12, requires_grad=True)]
    assert_close(*(with_gradients(f, f, inputs) for f in (ours, theirs)))


def test_without_features_a_row_may_have_several_axes():
    x = normal(2, 6, 3)
    expected = 2 * x / np.sqrt((x * x).mean((1, 2), keepdims=True) + 1)
    assert_allclose(Torch("Activation", scaled, axis=(1, 2), weight=2.0)(x), expected, rtol=1e-5)


def test_counts_are_settings_of_the_layer():
    x = normal(2, 6)
    assert_array_equal(Torch("Activation", "maxout", pieces=2)(x), x.reshape(2, 3, 2).max(2))
    assert_array_equal(Torch("Activation", "k_sparse", k=1)(x), x * (x == x.max(1)[:, None]))


def test_several_inputs_and_outputs(make):
    current, potential = normal(2, 4, 3), normal(2, 4, 3, seed=1)
    total = PAIR.repeat(2)[:, None] * potential + current
    options = {"axis": 1, "groups": 2, "decay": PAIR}
    apart = make("Activation", cell, 4, **options)(current, potential)
    packed = make("Gated", cell, 4, **options)(np.concatenate([potential, current], 1))
    assert_allclose([apart, packed], [(np.tanh(total), total)] * 2, atol=1e-6)


def test_a_gated_unit_is_a_formula_like_any_other():
    gate, value = normal(2, 3), normal(2, 3, seed=1)
    layer = Torch("Activation", "swiglu")
    results = layer(gate, value), layer(np.concatenate([value, gate], 1))
    assert_allclose(results, [gate * expit(gate) * value] * 2, atol=1e-6)


def by_torch_cell(current, potential, decay):
    return (total := decay * potential + current).tanh(), total


def by_torch_scaled(x, weight, bias):
    return weight * x / ((x * x).mean(1, keepdim=True) + 1).sqrt() + bias


def by_torch_normalized(x, bias, scale, alpha):
    scale = torch.nn.functional.softplus(scale)
    return og.normalized("prelu")(x, bias=bias, scale=scale, alpha=alpha)


# Each with the shapes of its inputs, and its definition for parameters that broadcast.
IMAGE = (2, 6, 2, 3)
GROUPED = {
    "normalized": (ot.Normalized, "prelu", [IMAGE], by_torch_normalized),
    "rows": (ot.Activation, scaled, [IMAGE], by_torch_scaled),
    "two inputs": (ot.Activation, cell, [IMAGE, IMAGE], by_torch_cell),
    "one channel": (ot.Activation, cell, [IMAGE, (2, 1, 2, 3)], by_torch_cell),
    "no channels": (ot.Activation, cell, [IMAGE, (3,)], by_torch_cell),
    "packed": (
        *(ot.Gated, cell, [(2, 12, 2, 3)]),
        lambda x, decay: by_torch_cell(x[:, 6:], x[:, :6], decay),
    ),
}


def grouped(name, groups=3):
    """A layer with random parameters, its inputs, and the same function without groups."""
    kind, f, sizes, definition = GROUPED[name]
    torch.manual_seed(0)
    layer = kind(f, 6, groups=groups)
    for parameter in layer.parameters():
        torch.nn.init.uniform_(parameter, 0.5, 1.5)

    def reference(*inputs):
        named = layer.named_parameters()
        params = {n: p.repeat_interleave(6 // len(p))[:, None, None] for n, p in named}
        return definition(*inputs, **params)

    return layer, [torch.randn(size, requires_grad=True) for size in sizes], reference


def as_tuple(y):
    return y if isinstance(y, tuple) else (y,)


def with_gradients(f, layer, inputs):
    results = as_tuple(f(*inputs))
    loss = sum(y.sin().sum() for y in results)
    return results, torch.autograd.grad(loss, [*inputs, *layer.parameters()])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", GROUPED)
@pytest.mark.sampled(2)
def test_groups_have_the_gradients_of_repeated_values_and_copy_no_input(name, layout):
    layer, inputs, reference = grouped(name)
    inputs[0] = inputs[0].detach().contiguous(memory_format=layout).requires_grad_()
    assert_close(*(with_gradients(f, layer, inputs) for f in (layer, reference)))
    y = as_tuple(layer(*inputs))[0]
    assert y.is_contiguous(memory_format=layout)
    assert y.grad_fn.next_functions[0][0].variable is inputs[0]


@pytest.mark.parametrize("name", ["rows", "two inputs", "packed"])
def test_groups_compile_to_one_graph(name):
    layer, inputs, reference = grouped(name)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    assert_close(*(with_gradients(f, layer, inputs) for f in (compiled, reference)))


@pytest.mark.parametrize(("name", "groups"), [("rows", 3), ("packed", 3), ("packed", None)])
def test_export_and_pickle(name, groups):
    layer, inputs, reference = grouped(name, groups)
    exported = torch.export.export(layer, tuple(inputs)).module()
    for f in (exported, pickle.loads(pickle.dumps(layer))):
        assert_close(f(*inputs), reference(*inputs))


def test_fx_traces_a_layer_of_several_inputs():
    layer, inputs = ot.Activation(cell, learn=False), torch.randn(2, 3)
    assert_close(torch.fx.symbolic_trace(layer)(*inputs), by_torch_cell(*inputs, 0.9))


def test_a_parameter_may_still_be_called_shared_or_groups():
    f = og.activation(lambda x, groups=2.0: groups * x)
    assert_array_equal(Torch("Activation", f)(PAIR), 2 * PAIR)
    with pytest.raises(ValueError, match="parameter named 'groups'"):
        ot.Activation(f, 4, groups=2)


@pytest.mark.parametrize(
    ("kind", "f", "options", "error", "message"),
    [
        ("Activation", "prelu", {"groups": 4}, ValueError, "does not divide"),
        ("Activation", "prelu", {"groups": 0}, ValueError, "at least 1"),
        ("Activation", "prelu", {"groups": 2.0}, TypeError, "integer"),
        ("Activation", "prelu", {"groups": 2, "features": None}, ValueError, "Set `features`"),
        ("Activation", "prelu", {"groups": 2, "alpha": [1] * 6}, ValueError, r"\(2,\).*`groups`"),
        ("Activation", "prelu", {"shared": "beta"}, ValueError, "'beta'.*alpha"),
        ("Activation", "prelu", {"shared": 1}, TypeError, "True, False or"),
        ("Activation", "prelu", {"axis": (0, 1)}, TypeError, "integer"),
        ("Activation", scaled, {"bias": [1] * 6}, ValueError, "channels share it"),
        ("Activation", scaled, {"axis": (0, 1)}, ValueError, "one axis"),
        ("Activation", "softmax", {"groups": 2}, ValueError, "does not split the row"),
        ("Activation", "softmax", {"where": True}, TypeError, "no mask"),
        ("Activation", "softmax", {"learn": "where"}, ValueError, "no parameters"),
        ("Activation", "k_sparse", {}, TypeError, "'k'"),
        ("Activation", cell, {"potential": 0.0}, TypeError, "when you call"),
        ("Gated", scaled, {}, ValueError, "neither"),
        ("Normalized", scaled, {}, ValueError, "elementwise"),
        ("Normalized", "prelu", {"shared": "bias"}, ValueError, "'bias'.*alpha"),
    ],
)
def test_bad_arguments(make, kind, f, options, error, message):
    with pytest.raises(error, match=message):
        make(kind, f, **{"features": 6, **options})


def test_bad_calls():
    x = torch.ones(2, 4)
    with pytest.raises(TypeError, match=r"layer\(current, potential\)"):
        ot.Activation(cell)(x)
    with pytest.raises(TypeError, match=r"layer\(x\)"):
        ot.Activation("prelu")(x, x)
    with pytest.raises(ValueError, match="has 2 channels"):
        ot.Activation(cell, 4, groups=2)(x, x[:, :2])
    with pytest.raises(ValueError, match="one output over one input"):
        ot.Activation(cell, inplace=True)
    with pytest.raises(ValueError, match=r"output of shape \(2, 1\)"):
        ot.Activation("maxout", pieces=4, inplace=True)(x)


def test_a_layer_holds_the_formula_and_not_the_module_that_it_was_made_from(make):
    module, x = torch.nn.LeakyReLU(0.5), normal(2, 2)
    layer = make("Activation", module)
    module.negative_slope = 0.0
    assert_allclose(layer(x), np.maximum(x, x / 2))
