"""Values and gradients against the code of the models that the functions come from."""

import importlib
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from snntorch import surrogate

import ogive as og

WIDTH = 12  # and as many rows, so that a sum along the wrong axis has the right shape


def noise(*shape, first=()):
    """Normal numbers that depend on the shape, of which the first ones can be chosen."""
    x = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))
    x.view(-1)[: len(first)] = torch.tensor(first)
    return x


X, WEIGHT, BIAS = noise(WIDTH, WIDTH, first=[0.0]), noise(WIDTH), noise(WIDTH).flip(0)


@pytest.fixture
def model():
    """Imports a model of Transformers, which is slow."""
    return lambda name: importlib.import_module(f"transformers.models.{name}.modeling_{name}")


def assert_agree(ours, theirs, *arguments):
    def results(f):
        leaves = [torch.as_tensor(each).clone().requires_grad_() for each in arguments]
        y = f(*leaves)
        return y, *torch.autograd.grad(y, leaves, torch.cos(torch.arange(y.numel())).view_as(y))

    torch.testing.assert_close(results(ours), results(theirs), rtol=2e-5, atol=2e-5)


def test_rms_norm(model):
    def llama(x, weight):
        layer = model("llama").LlamaRMSNorm(WIDTH)
        return torch.func.functional_call(layer, {"weight": weight}, x)

    assert_agree(og.rms_norm, llama, X, WEIGHT)
    assert_agree(og.rms_norm, lambda x, w: F.rms_norm(x, [WIDTH], w, 1e-6), X * 1e-2, WEIGHT / 100)


@pytest.mark.parametrize("offset", [0, 10])
def test_layer_norm(offset):
    assert_agree(
        og.layer_norm, lambda x, *p: F.layer_norm(x, [WIDTH], *p), X + offset, WEIGHT, BIAS
    )


def test_poly_norm():
    def theirs(x, weight, bias):
        return bias + sum(w * F.rms_norm(x**i, [WIDTH], eps=1e-6) for i, w in enumerate(weight, 1))

    assert_agree(og.poly_norm, theirs, X, [0.5, -0.25, 0.75], 0.5)


def test_poly_relu():
    def theirs(x, a):
        return a[0] + sum(a[i] * F.relu(x) ** i for i in (1, 2, 3))

    assert_agree(og.poly_relu, theirs, X / 3, [0.25, 0.5, -0.25, 0.75])


def test_dyt_and_derf():
    assert_agree(og.dyt, lambda x, a, w, b: w * torch.tanh(a * x) + b, X, 0.7, WEIGHT, BIAS)
    assert_agree(
        og.derf, lambda x, a, s, w, b: w * torch.erf(a * x + s) + b, X, 0.7, 0.2, WEIGHT, BIAS
    )


def test_soft_cap_in_gemma_2s_attention(model):
    def gemma(scores):
        layer = SimpleNamespace(num_key_value_groups=1, training=False)
        eye = torch.eye(WIDTH)[None, None]
        arguments = layer, scores[None, None], eye, eye, None
        attention = model("gemma2").eager_attention_forward
        return attention(*arguments, scaling=1.0, softcap=5.0)[1][0, 0]

    assert_agree(lambda scores: og.soft_cap(scores, 5.0).softmax(-1), gemma, X)
    assert torch.equal(og.soft_cap(X, torch.inf), X)


def test_clamped_swiglu_in_gpt_oss_experts(model):
    def gpt_oss(packed):
        experts = model("gpt_oss").GptOssExperts
        return experts._apply_gate(SimpleNamespace(limit=7.0, alpha=1.702), packed)

    at_clamps = [3.5, 3.5, -3.5, -3.5] if torch.__version__ < (2, 14) else []  # later, slope 0
    packed = 2 * noise(WIDTH, 2 * WIDTH, first=at_clamps)
    assert_agree(lambda x: og.clamped_swiglu(x[:, ::2], x[:, 1::2]), gpt_oss, packed)


def test_finer():
    assert_agree(og.finer, lambda x, w: torch.sin(w * (x.abs() + 1) * x), X.double(), 30.0)


@pytest.mark.parametrize("alpha", [2.0, 0.5])
def test_spike(alpha):
    assert_agree(lambda x: og.spike(x, alpha), surrogate.atan(alpha), X)


def test_quantize():
    def ours(x, step):
        return og.quantize(x, step, -4, 3)

    def by_definition(x, step):
        levels = torch.where(x / step < -4, -4, torch.where(x / step > 3, 3, x / step))
        return step * (levels + (levels.round() - levels).detach())

    def built_in(x, step):
        return torch._fake_quantize_learnable_per_tensor_affine(x, step, torch.zeros(1), -4, 3, 1.0)

    x = noise(WIDTH, WIDTH, first=[-2, 1.5, 0.25, 0.75, -0.25, 1.6, -2.1])  # ends, ties and beyond
    assert_agree(ours, by_definition, x, [0.5])
    # torch clips after it rounds, so it lets gradients through for half a step beyond each end.
    beyond = ((x > 1.5) & (x <= 1.75)) | ((x < -2) & (x >= -2.25))
    assert_agree(ours, built_in, x[~beyond], [0.5])
    assert torch.equal(ours(x, 0.5), built_in(x, torch.tensor([0.5])))
