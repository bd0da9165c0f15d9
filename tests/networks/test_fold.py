import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ogive as og
import ogive.torch as ot
from tests.networks.with_batch_norm import MODELS, fresh, train, trained


def ours(model):
    kinds = (type(module) for module in model.modules())
    return [kind.__name__ for kind in kinds if kind.__module__.startswith("ogive")]


def shaken(model):
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def check(model, x):
    state = copy.deepcopy(model.state_dict())
    folded = ot.fold(model)
    with torch.no_grad():
        expected = model.eval()(x.clone())
        assert_close(folded(kept := x.clone()), expected, atol=1e-4, rtol=1e-4)
    assert torch.equal(kept, x)
    assert_close(model.state_dict(), state, atol=0, rtol=0)
    assert not any(module.training for module in folded.modules())
    return folded


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("start", [fresh, trained])
def test_a_converted_model_computes_the_same(name, start):
    model, x = start(name)
    ot.convert(model, x)
    folded = check(train(model, x), x)
    assert not any("Unit" in kind for kind in ours(folded))
    assert ours(folded).count("FixedNorm") == (name == "sequence")  # which has code of its own
    folded(x).sum().backward()  # as an adapter needs


def test_a_trained_model_is_left_with_torchs_layers_alone():
    model, x = trained("resnet")
    ot.convert(model, x)
    assert b"ogive" not in pickle.dumps(check(model, x))


def test_only_zero_padding_and_pooling_keep_a_relu_from_merging():
    model, x = fresh("resnet")
    ot.convert(model, x)
    clamps = [m for m in check(model, x).modules() if type(m).__name__.startswith("Folded")]
    assert [[name for name, _ in each.named_buffers()] for each in clamps] == [["low"], ["low"]]
    model, x = fresh("volume")
    ot.convert(model, x)
    assert ours(check(model, x)) == []


def smooth():
    layers = nn.Conv1d(2, 4, 1), nn.BatchNorm1d(4), nn.SiLU(), nn.Conv1d(4, 2, 3, padding=1)
    ot.convert(model := nn.Sequential(*layers), x := torch.randn(8, 2, 5))
    return train(model, x), x


def test_a_smooth_activation_before_padding_is_one_layer():
    model, x = smooth()
    folded = pickle.loads(pickle.dumps(check(model, x)))
    assert ours(folded) == ["Activation"]
    assert_close(folded(x), model(x), atol=1e-5, rtol=1e-5)


def test_an_mlp_becomes_plain_layers():
    folded = check(shaken(ot.MLP(5, 3, 8, 4, dropout=0.1)), x := torch.randn(6, 2, 5))
    assert [type(layer) for layer in folded.hidden] == [nn.Linear, nn.SiLU] * 4
    assert b"ogive" not in pickle.dumps(folded)
    assert_close(torch.jit.script(folded)(x), folded(x))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: ot.Normalized("relu", 4, softplus=False, scale_init=-1.0),
        lambda: ot.BiasReluNorm(4, bias_init=-4.0),  # its std is under the floor
        lambda: ot.Normalized("prelu", 4, groups=2, inplace=True),
        lambda: ot.Normalized("leaky_relu", 4, alpha=0.3, bias=False),
        pytest.param(lambda: ot.Normalized("rational", 4), marks=pytest.mark.slow),
        pytest.param(
            lambda: ot.Normalized(og.Formula("relu", lambda x: abs(x), {}), 4),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_network_of_our_parts(layer):
    branch = nn.Sequential(layer(), ot.UnitConv2d(4, 4, 3, padding="same", groups=2), layer())
    first = ot.UnitConv2d(2, 4, 3, centre=True, bias=True), layer(), nn.Dropout()
    skip = ot.Residual(branch, shortcut=ot.UnitConv2d(4, 4, 1))
    model = nn.Sequential(*first, ot.UnitConv2d(4, 4, 1, groups=2), skip)
    folded = check(shaken(model), torch.randn(3, 2, 5, 5))
    assert "Normalized" not in " ".join(ours(folded))


@pytest.mark.parametrize("use", ["tap", "twice", "weight", "hook", "nothing"])
def test_nothing_is_merged_that_something_else_reads(use):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            middle = ot.Normalized("relu", 4, axis=-1)
            self.layers = nn.Sequential(ot.UnitLinear(4, 4), middle, nn.Linear(4, 4))

        def forward(self, x):
            if use == "tap":
                return self.layers[2](y := self.layers[:2](x)) + y
            if use == "twice":
                return self.layers[2](self.layers(x))
            if use == "weight":
                return self.layers(x) @ self.layers[2].weight
            return self.layers(x)

    model = shaken(Model())
    if use == "hook":
        model.layers[0].register_forward_hook(lambda module, args, y: y + 1)
    assert (ours(check(model, torch.randn(3, 4))) == []) == (use == "nothing")


def test_the_parts_of_a_model_that_cannot_be_traced_are_merged():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ModuleList([ot.MLP(4, 4, 4, 2)])

        def forward(self, x):
            return self.parts[0](x) if x.sum() > -100 else x

    assert ours(check(shaken(Model()), torch.randn(3, 4))) == []


def test_an_axis_that_was_taken_for_the_last_must_be():
    model = shaken(nn.Sequential(ot.UnitLinear(4, 4), ot.Normalized("relu", 4)))
    folded = check(model, torch.randn(3, 4))
    with pytest.raises(ValueError, match="negative `axis`"):
        folded(torch.randn(3, 4, 4))


def test_a_single_layer():
    assert type(check(ot.UnitLinear(3, 2, bias=True), torch.randn(4, 3))) is nn.Linear
    check(shaken(ot.Normalized("relu", 3)), torch.randn(4, 3))


@pytest.mark.slow
def test_it_takes_lora():
    import peft

    model, x = fresh("resnet")
    ot.convert(model, x)
    config = peft.LoraConfig(r=2, target_modules=["conv1", "conv2"])
    adapted = train(peft.get_peft_model(ot.fold(model), config), x)
    expected = adapted(x)
    assert not torch.allclose(expected, model(x), atol=1e-3)
    assert_close(adapted.merge_and_unload()(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_it_quantizes_with_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    model, x = shaken(ot.MLP(32, 32, 32, 3)), torch.randn(8, 32)
    quantization.quantize_(folded := ot.fold(model), quantization.Int8WeightOnlyConfig())
    assert type(folded.hidden[2].weight) is not nn.Parameter
    assert (folded(x) - model(x)).norm() < 0.03 * model(x).norm()


@pytest.mark.slow
def test_it_exports_to_no_more_onnx_nodes_than_the_original():
    pytest.importorskip("onnxruntime")
    model, x = trained("resnet")
    theirs = torch.onnx.export(model.eval(), (x,)).model.graph
    model, _ = fresh("resnet")
    ot.convert(model, x)
    program = torch.onnx.export(ot.fold(train(model, x)), (x,))
    assert len(program.model.graph) <= len(theirs)
    assert len(torch.onnx.export(ot.fold((pair := smooth())[0]), pair[1:]).model.graph) <= 6
    assert_close(program(x)[0], model(x), atol=1e-4, rtol=1e-4)
