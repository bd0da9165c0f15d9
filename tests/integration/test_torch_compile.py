"""torch.compile, always with fullgraph=True, against eager mode."""

import numpy as np
import pytest
import torch
from torch import func
from torch._dynamo.testing import CompileCounterWithBackend
from torch.testing import assert_close

import ogive as og
from tests.integration.subjects import KINDS, SUBJECTS, spike, together
from tests.integration.torch_subjects import loss, network, step, tensors, with_gradients


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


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


def test_layers_with_dynamic_shapes(counter):
    model = network()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for rows, stance in ((5, "default"), (7, "fail_on_recompile")):
        x = tensors(rows)[0]
        with torch.compiler.set_stance(stance):
            assert_close(step(compiled, x), step(model, x))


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
def test_numbers_and_numpy_arrays_inside_a_compiled_function(counter, dynamic):
    def f(x, array, bias):
        constant = og.gain("gelu") + og.inv_softplus(1.0) + og.moments("relu", bias=bias)[0]
        return x * constant + torch.from_numpy(og.elu(array))

    compiled = torch.compile(f, fullgraph=True, dynamic=dynamic, backend=counter)
    x = tensors()[0].detach()
    for bias in (0.5, 1.5):
        assert_close(compiled(x, x.numpy(), bias), f(x, x.numpy(), bias))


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
