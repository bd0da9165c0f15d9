import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import ndtri

import ogive as og
from tests.layers.drivers import Torch, normal

RAW_ONE = np.log(np.e - 1)
QUANTILES = ndtri((np.arange(400_000) + 0.5) / 400_000)


def raw(scale):
    return np.log(np.expm1(scale))


def selu(x):
    return 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543773 * np.expm1(x))


def assert_standard(y, tolerance):
    assert_allclose(y.mean(0, dtype=np.float64), 0, atol=tolerance)
    assert_allclose(y.std(0, dtype=np.float64), 1, atol=tolerance)


def test_random_parameters_give_standard_channels(compute):
    bias, scale = 0.5 * normal(128, seed=1), RAW_ONE + 0.5 * normal(128, seed=2)
    layer = compute("BiasSELUNorm", 128, bias_init=bias, scale_init=scale)
    assert_standard(layer(normal(100_000, 128)), 0.03)


@pytest.mark.parametrize("f", ["relu", "selu"])
def test_far_off_parameters_give_standard_channels(compute, f):
    points = [(0, 1), (0.5, 2), (1, 0.1), (3, 0.3), (0, 10), (-6, 1) if f == "selu" else (-2, 1)]
    bias, scale = np.transpose(points)
    layer = compute("Normalized", f, 6, bias_init=bias, scale_init=raw(scale))
    assert_standard(layer(np.tile(np.float32(QUANTILES)[:, None], 6)), 0.003)


def test_published_moments(make):
    x = normal(5, 2)
    bias, scale = np.array([1.0, 0.0]), np.array([0.1, 10.0])
    mean, std = [1.050700987355, 3.382097501591], [0.1050700987355, 6.717349153512]
    layer = make("BiasSELUNorm", 2, axis=1, bias_init=bias, scale_init=raw(scale))
    assert_allclose(layer(x), (selu(scale * x + bias) - mean) / std, atol=2e-5)


def test_a_sample_does_not_depend_on_its_batch(compute):
    layer = compute("BiasSELUNorm", 8, bias_init=normal(8), scale_init=normal(8, seed=1))
    x = normal(33, 8)
    assert_allclose(layer(x[7:8]), layer(x)[7:8], atol=1e-6)


@pytest.mark.parametrize("f", ["relu", "selu", "silu"])
def test_extreme_parameters_stay_finite(compute, f):
    bias, scale = np.meshgrid([-50.0, 0, 50], [-50.0, 0, 50])
    layer = compute("Normalized", f, 9, bias_init=bias.ravel(), scale_init=scale.ravel())
    x = 3 * normal(16, 9)
    assert all(np.isfinite(a).all() for a in (layer(x), *layer.gradients(x).values()))


def test_default_parameters(make):
    params = make("BiasSELUNorm", 3).params
    assert_array_equal(params["bias"], np.zeros(3))
    assert_allclose(params["scale"], np.full(3, RAW_ONE))
    assert_array_equal(make("BiasSELUNorm", 3, softplus=False).params["scale"], np.ones(3))
    assert set(make("BiasReluNorm", 3).params) == {"bias"}
    assert set(make("BiasReluNorm", 3, scale=True, bias=False).params) == {"scale"}


def test_without_parameters(compute):
    layer = compute("Normalized", "relu", 3, bias=False, scale=False)
    x = normal(4, 3)
    assert not layer.params
    assert layer.layer.bias is None
    assert layer.layer.scale is None
    assert_allclose(layer(x), (x.clip(0) - 0.3989422804014) / 0.5838193701035, atol=1e-6)


def test_without_softplus_the_scale_may_be_negative(compute):
    x = normal(4, 3)
    layer = compute("BiasSELUNorm", 3, softplus=False, scale_init=-1.0)
    assert_allclose(layer(x), selu(-x), atol=1e-6)


def test_relu_norm_floors_the_std(compute):
    x = np.float32([[7.0]])
    assert_allclose(compute("BiasReluNorm", 1, bias_init=-6.0)(x), 1 / 0.01, rtol=1e-5)


