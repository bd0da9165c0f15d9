"""Programs with rows, whose outputs are summed to the shape of any input."""

import jax
import numpy as np
import pytest
import torch

import ogive as og
from tests.engine.row_programs import assert_norm_agrees, norm, norm_in_torch, random_case
from tests.libraries import TorchOperations


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(6)
def test_random_broadcasts_strides_and_dtypes(seed):
    case = random_case(np.random.default_rng(seed))
    assert_norm_agrees(*case, used=[(0, 1), (0,), (0, 1), (1,)][seed % 4])
    with TorchOperations("torch-ops", "cpu").active():
        assert_norm_agrees(*case)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("size", [4, 41])
def test_a_square_input_is_summed_along_the_right_axis(size, axis):
    torch.manual_seed(0)
    assert_norm_agrees([torch.randn(size, size), torch.randn(size), torch.randn(size, 1)], axis)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("shape", [(3, 9001), (130, 97), (300, 65), (2100, 33)], ids=str)
def test_each_row_joins_the_sums_once_where_blocks_and_tiles_end(shape, axis):
    torch.manual_seed(0)
    weights = torch.randn(shape[1]), torch.randn(shape[0], 1)
    assert_norm_agrees([torch.randn(shape), *weights], axis)


def weights_gradients(x, axis):
    shape = [length if i == axis else 1 for i, length in enumerate(x.shape)]
    weights = [torch.ones(shape, requires_grad=True) for _ in range(2)]
    y, _ = norm(x, *weights, axis=axis)
    return torch.autograd.grad(y, weights, x)


@pytest.mark.parametrize(("shape", "axis"), [((1 << 17, 20), 1), ((20, 1 << 17), 0)])
def test_long_sums_over_rows_keep_float32s_precision(shape, axis):
    _, to_bias = weights_gradients(torch.full(shape, 0.1), axis)
    np.testing.assert_allclose(to_bias, 2**17 * float(np.float32(0.1)), rtol=2e-6)


@pytest.mark.parametrize(("shape", "axis"), [((1501, 301), 1), ((7, 61, 1001), 1)])
def test_sums_are_the_same_bits_on_any_number_of_threads(shape, axis, threads):
    torch.manual_seed(0)
    x, results = torch.randn(shape), []
    for count in (1, 2, 3):
        threads(count)
        results.append([each.numpy().tobytes() for each in weights_gradients(x, axis)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(("name", "length"), [("softmax", 2), ("softmax", 20), ("sparsemax", 20)])
@pytest.mark.sampled(3)
def test_one_row_under_a_batch_of_masks(name, length):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, length)).astype(np.float32)
    masks = rng.random((length, length)) < 0.7

    def loss(vmap, x, weight, masks):
        return (vmap(lambda mask: og.get(name)(x, where=mask))(masks) * weight[None]).sum()

    def one_by_one(f):
        return lambda masks: torch.stack([f(mask) for mask in masks])

    tensors = [torch.tensor(each) for each in (x, weight, masks)]
    expected = torch.func.grad(loss, 1)(one_by_one, *tensors)
    torch.testing.assert_close(torch.func.grad(loss, 1)(torch.vmap, *tensors), expected)
    got = jax.grad(loss, 1)(jax.vmap, *map(jax.numpy.asarray, (x, weight, masks)))
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("axis", [-1, 1, (0, 2)])
def test_weights_of_lower_rank_on_each_library(lib, axis):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(3, 11, 11), (11, 1), (11,)]]

    def loss(*inputs):
        y, total = norm(*inputs, axis=axis)
        return (y * y).sum() + (total * total).sum()

    got = lib.run(lib.grad(loss, (0, 1, 2)), *arrays)
    tensors = [torch.tensor(each, requires_grad=True) for each in arrays]
    y, total = norm_in_torch(*torch.broadcast_tensors(*tensors), axis)
    expected = torch.autograd.grad((y * y).sum() + (total * total).sum(), tensors)
    for result, reference in zip(got, expected, strict=True):
        np.testing.assert_allclose(result, reference, rtol=1e-10, atol=1e-12)


def guarded_norm(x):
    square = og.math.sum(x * x)
    return og.math.where(square == 0, 0, x / square**0.5)


def guarded_logarithm(x):
    return og.math.where(og.math.sum(x) > 0, x * og.math.log(og.math.sum(x)), x)


def guarded_terms(x):
    return og.math.where(og.math.amax(-x) < 0, x * og.math.sum(og.math.log(x)), x)


def guarded_exponentials(x):
    return og.math.where(og.math.amax(x) < -200, x / og.math.sum(og.math.exp(x + 200)), 2 * x)


@pytest.mark.sampled(3)
@pytest.mark.every_path
@pytest.mark.needs("autodiff")
@pytest.mark.parametrize(
    ("function", "slope"),
    [(guarded_norm, 0), (guarded_logarithm, 1), (guarded_terms, 1), (guarded_exponentials, 2)],
)
def test_a_statistic_in_a_branch_that_is_not_taken_adds_no_nan(lib, function, slope):
    f = og.activation(function)
    first = lib.grad(lambda x: f(x) ** 2 + f(x))
    for length in 3, 21:
        got = lib.run(lambda x: (first(x), lib.grad(first)(x)), np.zeros((2, length), np.float32))
        assert [np.unique(each).tolist() for each in got] == [[slope], [2 * slope**2]]
