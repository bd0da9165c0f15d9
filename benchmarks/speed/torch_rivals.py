"""Ours and its peers on torch tensors, each eager and under `torch.compile`."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import ogive.torch as layers
from benchmarks.accuracy.peers import TORCH
from benchmarks.speed import textbook, timing
from benchmarks.speed.blocks import BLOCKS, surrogate_slope
from benchmarks.speed.rivals import Contest, as_called, our_function, per_channel, sample


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x > 0).to(x.dtype)

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * surrogate_slope(*ctx.saved_tensors)


XP = textbook.namespace(
    torch,
    relu=torch.relu,
    sigmoid=torch.sigmoid,
    softplus=lambda x: torch.log1p(torch.exp(x)),
    cast=lambda mask, like: mask.to(like.dtype),
    ndtr=lambda x: 0.5 + 0.5 * torch.erf(x * 0.5**0.5),
    mean=lambda x: x.mean(-1, keepdim=True),
    erf=torch.erf,
    rsqrt=torch.rsqrt,
    detach=torch.detach,
    spike=lambda x: Spike.apply(x),
)
BUILT_IN = TORCH | {
    "atan": torch.atan,
    "exp": torch.exp,
    "log_softmax": partial(torch.log_softmax, dim=-1),
    "prelu": partial(F.leaky_relu, negative_slope=0.25),  # faster than F.prelu for a fixed slope
    "sin": torch.sin,
    "softmax": partial(torch.softmax, dim=-1),
}
BUILT_IN_BLOCKS = {
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "quantize": lambda x, step: torch._fake_quantize_learnable_per_tensor_affine(
        x, step[None], step.new_zeros(1), -128, 127
    ),
}


class Learning(nn.Module):
    """A function of a block's inputs and learned arguments, as a layer."""

    def __init__(self, case, function):
        super().__init__()
        self.function = function
        self.values = BLOCKS[case.function].learned(
            case.shape[-1], lambda start: nn.Parameter(torch.tensor(start, dtype=torch.float32))
        )
        self.learned = nn.ParameterList(tree_leaves(self.values))

    def forward(self, *inputs):
        return self.function(*inputs, **self.values)


class PerChannel(nn.Module):
    """A textbook formula as a layer."""

    def __init__(self, case, formula):
        super().__init__()
        self.formula, self.learned = formula, nn.ParameterList()
        shape = (case.shape[1], *[1] * (len(case.shape) - 2))

        def make(start):
            self.learned.append(nn.Parameter(torch.full(shape, start)))
            return self.learned[-1]

        self.values = case.parameters | per_channel(case, make)

    def forward(self, x):
        return self.formula(XP, x, **self.values)


