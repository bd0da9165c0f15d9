import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from numpy.testing import assert_allclose, assert_array_equal

import ogive.equinox
import ogive.flax
import ogive.linen
from tests.layers.drivers import Linen, Nnx, normal

KEY = jax.random.key(0)


@pytest.mark.parametrize("make", [Nnx, Linen])
def test_dtype_is_that_of_the_computation(make):
    x = normal(2, 3)
    layer = make("BiasSELUNorm", 3, dtype=jnp.bfloat16)
    assert (layer(x).dtype, layer.params["bias"].dtype) == (jnp.bfloat16, jnp.float32)
    assert make("BiasSELUNorm", 3)(x.astype(np.float16)).dtype == jnp.float16
    assert make("BiasSELUNorm", 3, param_dtype=jnp.bfloat16).params["bias"].dtype == jnp.bfloat16


def test_strict_promotion(make):
    layer = make("Normalized", "prelu", 3, axis=1, learn=False, alpha=[0.0, 0.5, 1.0])
    x = normal(2, 3, 2).astype(np.float16)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert_allclose(layer(x)[:, 2], x[:, 2], atol=1e-3)


@pytest.mark.parametrize(
    ("module", "structure"), [(ogive.flax, nnx.graphdef), (ogive.equinox, jax.tree.structure)]
)
def test_layers_differ_in_structure_only_if_they_compute_differently(module, structure):
    def built(**options):
        return structure(module.Gated("srelu", 2, learn="a_left", **options))

    assert built(a_left=0.1) == built(a_left=0.9)
    assert built(a_right=[1.0, 2.0]) != built(a_right=[1.0, 3.0])


@pytest.mark.parametrize("module", [ogive.flax, ogive.equinox])
def test_pickle(module):
    layer, x = module.Activation("isru", 3, learn=True, alpha=[1.0, 2.0, 3.0]), normal(3, 3)
    assert_array_equal(pickle.loads(pickle.dumps(layer))(x), layer(x))


@pytest.mark.parametrize("module", [ogive.flax, ogive.equinox])
def test_an_ensemble_can_be_built_from_traced_starts(module):
    starts = normal(5, 3)
    stacked = jax.vmap(lambda start: module.BiasSELUNorm(3, bias_init=start))(starts)
    assert_array_equal(stacked.bias[...], starts)


def test_linen_infers_features_and_works_under_lifted_transforms():
    x = normal(2, 5)
    layer = linen.remat(ogive.linen.Normalized)("prelu", alpha=1.0)
    y, variables = layer.init_with_output(KEY, x)
    assert_array_equal(variables["params"]["alpha"], np.ones(5))
    assert_allclose(y, x, atol=1e-6)


def test_linen_keeps_partitioning():
    init = linen.with_partitioning(linen.initializers.zeros, ("model",))
    variables = jax.eval_shape(ogive.linen.BiasReluNorm(bias_init=init).init, KEY, normal(2, 5))
    assert variables["params"]["bias"].names == ("model",)


def test_equinox_parameters_are_attributes():
    layer = eqx.tree_at(
        lambda m: m.alpha, ogive.equinox.Activation("prelu", 2), jnp.array([2, 3.0])
    )
    assert_array_equal(eqx.nn.Sequential([layer])(-jnp.ones(2), key=KEY), [-2, -3])
    assert ogive.equinox.BiasReluNorm(2).scale is None
