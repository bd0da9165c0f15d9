"""A value that is meant to train does train, as the same object, or is refused."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx
from torch import nn
from torch.testing import assert_close

import ogive as og
import ogive.flax as of
import ogive.torch as ot
from tests.layers.drivers import Nnx, Torch, normal

# The layer, its arguments, the keyword that takes the value, its attribute, and its shape.
PLACES = [
    ("Activation", ("swish", 4), "beta", "beta", (4,)),
    ("Activation", ("prelu",), "alpha", "alpha", (1,)),
    ("Activation", ("apl", 4), "a", "a", (2, 4)),
    ("Gated", ("swish", 2), "beta", "beta", (2,)),
    ("Normalized", ("prelu", 4), "alpha", "alpha", (4,)),
    ("BiasReluNorm", (4,), "bias_init", "bias", (4,)),
    ("BiasSELUNorm", (4,), "scale_init", "scale", (4,)),
]


def parameter(driver, values):
    return nn.Parameter(torch.tensor(values)) if driver is Torch else nnx.Param(jnp.array(values))


@pytest.mark.parametrize(("kind", "args", "keyword", "name", "shape"), PLACES)
@pytest.mark.sampled(2)
def test_a_parameter_is_held_and_gets_its_gradient(compute, kind, args, keyword, name, shape):
    values, x = normal(*shape), normal(5, 4, seed=1)
    given = parameter(compute, values)
    made = compute(kind, *args, **{keyword: given})
    assert getattr(made.layer, name) is given
    learn = {"learn": list(made.params)} if keyword == name and kind != "Normalized" else {}
    expected = compute(kind, *args, **{keyword: values}, **learn).gradients(x)[name]
    assert expected.any()
    np.testing.assert_allclose(made.gradients(x)[name], expected, rtol=1e-6)


@pytest.mark.parametrize(("kind", "args", "keyword", "name", "shape"), PLACES)
def test_what_cannot_be_held_is_refused(make, kind, args, keyword, name, shape):
    values = normal(*shape)
    tracked = 2 * parameter(Torch, values)
    foreign = [parameter(other, values) for other in (Torch, Nnx) if other is not make]
    for given in (tracked, list(tracked), [parameter(Nnx, row) for row in values], *foreign):
        with pytest.raises(ValueError, match="would never train"):
            make(kind, *args, **{keyword: given})


def test_a_parameter_must_be_learned_and_fit(compute):
    with pytest.raises(ValueError, match="`learn` leaves it out"):
        compute("Activation", "swish", 4, beta=parameter(compute, normal(4)), learn=False)
    with pytest.raises(ValueError, match=r"stores it with shape \(4,\)"):
        compute("Activation", "swish", 4, beta=parameter(compute, normal(1)))
    with pytest.raises(ValueError, match="outside"):
        compute("Activation", "isru", alpha=parameter(compute, np.float32([-1])))


@pytest.mark.parametrize(("module", "driver"), [(ot, Torch), (of, Nnx)])
def test_settings_take_no_parameter(module, driver):
    given = parameter(driver, np.float32(0.25))
    rngs = {"rngs": nnx.Rngs(0)} if driver is Nnx else {}
    for build in (
        lambda: module.Residual(module.KSparse(1), given),
        lambda: module.RReLU(upper=given),
        lambda: module.BiasReluNorm(4, min_std=given),
        lambda: module.MLP(2, 2, 2, 2, f="prelu", alpha=given, **rngs),
    ):
        with pytest.raises(ValueError, match="would never train"):
            build()


def test_a_held_parameter_resets_to_its_first_value():
    layer = ot.Activation("swish", 2, beta=nn.Parameter(torch.tensor([1.0, 2.0])))
    nn.init.zeros_(layer.beta)
    layer.reset_parameters()
    assert_close(layer.beta.data, torch.tensor([1.0, 2.0]))


def test_a_frozen_parameter_is_plain_numbers():
    frozen = nn.Parameter(torch.tensor([1.0, 2.0]), requires_grad=False)
    assert list(ot.Activation("swish", 2, beta=frozen).parameters()) == []


def test_a_formula_takes_no_parameter_as_a_default():
    given = nn.Parameter(torch.tensor(2.0))
    with pytest.raises(og.TraceError, match="tracks gradients"):
        og.activation(lambda x, slope=given: slope * x)
