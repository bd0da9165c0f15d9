"""Every pair of torch's transforms and tracers, against the same function in torch's own operators.

Tracing a transformed function is slow, so only a few such pairs run, unless
OGIVE_FULL_MATRIX=1 asks for all of them.
"""

import contextlib
import functools
import itertools
import math

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ogive as og
import ogive.torch as ogt
from tests.integration.subjects import spike
from tests.integration.torch_subjects import IS_FULL, loss

pytestmark = pytest.mark.filterwarnings("ignore")
X = torch.linspace(-2.1, 2.3, 8, dtype=torch.float64).sin().reshape(2, 4) * 2
SLOPES = torch.linspace(0.1, 0.4, 4, dtype=torch.float64)


class Ours(nn.Module):
    """One function of each kind. Their parameters depend on x, so they have derivatives too."""

    def __init__(self):
        super().__init__()
        self.layer = ogt.Activation("prelu", 4, alpha=SLOPES.numpy(), dtype=torch.float64)

    def forward(self, x):
        p = 1 + x[0] / 4
        total = og.tanh(x) + og.elu(x, alpha=p) + og.softmax(x, axis=0) + og.glu(x).repeat(1, 2)
        return total + og.normalized("relu")(x, bias=p) + self.layer(x) + spike(x)


def theirs(x):
    p = 1 + x[0] / 4
    total = x.tanh() + torch.where(x > 0, x, p * x.expm1()) + x.softmax(0)
    mass, density = torch.special.ndtr(p), (-p * p / 2).exp() / math.sqrt(2 * math.pi)
    mean, square = p * mass + density, (p * p + 1) * mass + p * density
    total = total + ((x + p).relu() - mean) / (square - mean * mean).sqrt()
    total = (
        total
        + (x[:, :2] * x[:, 2:].sigmoid()).repeat(1, 2)
        + torch.where(x > 0, x, OURS.layer.alpha * x)
    )
    return total + (x > 0) + (x.sigmoid() - x.sigmoid().detach())


class Wrapped(nn.Module):
    def __init__(self, f):
        super().__init__()
        self.f, self.state = f, OURS

    def forward(self, x):
        return self.f(x)


OURS = Ours()


def backward(f, x, **options):
    x = x if x.requires_grad else x.clone().requires_grad_()
    weights = torch.stack([X, X.cos()]) if options else X
    (slope,) = torch.autograd.grad(f(x), x, weights, create_graph=True, **options)
    return slope.sum(0) if options else slope


def dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


