import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import ogive.equinox
import ogive.flax
import ogive.torch

GELU_GAIN = 1.5335304412


def weights(adapter, kind, f, outputs, inputs, **options):
    """A convolution's weights, as one row for each output."""
    if adapter is ogive.torch:
        tensor = torch.nn.Parameter(torch.empty(outputs, inputs, 3))
        generator = torch.Generator().manual_seed(0)
        getattr(adapter, f"gain_{kind}_")(tensor, f, generator=generator, **options)
        return tensor.detach().numpy().reshape(outputs, -1)
    init = getattr(adapter, f"gain_{kind}")(f, **options)
    if adapter is ogive.equinox:
        return np.reshape(init(jax.random.key(0), (outputs, inputs, 3)), (outputs, -1))
    return np.reshape(init(jax.random.key(0), (3, inputs, outputs)), (-1, outputs)).T


@pytest.fixture(params=[ogive.torch, ogive.flax, ogive.equinox], ids=lambda m: m.__name__)
def adapter(request):
    return request.param


@pytest.mark.parametrize("kind", ["normal", "uniform", "orthogonal"])
@pytest.mark.sampled(3)
def test_variance_is_gain_squared_over_fan_in(adapter, kind):
    w = weights(adapter, kind, "gelu", outputs=300, inputs=40)
    assert w.std() == pytest.approx(GELU_GAIN / np.sqrt(120), rel=0.015)


def test_mode_and_the_formulas_parameters(adapter):
    w = weights(adapter, "uniform", "leaky_relu", 300, 40, mode="fan_out", alpha=0.5)
    gain = torch.nn.init.calculate_gain("leaky_relu", 0.5)
    assert abs(w).max() == pytest.approx(gain * np.sqrt(3 / 900), rel=1e-3)


def test_orthogonal_rows(adapter):
    w = weights(adapter, "orthogonal", "gelu", outputs=4, inputs=5)
    assert_allclose(w @ w.T, GELU_GAIN**2 * np.eye(4), atol=1e-5)
