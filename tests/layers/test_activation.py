import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit

import ogive as og
from tests.layers.drivers import Torch, normal

SLOPES = np.float32([0.1, 0.2, 0.3])
LEARNED_BY_DEFAULT = {
    "prelu": {"alpha"},
    "srelu": {"t_left", "a_left", "t_right", "a_right"},
    "soft_exponential": {"alpha"},
    "tlu": {"tau"},
    "jump_relu": {"theta"},
    "snake": {"alpha"},
    "snake_beta": {"alpha", "beta"},
    "star_relu": {"gain", "shift"},
    "xielu": {"alpha_p", "alpha_n"},
    "apl": {"a", "b"},
    "rational": {"p", "q"},
    "poly_relu": {"a"},
    "rms_norm": {"weight"},
    "layer_norm": {"weight", "bias"},
    "poly_norm": {"weight", "bias"},
    "dyt": {"alpha", "weight", "bias"},
    "derf": {"alpha", "shift", "weight", "bias"},
    "quantize": {"step"},
}


def prelu(x, alpha):
    return np.where(x > 0, x, alpha * x)


def shapes(layer):
    return {name: p.shape for name, p in layer.params.items()}


@pytest.mark.sampled(3)
def test_every_formula_makes_a_layer_and_learns_what_it_declares(make):
    for name in set(og.names()) - {"k_sparse"}:  # which needs its k
        f = og.get(name)
        assert set(make("Activation", name, 3).params) == LEARNED_BY_DEFAULT.get(f.name, set())
        if "where" not in f.defaults:  # a mask is no parameter of a layer
            assert set(make("Activation", f, 3, learn=True).params) == set(f.defaults)


def test_learn_chooses_the_parameters(make):
    assert shapes(make("Activation", "prelu", 3, learn=False)) == {}
    assert shapes(make("Activation", "elu", learn="alpha")) == {"alpha": (1,)}
    assert shapes(make("Activation", "xielu", 3, learn=("beta",))) == {"beta": (3,)}


@pytest.mark.parametrize("learn", [True, False])
def test_channels_are_on_the_frameworks_usual_axis(make, learn):
    x = normal(3, 3, 3)
    expected = np.moveaxis(
        prelu(np.moveaxis(x, make.default_axis, -1), SLOPES), -1, make.default_axis
    )
    layer = make("Activation", "prelu", 3, alpha=SLOPES, learn=learn)
    assert_allclose(layer(x), expected, rtol=1e-6)


@pytest.mark.parametrize("axis", [0, 2, -3, -1])
def test_gradients_are_summed_per_channel(compute, axis):
    x = normal(3, 3, 3, 3)
    gradient = compute("Activation", "prelu", 3, axis=axis).gradients(x)["alpha"]
    assert_allclose(gradient, np.moveaxis(x, axis, 0).clip(max=0).sum((1, 2, 3)), rtol=1e-5)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 3, 4)])
def test_a_shared_parameter_fits_any_shape(compute, shape):
    x = normal(*shape)
    y = compute("Activation", "prelu", alpha=0.5)(x)
    assert y.shape == shape
    assert_allclose(y, prelu(x, 0.5))


def test_a_fixed_number_is_used(make):
    x = normal(4, 3)
    assert_allclose(make("Activation", "leaky_relu", alpha=0.3)(x), prelu(x, 0.3), rtol=1e-6)


@pytest.mark.parametrize(("features", "learn"), [(None, True), (3, True), (3, False), (3, "q")])
def test_coefficient_lists_of_any_length(compute, features, learn):
    p, q = [0.5, 1.0, -0.3], [0.7]
    x = normal(2, 3, 4)
    layer = compute("Activation", "rational", features, axis=1, learn=learn, p=p, q=q)
    every = {"p": (3, features or 1), "q": (1, features or 1)}
    assert shapes(layer) == {True: every, False: {}, "q": {"q": every["q"]}}[learn]
    assert_allclose(layer(x), np.polyval(p[::-1], x) / (1 + abs(0.7 * x)), atol=1e-6)


def test_coefficients_per_channel(make):
    a, b, x = normal(3, 3, seed=1), normal(3, 3, seed=2), normal(3, 3, 3)
    hinges = a[:, None, :, None] * (b[:, None, :, None] - x).clip(0)
    layer = make("Activation", "apl", 3, axis=1, a=a, b=b)
    assert_allclose(layer(x), x.clip(0) + hinges.sum(0), atol=1e-5)


