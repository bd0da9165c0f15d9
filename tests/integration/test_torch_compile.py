"""torch.compile, always with fullgraph=True, against eager mode."""

import contextlib
import gc

import numpy as np
import pytest
import torch
from functorch.compile import make_boxed_func
from torch import func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import ogive as og
import ogive.torch as ogt
from ogive.graph.node import var
from ogive.graph.program import program
from tests.integration.subjects import KINDS, SUBJECTS, spike, together
from tests.integration.torch_subjects import IS_FULL, loss, network, step, tensors, with_gradients
from tests.libraries import TorchOperations


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


@pytest.mark.slow
def test_every_kind_compiles_once_for_all_batch_sizes(counter):
    f = together(SUBJECTS)
    compiled = torch.compile(f, fullgraph=True, dynamic=True, backend=counter)
    for rows, stance in ((4, "default"), (7, "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, *tensors(rows))
        assert_close(got, with_gradients(f, *tensors(rows)))


def test_inductor_trains_a_network_on_a_transposed_batch():
    # Nothing here but matrix products is left to inductor, so no C++ compiler has to start.
    model, x = network()[2:5], torch.randn(8, 8).T.requires_grad_()

    def train(model):
        y = model(og.gelu(x))
        return y, torch.autograd.grad(y, [x, *model.parameters()], x.detach())

    assert_close(train(torch.compile(model, fullgraph=True)), train(model))


@pytest.mark.slow
def test_inductor_generates_code_around_and_for_our_functions():
    def f(x, p):
        return {"y": og.relu6(2 * og.gelu(x.sin())) * spike(p.sum()) + og.prelu(x, alpha=p)}

    compiled = torch.compile(f, fullgraph=True)
    assert_close(with_gradients(compiled, *tensors()), with_gradients(f, *tensors()))


@pytest.mark.slow
def test_sizes_that_depend_on_the_data(counter):
    layer = ogt.BiasReluNorm(6)

    def f(x, p):
        rows = x[x[:, 0] > 0]
        outputs = {name: KINDS[name](rows, p) for name in ("own", "gated", "softmax", "maxout")}
        outputs |= {"layer": layer(rows), "across": og.softmax(rows, axis=0)}
        outputs |= {"transposed": og.tanh(rows.T), "packed": og.swiglu(rows)}
        outputs |= {"flat": og.silu(x[x > 0]), "cheap": og.relu(x[x > 0])}
        return {name: y.sin().sum()[None] for name, y in outputs.items()}

    compiled = torch.compile(f, fullgraph=True, backend=counter)
    x, p = tensors()
    for kept in (3, 1, 0):
        first = torch.where(torch.arange(4) < kept, 1.0, -1.0)[:, None]
        given = torch.cat([first, x.detach()[:, 1:]], 1).requires_grad_()
        assert_close(with_gradients(compiled, given, p), with_gradients(f, given, p))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_an_axis_that_changes(counter):
    def f(x, axis):
        return og.softmax(x, axis=axis), og.glu(x, axis=axis), og.maxout(x, axis=axis)

    compiled = torch.compile(f, fullgraph=True, backend=counter)
    x = torch.arange(48.0).sin().reshape(2, 4, 6)
    for axis in (0, 1, 2, -2):
        expected = x.softmax(axis), torch.nn.functional.glu(x, axis), x.amax(axis)
        assert_close(compiled(x, axis), expected)


def without_our_operator(graph, _):
    """Stands in for Inductor, whose template for attention takes only pointwise built-ins."""
    assert "ogive.run" not in graph.print_readable(print_output=False)
    return make_boxed_func(graph)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(
    "backend", [None, "inductor" if IS_FULL else aot_autograd(fw_compiler=without_our_operator)]
)
@pytest.mark.slow
def test_in_the_scores_of_flex_attention(backend):
    q, k, v = torch.arange(3 * 2 * 16 * 16.0).sin().reshape(3, 1, 2, 16, 16)
    attend = flex_attention
    if backend:
        torch.compiler.reset()
        attend = torch.compile(flex_attention, fullgraph=True, backend=backend)
    got = attend(q, k, v, score_mod=lambda score, *_: 2 * og.tanh(score / 2) + og.gelu(score))
    scores = q @ k.mT / 4
    assert_close(got, (2 * (scores / 2).tanh() + torch.nn.functional.gelu(scores)).softmax(-1) @ v)


@pytest.mark.slow
@pytest.mark.parametrize("route", [contextlib.nullcontext, TorchOperations("", "cpu").active])
def test_compiled_autograd(counter, route):
    from torch._dynamo import compiled_autograd

    model, (x, p) = network(), tensors()

    def total():
        numbers = og.elu(x, alpha=0.5) + func.vmap(spike)(x) + og.softmax(x, axis=0)
        return loss(model(numbers)) + loss(og.moments("relu", bias=p)[1])

    leaves = [x, p, *model.parameters()]
    expected = torch.autograd.grad(total(), leaves)
    with route():
        result = total()
    with compiled_autograd._enable(torch.compile(fullgraph=True, backend=counter)):
        result.backward()
    assert_close([leaf.grad for leaf in leaves], list(expected))
    assert counter.frame_count > 0


@pytest.mark.slow
def test_a_graph_keeps_its_programs_alive(counter):
    x = tensors()[0]
    formulas = [og.activation(lambda x: og.tanh(x) * 1.25), og.activation(lambda x: x * x * 1.25)]
    graphs = [make_fx(lambda x: formulas[0](x))(x)]
    torch.compile(lambda x: formulas[1](x), backend=lambda graph, _: graphs.append(graph) or graph)(
        x
    )
    formulas.clear()
    torch.compiler.reset()
    for i in range(300):  # more than are kept for being recent
        program(1, [var(0) + i])
    gc.collect()
    assert_close((graphs[0](x), graphs[1](x)[0]), (x.tanh() * 1.25, x * x * 1.25))


def test_layers_with_dynamic_shapes(counter):
    model = network()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
        x = tensors(rows)[0]
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, x), step(model, x))


