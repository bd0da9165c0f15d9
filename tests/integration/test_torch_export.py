"""Graphs that leave Python: torch.export, ONNX, torch.jit.trace and torch.fx."""

import copy
import math

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ogive as og
import ogive.torch as ogt
from tests.integration.subjects import ELEMENTWISE, GAUSSIAN, ROWS, SUBJECTS, spike, together
from tests.integration.torch_subjects import (
    IS_FULL,
    Module,
    gradients,
    loss,
    network,
    step,
    tensors,
)

BATCH = {0: torch.export.Dim("batch")}
SLOW_TO_CONVERT = {"entmax15", *GAUSSIAN}  # sparsemax and a network stand in for them


@og.activation
def straight_through(x):
    return x + og.math.stop_gradient(og.math.sign(x) - x)


def two_orders(y, inputs):
    first = gradients(loss(y), inputs, create_graph=True)
    return y, first, gradients(sum(map(loss, first)), inputs)


def assert_standard(exported):
    calls = [node.target for node in exported.graph.nodes if node.op == "call_function"]
    assert {call.namespace for call in calls if hasattr(call, "namespace")} == {"aten"}
    assert {call.__module__ for call in calls if not hasattr(call, "namespace")} <= {"_operator"}


@pytest.mark.parametrize("f", SUBJECTS.values(), ids=SUBJECTS)
@pytest.mark.sampled(7)
def test_export_keeps_two_derivatives_in_standard_operators(f):
    example = tuple(t.detach() for t in tensors())
    with torch.no_grad():
        exported = torch.export.export(Module(f), example)
    assert_standard(exported)
    assert len(exported.graph.nodes) < 1500
    inputs = tensors()
    expected = two_orders(f(*inputs), inputs)
    assert_close(two_orders(exported.module()(*inputs), inputs), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_export_at_the_edges():
    functions = [og.relu, og.relu2, og.softplus, og.gelu, og.exp, og.math.sqrt, og.tanh, spike]

    def f(x, p):
        rows = torch.stack([x, torch.zeros_like(x)], dim=-1)
        shares = (each(rows)[:, 0] for each in (og.softmax, og.log_softmax, og.sparsemax))
        return (
            *(each(x) for each in functions),
            og.maxout(rows),
            og.log_softmax(rows)[:, 1],
            *shares,
        )

    x = torch.tensor([-math.inf, -1e30, -50, 0, 1e-20, 100, 1e30, math.inf], requires_grad=True)
    exported = torch.export.export(Module(f), (x, None)).module()

    for got, expected in zip(exported(x, None), f(x, None), strict=True):
        got, expected = ((y, *orders(y, x, 2)) for y in (got, expected))
        assert_close(got, expected, rtol=2e-5, atol=1e-33, equal_nan=True)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_an_exported_network_trains_at_any_batch_size(strict):
    model = network()[2:4] if strict else network()
    example, x = (torch.randn(rows, model[0].in_features) for rows in (4, 7))
    exported = torch.export.export(model, (example,), dynamic_shapes=[BATCH], strict=strict)
    assert_standard(exported)
    assert_close(step(exported.module(), x), step(model, x), rtol=1e-4, atol=1e-4)


def test_a_decomposed_and_saved_graph_keeps_our_derivatives(tmp_path):
    def f(x, p):
        return spike(x) + og.tanh(x - x[0]) + straight_through(x) * p

    inputs = tensors()
    exported = torch.export.export(Module(f), tuple(inputs)).run_decompositions()
    torch.export.save(exported, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2").module()
    assert_close(two_orders(loaded(*inputs), inputs), two_orders(f(*inputs), inputs))


def orders(y, x, count):
    for _ in range(count):
        (y,) = gradients(y, [x], create_graph=True)
        yield y


def test_the_catalogue_has_four_derivatives_or_says_that_it_has_not():
    formulas = {name: f for name, f in vars(og).items() if getattr(f, "is_unary", False)}
    assert len(formulas) > 40
    formulas = {name: f for name, f in formulas.items() if IS_FULL or name in ("tanh", "softplus")}
    x = torch.tensor([-7, -3, -1, -0.3, 0, 0.5, 1, 3, 6.5], dtype=torch.float64, requires_grad=True)
    module = Module(lambda x, p: {name: f(x) for name, f in formulas.items()})
    refused = set()
    for name, y in torch.export.export(module, (x, None)).module()(x, None).items():
        f = formulas[name]
        assert_close(y, f(x), equal_nan=True, msg=name)
        for order, got in enumerate(orders(y, x, 4), 1):
            f = f.derivative()
            expected = torch.from_numpy(f(x.detach().numpy()))
            is_known = y.isfinite() & expected.isfinite() & (~got.isnan() | (order < 3))
            assert_close(got[is_known], expected[is_known], msg=f"{name}, order {order}: {got}")
            refused |= {name} if got[y.isfinite()].isnan().any() else set()
    assert refused <= {"inv_softplus", "soft_exponential"}


def test_what_a_series_cannot_carry_is_nan():
    @og.activation(derivative=lambda x, at: og.sigmoid.derivative()(x - at))
    def fires(x, at=0.0):
        return x > at

    def f(x, p):
        return spike(x), og.activation(og.step, derivative=lambda x: 1)(x), fires(x, at=p)

    x, p = torch.tensor([[0.5, math.inf], [0.25, 0.25]], requires_grad=True)
    smooth, straight, shifted = torch.export.export(Module(f), (x, p)).module()(x, p)
    assert [each[0].isnan().item() for each in orders(smooth, x, 3)] == [False, False, True]
    first, _, third = orders(straight, x, 3)
    assert (first[0], third[0], first[1].isnan()) == (1, 0, True)
    # Its slope in x changes with `at`, but that in `at` is 0, so the order of the two matters.
    first, second = orders(shifted, x, 2)
    assert_close(second[0], list(orders(fires(x, at=p), x, 2))[1][0])
    assert gradients(first, [p])[0][0].isnan()


def test_a_branch_that_is_not_taken_adds_no_nan():
    @og.activation
    def f(x, a=1.0):
        shared = og.math.sqrt(a * x)
        capped = min(og.math.exp(x), 5)
        return capped + (shared if shared > 1 else x) + (og.math.log(x) * shared if x > 2 else a)

    x, p = torch.tensor([[-1.0, 0, 0.5, 3, 200], [1, 1, 1, 1, 1]], requires_grad=True)
    exported = torch.export.export(Module(f), (x, p)).module()
    assert_close(two_orders(exported(x, p), (x, p)), two_orders(f(x, p), (x, p)))


@pytest.mark.parametrize("decompose", [False, True])
def test_a_graph_for_deployment_has_our_gradients_or_refuses(decompose):
    def f(x, p):
        return og.gelu(x), og.snake(x, alpha=p), og.softmax(x, 0), spike(x), straight_through(x)

    inputs = tensors()
    with torch.inference_mode():
        exported = torch.export.export(Module(f), tuple(t.detach() for t in inputs))
    assert [node.target for node in exported.graph.nodes][2] is torch.ops.aten.gelu.default
    exported = exported.run_decompositions() if decompose else exported
    got, expected = exported.module()(*inputs), f(*inputs)
    assert_close(got, expected)
    for y, want in zip(got[:3], expected[:3], strict=True):
        assert_close(two_orders(y, inputs), two_orders(want, inputs), rtol=1e-4, atol=1e-4)
    for y in got[3:]:
        with pytest.raises(RuntimeError, match="derivative"):
            gradients(y, inputs)


@pytest.mark.parametrize(("name", "most"), [("relu", 150), ("selu", 700)])
def test_the_graph_of_a_normalized_layer_is_small(name, most):
    exported = torch.export.export(ogt.Normalized(name, 6), (tensors()[0],))
    assert len(exported.graph.nodes) < most


def test_an_exported_output_is_not_its_input():
    x = torch.zeros(3)
    with torch.inference_mode():
        exported = torch.export.export(Module(lambda x, p: og.identity(x).add_(1)), (x, None))
    assert (exported.module()(x, None) - x).tolist() == [1, 1, 1]


def in_onnxruntime(module, example, **options):
    program = torch.onnx.export(module.eval(), example, verbose=False, **options)
    assert {node.domain for node in program.model.graph} == {""}
    session = pytest.importorskip("onnxruntime").InferenceSession(
        program.model_proto.SerializeToString()
    )
    names = [each.name for each in session.get_inputs()]

    def run(*inputs):
        return session.run(
            None, {n: t.detach().numpy() for n, t in zip(names, inputs, strict=False)}
        )

    run.graph = program.model.graph
    return run


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return [module(x * (2 + i)) for i, module in enumerate(self)]


def operators(graph):
    return [(node.op_type, {k: v.value for k, v in node.attributes.items()}) for node in graph]


@pytest.mark.slow
def test_a_swapped_model_has_the_onnx_graph_that_it_had():
    plain = "GELU Hardsigmoid Hardswish LogSigmoid Mish ReLU ReLU6 SELU SiLU Sigmoid Softsign Tanh"
    plain += " Tanhshrink ELU CELU LeakyReLU Hardtanh Softplus Hardshrink Softshrink PReLU"
    model = SideBySide(getattr(nn, name)() for name in plain.split())
    model += [nn.GELU("tanh"), nn.ELU(0.5), nn.CELU(2), nn.LeakyReLU(0.2), nn.Hardtanh(-2, 3)]
    model += [
        nn.Softplus(2),
        nn.Threshold(0.5, -1),
        nn.PReLU(4),
        nn.GLU(1),
        nn.GLU(),
        nn.ReLU(True),
    ]
    x = torch.arange(48.0).sin().reshape(2, 4, 6)
    before = in_onnxruntime(model, (x,))
    assert ogt.swap(model)
    after = in_onnxruntime(model, (x,))
    assert operators(after.graph) == operators(before.graph)
    assert_close(after(x), before(x), rtol=0, atol=0)


@pytest.mark.slow
def test_onnx_gets_standard_operators_along_an_axis_and_inside_a_formula():
    own = og.activation(lambda x: og.math.tanh(og.gelu(x)) + og.math.erf(x))

    def f(x, p):
        return og.softmax(x, axis=0), og.log_softmax(x), og.geglu(x, x), own(x)

    x = tensors()[0].detach()
    run = in_onnxruntime(Module(f), (x, None))
    kinds = {node.op_type for node in run.graph} - {"Identity", "Equal", "Where"}
    assert kinds == {"Softmax", "LogSoftmax", "Gelu", "Mul", "Tanh", "Erf", "Add"}
    assert_close(run(x), [y.numpy() for y in f(x, None)])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"optimize": False}, {"dynamo": False}], ids=["new", "old"])
