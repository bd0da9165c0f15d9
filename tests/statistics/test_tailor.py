import math

import numpy as np
import pytest
import torch
from torch.nn import functional

import ogive as og


def growth(f, bias, scale, depth):
    """χ^depth, from torch's own function and autograd. At a kink the grid limits χ to 1e-6."""
    z = torch.linspace(-10, 10, 400_001, dtype=torch.float64)
    weights = torch.softmax(-z * z / 2, 0)
    y = f(scale * z.requires_grad_() + bias)
    (slope,) = torch.autograd.grad(y.sum(), z)
    return ((weights @ slope**2) / (weights @ (y - weights @ y) ** 2)).item() ** depth


@pytest.mark.parametrize("name", ["relu", "selu", "softplus", "silu", "tanh", "hardtanh"])
@pytest.mark.parametrize(("depth", "zeta"), [(1, 1.5), (2, 5.0), (100, 1.5), (1000, 5.0)])
@pytest.mark.sampled(9)
def test_gradients_grow_by_zeta(name, depth, zeta):
    bias, scale = og.tailor(name, depth, zeta=zeta)
    assert type(bias) is type(scale) is float
    assert growth(getattr(functional, name), bias, scale, depth) == pytest.approx(zeta, rel=3e-3)


def test_takes_the_formulas_parameters():
    start = og.tailor(og.leaky_relu, 50, zeta=3, alpha=np.float32(0.5))
    assert growth(lambda x: functional.leaky_relu(x, 0.5), *start, 50) == pytest.approx(3, rel=1e-3)


def test_a_corner_at_zero_moves_the_bias():
    bias, scale = og.tailor(og.relu, 100)
    assert bias > 2
    assert scale == 1
    untailored = math.pi / (math.pi - 1)  # ReLU's χ at bias 0
    assert og.tailor(og.relu, 1, zeta=untailored)[0] == pytest.approx(0, abs=1e-8)


@pytest.mark.parametrize(
    ("name", "steady"), [("softplus", math.log(2)), ("tanh", math.atanh(0.2**0.5))]
)
def test_a_smooth_function_shrinks_where_the_variance_is_steady(name, steady):
    """At small scales the variance map has slope 1 / χ where f′ f″ peaks."""
    bias, scale = og.tailor(name, 1000)
    assert bias == pytest.approx(steady, rel=0.08)
    assert 0 < scale < 0.2


def test_a_saturating_function_stays_out_of_its_flat_tail():
    bias, scale = og.tailor(og.softsign, 100)  # its second derivative jumps at 0
    assert abs(bias) < 1
    assert growth(functional.softsign, bias, scale, 100) == pytest.approx(1.5, rel=1e-3)


@pytest.mark.parametrize(
    ("arguments", "options", "reason"),
    [
        (("identity", 10), {}, "straight line"),
        (("prelu", 10), {"alpha": 1.0}, "straight line"),
        (("step", 10), {}, "no gradient"),
        (("prelu", 1), {"alpha": 0.99, "zeta": 5}, "another zeta"),
        (("inv_softplus", 10), {}, "moments"),
        (("softmax", 10), {}, "elementwise"),
        (("relu", 0), {}, "whole number"),
        (("relu", 2.5), {}, "whole number"),
        (("relu", 10), {"zeta": 1.0}, "above 1"),
        (("relu", 10), {"zeta": math.nan}, "above 1"),
        (("prelu", 10), {"alpha": [0.1, 0.2]}, "one start for all channels"),
    ],
)
def test_says_why_it_cannot(arguments, options, reason):
    with pytest.raises(ValueError, match=reason):
        og.tailor(*arguments, **options)


def test_refuses_an_unknown_parameter():
    with pytest.raises(TypeError, match="no parameter 'beta'"):
        og.tailor(og.elu, 10, beta=1.0)