@pytest.mark.slow
def test_a_number_that_changes_does_not_keep_recompiling(counter):
    def f(x, alpha):
        return og.prelu(x, alpha=alpha) + og.normalized(og.isru)(x, alpha=alpha)

    compiled, x = torch.compile(f, fullgraph=True, backend=counter), tensors()[0]
    for alpha in np.linspace(0.1, 2, 12).tolist():
        assert_close(compiled(x, alpha), f(x, alpha))
    assert counter.frame_count <= 2


def test_another_formula_is_not_mistaken_for_the_compiled_one(counter):
    def f(x, formula):
        return og.normalized(formula)(x) + formula(x) + formula.derivative()(x)

    compiled, x = torch.compile(f, fullgraph=True, backend=counter), tensors()[0]
    for formula in (og.relu, og.selu):
        assert_close(compiled(x, formula), f(x, formula))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.slow
def test_numbers_and_numpy_arrays_inside_a_compiled_function(counter, dynamic):
    def f(x, array, bias):
        constant = og.gain("gelu") + og.inv_softplus(1.0) + og.moments("relu", bias=bias)[0]
        return x * constant + torch.from_numpy(og.elu(array))

    compiled = torch.compile(f, fullgraph=True, dynamic=dynamic, backend=counter)
    x = tensors()[0].detach()
    for bias in (0.5, 1.5):
        assert_close(compiled(x, x.numpy(), bias), f(x, x.numpy(), bias))


@pytest.mark.slow
def test_function_transforms_inside_compile(counter):
    def f(x, p):
        def total(x, p):
            return sum(loss(y) for y in together(KINDS)(x, p).values())

        per_sample = func.vmap(func.grad(total, (0, 1)), (0, None))(x, p)
        return per_sample, func.jvp(spike, (x,), (x,)), func.hessian(lambda p: spike(p).sum())(p)

    x, p = (t.detach() for t in tensors())
    result = torch.compile(f, fullgraph=True, backend=counter)(x, p)
    assert_close(result, f(x, p))
    assert_close(result[1][1], x * x.sigmoid() * (-x).sigmoid())


@pytest.mark.slow
def test_checkpointing_and_autocast_inside_compile(counter):
    model, x = network(), tensors()[0]

    def f(x):
        with torch.autocast("cpu", torch.bfloat16):
            return torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).float()

    compiled = torch.compile(f, fullgraph=True, backend=counter)
    assert_close(step(compiled, x, model.parameters()), step(f, x, model.parameters()))


def test_a_compiled_cheap_function_saves_no_masks():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: og.relu6(x), fullgraph=True, backend="aot_eager_decomp_partition"
    )
    x, saved = tensors(dtype=torch.float64)[0], []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        compiled(x)
    assert [each.data_ptr() for each in saved] == [x.data_ptr()]