def test_gradients_flow_through_the_moments_unless_blocked(compute):
    x = np.float32(QUANTILES[50::100, None])
    flowing = compute("BiasReluNorm", 1).gradients(x)["bias"] / len(x)
    blocked = compute("BiasReluNorm", 1, norm_grad_block=True).gradients(x)["bias"] / len(x)
    assert_allclose(flowing, 0, atol=1e-3)  # the mean output is 0 at every bias
    assert_allclose(blocked, 0.5 / 0.5838193701035, rtol=1e-4)


def test_initializers_draw_each_channel(make):
    params = make("BiasSELUNorm", 50, bias_init=make.uniform, scale_init=make.uniform).params
    drawn = np.concatenate([params["bias"], params["scale"]])
    assert len(np.unique(drawn)) == 100
    assert drawn.max() <= 0.01


def test_depth_sets_the_start(make):
    bias, scale = og.tailor("softplus", 50)
    params = make("Normalized", "softplus", 2, depth=50).params
    assert_allclose(params["bias"], bias, rtol=1e-6)
    assert_allclose(np.logaddexp(0, params["scale"]), scale, rtol=1e-5)


def test_depth_also_sets_what_is_not_learned(compute):
    bias, scale = og.tailor("leaky_relu", 30, alpha=0.2)
    layer = compute("Normalized", "leaky_relu", 2, depth=30, bias=False, scale=False, alpha=0.2)
    y = scale * QUANTILES + bias
    y = np.maximum(y, 0.2 * y)
    x = np.float32(QUANTILES[::4000].reshape(-1, 2))
    assert not layer.params
    assert_allclose(layer(x).ravel(), ((y - y.mean()) / y.std())[::4000], atol=1e-4)


def test_the_formulas_own_parameters_are_learned_and_normalized(compute):
    layer = compute("Normalized", "prelu", 3, alpha=[-1.0, 0.25, 3.0])
    assert set(layer.params) == {"bias", "scale", "alpha"}
    assert_standard(layer(np.tile(np.float32(QUANTILES)[:, None], 3)), 0.003)


def test_a_learned_parameter_stays_where_moments_exist():
    layer = Torch("Normalized", "soft_exponential", 2, bias=False, scale=False)
    x = normal(6, 1).repeat(2, axis=1)
    assert layer.gradients(x)["alpha"].all()  # it starts on the bound, and can leave it
    y = layer.load(alpha=[-0.3, 0.3])(x)
    lognormal_std = np.sqrt(np.expm1(0.09) * np.exp(0.09))
    assert_allclose(y, (np.exp(0.3 * x) - np.exp(0.045)) / lognormal_std, atol=1e-4)


@og.activation
def clashing(x, scale=2.0):
    return scale * x


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        ("relu", {"depth": 8, "bias_init": 0.0}, ValueError, "`depth` and `bias_init`"),
        ("relu", {"depth": 8, "scale_init": 1.0}, ValueError, "`depth` and `scale_init`"),
        ("relu", {"scale": False, "scale_init": 1.0}, ValueError, "no parameter"),
        ("relu", {"bias": 0.5}, TypeError, "bias_init"),
        ("relu", {"bias_init": np.zeros(4)}, ValueError, r"shape \(4,\)"),
        ("relu", {"min_std": -1.0}, ValueError, "min_std"),
        ("prelu", {"depth": 8, "alpha": [0.1, 0.2, 0.3]}, ValueError, "one known value"),
        ("soft_exponential", {"alpha": -0.5}, ValueError, "no moments"),
        ("soft_exponential", {"alpha": -0.5, "learn": False}, ValueError, "no moments"),
        ("inv_softplus", {}, ValueError, "moments"),
        (clashing, {}, ValueError, "parameter named 'scale'"),
    ],
)
def test_bad_arguments(make, f, options, error, message):
    with pytest.raises(error, match=message):
        make("Normalized", f, 3, **options)
