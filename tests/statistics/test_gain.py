import math

import numpy as np
import pytest
import torch

import ogive as og


@pytest.mark.parametrize(
    ("name", "expected"),
    [("gelu", 1.5335304412), ("silu", 1.6765324703), ("selu", 1.0), ("step", math.sqrt(2))],
)
def test_known_gains(name, expected):
    gain = og.gain(name)
    assert type(gain) is float
    assert gain == pytest.approx(expected, rel=1e-10)


def test_agrees_with_torch_where_its_gain_is_exact():
    assert og.gain(og.relu) == pytest.approx(torch.nn.init.calculate_gain("relu"))
    assert og.gain(og.leaky_relu, alpha=0.3) == pytest.approx(
        torch.nn.init.calculate_gain("leaky_relu", 0.3)
    )


def test_is_differentiable_in_array_parameters():
    alpha = torch.tensor([0.1, 0.5], dtype=torch.float64, requires_grad=True)
    (slope,) = torch.autograd.grad(og.gain(og.prelu, alpha=alpha).sum(), alpha)
    a = alpha.detach().numpy()
    np.testing.assert_allclose(slope, -math.sqrt(2) * a / (1 + a * a) ** 1.5)


def test_refuses_what_has_no_gain():
    with pytest.raises(ValueError, match="is 0 on a standard normal"):
        og.gain(og.star_relu, gain=0.0, shift=0.0)
    with pytest.raises(ValueError, match="moments"):
        og.gain(og.inv_softplus)
