"""Functions written with torch give what torch gives, or are refused."""

import contextlib
import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ogive as og
from tests.spellings.agreement import assert_agrees, in_torch, label

UNARY = """abs neg exp expm1 exp2 log log1p log2 log10 sqrt rsqrt reciprocal square sin cos tan sinc
asin acos atan sinh cosh tanh asinh acosh atanh erf erfc sigmoid logit floor ceil round trunc frac
sign sgn signbit relu selu isnan isinf isfinite"""
BINARY = """add sub rsub mul div maximum minimum max min fmax fmin atan2 hypot logaddexp xlogy pow
remainder fmod copysign lt le gt ge eq ne logical_and logical_or logical_xor"""


def in_place(x):
    y = alias = x * 2
    view = y.view_as(y)
    alias += 1
    view.mul_(x + 0).clamp_(min=-1)
    y[x > 2] = 0.5
    F.elu(x, inplace=True)
    return torch.add(y, x.clone().tanh_(), alpha=2)


def piece_by_piece(x, slope=0.25):
    y = torch.zeros_like(x)
    left = x < 0
    y[left] = slope * x[left].expm1()
    y[~left] += x[~left].sqrt()
    y[x > 2] *= 3
    return y + (x > 1).long()


def mixed_masks(x):
    x[x > 0] = x[x < 0]
    return x


def without_gradients(x):
    with torch.no_grad():
        size = abs(x) + 1
    return x / size


def llama_norm(hidden_states, weight=1.0, eps=1e-6):
    input_dtype = hidden_states.dtype
    hidden_states = hidden_states.to(torch.float64)
    variance = hidden_states.pow(2).mean(-1, keepdim=True)
    return weight * (hidden_states * torch.rsqrt(variance + eps)).to(input_dtype)


def with_flags(x, inplace: bool = False, approximate="tanh", dim=-1, mask=None):
    return F.gelu(F.relu6(x + 3, inplace=inplace), approximate=approximate).softmax(dim)


FUNCTIONS = [
    lambda x: x * F.softplus(x).tanh(),
    lambda x: x.clamp(-1, 2) + x.clip(min=0) + x.clamp_max(0.5) + torch.clamp(x, max=3),
    lambda x, low=-1.0, high=2.0: torch.clamp(x, low, high),
    lambda x: torch.max(x, torch.zeros_like(x)) + torch.min(x, torch.tensor(0.5)),
    lambda x: torch.where(x > 0, x, x.new_tensor(0.25) * x) + torch.full_like(x, 2),
    lambda x: x.masked_fill((x < -1) | ~(x < 2), 3.0) * (x != 0).type_as(x),
    lambda x: x + (x.round() - x).detach() + x.data,
    lambda x: F.softplus(x, 2, 1) + F.threshold(x, 1, -2) + F.hardtanh(x, -2, 0.5),
    lambda x: F.prelu(x, x.new_tensor([0.25])) + F.rrelu(x) + F.dropout(x, training=False),
    lambda x: torch.special.ndtr(x) + torch.special.log_ndtr(x) + torch.special.expit(x),
    lambda x, y: torch.lerp(x, y, 0.25) + torch.addcmul(x, x, y, value=2) + 2**x,
    lambda x: torch.div(x, 2, rounding_mode="trunc") + torch.round(x, decimals=1) + x % 2,
    lambda gate, value, limit=2.0: F.silu(gate.clamp(max=limit)) * (value + 1),
    lambda x, y: (torch.sigmoid(x) * y, y.tanh()),
    lambda x: og.math.where(x > 0, og.gelu(x.sin()), og.math.exp(x).sqrt()).cos(),
    lambda x: x - x.mean(-1, keepdim=True) * x.sum(dim=-1).unsqueeze(-1),
    lambda x: x.var(-1, keepdim=True) + x.std(-1, unbiased=False, keepdim=True) * x,
    lambda x: x.amax(-1, keepdim=True) * x + x.amin(-1)[..., None],
    lambda x: x.max(-1, keepdim=True).values * x + x.min(dim=-1, keepdim=True)[0],
    lambda x: x.norm(dim=-1, keepdim=True) + x.norm(1, -1, True) + x.norm(3, -1, True),
    lambda x: F.normalize(x, dim=-1, eps=1e-3) + x.logsumexp(-1, keepdim=True),
    lambda x: F.softmax(x, dim=-1) + F.log_softmax(x, -1) + F.softmin(x, -1),
    lambda x: F.layer_norm(x, x.shape[-1:]) + F.rms_norm(x, (x.size(-1),), eps=1e-6),
    lambda x: F.layer_norm(x, (12,), eps=0.1),
    lambda x: x.mean(-1, keepdim=True).expand_as(x),
    lambda x: og.softmax(x.tanh()) * og.math.mean(x.exp()).log(),
    functools.partial(F.leaky_relu, negative_slope=0.2),
    lambda x: x.float().exp().to(x.dtype) if x.dtype == torch.float16 else x.exp(),
    lambda x: x / torch.ones_like(x).sum(-1, keepdim=True),
    torch.Tensor.tanh,
    in_place,
    piece_by_piece,
    lambda x, a=0.5: F.prelu(x, a) * torch.ones_like(x).mul_(a),
    without_gradients,
    llama_norm,
    with_flags,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=label)
