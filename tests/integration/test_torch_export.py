"""Graphs that leave Python: torch.export, ONNX, torch.jit.trace and torch.fx."""

import copy
import math

import numpy as np
import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import ogive as og
from tests.integration.subjects import ELEMENTWISE, GAUSSIAN, ROWS, SUBJECTS, spike, together
from tests.integration.torch_subjects import Module, gradients, loss, network, step, tensors

BATCH = {0: torch.export.Dim("batch")}
SLOW_TO_CONVERT = {"entmax15", *GAUSSIAN}  # sparsemax and a network stand in for them


def two_orders(y, inputs):
    first = gradients(loss(y), inputs, create_graph=True)
    return y, first, gradients(sum(map(loss, first)), inputs)


def assert_standard(exported):
    calls = [node.target for node in exported.graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls if hasattr(call, "namespace")} == {"aten"}
    assert {call.__module__ for call in calls if not hasattr(call, "namespace")} <= {"_operator"}


@pytest.mark.parametrize("f", SUBJECTS.values(), ids=SUBJECTS)
def test_export_keeps_two_derivatives_in_standard_operators(f):
    example = tuple(t.detach() for t in tensors())
    with torch.no_grad():
        exported = torch.export.export(Module(f), example)
    assert_standard(exported)
    assert len(exported.graph.nodes) < 1500
    inputs = tensors()
    expected = two_orders(f(*inputs), inputs)
    assert_close(two_orders(exported.module()(*inputs), inputs), expected, rtol=1e-4, atol=1e-4)


def test_export_at_the_edges():
    functions = [og.relu, og.relu2, og.softplus, og.gelu, og.exp, og.math.sqrt, og.tanh, spike]

    def f(x, p):
        rows = torch.stack([x, torch.zeros_like(x)], dim=-1)
        shares = (each(rows)[:, 0] for each in (og.softmax, og.log_softmax, og.sparsemax))
        return *(each(x) for each in functions), og.maxout(rows), *shares

    x = torch.tensor([-math.inf, -1e30, -50, 0, 1e-20, 100, 1e30, math.inf], requires_grad=True)
    exported = torch.export.export(Module(f), (x, None)).module()

    def orders(y):
        (first,) = gradients(y, [x], create_graph=True)
        return y, first, gradients(first, [x])[0]

    for got, expected in zip(exported(x, None), f(x, None), strict=True):
        assert_close(orders(got), orders(expected), rtol=2e-5, atol=1e-33, equal_nan=True)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_network_trains_at_any_batch_size(strict):
    model = network()[2:4] if strict else network()
    example, x = (torch.randn(rows, model[0].in_features) for rows in (4, 7))
    exported = torch.export.export(model, (example,), dynamic_shapes=[BATCH], strict=strict)
    assert_standard(exported)
    assert_close(step(exported.module(), x), step(model, x), rtol=1e-4, atol=1e-4)


def test_a_decomposed_and_saved_graph_keeps_a_surrogate_if_it_keeps_detach(tmp_path):
    f, inputs = SUBJECTS["surrogate"], tensors()
    table = torch.export.default_decompositions()
    del table[torch.ops.aten.detach.default]
    exported = torch.export.export(Module(f), tuple(inputs)).run_decompositions(table)
    torch.export.save(exported, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_close(two_orders(loaded(*inputs), inputs), two_orders(f(*inputs), inputs))


def test_export_in_inference_mode_holds_the_value_alone():
    module, example = Module(SUBJECTS["gelu"]), tuple(t.detach() for t in tensors())
    with torch.inference_mode():
        exported = torch.export.export(module, example)
    assert len(exported.graph.nodes) < len(torch.export.export(module, example).graph.nodes) / 2
    assert_close(exported.module()(*example), module(*example))


def test_an_exported_output_is_not_its_input():
    x = torch.zeros(3)
    with torch.inference_mode():
        exported = torch.export.export(Module(lambda x, p: og.identity(x).add_(1)), (x, None))
    assert (exported.module()(x, None) - x).tolist() == [1, 1, 1]


def in_onnxruntime(module, example, **options):
    program = torch.onnx.export(module.eval(), example, verbose=False, **options)
    assert {node.domain for node in program.model.graph} == {""}
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    names = [each.name for each in session.get_inputs()]
    return lambda *inputs: session.run(
        None, {name: t.detach().numpy() for name, t in zip(names, inputs, strict=False)}
    )


def test_onnx_of_functions():
    subjects = {name: f for name, f in SUBJECTS.items() if name not in SLOW_TO_CONVERT}
    run = in_onnxruntime(Module(together(subjects)), tuple(t.detach() for t in tensors()))
    x, p = tensors()
    x = x.round(decimals=0)  # with ties
    for got, (name, f) in zip(run(x, p), subjects.items(), strict=True):
        assert_close(torch.from_numpy(got), f(x, p), msg=lambda text, name=name: f"{name}: {text}")


def test_onnx_of_a_network():
    model = network()
    run = in_onnxruntime(model, (tensors()[0].detach(),), dynamic_shapes=[BATCH])
    x = tensors(7)[0]
    assert_close(torch.from_numpy(run(x)[0]), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_onnx_is_right_in_the_tails(dtype):
    functions = [og.gelu, og.softplus, og.elu, og.sinc]
    sizes = torch.cat([torch.logspace(-30, 30, 61), torch.linspace(0.1, 12, 60)]).to(dtype)
    x = torch.cat([sizes, -sizes, torch.tensor([0, math.inf, -math.inf, math.nan])])
    run = in_onnxruntime(Module(lambda x, p: [f(x) for f in functions]), (x, None))
    wide, info = x.double().numpy(), torch.finfo(dtype)
    for got, f in zip(run(x), functions, strict=True):
        exact, drift = f(wide), np.nan_to_num(wide * f.derivative()(wide), posinf=0, neginf=0)
        allowed = 8 * info.eps * (abs(exact) + abs(drift)) + 1e4 * info.tiny
        close = np.isclose(got, exact, rtol=0, atol=np.nan_to_num(allowed), equal_nan=True)
        assert close.all(), (f.name, wide[~close], got[~close], exact[~close])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_jit_trace_at_another_batch_size_and_script_refuses():
    model = network()
    traced = torch.jit.trace(model, tensors()[0], check_trace=False)
    x = tensors(7)[0]
    with torch.jit.optimized_execution(False):
        assert_close(step(traced, x), step(model, x), rtol=1e-4, atol=1e-4)
    with pytest.raises(TypeError, match=r"torch\.export"):
        torch.jit.script(og.gelu)


def test_symbolic_trace():
    subjects = ELEMENTWISE | GAUSSIAN
    subjects["coefficients"] = lambda x, p: og.apl(x, a=[p, 0.5], b=[p[0], p[1]])
    f = together(subjects)
    traced = copy.deepcopy(torch.fx.symbolic_trace(Module(f)))
    inputs = tensors()
    for got, expected in zip(traced(*inputs).values(), f(*inputs).values(), strict=True):
        assert_close((got, gradients(got, inputs)), (expected, gradients(expected, inputs)))
    with pytest.raises(TypeError, match=r"torch\.fx\.wrap"):
        torch.fx.symbolic_trace(Module(ROWS["softmax"]))
