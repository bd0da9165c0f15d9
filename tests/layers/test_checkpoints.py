"""Checkpoints written by the first release still load, and compute what they did."""

import json

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ogive.equinox
from tests.layers.checkpoints import LAYERS, NETWORKS, PATH, NnxNetwork, TorchNetwork

SAVED = json.loads(PATH.read_text())


def check(layer, saved):
    y = layer.load(**saved["state"])(np.float32(saved["x"]))
    assert_allclose(y, saved["y"], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(2)
def test_layers(make, name):
    kind, args, options = LAYERS[name]
    check(make(kind, *args, **options), SAVED[name])


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("network", [TorchNetwork, NnxNetwork])
def test_networks(network, name):
    check(network(NETWORKS[name][0]), SAVED[f"{network.__name__} {name}"])


def test_the_order_of_the_leaves_which_equinox_saves_by():
    layer = ogive.equinox.Normalized("prelu", 1, alpha=1.0, bias_init=2.0, scale_init=3.0)
    assert_array_equal(jax.tree.leaves(layer), [[1], [2], [3]])
