import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import ogive.flax as of
import ogive.torch as ot
from tests.networks.test_jax_chains import one_by_one


def as_tensor(array):
    return torch.tensor(np.asarray(array))


def test_each_group_starts_orthogonal():
    layer = of.UnitConv2d(4, 6, 3, feature_group_count=2, init_norm=2, rngs=nnx.Rngs(0))
    assert layer.bias is None
    for group in np.split(np.asarray(layer.kernel[...]).reshape(-1, 6), 2, axis=1):
        np.testing.assert_allclose(group.T @ group, 4 * np.eye(3), atol=1e-5)


@pytest.mark.parametrize(("rank", "centre"), [(1, False), (2, True), (3, False)])
def test_unit_conv_is_a_convolution_with_unit_filters(rank, centre):
    random = np.random.default_rng(0)
    kernel = random.normal(size=(*[3] * rank, 4, 6)).astype(np.float32)
    x = random.normal(size=(2, *[4] * rank, 4)).astype(np.float32)
    unit = kernel.reshape(-1, 6) - centre * kernel.reshape(-1, 6).mean(axis=0)
    unit = (unit / np.linalg.norm(unit, axis=0)).reshape(kernel.shape)

    options = {"use_bias": False, "rngs": nnx.Rngs(0)}
    conv = getattr(of, f"UnitConv{rank}d")
    ours = conv(4, 6, 3, centre=centre, kernel_init=lambda *_: jnp.asarray(kernel), **options)
    plain = nnx.Conv(4, 6, (3,) * rank, kernel_init=lambda *_: jnp.asarray(unit), **options)
    np.testing.assert_allclose(ours(x), plain(x), atol=1e-5)


