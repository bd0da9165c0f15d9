"""`normalized`: zero mean and unit variance, with gradients through the moments."""

import numpy as np
import pytest
import torch
from scipy.special import ndtri

import ogive as og

QUANTILES = ndtri((np.arange(400_000) + 0.5) / 400_000).astype(np.float32)[:, None]


@pytest.mark.parametrize("name", ["relu", "selu", "gelu", "snake"])
def test_normal_quantiles_come_out_standard(lib, name):
    bias, scale = np.float32([(0, 1), (0.5, -2), (3, 0.3), (1, 0.1), (0, 10), (-2, 1)]).T
    y = lib.run(og.normalized(name), QUANTILES, bias=bias, scale=scale).astype(np.float64)
    np.testing.assert_allclose([y.mean(0), y.std(0) - 1], 0, atol=0.003)


def test_far_in_selus_tail():
    y = og.normalized(og.selu)(QUANTILES, bias=-6.0).astype(np.float64)
    np.testing.assert_allclose([y.mean(), y.std() - 1], 0, atol=0.003)


def test_relu2_becomes_star_relu():
    """Yu et al. 2022 publish a gain of 0.8944 and a shift of −0.4472."""
    f = og.normalized(og.relu2)
    assert (f(1.0) - f(0.0), f(0.0)) == pytest.approx((0.8944, -0.4472), abs=5e-5)


def test_min_std_bounds_the_divisor():
    x, mean = np.array([0.0, 7.0]), 1.563569795971e-10  # the std is 7e-6
    np.testing.assert_allclose(og.normalized(og.relu)(x, bias=-6), ([0, 1] - np.array(mean)) / 1e-3)
    np.testing.assert_allclose(
        og.normalized(og.relu, 0.5)(x, bias=-6), ([0, 1] - np.array(mean)) / 0.5
    )


@pytest.mark.every_path
@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("blocked", [False, True])
@pytest.mark.sampled(4)
def test_gradients_are_those_of_its_parts(lib, blocked):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(2, 9, 5))
    bias, scale, alpha = rng.uniform(0.3, 1.5, (3, 1, 5))

    def fused(x, bias, scale, alpha, weight, constants):
        f = og.normalized(og.prelu, norm_grad_block=blocked)
        return weight * f(x, bias=bias, scale=scale, alpha=alpha)

    def parts(x, bias, scale, alpha, weight, constants):
        mean, std = constants if blocked else og.moments(og.prelu, bias, scale, alpha=alpha)
        return weight * (og.prelu(scale * x + bias, alpha) - mean) / std

    arguments = x, bias, scale, alpha, weight, og.moments(og.prelu, bias, scale, alpha=alpha)
    gradients = [lib.run(lib.grad(f, (0, 1, 2, 3)), *arguments) for f in (fused, parts)]
    for got, expected in zip(*gradients, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("name", ["selu", "silu"])
@pytest.mark.slow
def test_second_derivatives_against_finite_differences(name):
    rng = np.random.default_rng(0)
    arguments = [
        torch.tensor(rng.normal(size=shape), requires_grad=True) for shape in [(3, 2), 2, 2]
    ]
    assert torch.autograd.gradgradcheck(og.normalized(name), arguments)


@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("name", ["relu", "selu", "gelu"])
@pytest.mark.sampled(4)
def test_extreme_biases_and_scales_stay_finite(lib, name):
    bias, scale = np.float32(np.meshgrid([-50, 0, 50], [-50, 0, 2e-22, 1e-4, 1, 50])).reshape(2, -1)
    f, x = og.normalized(name), np.float32(np.broadcast_to([[-4], [0], [4]], (3, 18)))
    results = lib.run(lambda *a: [f(*a), *lib.grad(f, (0, 1, 2))(*a)], x, bias, scale)
    assert all(np.isfinite(result).all() for result in results)


def test_a_sample_alone_equals_the_same_in_a_batch(lib):
    x = np.random.default_rng(0).normal(size=(64, 37)).astype(np.float32)
    f, bias, scale = og.normalized(og.gelu), x[1], x[2]
    np.testing.assert_array_equal(lib.run(f, x[5:6], bias, scale), lib.run(f, x, bias, scale)[5:6])


def test_refusals():
    with pytest.raises(ValueError, match="inv_softplus has no moments"):
        og.normalized(og.inv_softplus)
    with pytest.raises(ValueError, match="soft_exponential has no moments"):
        og.normalized(og.soft_exponential)(np.ones(2), alpha=-0.1)
    with pytest.raises(ValueError, match="parameter named scale"):
        og.normalized(og.activation(lambda x, scale=1.0: scale * x))
    with pytest.raises(ValueError, match="min_std"):
        og.normalized(og.relu, min_std=-1)
