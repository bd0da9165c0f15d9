"""Each model has a linear layer, a learned activation, and normalizations with 4 scales each."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx

import ogive.equinox as oe
import ogive.flax as of
import ogive.linen as ol
import ogive.torch as ot

PRIOR = {"strength": 3.0, "train_size": 10}
X = np.ones((2, 4), np.float32)
# With every parameter at 2: one softplus scale, and four whose centre is 1.
EXPECTED = 0.5 * 3 / 10 * 4 * ((2 - np.log(np.e - 1)) ** 2 + 4)


def ours(module):
    return [
        module.Activation("prelu", 4),
        module.BiasSELUNorm(4),
        module.BiasSELUNorm(4, softplus=False),
        module.BiasReluNorm(4),
    ]


def twos(tree):
    return jax.tree.map(lambda p: jnp.full_like(p, 2) if eqx.is_array(p) else p, tree)


def decayed(params, mask):
    """Whether a step with no gradient moves each leaf."""
    optimizer = optax.add_decayed_weights(0.1, mask=mask)
    zeros = jax.tree.map(jnp.zeros_like, params)
    updates, _ = optimizer.update(zeros, optimizer.init(params), params)
    return [bool(np.any(update)) for update in jax.tree.leaves(updates)]


@pytest.fixture
def model():
    nn = torch.nn
    norms = nn.BatchNorm1d(4), nn.LayerNorm(4), nn.GroupNorm(2, 4), nn.BatchNorm1d(4, affine=False)
    model = nn.Sequential(nn.Sequential(*ours(ot)), nn.Linear(4, 4), *norms)
    for parameter in model.parameters():
        nn.init.constant_(parameter, 2)
    return model


def test_torch_prior(model):
    model.append(ot.BiasSELUNorm(4))
    model[-1].scale = model[0][1].scale  # tied, so it counts once
    prior = ot.scale_prior(model, **PRIOR)
    prior.backward()
    assert prior.item() == pytest.approx(EXPECTED)
    torch.testing.assert_close(model[3].weight.grad, torch.full((4,), 0.3))


def test_the_prior_is_zero_at_the_start_and_with_nothing_to_sum(model):
    assert ot.scale_prior(ot.BiasSELUNorm(4), **PRIOR).item() == 0
    assert ot.scale_prior(torch.nn.Linear(2, 2), **PRIOR).item() == 0
    assert ot.scale_prior(model, **PRIOR, kind="none").item() == 0


@pytest.mark.parametrize("bad", [{"kind": "laplace"}, {"train_size": 0}, {"strength": -1.0}])
def test_bad_prior(model, bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ot.scale_prior(model, **PRIOR | bad)


def test_torch_weight_decay(model):
    optimizer = torch.optim.SGD(ot.parameter_groups(model), lr=1, weight_decay=0.5)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    assert all((p == 2).all() for p in model[0].parameters())
    assert all((p == 1).all() for p in model[1:].parameters())


def test_nnx():
    rngs = nnx.Rngs(0)
    norms = nnx.BatchNorm(4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs), nnx.GroupNorm(4, 2, rngs=rngs)
    model = nnx.Sequential(nnx.Sequential(*ours(of)), nnx.Linear(4, 4, rngs=rngs), *norms)
    nnx.update(model, twos(nnx.state(model)))
    prior, grads = nnx.jit(nnx.value_and_grad(lambda m: of.scale_prior(m, **PRIOR)))(model)
    assert prior == pytest.approx(EXPECTED)

    decay = optax.add_decayed_weights(0.1, mask=of.weight_decay_mask(model))
    nnx.Optimizer(model, decay, wrt=nnx.Param).update(model, jax.tree.map(jnp.zeros_like, grads))
    moved = [bool((p != 2).any()) for p in jax.tree.leaves(nnx.state(model, nnx.Param))]
    assert moved == [False] * 6 + [True] * 8


def test_linen():
    norms = linen.BatchNorm(True), linen.LayerNorm(), linen.GroupNorm(2)
    model = linen.Sequential([linen.Sequential(ours(ol)), linen.Dense(4), *norms])
    params = twos(jax.jit(model.init)(jax.random.key(0), X)["params"])
    prior = jax.jit(lambda params, x: ol.scale_prior(model, params, x, **PRIOR))(params, X)
    assert prior == pytest.approx(EXPECTED)
    assert decayed(params, ol.weight_decay_mask(model, params, X)) == [False] * 6 + [True] * 8


def test_equinox():
    norms = eqx.nn.LayerNorm(4), eqx.nn.GroupNorm(2, 4)
    linear = eqx.nn.Linear(4, 4, key=jax.random.key(0))
    model = twos(eqx.nn.Sequential([eqx.nn.Sequential(ours(oe)), linear, *norms]))
    batch_norm = twos(eqx.nn.BatchNorm(4, "batch", mode="batch"))
    assert oe.scale_prior([model, batch_norm], **PRIOR) == pytest.approx(EXPECTED)
    assert decayed(model, oe.weight_decay_mask) == [False] * 6 + [True] * 6
