"""The Triton kernels against mpmath, and against torch's own operations in float64."""

from unittest import mock

import entmax
import numpy as np
import pytest
import torch
from torch.nn import functional

import ogive as og
from benchmarks.accuracy import contract, norms
from ogive.frameworks.torch import gpu as launches
from ogive.targets.gpu import tiling
from tests.catalogue.subjects import (
    DEFINITIONS,
    DTYPES,
    WITHOUT_LISTS,
    assert_meets_contract,
    formula,
)
from tests.engine.row_programs import assert_norm_agrees


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", WITHOUT_LISTS)
@pytest.mark.sampled(7)
def test_accuracy(gpu, name, dtype):
    points = contract.inputs(dtype, 120)
    exact, f = contract.exact(DEFINITIONS[name], points), formula(name)
    for order in range(3):
        *got, at_nan = gpu.run(f, np.append(points, dtype("nan")))
        assert_meets_contract(exact, np.array(got), ("x",) * order)
        assert np.isnan(at_nan)
        f = f.derivative()


def assert_agrees(gpu, ours, theirs, *arrays, tolerance=2e-5):
    """The value and all gradients, against `theirs` in float64 on the CPU."""
    inputs = [a.to(gpu.device).detach().requires_grad_() for a in arrays]
    wide = [a.double().requires_grad_() for a in arrays]
    got, expected = ours(*inputs), theirs(*wide)
    cotangent = torch.randn(expected.shape).to(got)
    results = [got, *torch.autograd.grad(got, inputs, cotangent)]
    references = [expected, *torch.autograd.grad(expected, wide, cotangent.cpu().double())]
    for result, reference, like in zip(results, references, [arrays[0], *arrays], strict=True):
        assert result.dtype == like.dtype
        slack = tolerance * float(reference.detach().abs().max())
        torch.testing.assert_close(result.cpu().double(), reference, rtol=0, atol=slack)


def snake(x, alpha, beta):
    return x + torch.sin(alpha * x) ** 2 / beta


LAYOUTS = {
    "shared": ((9001,), (), (), lambda x: x),
    "rows": ((301, 40), (40,), (40,), lambda x: x),
    "narrow": ((1500, 3), (3,), (), lambda x: x),
    "images": ((9, 5, 7, 7), (5, 1, 1), (5, 1, 1), lambda x: x),
    "channels last": ((3, 8, 6, 8), (8, 1, 1), (8, 1, 1), lambda x: x.permute(0, 3, 1, 2)),
    "strided": ((33, 130), (1, 43), (33, 1), lambda x: x[:, 1::3]),
    "unaligned": ((4099,), (4096,), (), lambda x: x[3:]),
    "outer product": ((60, 1), (1, 50), (2, 1, 1), lambda x: x),
    "interleaved": ((3, 4, 5, 6), (3, 1, 5, 1), (4, 1, 6), lambda x: x),
    "one": ((1,), (), (1,), lambda x: x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.sampled(3)
def test_layouts_and_parameter_gradients(gpu, layout):
    torch.manual_seed(0)
    shape, alpha, beta, view = LAYOUTS[layout]
    assert_agrees(
        gpu,
        lambda x, alpha, beta: og.snake_beta(view(x), alpha=alpha, beta=beta),
        lambda x, alpha, beta: snake(view(x), alpha, beta),
        torch.randn(shape),
        torch.rand(alpha) + 0.5,
        torch.rand(beta) + 0.5,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_dtypes_with_float32_parameters_and_numbers(gpu, dtype):
    torch.manual_seed(0)
    assert_agrees(
        gpu,
        lambda x, alpha: og.snake_beta(x, alpha=alpha, beta=0.7),
        lambda x, alpha: snake(x, alpha, 0.7),
        torch.randn(70, 24).to(dtype),
        torch.rand(24) + 0.5,
        tolerance=max(torch.finfo(dtype).eps, 1e-7),
    )


@pytest.mark.parametrize("name", ["relu", "selu", "gelu", "hard_swish"])
@pytest.mark.sampled(3)
def test_normalized(gpu, name):
    torch.manual_seed(0)
    f = getattr(functional, name.replace("_", ""))
    z = torch.linspace(-9, 9, 400_001, dtype=torch.float64)[:, None]
    weights = (-z * z / 2).softmax(0)

    def by_trapezoids(x, bias, scale):
        values = f(scale * z + bias)
        mean = (weights * values).sum(0)
        return (f(scale * x + bias) - mean) / (weights * (values - mean) ** 2).sum(0).sqrt()

    ours = og.normalized(name)
    arrays = torch.randn(50, 3), torch.randn(3) / 2, torch.rand(3) + 0.5
    assert_agrees(gpu, ours, by_trapezoids, *arrays, tolerance=1e-4)


def keep_largest(x, axis):
    top = x.topk(3, axis)
    return torch.zeros_like(x).scatter(axis, top.indices, top.values)


ALONG_AN_AXIS = {
    "softmax": (og.softmax, torch.softmax),
    "log_softmax": (og.log_softmax, torch.log_softmax),
    "sparsemax": (og.sparsemax, entmax.sparsemax),
    "entmax15": (og.entmax15, entmax.entmax15),
    "maxout": (lambda x, axis: og.maxout(x, axis=axis), torch.amax),
    "k_sparse": (lambda x, axis: og.k_sparse(x, 3, axis), keep_largest),
    "glu": (og.glu, functional.glu),
}


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_along_an_axis(gpu, name, axis):
    torch.manual_seed(0)
    ours, theirs = ALONG_AN_AXIS[name]
    assert_agrees(gpu, lambda x: ours(x, axis), lambda x: theirs(x, axis), torch.randn(12, 70))


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(150, 40), (40,), (40,)], -1),
        ([(20, 20), (20,), (20, 1)], 0),
        ([(9, 600), (600,), ()], -1),
        ([(1, 3, 12), (2, 1, 12), (2, 3, 1)], -1),
        ([(70, 3), (3,), (70, 1)], -1),
    ],
)
def test_rows_sum_to_the_shape_of_any_input(gpu, shapes, axis):
    torch.manual_seed(0)
    assert_norm_agrees([torch.randn(shape) for shape in shapes], axis, gpu.device)


