"""Calls whose arrays are rearranged by strides alone, against the same with real reshapes."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ogive as og
import ogive.torch as ogt
from ogive.formulas.rows import unit_weights
from ogive.frameworks.views import SAME, View
from ogive.targets.geometry import Layout, NeedsCopy
from tests.integration.torch_subjects import loss, step


def channels(f):
    return lambda x, p: f.on_views(x, {"alpha": p}, (SAME, View(inner=(1, 1)), SAME))


def unit(w):
    return w / w.square().sum((1, 2, 3), keepdim=True).sqrt()


def halves(x, axis):
    value, gate = x.chunk(2, axis)
    return value * gate * gate.sigmoid()


CASES = {
    "channels": (
        channels(og.snake),
        lambda x, p: x + (p[:, None, None] * x).sin() ** 2 / p[:, None, None],
    ),
    "packed": (lambda x, p: og.swiglu(x, axis=1), lambda x, p: halves(x, 1)),
    "packed last": (lambda x, p: og.swiglu(x), lambda x, p: halves(x, -1)),
    "softmax": (lambda x, p: og.softmax(x, 1), lambda x, p: x.softmax(1)),
    "softmax over two axes": (
        lambda x, p: og.softmax(x, (3, 1)),
        lambda x, p: x.exp() / x.exp().sum((1, 3), keepdim=True),
    ),
    "maxout": (lambda x, p: og.maxout(x, 2, 1), lambda x, p: x.unflatten(1, (-1, 2)).amax(2)),
    "maximum": (lambda x, p: og.maxout(x, axis=2), lambda x, p: x.amax(2)),
    "weights": (
        lambda x, p: unit_weights(x, outputs_first=True, centre=False),
        lambda x, p: unit(x),
    ),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "reversed axes": lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "sliced": lambda x: x.repeat_interleave(3, 2)[:, :, ::3],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(("ours", "theirs"), CASES.values(), ids=CASES)
@pytest.mark.sampled(6)
def test_values_and_two_derivatives(ours, theirs, layout):
    torch.manual_seed(0)
    x = layout(torch.randn(3, 6, 5, 4, dtype=torch.float64)).requires_grad_()
    p = (torch.rand(6, dtype=torch.float64) + 0.5).requires_grad_()

    def results(f):
        def grad(y, **options):
            return torch.autograd.grad(y, (x, p), materialize_grads=True, **options)

        recorded = grad(loss(f(x, p)), create_graph=True)
        return f(x, p), grad(loss(f(x, p))), recorded, grad(loss(recorded[0]))

    assert_close(results(ours), results(theirs))


def test_a_saved_input_may_come_back_in_another_layout():
    x = torch.randn(3, 6, 5, 4, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(LAYOUTS["sliced"], lambda x: x):
        y = og.swiglu(x, axis=1)
    assert_close(*(torch.autograd.grad(loss(each), x) for each in (y, halves(x, 1))))


@pytest.mark.parametrize(
    ("layout", "axis"),
    [
        ("contiguous", (2, 1)),
        ("channels last", (1, 3)),
        ("reversed axes", None),
        ("sliced", (0, 1)),
    ],
)
def test_axes_that_are_neighbours_in_memory_need_no_copy(layout, axis):
    x = LAYOUTS[layout](torch.randn(3, 6, 5, 4)).requires_grad_()
    y = og.softmax(x, axis)
    ((source, _),) = y.grad_fn.next_functions
    assert source.variable is x  # autograd saw no operation in between
    assert_close(y, x.exp() / x.exp().sum(axis, keepdim=True))


def test_reshaping_strides_agrees_with_numpy():
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        whole = np.arange(2 * 4 * 6 * 4, dtype=np.int16).reshape(2, 4, 6, 4)
        array = whole[tuple(slice(None, None, rng.choice([1, 1, 2, 7])) for _ in range(4))]
        array = array.transpose(rng.permutation(4)) if rng.random() < 0.3 else array
        first = int(rng.choice([n for n in range(1, 13) if array.size % n == 0]))
        expected = array.reshape(first, 1, -1)
        layout = Layout("float16", array.shape, tuple(s // 2 for s in array.strides))
        if np.shares_memory(expected, whole):
            strides = [2 * s for s in layout.reshape(expected.shape).strides]
            assert (
                np.lib.stride_tricks.as_strided(array, expected.shape, strides) == expected
            ).all()
        else:
            refused += 1
            with pytest.raises(NeedsCopy):
                layout.reshape(expected.shape)
    assert 30 < refused < 270


def images_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        ogt.UnitConv2d(3, 8, 3, centre=True),
        ogt.Normalized("silu", 8, bias_init=torch.nn.init.normal_),
        ogt.Activation("apl", 8),
        ogt.Gated("prelu", 4),
        ogt.Maxout(2),
    )


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "transform",
    [
        lambda model, x: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
        lambda model, x: torch.jit.trace(model, x[:1], check_trace=False),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: lambda x: torch.vmap(model)(x[:, None])[:, 0],
    ],
    ids=["compile", "trace", "fx", "vmap"],
)
@pytest.mark.sampled(3)
@pytest.mark.slow
def test_tracers_see_real_views(transform):
    model, x = images_network(), torch.randn(2, 3, 6, 5)
    assert_close(
        step(transform(model, x), x, model.parameters()), step(model, x), atol=1e-4, rtol=1e-4
    )


def test_a_batch_of_cotangents():
    model, x = images_network(), torch.randn(1, 3, 4, 4)
    jacobian = torch.autograd.functional.jacobian
    assert_close(jacobian(model, x, vectorize=True), jacobian(model, x))
