"""Against the frameworks' plain layers, and against the same parts in NNX."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from numpy.testing import assert_allclose

import ogive.equinox as oe
import ogive.flax as of
import ogive.linen as ol

KEY = jax.random.key(0)


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def unit_rows(weight, centre):
    rows = np.asarray(weight).reshape(len(weight), -1)
    rows = rows - centre * rows.mean(1, keepdims=True)
    return (rows / np.linalg.norm(rows, axis=1, keepdims=True)).reshape(weight.shape)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rank", [2, 0, 1, 3])
def test_linens_unit_layers(rank):
    options = {"kernel_size": (2,) * rank, "feature_group_count": 2} if rank else {}
    kind, plain = (getattr(ol, f"UnitConv{rank}d"), nn.Conv) if rank else (ol.UnitLinear, nn.Dense)
    layer, x = kind(4, init_norm=3, centre=True, **options), normal(2, *[3] * rank, 4)
    assert layer == layer.clone() == kind(4, init_norm=3, centre=True, **options)
    (kernel,) = layer.init(KEY, x)["params"].values()
    group = np.asarray(kernel).reshape(-1, 4)[:, :2]
    assert_allclose(group.T @ group, 9 * np.eye(2), atol=1e-4)
    unit = {"params": {"kernel": unit_rows(kernel.T, centre=True).T}}
    expected = plain(4, use_bias=False, **options).apply(unit, x)
    assert_allclose(layer.apply({"params": {"kernel": kernel}}, x), expected, atol=1e-5)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("rank", [2, 0, 1, 3])
def test_equinoxs_unit_layers(rank):
    name, sizes = (f"Conv{rank}d", (4, 4, 2, 1, 1, 1, 2)) if rank else ("Linear", (4, 4))
    layer = getattr(oe, f"Unit{name}")(*sizes, init_norm=3, centre=True, key=KEY)
    group = np.asarray(layer.weight).reshape(4, -1)[2:]
    assert_allclose(group @ group.T, 9 * np.eye(2), atol=1e-4)
    plain = getattr(eqx.nn, name)(*sizes, use_bias=False, key=KEY)
    plain = eqx.tree_at(lambda each: each.weight, plain, jnp.asarray(unit_rows(layer.weight, True)))
    x = jnp.asarray(normal(4, *[3] * rank))
    assert_allclose(layer(x), plain(x), atol=1e-5)


@pytest.mark.parametrize("module", [of, ol, oe])
def test_a_shortcut_takes_the_place_of_the_input(module):
    x, block = normal(6), module.Residual(lambda x: x[:3], 0.36, shortcut=lambda x: x[3:])
    y = block.apply({}, x) if module is ol else block(x)
    assert_allclose(y, 0.8 * x[3:] + 0.6 * x[:3], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 3])
def test_the_three_mlps_agree_in_value_and_gradient(depth):
    options, x = {"f": "leaky_relu", "alpha": 0.2}, normal(5, 6)
    linen, model = (
        ol.MLP(2, 8, depth, **options),
        of.MLP(6, 2, 8, depth, rngs=nnx.Rngs(0), **options),
    )
    params = linen.init(KEY, x)["params"]
    assert not linen.apply({"params": params}, x).any()
    params = jax.tree.map(lambda a: a + 0.3 * normal(*a.shape), params)
    nnx.update(model, params)
    equinox = oe.MLP(6, 2, 8, depth, key=KEY, **options)
    assert not equinox(x[0]).any()

    def ordered(tree):
        layers = [tree[name] for name in ("first", "rest")[:depth]]
        parts = [
            (each["linear"]["kernel"].mT, each["activation"]["bias"], each["activation"]["scale"])
            for each in layers
        ]
        return jax.tree.leaves([parts, tree["head"]["kernel"].T, tree["head"]["bias"]])

    equinox = jax.tree.unflatten(jax.tree.structure(equinox), ordered(params))
    value, slopes = jax.value_and_grad(lambda p: (linen.apply({"params": p}, x) ** 2).sum())(params)
    assert (model(x) ** 2).sum() == pytest.approx(float(value), rel=1e-4)
    found = jax.grad(lambda model: (jax.vmap(model)(x) ** 2).sum())(equinox)
    for ours, theirs in zip(jax.tree.leaves(found), ordered(slopes), strict=True):
        assert_allclose(ours, theirs, atol=1e-3, rtol=1e-3)
    mask = ol.weight_decay_mask(linen, params, x)
    assert mask["rest" if depth > 1 else "first"]["activation"] == {"bias": False, "scale": False}


def hidden_in_nnx(x, training):
    model = of.MLP(64, 64, 64, 3, f="relu", dropout=0.3, rngs=nnx.Rngs(0))
    model.head.kernel[...] = jnp.eye(64)
    model.train() if training else model.eval()
    return nnx.jit(lambda model: model(x))(model)


def hidden_in_linen(x, training):
    model = ol.MLP(64, 64, 3, f="relu", dropout=0.3, deterministic=not training)
    variables = model.init(KEY, x)
    variables["params"]["head"]["kernel"] = jnp.eye(64)
    return model.apply(variables, x, rngs={"dropout": KEY})


def hidden_in_equinox(x, training):
    model = oe.MLP(64, 64, 64, 3, f="relu", dropout=0.3, key=KEY)
    model = eqx.tree_at(lambda m: m.head.weight, model, jnp.eye(64))
    model = eqx.nn.inference_mode(model, not training)
    return jax.vmap(lambda x, key: model(x, key=key))(x, jax.random.split(KEY, len(x)))


@pytest.mark.slow
@pytest.mark.parametrize("hidden", [hidden_in_nnx, hidden_in_linen, hidden_in_equinox])
@pytest.mark.parametrize("training", [True, False])
def test_dropout_keeps_the_variance(hidden, training):
    y = np.asarray(hidden(normal(1000, 64), training))
    assert (y == 0).mean() == pytest.approx(0.3 * training, abs=0.02)
    assert y.var() == pytest.approx(1, abs=0.12)