@pytest.fixture
def short_blocks(monkeypatch):
    """Rows of a few dozen entries take passes, as a vocabulary's do."""

    def for_rows(length, *, side_by_side):
        return tiling.Tile((4, 8) if side_by_side else (16,), has_passes=True)

    monkeypatch.setattr(tiling, "for_rows", for_rows)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
@pytest.mark.sampled(3)
def test_rows_in_passes(gpu, short_blocks, name, axis):
    torch.manual_seed(0)
    ours, theirs = ALONG_AN_AXIS[name]
    x = torch.randn(3, 38) if axis else torch.randn(18, 6)
    assert_agrees(gpu, lambda x: ours(x, axis), lambda x: theirs(x, axis), x)


@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(6, 20), (20,), (20,)], -1),
        ([(12, 22), (12, 1), (12, 1)], 0),
        ([(12, 6), (6,), (12, 1)], 0),
        ([(5, 18), (18,), ()], -1),
        ([(1, 3, 20), (2, 1, 20), (2, 3, 1)], -1),
    ],
)
@pytest.mark.sampled(3)
def test_rows_in_passes_sum_to_the_shape_of_any_input(gpu, short_blocks, shapes, axis):
    torch.manual_seed(0)
    assert_norm_agrees([torch.randn(shape) for shape in shapes], axis, gpu.device)


@pytest.mark.parametrize(("shape", "axis"), [((2, 50257), 1), ((1500, 3), 0)])
def test_long_rows(gpu, shape, axis):
    torch.manual_seed(0)
    x = torch.randn(shape)
    assert_agrees(gpu, lambda x: og.log_softmax(x, axis), lambda x: x.log_softmax(axis), x)


@pytest.mark.parametrize("name", ["relu", "silu"])
def test_inference_computes_moments_only_when_a_parameter_changes(gpu, name):
    torch.manual_seed(0)
    f, x, bias = og.normalized(name), torch.randn(5, 2), torch.randn(2)
    x, bias = x.to(gpu.device), bias.to(gpu.device)

    def expected():
        return torch.from_numpy(f(x.cpu().numpy(), bias.cpu().numpy(), 1.5)).to(gpu.device)

    with mock.patch.object(launches, "_block", wraps=launches._block) as lookup:
        torch.testing.assert_close(f(x, bias, 1.5), expected())
    block = launches._block(*lookup.call_args.args)
    block[:8].view(torch.float32).add_(1)  # a moment, which shows if it is not computed again
    assert not torch.isclose(f(x[:3], bias, 1.5), expected()[:3]).any()
    bias.data.add_(0.25)  # which no version counter sees
    torch.testing.assert_close(f(x, bias, 1.5), expected())


def test_a_remainder_is_exact(gpu):
    x = np.float32([1e9, -3e20, 0.6, 5.0])
    np.testing.assert_array_equal(gpu.run(og.activation(lambda x: x % 0.3), x), x % np.float32(0.3))


def test_several_outputs_and_rounding(gpu):
    @og.activation
    def f(a, b):
        return og.math.floor(3 * a) * b, og.math.round(b) + a * a

    def theirs(a, b):
        return torch.stack([torch.floor(3 * a) * b, torch.round(b) + a * a])

    torch.manual_seed(0)
    b = torch.tensor([0.5, 1.5, -2.5, 0.3])
    assert_agrees(gpu, lambda a, b: torch.stack(f(a, b)), theirs, torch.randn(9, 4), b)


def test_a_loop_over_one_row_that_many_masks_share(gpu):
    torch.manual_seed(0)
    masks = torch.rand(50, 20) < 0.7
    assert_agrees(
        gpu,
        lambda x: torch.vmap(lambda mask: og.sparsemax(x, where=mask))(masks.to(x.device)),
        lambda x: entmax.sparsemax(x.where(masks, -1e9)),
        torch.randn(20),
    )


def test_the_careful_branch_is_taken_where_one_element_needs_it(gpu):
    x = np.float32([0.5, 3e9, -2.0, 1e30])
    np.testing.assert_allclose(gpu.run(og.sin, x), np.sin(x.astype(float)), atol=3e-7)
    ratio = gpu.run(og.rational, x, p=(0.0, 0.0, 1.0), q=(0.0, 1.0))
    np.testing.assert_allclose(ratio, [0.2, 1, 0.8, 1], rtol=1e-6)


def test_a_norm_on_rows_of_any_size(gpu):
    x = norms.rows(np.float32, 8)
    got = gpu.run(lambda x: og.layer_norm(x, eps=0.0), x)
    assert norms.Exact("layer_norm", x, eps=0.0).worst(got[:, :1], 0) <= contract.K[0]