def test_a_stored_value_outside_the_domain_is_reflected(compute):
    x = 5 * normal(8, 1).repeat(2, axis=1)
    layer = compute("Activation", "isru", 2, learn=True).load(alpha=[-2.0, 2.0])
    outside, inside = layer.gradients(x)["alpha"]
    assert_allclose(layer(x), x / np.sqrt(1 + 2 * x**2), rtol=1e-5)
    assert_allclose(outside, -inside, rtol=1e-5)


@og.activation(learned=("share",), domains={"share": (0.0, 1.0)})
def damped(x, share=1.0):
    return share * x


def test_a_parameter_between_two_bounds_keeps_its_gradient(compute):
    stored = [-50.0, -1e-3, 0.0, 0.4, 1.0, 1.001, 50.0]
    layer = compute("Activation", damped, 7).load(share=stored)
    x = np.ones((1, 7), np.float32)
    assert_allclose(layer(x)[0], [50 / 51, 1e-3, 0, 0.4, 1, 0.999, 1 / 50], atol=2e-6)
    assert_array_equal(np.sign(layer.gradients(x)["share"]), [-1, -1, 1, 1, 1, -1, -1])


def test_values_in_use():
    layer = Torch("Normalized", "isru", 2, learn=True, bias=False)
    values = layer.load(alpha=[-2.0, 3.0], scale=[0.0, 30.0]).layer.values_in_use()
    assert_allclose(values["alpha"].detach(), [2, 3], rtol=1e-5)
    assert_allclose(values["scale"].detach(), [np.log(2), 30], rtol=1e-6)
    assert values["bias"] == 0


def test_a_surrogate_derivative_reaches_the_parameter(compute):
    layer = compute("Activation", "jump_relu", 1, theta=0.5, bandwidth=0.1)
    x = np.float32([[0.48], [0.52], [2.0]])
    assert_allclose(layer.gradients(x)["theta"], [2 * -0.5 / 0.1], rtol=1e-5)


def test_gated_takes_a_pair_or_a_packed_array(make):
    gate, value = normal(2, 3, 4), normal(2, 3, 4, seed=1)
    expected = gate * expit(SLOPES[:, None] * gate) * value
    options = {"axis": 1, "beta": SLOPES, "learn": True}
    layer = make("Gated", "swish", 3, **options)
    flipped = make("Gated", "swish", 3, gate_first=True, **options)
    assert_allclose(layer(gate, value), expected, atol=1e-6)
    assert_allclose(layer(np.concatenate([value, gate], 1)), expected, atol=1e-6)
    assert_allclose(flipped(np.concatenate([gate, value], 1)), expected, atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 4), (2, 1), (3,), ()])
@pytest.mark.parametrize("kind", ["Activation", "Normalized", "Gated"])
def test_wrong_channel_count(make, kind, shape):
    with pytest.raises(ValueError, match=r"features=3.*axis 1"):
        make(kind, "relu", 3, axis=1)(normal(*shape))


def test_one_feature_does_not_broadcast(make):
    with pytest.raises(ValueError, match="features=1"):
        make("Activation", "prelu", 1, axis=1)(normal(2, 3))


@og.activation
def clashing(x, axis=2.0):
    return axis * x


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        ("rellu", {}, ValueError, "relu"),
        ("prelu", {"slope": 0.1}, TypeError, "'slope'.*alpha"),
        ("prelu", {"learn": ["slope"]}, ValueError, "'slope'.*alpha"),
        ("prelu", {"alpha": 1j}, TypeError, "real number"),
        ("prelu", {"alpha": np.nan}, ValueError, "NaN"),
        ("prelu", {"alpha": SLOPES}, ValueError, "unless `features`"),
        ("prelu", {"features": 4, "alpha": SLOPES}, ValueError, r"shape \(4,\)"),
        ("prelu", {"features": 0}, ValueError, "at least 1"),
        ("elu", {"alpha": print}, ValueError, "initializer"),
        ("rational", {"p": 1.0}, ValueError, "list"),
        ("isru", {"alpha": -1.0, "learn": True}, ValueError, "alpha=-1 is outside"),
        (clashing, {}, ValueError, "parameter named 'axis'"),
    ],
)
def test_bad_arguments(make, f, options, error, message):
    with pytest.raises(error, match=message):
        make("Activation", f, **options)