class AfterBatchNorm(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.norm = (nn.BatchNorm1d if len(case.shape) == 2 else nn.BatchNorm2d)(case.shape[1])
        self.activation = torch.relu_ if case.function == "relu" else BUILT_IN[case.function]

    def forward(self, x):
        return self.activation(self.norm(x))


def _k_sparse(x, k):
    values, kept = x.topk(k, sorted=False)
    return torch.zeros_like(x).scatter(-1, kept, values)


def _row_peers(case):
    """Those that compile, and those that do not."""
    if case.function in ("sparsemax", "entmax15"):
        import entmax

        f = getattr(entmax, case.function)
        return {}, {"entmax": f, "entmax, partial sort": partial(f, k=32)}
    if case.function == "k_sparse":
        return {"top-k and scatter": partial(_k_sparse, **case.arguments)}, {}
    if case.function == "maxout":
        pieces = case.arguments["pieces"]
        return {"built-in": lambda x: x.unflatten(-1, (-1, pieces)).max(-1).values}, {
            "amax": lambda x: x.unflatten(-1, (-1, pieces)).amax(-1),
            "max_pool1d": lambda x: F.max_pool1d(x, pieces),
        }
    return {"built-in": BUILT_IN[case.function]}, {}


def _peers(case):
    """Those that are timed both eager and compiled, and those timed only eager."""
    if case.kind == "rows":
        return _row_peers(case)
    if case.kind == "block":  # the compiler takes a built-in apart, into the textbook's form
        written, built_in = BLOCKS[case.function].textbook, BUILT_IN_BLOCKS.get(case.function)
        eager_only = {"built-in": Learning(case, built_in)} if built_in else {}
        return {"textbook": Learning(case, partial(written, XP))}, eager_only
    if case.kind == "normalized":
        return {"BatchNorm": AfterBatchNorm(case)}, {}
    name = case.formula.name

    def form(formula):
        if case.kind == "layer":
            return PerChannel(case, formula)
        return as_called(case, partial(formula, XP, **case.parameters))

    peers = {"textbook": form(textbook.ELEMENTWISE[name])}
    if case.kind == "layer":
        peers |= {"built-in": nn.PReLU(case.shape[1])} if name == "prelu" else {}
    elif (case.function, case.kind) == ("glu", "packed"):
        peers["built-in"] = F.glu
    elif name in BUILT_IN:
        peers["built-in"] = as_called(case, BUILT_IN[name])
    if case.suite == "small":  # its target is set against the built-in alone
        return {"built-in": peers["built-in"]}, {}
    branchless = textbook.BRANCHLESS.get(name)
    return peers, {"branchless": form(branchless)} if branchless else {}


def _ours(case):
    if case.kind == "block":
        return Learning(case, BLOCKS[case.function].ours)
    if case.kind in ("layer", "normalized"):
        layer = layers.Activation if case.kind == "layer" else layers.Normalized
        return layer(case.function, case.shape[1], **case.arguments)
    return our_function(case)


def _tensor(values, case):
    tensor = torch.tensor(values).to(case.device, getattr(torch, case.dtype))
    if case.layout == "channels-last":
        return tensor.contiguous(memory_format=torch.channels_last)
    return tensor


def _as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def _call(case, f, inputs, cotangents, *, compiled):
    wrt = [*inputs, *(f.parameters() if isinstance(f, nn.Module) else ())]
    if compiled:  # with fullgraph, a graph break or too many recompilations is an error
        f = torch.compile(f, fullgraph=True, dynamic=False)

    def forward():
        with torch.no_grad():
            return _as_tuple(f(*inputs))

    def both():
        ys = _as_tuple(f(*inputs))
        if not ys[0].requires_grad:  # the textbook step
            return *ys, torch.zeros_like(ys[0])
        return *ys, *torch.autograd.grad(ys, wrt, cotangents)

    return both if case.backward else forward


def _placed(f, case):
    """Parameters stay in float32 for half-precision inputs, as in mixed-precision training,
    unless the layer would then promote its result."""
    if not isinstance(f, nn.Module):
        return f
    keeps = case.dtype == "bfloat16" and not isinstance(f, PerChannel | nn.PReLU)
    return f.to(case.device, torch.float32 if keeps else getattr(torch, case.dtype))


def _peak_memory(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def contest(case):
    if case.compiled_peers or "compile" in case.interfaces:
        torch.compiler.reset()
    inputs = [_tensor(values, case) for values in case.inputs()]
    if case.layout == "strided":
        inputs = [x.repeat_interleave(2, -1)[..., ::2] for x in inputs]
    buffer, source = torch.empty_like(inputs[0]), inputs[0].detach()
    ours = _placed(_ours(case), case)
    cotangents = [
        _tensor(each, case) for each in case.cotangents(_as_tuple(ours(*inputs))[0].shape)
    ]
    inputs = [x.requires_grad_(case.backward) for x in inputs]
    call = partial(_call, case, inputs=inputs, cotangents=cotangents)
    compilable, eager_only = _peers(case)
    every = {title: _placed(f, case) for title, f in (compilable | eager_only).items()}
    peers = {title: call(f, compiled=False) for title, f in every.items()}
    if case.compiled_peers:
        peers |= {f"compiled {title}": call(every[title], compiled=True) for title in compilable}
    on_gpu = case.device == "cuda"
    events = {"events": timing.event_clock, "queued": partial(timing.event_clock, queued=True)}
    return Contest(
        ours={each: call(ours, compiled=each == "compile") for each in case.interfaces},
        peers=peers,
        copy=partial(buffer.copy_, source),
        to_numpy=lambda tensor: sample(tensor.detach()).double().cpu().numpy(),
        clocks=events if on_gpu else {"wall": timing.wall_clock},
        peak_memory=_peak_memory if on_gpu else None,
    )
