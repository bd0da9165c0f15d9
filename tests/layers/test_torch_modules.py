import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ogive as og
import ogive.torch as ot


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        ot.BiasSELUNorm(4, bias_init=lambda tensor: nn.init.normal_(tensor)),
        ot.Activation("elu", 4, alpha=[0.5, 1.0, 1.5, 2.0]),
        ot.Activation("isru", learn=True, alpha=0.5),
        ot.Activation("snake_beta", 4, shared="beta", groups=2, alpha=[0.5, 2.0]),
        ot.Gated("swish", 2, learn=True),
        ot.Activation("leaky_relu", alpha=0.2),
    )


@pytest.fixture
def x():
    return torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_clone_computes_and_resets_like_the_original(clone, x):
    model = network()
    twin = clone(model)
    assert_close(twin(x), model(x))
    twin[0].reset_parameters()
    assert not torch.equal(twin[0].bias, model[0].bias)


def test_meta_device_then_reset(x):
    with torch.device("meta"):
        model = network()
    assert model(x.to("meta")).shape == (5, 2, 3)
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    for layer in model:
        layer.reset_parameters()
    assert_close(model.state_dict(), network().state_dict())


def test_fx_keeps_each_layer_as_a_leaf(x):
    model = nn.Sequential(*network(), ot.RReLU(), ot.KSparse(1), ot.Maxout(2))
    traced = torch.fx.symbolic_trace(model)
    assert len(traced.graph.find_nodes(op="call_module")) == len(model)
    assert_close(traced.eval()(x), model.eval()(x))


def test_compiles_to_one_graph(x):
    model = nn.Sequential(*network(), ot.RReLU(), ot.KSparse(1), ot.Maxout(2)).eval()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results = [
        (y := run(x), torch.autograd.grad(y.sum(), list(model.parameters())))
        for run in (compiled, model)
    ]
    assert_close(*results)


@pytest.mark.parametrize(
    "layer",
    [
        ot.BiasSELUNorm(3, axis=-1),
        ot.BiasSELUNorm(4),
        ot.Activation("isru", 3, axis=-1, learn=True),
    ],
)
def test_a_call_is_one_autograd_node(layer, x):
    y = layer(x.requires_grad_())  # held, as torch 2.11 frees the node with it
    inputs = [node for node, _ in y.grad_fn.next_functions if node]
    assert {id(node.variable) for node in inputs} == set(map(id, [x, *layer.parameters()]))


@pytest.mark.slow
def test_gradients_to_second_order(x):
    layer = ot.Normalized("prelu", 4, bias_init=torch.randn_like, dtype=torch.float64)
    names, values = zip(*layer.named_parameters(), strict=True)

    def call(x, *values):
        return torch.func.functional_call(layer, dict(zip(names, values, strict=True)), x)

    inputs = (x[:2].double().requires_grad_(), *values)
    assert torch.autograd.gradcheck(call, inputs)
    assert torch.autograd.gradgradcheck(call, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_output_has_the_inputs_dtype_and_layout(dtype):
    layer = ot.BiasSELUNorm(4, dtype=torch.float64)
    y = layer(torch.ones(2, 4, 3, 3, dtype=dtype).to(memory_format=torch.channels_last))
    assert (layer.bias.dtype, y.dtype) == (torch.float64, dtype)
    assert y.is_contiguous(memory_format=torch.channels_last)


def test_inference_sees_every_change_of_a_parameter(x):
    layer = ot.Normalized("silu", 4).eval()
    with torch.no_grad():
        layer(x)
        layer.bias.data.fill_(0.7)  # through .data, which bumps no version counter
        assert_close(layer(x), ot.Normalized("silu", 4, bias_init=0.7)(x))


def test_a_start_is_copied():
    start = torch.zeros(4)
    layer = ot.BiasSELUNorm(4, bias_init=start)
    start += 1
    layer.reset_parameters()
    assert not layer.bias.any()


def test_a_parameter_cannot_shadow_an_attribute():
    f = og.activation(lambda x, training=1.0: training * x)
    with pytest.raises(ValueError, match="named 'training'"):
        ot.Activation(f, learn=True)


def test_repr():
    assert repr(ot.Activation("xielu", 4, beta=0.3)) == (
        "Activation(xielu, features=4, axis=1, beta=0.3, learned=(alpha_p, alpha_n))"
    )


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize(
    "factory",
    [partial(ot.Activation, "silu"), partial(ot.BiasReluNorm, 4), ot.RReLU],
    ids=["Activation", "Normalized", "RReLU"],
)
def test_a_factory_may_pass_inplace(factory, tracked, x):
    """As timm's and torchvision's blocks do, with any `act_layer`."""
    given = x.requires_grad_().clone()
    with torch.set_grad_enabled(tracked):
        expected, got = factory(inplace=False).eval()(x), factory(inplace=True).eval()(given)
    assert got is given
    assert_close(got, expected)
    if tracked:
        assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, expected)))
