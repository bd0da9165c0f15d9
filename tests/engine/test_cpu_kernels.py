"""Tiles, partial vectors, sums and threads, against NumPy's own arithmetic."""

from functools import partial

import entmax
import numpy as np
import pytest
import torch
from scipy import special

import ogive as og
from ogive.targets.cpu import plan

affine = og.activation(lambda x, a=1.0, b=0.0: a * x + b)


def integers(rng, shape):
    """Small enough that float32 sums and products of them are exact in any order."""
    return rng.integers(-4, 5, shape).astype(np.float32)


def gradients(f, cotangent, *arrays):
    tensors = [torch.from_numpy(array).requires_grad_() for array in arrays]
    y = f(*tensors)
    return [
        t.detach().numpy() for t in (y, *torch.autograd.grad(y, tensors, torch.tensor(cotangent)))
    ]


def summed_to(array, shape):
    return torch.tensor(array).sum_to_size(shape).numpy()


def test_every_length_around_a_vector_and_a_tile():
    for length in [*range(1, 70), *range(8190, 8195), 3 * 8192 + 17]:
        x = np.arange(length + 2, dtype=np.float32)[1:-1]  # not aligned to a vector
        np.testing.assert_array_equal(affine(x, a=2.0, b=1.0), 2 * x + 1)


def test_stores_that_go_past_the_caches(monkeypatch):
    monkeypatch.setattr(plan, "_MOST_CACHED", 0)
    rng = np.random.default_rng(0)
    for shape in [(50_021,), (301, 272), (301, 273)]:
        x, a, cotangent = integers(rng, shape), integers(rng, shape[-1]), integers(rng, shape)
        expected = a * x, a * cotangent, summed_to(x * cotangent, a.shape)
        for got, right in zip(gradients(affine, cotangent, x, a), expected, strict=True):
            np.testing.assert_array_equal(got, right)
        for f, peer in [(og.softmax, torch.softmax), (og.log_softmax, torch.log_softmax)]:
            got, right = (gradients(g, cotangent, x) for g in (f, partial(peer, dim=-1)))
            np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-4)


def test_random_views_and_broadcasts():
    rng = np.random.default_rng(0)
    for _ in range(60):
        shape = rng.choice([1, 2, 5, 19, 33], rng.integers(1, 5))
        steps = tuple(slice(None, None, step) for step in rng.choice([1, 1, 2, -1], len(shape)))
        x = integers(rng, shape)[steps].transpose(rng.permutation(len(shape)))
        a = integers(rng, np.where(rng.random(x.ndim) < 0.5, 1, x.shape)[rng.integers(x.ndim) :])
        np.testing.assert_array_equal(affine(x, a=a), a * x, strict=True)


@pytest.mark.parametrize(
    ("shape", "a_shape", "b_shape"),
    [
        ((131, 37), (37,), (37,)),  # more rows than are added at once
        ((70, 2500), (2500,), (2500,)),  # wider than a tile
        ((9, 7, 1201), (7, 1), (7, 1)),
        ((3, 4, 20001), (4, 1), ()),
        ((40, 3, 50), (40, 1, 1), (50,)),
        ((300, 1), (200,), (300, 200)),  # x itself is broadcast
        ((1, 1), (1,), ()),
    ],
)
def test_each_element_joins_its_parameters_gradient_once(shape, a_shape, b_shape):
    rng = np.random.default_rng(0)
    x, a, b = (np.asarray(integers(rng, each)) for each in (shape, a_shape, b_shape))
    cotangent = integers(rng, np.broadcast_shapes(shape, a_shape, b_shape))
    parts = [(cotangent * a, shape), (cotangent * x, a_shape), (cotangent, b_shape)]
    expected = [a * x + b, *(summed_to(*part) for part in parts)]
    for got, want in zip(gradients(affine, cotangent, x, a, b), expected, strict=True):
        np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(("shape", "a_shape"), [((1 << 20, 4), (4,)), ((2, 1 << 21), (2, 1))])
def test_long_sums_keep_float32s_precision(shape, a_shape):
    """Added one by one in float32, these would be off by a percent or more."""
    x, a = np.full(shape, 0.1, np.float32), np.ones(a_shape, np.float32)
    to_a = gradients(affine, np.ones_like(x), x, a, a.copy())[2]
    np.testing.assert_allclose(to_a, x.size // a.size * float(x[0, 0]), rtol=5e-5)


@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (affine, [(4001, 97), (97,), (97,)]),
        (affine, [(11, 13, 3001), (13, 1), (13, 1)]),
        (og.softmax, [(1501, 301)]),
    ],
)
def test_results_are_the_same_bits_on_any_number_of_threads(f, shapes, threads):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in (shapes[0], *shapes)]
    results = []
    for count in (1, 2, 3):
        threads(count)
        results.append([each.tobytes() for each in gradients(f, *arrays)])
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("axis", [0, 1])
def test_rows_of_every_kind_along_and_across_memory(axis):
    rng = np.random.default_rng(0)
    for length in (1, 3, 4, 5, 16, 17, 65, 1025, 9001):
        x = rng.standard_normal((length, 19) if axis == 0 else (19, length), np.float32)
        expected = special.softmax(x.astype(np.float64), axis)
        np.testing.assert_allclose(og.softmax(x, axis), expected, rtol=3e-6)


@pytest.mark.parametrize("length", [2, 3, 5, 8, 9, 40, 530])
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 70])
@pytest.mark.sampled(6)
def test_each_row_of_a_block_gets_its_own_result_and_gradient(rows, length):
    rng = np.random.default_rng(rows)
    spread = rng.choice([0.01, 1, 30], (rows, 1))  # so that rows need unequal numbers of steps
    x = (spread * rng.standard_normal((rows, length + 1))).astype(np.float32)
    for ours, theirs in [
        (og.softmax, lambda x: x.softmax(-1)),
        (og.sparsemax, entmax.sparsemax),
        (og.maxout, lambda x: x.amax(-1)),
        (lambda x: og.k_sparse(x, 2), lambda x: x * (x >= x.topk(2).values[:, 1:])),
    ]:
        for view in (x[:, 1:], x[:, 1:].copy()):  # with gaps between the rows, and without
            cotangent = integers(rng, ours(view).shape)
            expected = gradients(theirs, cotangent, view.astype(np.float64))
            for got, want in zip(gradients(ours, cotangent, view), expected, strict=True):
                np.testing.assert_allclose(got, want, atol=2e-6)
