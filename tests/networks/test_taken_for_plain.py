"""Tools that rewrite a plain layer's weights leave a unit layer's output as it was, or raise."""

import copy

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.fx.experimental.optimization import fuse
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval
from torch.testing import assert_close

import ogive.torch as ot

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

LAYERS = {
    "UnitLinear": ((4, 4), nn.BatchNorm1d, (3, 4)),
    "UnitConv1d": ((4, 4, 2), nn.BatchNorm1d, (3, 4, 3)),
    "UnitConv2d": ((4, 4, 2), nn.BatchNorm2d, (3, 4, 3, 3)),
    "UnitConv3d": ((4, 4, 2), nn.BatchNorm3d, (3, 4, 2, 3, 2)),
}


def network(name, **options):
    torch.manual_seed(0)
    args, norm, shape = LAYERS[name]
    model = nn.Sequential(getattr(ot, name)(*args, init_norm=3.0, **options), norm(4))
    nn.init.normal_(model[1].weight)
    return model.eval(), torch.randn(shape)


@pytest.fixture
def peft():
    import peft

    return peft


@pytest.mark.parametrize("name", LAYERS)
def test_lora_refuses_the_module(peft, name):
    with pytest.raises(ValueError, match="not supported"):
        peft.get_peft_model(network(name)[0], peft.LoraConfig(r=2, target_modules=["0"]))


def test_lora_on_the_raw_weights_merges(peft):
    model, x = network("UnitLinear")
    before = model(x)
    config = peft.LoraConfig(r=2, target_parameters=["0.weight"], init_lora_weights=False)
    adapted = peft.get_peft_model(model, config)
    expected = adapted(x)
    assert not torch.allclose(expected, before, atol=0.01)
    assert_close(adapted.merge_and_unload()(x), expected)


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_fusing_a_batch_norm_is_refused(name, bias):
    model, _ = network(name, bias=bias)
    with pytest.raises(ValueError, match="divide that factor out"):
        (fuse_linear_bn_eval if name == "UnitLinear" else fuse_conv_bn_eval)(*model)
    with pytest.raises(AssertionError, match="did not find fuser"):
        quantization.fuse_modules(model, ["0", "1"])


@pytest.mark.parametrize("name", LAYERS)
def test_passes_over_a_whole_model_leave_it_alone(name):
    model, x = network(name)
    assert_close(quantization.quantize_dynamic(model)(x), model(x))
    assert_close(fuse(model)(x), model(x))


def test_weights_can_still_be_assigned_in_evaluation():
    model, x = network("UnitConv2d")
    other = copy.deepcopy(model)
    for _ in range(2):  # the same weights, and then others
        model.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)
        assert_close(model(x), other(x))
        other[0].reset_parameters()


@pytest.mark.parametrize("name", LAYERS)
def test_it_has_the_attributes_of_the_plain_layer(name):
    args = LAYERS[name][0]
    ours, plain = (
        getattr(ot, name)(*args),
        getattr(nn, name.removeprefix("Unit"))(*args, bias=False),
    )
    assert repr(ours) == f"Unit{plain}"
    assert all(getattr(ours, each) == getattr(plain, each) for each in plain.__constants__)


def test_a_transformer_layer_calls_it_in_inference_too():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), torch.randn(2, 3, 4)
    model.linear1 = ot.UnitLinear(4, 8, bias=True, init_norm=3.0)
    expected = model.eval()(x)
    with torch.no_grad():
        assert_close(model(x), expected)