def test_functions_agree(function):
    assert_agrees(function, in_torch)


@pytest.mark.parametrize("name", UNARY.split())
def test_functions_of_one_tensor_agree(name):
    assert_agrees(getattr(torch, name), in_torch)


@pytest.mark.parametrize("name", BINARY.split())
def test_functions_of_two_tensors_agree(name):
    assert_agrees(lambda x, y: getattr(torch, name)(x, y), in_torch)


NOT_FORMULAS = {"GLU", "MultiheadAttention", "PReLU", "RReLU", "Softmax2d"}
ARGUMENTS = {"Threshold": (1, -2), "Softmax": (-1,), "Softmin": (-1,), "LogSoftmax": (-1,)}


@pytest.mark.parametrize("name", sorted({*nn.modules.activation.__all__} - NOT_FORMULAS))
def test_modules_agree(name):
    # torch takes 1/6 in float32 for hardsigmoid's slope.
    tolerance = 1e-7 if name == "Hardsigmoid" else 1e-11
    assert_agrees(getattr(nn, name)(*ARGUMENTS.get(name, ())), in_torch, tolerance=tolerance)


def test_the_activations_of_transformers_agree():
    table = pytest.importorskip("transformers.activations").ACT2FN
    for name in table:
        if list(table[name].parameters()):
            with pytest.raises(og.TraceError, match="it has the parameters"):
                og.activation(table[name])
        else:
            assert_agrees(table[name], in_torch)


def test_a_parameter_may_stand_where_torch_takes_only_a_number():
    formula = og.activation(
        lambda x, a=0.2: F.leaky_relu(x, a) + F.softplus(x, beta=a) * torch.full_like(x, a)
    )
    expected = og.activation(lambda x, a=0.2: og.leaky_relu(x, a) + og.softplus(x, a) * a)
    assert formula == expected


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_right_or_refused_also_once_it_is_optimized():
    def mish(x):
        return x.mul(F.softplus(x).tanh()) + 1

    scripted, expected = torch.jit.script(mish), og.activation(mish).derivative()(0.5)
    assert og.activation(scripted).derivative()(0.5) == expected
    for _ in range(3):
        scripted(torch.ones(2, 3, requires_grad=True))
    with contextlib.suppress(og.TraceError):
        assert og.activation(scripted).derivative()(0.5) == expected


def test_casts_between_wide_dtypes_change_nothing():
    formula = og.activation(lambda x: x.float().exp().double().to(x.dtype).type_as(x).contiguous())
    assert formula == og.activation(lambda x: og.exp(x))


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, width):
        ctx.save_for_backward(x)
        ctx.width = width
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        grad = grad.clone()
        grad[x.abs() > 2] = 0
        return grad / (1 + (ctx.width * x) ** 2), None


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: -grad)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 3 * grad)


class FromOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        y = torch.sin(scale * x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return grad * y * y, grad * y


class Clipped(Reverse):
    backward = staticmethod(lambda ctx, grad: grad.clamp(-1, 1))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * Spike.apply(x - 1, 2.0),
        lambda x: x * Reverse.apply(x),
        lambda x: Reverse.apply(Reverse.apply(Doubled.apply(x * x))),
        lambda x, y: FromOutput.apply(2 * x, y) + FromOutput.apply(x, x),
        lambda x: Spike.apply(x - x.mean(-1, keepdim=True), 1.0),
        Reverse.apply,
    ],
    ids=label,
)
def test_an_autograd_function_keeps_its_derivatives(function):
    assert_agrees(function, in_torch, order=2)


