import pytest

from tests.layers.drivers import Equinox, Linen, Nnx, Torch


@pytest.fixture(params=[Torch, Nnx, Linen, Equinox])
def make(request):
    """Builds a layer in each adapter."""
    return request.param


@pytest.fixture(params=[Torch, Nnx])
def compute(request):
    """Builds a layer on each array library, for tests of numbers that the adapters share."""
    return request.param
