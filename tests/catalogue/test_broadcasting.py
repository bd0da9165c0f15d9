"""Parameters broadcast both ways, and their gradients are summed back, in any shape and order."""

import numpy as np
import pytest

import ogive as og


def sum_to(array, shape):
    padded = (1,) * (array.ndim - len(shape)) + shape
    return array.sum(tuple(i for i, n in enumerate(padded) if n == 1)).reshape(shape)


def random_case(seed):
    """Stored arrays, and for each a view that permutes its axes and skips entries."""
    rng = np.random.default_rng(seed)
    full = rng.choice([1, 2, 3, 7, 16, 33], rng.integers(1, 5))
    stored, views = [], []
    for kept in (0.85, 0.5, 0.5):
        shape = np.where(rng.random(len(full)) < kept, full, 1)[rng.binomial(len(full), 0.15) :]
        order, steps = rng.permutation(len(shape)), rng.choice([1, 1, 2], len(shape))
        stored.append(rng.normal(size=(shape * steps)[order]))
        views.append((order.tolist(), tuple(slice(None, None, int(step)) for step in steps)))
    return stored, views


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.sampled(9)
def test_random_shapes_and_strides(lib, seed):
    stored, views = random_case(seed)

    def viewed(xp, arrays):
        pairs = zip(arrays, views, strict=True)
        return [xp.moveaxis(a, tuple(range(a.ndim)), tuple(to))[cut] for a, (to, cut) in pairs]

    x, gain, shift = viewed(np, stored)
    square = np.maximum(x, 0) ** 2
    y = lib.run(lambda *arrays: og.star_relu(*viewed(lib.xp, arrays)), *stored)
    np.testing.assert_allclose(y, gain * square + shift, atol=1e-13, strict=True)
    if "autodiff" in lib.abilities:
        weight = np.cos(y)
        gradient = lib.grad(lambda w, *arrays: w * og.star_relu(*arrays), (1, 2, 3))
        got = lib.run(lambda w, *a: gradient(w, *viewed(lib.xp, a)), np.asarray(weight), *stored)
        slopes = [2 * gain * np.maximum(x, 0), square, 1]
        for result, slope, argument in zip(got, slopes, (x, gain, shift), strict=True):
            expected = sum_to(np.asarray(weight * slope), argument.shape)
            np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-11, strict=True)


@pytest.mark.needs("autodiff")
@pytest.mark.parametrize(
    ("shape", "shared"),
    [
        ((1_000_000, 3), (3,)),
        ((20_000, 130), (130,)),
        ((50, 3, 20_000), (3, 1)),
        ((3_000_000,), ()),
    ],
)
def test_long_sums_are_accurate_and_repeatable(lib, shape, shared):
    x = -np.random.default_rng(0).random(shape, np.float32)
    first, again = (
        lib.run(lib.grad(og.prelu, 1), x, np.ones(shared, np.float32)) for _ in range(2)
    )
    np.testing.assert_allclose(first, sum_to(x.astype(np.float64), shared), rtol=2e-6)
    np.testing.assert_array_equal(first, again)


def test_a_number_broadcasts_against_a_parameter(lib):
    y = lib.run(lambda alpha: og.prelu(-2, alpha), np.float32([1, 3]))
    assert (y.tolist(), y.dtype) == ([-2, -6], np.float32)