@pytest.mark.sampled(2)
@pytest.mark.slow
def test_a_float32_model_holds_no_float64(options, tmp_path):
    torch.manual_seed(0)
    model = SideBySide([ogt.BiasSELUNorm(512), ogt.Normalized("gaussian", 512, scale_init=20.0)])
    model.append(ogt.Normalized("silu", 512, bias_init=nn.init.normal_))
    if "optimize" in options:  # the old exporter cannot tell a buffer from an input
        model.append(ogt.Normalized("swish", 512, beta=np.linspace(1, 2, 512)))
    x = torch.randn(2, 512, *[3] * ("optimize" in options))
    torch.onnx.export(model.eval(), (x,), tmp_path / "model.onnx", verbose=False, **options)
    stored = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "model.onnx"))
    types = {each.type.tensor_type.elem_type for each in stored.graph.value_info}
    types |= {each.data_type for each in stored.graph.initializer}
    assert onnx.TensorProto.FLOAT in types
    assert onnx.TensorProto.DOUBLE not in types
    session = pytest.importorskip("onnxruntime").InferenceSession(stored.SerializeToString())
    got = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    assert_close(got, [y.detach().numpy() for y in model(x)], rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_onnx_gives_nan_for_weights_that_the_moments_were_not_computed_from():
    pytest.importorskip("onnxruntime")
    x = tensors()[0].detach()
    program = torch.onnx.export(ogt.BiasReluNorm(6).eval(), (x,), verbose=False, optimize=False)
    program.apply_weights({"bias": torch.ones(6)})
    assert program(x)[0].isnan().all()


@pytest.mark.slow
def test_onnx_of_functions():
    subjects = {name: f for name, f in SUBJECTS.items() if name not in SLOW_TO_CONVERT}
    run = in_onnxruntime(Module(together(subjects)), tuple(t.detach() for t in tensors()))
    x, p = tensors()
    x = x.round(decimals=0)  # with ties
    for got, (name, f) in zip(run(x, p), subjects.items(), strict=True):
        assert_close(torch.from_numpy(got), f(x, p), msg=lambda text, name=name: f"{name}: {text}")


@pytest.mark.slow
def test_onnx_of_a_network():
    model = network()
    run = in_onnxruntime(model, (tensors()[0].detach(),), dynamic_shapes=[BATCH])
    x = tensors(7)[0]
    assert_close(torch.from_numpy(run(x)[0]), model(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.sampled(2)
def test_onnx_is_right_in_the_tails(dtype):
    # Standard operators have the runtime's accuracy, and are used only below float64.
    functions = [og.sinc, og.squareplus, og.isru]
    functions += [og.gelu, og.softplus, og.elu] if dtype == torch.float64 else []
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
@pytest.mark.slow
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


def test_a_slope_that_an_export_cannot_carry_is_nan():
    x, alpha = torch.tensor([-math.inf]), torch.zeros(1, requires_grad=True)
    y = torch.export.export(Module(og.prelu), (x, alpha)).module()(x, alpha)
    assert y == 0
    assert torch.autograd.grad(y, alpha)[0].isnan()