@pytest.mark.parametrize("shape", [(3, 160), (2, 2, 160), (160,), (50, 160)])
def test_a_wide_unit_layer_on_few_samples_and_on_many(shape):
    random = np.random.default_rng(0)
    kernel, x = (random.normal(size=n).astype(np.float32) for n in ((160, 130), shape))
    kernel[:, 0] = 0
    layer = of.UnitLinear(160, 130, kernel_init=lambda *_: jnp.asarray(kernel), rngs=nnx.Rngs(0))
    loss = lambda layer, x: jnp.sin(layer(x)).sum()  # noqa: E731
    y, (to_layer, to_x) = jax.jit(lambda *both: (layer(x), jax.grad(loss, (0, 1))(*both)))(layer, x)

    weight, x = (as_tensor(each).double().requires_grad_() for each in (kernel[:, 1:], x))
    expected = x @ (weight / weight.norm(dim=0))
    expected.sin().sum().backward()
    assert not y[..., 0].any()
    assert not to_layer.kernel[:, 0].any()
    got = y[..., 1:], to_layer.kernel[:, 1:], to_x
    for ours, theirs in zip(got, (expected.detach(), weight.grad, x.grad), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.slow
def test_mlp_agrees_with_torchs_in_value_and_gradient():
    ours, theirs = of.MLP(6, 2, 8, 3, rngs=nnx.Rngs(0)), ot.MLP(6, 2, 8, 3)
    assert not ours.head.kernel[...].any()
    ours.head.kernel[...] = jnp.ones((8, 2))
    kernels = [ours.first.linear.kernel[...], *ours.rest.linear.kernel[...], ours.head.kernel[...]]
    assert not np.allclose(kernels[1], kernels[2])
    for kernel, layer in zip(kernels, [*theirs.hidden[::2], theirs.head], strict=True):
        layer.weight.data = as_tensor(kernel.T)

    x = np.random.default_rng(0).normal(size=(5, 6)).astype(np.float32)
    value, gradients = nnx.jit(nnx.value_and_grad(lambda model: (model(x) ** 2).mean()))(ours)
    expected = theirs(as_tensor(x)).square().mean()
    expected.backward()
    assert float(value) == pytest.approx(expected.item(), rel=1e-4)
    for got, parameter in [
        (gradients.first.linear.kernel[...].T, theirs.hidden[0].weight),
        (gradients.rest.activation.scale[...][1], theirs.hidden[5].scale),
    ]:
        torch.testing.assert_close(as_tensor(got), parameter.grad, atol=1e-3, rtol=1e-3)


def test_mlp_of_one_layer_in_half_precision():
    model = nnx.eval_shape(lambda: of.MLP(6, 2, 8, 1, dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))
    y = jax.eval_shape(lambda model: model(jnp.ones((3, 6))), model)
    assert (y.shape, y.dtype) == ((3, 2), jnp.bfloat16)


def test_equal_layers_share_one_graph_definition():
    first, second = (nnx.graphdef(of.UnitLinear(3, 2, rngs=nnx.Rngs(seed))) for seed in (0, 1))
    assert first == second


def test_residual_weights_its_two_paths():
    x = np.linspace(-1, 1, 5, dtype=np.float32)
    expected = 0.75**0.5 * x + 0.5 * np.tanh(x)
    np.testing.assert_allclose(of.Residual(jnp.tanh, share=0.25)(x), expected, atol=1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="one kernel size or 2"):
        of.UnitConv2d(2, 2, (3, 3, 3), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match="must divide"):
        of.UnitConv1d(4, 3, 3, feature_group_count=2, rngs=nnx.Rngs(0))


def test_a_unit_layer_keeps_no_activation_and_gets_the_same_gradients():
    rngs, x = nnx.Rngs(0), jax.random.normal(jax.random.key(0), (4096, 8))
    layers = [of.Normalized("silu", 8), of.UnitLinear(8, 3, rngs=rngs)]

    def pull_back(between):
        y, back = jax.vjp(lambda layers, x: layers[1](between(layers[0](x))), layers, x)
        kept = {id(each) for each in jax.tree.leaves(back) if each.shape == x.shape}
        return len(kept), jax.tree.leaves(back(y))

    (few, got), (more, expected) = pull_back(lambda y: y), pull_back(lambda y: y + 0)
    assert few < more
    for pair in zip(got, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5)


def moved_mlp(**options):
    model, random = of.MLP(3, 2, 5, 3, rngs=nnx.Rngs(0), **options), np.random.default_rng(0)
    return jax.tree.map(lambda a: a + jnp.asarray(random.normal(0, 0.2, a.shape), a.dtype), model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "batch", "tolerance"),
    [
        ({"f": "prelu"}, 7000, 1e-3),  # which is computed again for the backward pass
        ({"f": "silu"}, 4, 1e-4),
        ({"f": "leaky_relu", "alpha": 0.125, "param_dtype": jnp.float64}, 4, 1e-11),
        ({"f": "leaky_relu", "dtype": jnp.bfloat16}, 4, 0.1),
    ],
)
def test_an_mlp_finds_all_its_moments_at_once_and_gets_the_same(options, batch, tolerance):
    def results(run, model):
        loss = lambda model: jnp.sin(run(model, x).astype(x.dtype)).mean()  # noqa: E731
        return run(model, x), jax.jvp(jax.grad(loss), (model,), (model,))

    with jax.enable_x64("param_dtype" in options), jax.numpy_dtype_promotion("standard"):
        model, x = moved_mlp(**options), jax.random.normal(jax.random.key(0), (batch, 3))
        got, expected = (
            jax.jit(results, static_argnums=0)(f, model) for f in (of.MLP.__call__, one_by_one)
        )
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(np.float64(a), np.float64(b), tolerance, tolerance)


def test_an_mlp_keeps_one_array_for_each_layer():
    model, x = of.MLP(3, 2, 8, 9, f="prelu", rngs=nnx.Rngs(0)), jnp.ones((4096, 3))
    kept = jax.eval_shape(lambda model: jax.vjp(lambda model: model(x), model)[1], model)
    assert 9 <= sum(each.size for each in jax.tree.leaves(kept)) / (4096 * 8) < 12


@pytest.mark.parametrize("width", [20, 200])  # which divide the weights and the output
def test_the_gradient_is_inverse_to_any_allowed_norm(width):
    slopes = nnx.jit(jax.grad(lambda layer: jnp.sin(layer(jnp.ones((4, width)))).sum()))
    usual, *extremes = (
        norm * slopes(of.UnitLinear(width, width, init_norm=norm, rngs=nnx.Rngs(0))).kernel[...]
        for norm in (1, 1e-30, 1e-20, 1e-9, 1e9, 1e20, 1e30)
    )
    np.testing.assert_allclose(extremes, [usual] * 6, atol=1e-4)