# Each takes a function from X's shape to X's shape, and a point, and returns that shape.
TRANSFORMS = {
    "vmap": lambda f, x: func.vmap(f, 1)(torch.stack([x, x / 2], 1)).sum(0),
    "grad": lambda f, x: func.grad(lambda x: loss(f(x)))(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "jacrev": lambda f, x: func.jacrev(f)(x).sin().sum((0, 1)),
    "jacfwd": lambda f, x: func.jacfwd(f)(x).sin().sum((0, 1)),
    "functionalize": lambda f, x: func.functionalize(f)(x),
    "backward": backward,
    "batched_backward": functools.partial(backward, is_grads_batched=True),
    "dual": dual,
    "checkpoint": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "cond": lambda f, x: torch.cond(x.sum() < 100, lambda x: f(x), torch.neg, (x,)),
}


def exported(f, mode=contextlib.nullcontext, decompose=False, **options):
    with mode():
        program = torch.export.export(Wrapped(f), (X + 1,), **options)
    return (program.run_decompositions() if decompose else program).module()


def traced(f, **options):
    return make_fx(lambda x: f(x), _allow_non_fake_inputs=True, **options)(X + 1)


def compiled(f, backend):
    torch.compiler.reset()
    return torch.compile(Wrapped(f), fullgraph=True, backend=backend)


TRACERS = {
    "make_fx": traced,
    "make_fx_fake": functools.partial(traced, tracing_mode="fake"),
    "make_fx_symbolic": functools.partial(traced, tracing_mode="symbolic"),
    "pre_dispatch": functools.partial(traced, pre_dispatch=True),
    "export": exported,
    "strict_export": functools.partial(exported, strict=True),
    "decomposed": functools.partial(exported, mode=torch.no_grad, decompose=True),
    "jit_trace": lambda f: torch.jit.trace(Wrapped(f), X + 1, check_trace=False),
    "dynamo": functools.partial(compiled, backend="eager"),
    "aot_autograd": functools.partial(compiled, backend="aot_eager"),
}
FUNC = ("vmap", "grad", "jvp", "jacrev", "jacfwd")
QUICK = [name for name in TRANSFORMS if name != "cond"]
# cond in forward mode fails inside torch, and leaves its transforms broken for later tests.
PAIRS = [*itertools.product(QUICK, repeat=2), ("backward", "cond")]
if IS_FULL:
    PAIRS += [("vmap", "cond"), ("cond", "vmap"), ("cond", "grad"), ("cond", "cond")]
    AROUND = list(itertools.product(TRACERS, TRANSFORMS))
    INSIDE = [pair[::-1] for pair in AROUND]
else:
    AROUND = [("make_fx", "grad"), ("make_fx_symbolic", "vmap"), ("pre_dispatch", "checkpoint")]
    AROUND += [("export", "vmap"), ("dynamo", "dual"), ("aot_autograd", "cond")]
    GRAPHS = [name for name in TRACERS if name not in ("dynamo", "aot_autograd")]
    INSIDE = [(outer, inner) for inner in GRAPHS for outer in ("backward", "jacrev", "jacfwd")]


def transformed(name, f):
    return lambda x: TRANSFORMS[name](f, x)


def check(build, meaning):
    """`build(f)` gives what `meaning` does, unless it does not with torch's own operators."""

    def attempt(f):
        try:
            # An error inside a transform can leave it switched off for the tests that follow.
            with torch._C._PreserveDispatchKeyGuard(), torch.jit.optimized_execution(False):
                results = build(f)(X), meaning(X)
                # Some cannot be read. To print one leaves a guard of torch's in a traceback, which
                # changes the dispatcher's state in whichever later test it is collected.
                assert_close(*(each.tolist() for each in results), rtol=1e-9, atol=1e-9)
                assert_close(*results, rtol=1e-9, atol=1e-9)
        finally:
            with contextlib.suppress(RuntimeError):  # a tracer may leave the level open
                torch._C._exit_dual_level(level=0)
            forward_ad._current_level = -1

    try:
        attempt(OURS)
    except Exception:
        try:
            attempt(theirs)
        except Exception as error:
            pytest.skip(f"torch cannot do this with its own operators: {error!s:.70}")
        raise


@functools.cache
def graph_of(tracer, f):
    return TRACERS[tracer](f)


@pytest.mark.parametrize(("outer", "inner"), PAIRS)
@pytest.mark.sampled(7)
def test_a_transform_of_a_transform(outer, inner):
    def build(f):
        return transformed(outer, transformed(inner, f))

    if outer in FUNC and inner in FUNC:  # these must never be skipped
        assert_close(build(OURS)(X), build(theirs)(X), rtol=1e-9, atol=1e-9)
    else:
        check(build, build(theirs))


@pytest.mark.parametrize(("transform", "tracer"), INSIDE)
@pytest.mark.sampled(6)
def test_a_transform_of_a_graph(transform, tracer):
    if (transform, tracer) in {("vmap", "make_fx_symbolic"), ("batched_backward", "aot_autograd")}:
        pytest.skip("torch cannot batch the reshape of a packed gated unit in such a graph")
    check(lambda f: transformed(transform, graph_of(tracer, f)), transformed(transform, theirs))


@pytest.mark.parametrize(("tracer", "transform"), AROUND)
@pytest.mark.sampled(3)
def test_a_graph_of_a_transform(tracer, transform):
    if tracer == "jit_trace" and transform in FUNC:
        pytest.skip("torch.jit.trace cannot read the shape of a tensor inside torch.func")
    check(lambda f: TRACERS[tracer](transformed(transform, f)), transformed(transform, theirs))


@pytest.mark.parametrize("names", ["vmap jacfwd jacrev", "jvp jvp jvp", "grad jvp vmap jvp"])
@pytest.mark.sampled(3)
def test_deeper_nests(names):
    def build(f):
        return functools.reduce(lambda f, name: transformed(name, f), names.split()[::-1], f)

    assert_close(build(OURS)(X), build(theirs)(X), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("tracer", ["make_fx", "pre_dispatch", "export", "decomposed"])
def test_second_derivatives_of_a_graph(tracer):
    def hessian(f):
        return torch.autograd.functional.hessian(lambda x: loss(f(x)), X)

    assert_close(hessian(graph_of(tracer, OURS)), hessian(theirs), rtol=1e-9, atol=1e-9)