def test_a_function_that_returns_its_input_is_seen_under_any_name():
    reverse = Reverse.apply
    assert og.activation(lambda x: reverse(x)).derivative()(2.0) == -1
    inner = og.activation(lambda x: 3 * reverse(x))
    assert og.activation(lambda x: np.sin(inner(x) + og.get(F.relu)(x))).derivative()(0.0) == -3


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.clamp(y, y + 1) + 2 * x.clamp(y - 1, y) + 4 * x.clamp(min=y),
        lambda x: x.clamp(torch.tensor(-1.0), torch.tensor(2.0)) + 2 * x.clamp(0, 0),
    ],
    ids=label,
)
def test_clamp_has_the_slopes_of_this_torch_at_ties(function):
    assert_agrees(function, in_torch)


@pytest.mark.parametrize(
    "name", ["atan", "fast_sigmoid", "triangular", "straight_through_estimator"]
)
def test_the_surrogates_of_snntorch_keep_their_derivatives(name):
    surrogate = getattr(pytest.importorskip("snntorch.surrogate"), name)()
    assert_agrees(surrogate, in_torch, tolerance=1e-6)  # their spikes are float32


class Scaled(nn.Module):
    def forward(self, x):
        return x * (0.5 if self.training else 1.0)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


def hooked():
    module = nn.Tanh()
    module.register_forward_hook(lambda *_: None)
    return nn.Sequential(module)


def hidden_write(x):
    x.data.clamp_(-1, 1)
    return x


def caught(x):
    try:
        return torch.lgamma(x)
    except TypeError:
        return x


LEARNED = nn.Parameter(torch.tensor(2.0))
REFUSED = [
    (torch.lgamma, "aten.lgamma"),
    (lambda x: torch.ops.quantized.relu6(x), "quantized.relu6"),
    (caught, "aten.lgamma"),
    (lambda x: x.cumsum(-1), "aten.cumsum"),
    (lambda x: x + torch.randn_like(x), "randomness"),
    (lambda x: x.tanh() * torch.rand(()), "random"),
    (lambda x: x.tanh() if torch.rand(()) < 2 else x, "random"),
    (lambda x: x.tanh() * random.random(), "called again"),
    (lambda x: x.tanh() / x.shape[-1], "another shape"),
    (lambda x: x.tanh() if x.dim() == 3 else x, "tests the shape"),
    (lambda x: x + torch.finfo(x.dtype).eps, "dtype"),
    (lambda x: x.clamp(max=100) if x.dtype == torch.bfloat16 else x, "dtype"),
    (lambda x: F.rms_norm(x, x.shape[-1:]), "eps"),
    (lambda x: F.layer_norm(x, x.shape[-2:]), "last axis"),
    (lambda x: x.softmax(1), "last axis"),
    (lambda x: x / x.sum(), "last axis"),
    (lambda x: x / x.max(), "last axis"),
    (lambda x: x.sum(-1), "keepdim"),
    (lambda x: x - x.mean(-1), "keepdim"),
    (lambda x, a=1.0: x * a.view(1, -1, 1, 1), "layout"),
    (lambda x: x.flatten(), "layout"),
    (lambda x: x.to(torch.int8).float(), "int8"),
    (lambda x: x.long(), "integers"),
    (lambda x: x.half().float(), "float16"),
    (lambda x: x.tanh() * LEARNED, "learned"),
    (lambda x: x * torch.arange(7.0), "array of shape"),
    (lambda x: x * math.exp(x.tanh()), "needs the value"),
    (lambda x: x * x.tanh().item(), "needs the value"),
    (mixed_masks, "not selected by that mask"),
    (lambda x: x[x > 0], "must go back"),
    (lambda x: x - x[x > 0].mean(-1, keepdim=True), "last axis"),
    (lambda x: x.tanh() if len(x.shape) == 3 else x, "another shape"),
    (lambda x: Clipped.apply(x.clip(0, 1)), "not a slope"),
    (hidden_write, "in place"),
    (nn.PReLU(), "parameters weight"),
    (nn.RReLU(), "random"),
    (nn.Dropout().eval(), "random"),
    (nn.GLU(), "og.glu"),
    (nn.Softmax2d(), "shape"),
    (Scaled(), "in training"),
    (Counting(), "keeps state"),
    (hooked(), "hooks"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED, ids=[label(f) for f, _ in REFUSED])
def test_refusals_name_the_cause(function, cause):
    with pytest.raises(og.TraceError, match=cause):
        og.activation(function)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.device("meta")]
)
def test_the_modes_around_the_decorator_do_not_count(mode):
    def function(x):
        return Spike.apply(x, 2.0) * torch.tensor(3.0)

    with mode():
        inside = og.activation(function)
    assert inside == og.activation(function)
