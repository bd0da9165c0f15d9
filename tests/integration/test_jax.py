"""JAX's transformations on one device, under strict dtype and rank promotion."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ogive as og
from tests.integration import subjects
from tests.integration.jax_subjects import arrays, assert_close, with_gradients
from tests.integration.subjects import KINDS, SUBJECTS, spike, together


@functools.cache
def reference():
    return jax.jit(with_gradients(SUBJECTS))(*arrays())


@pytest.mark.slow
def test_jit_agrees_with_numpy():
    expected = together(SUBJECTS)(*subjects.inputs())
    assert_close({name: y for name, (y, _) in reference().items()}, expected)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.slow
def test_64_bit_mode_keeps_the_dtype(dtype):
    with jax.enable_x64():
        got = jax.jit(with_gradients(KINDS))(*arrays(dtype=dtype))
        assert_close(
            got, jax.tree.map(lambda a: a.astype(dtype), {k: reference()[k] for k in KINDS})
        )


@pytest.mark.slow
def test_forward_mode_is_the_transpose_of_reverse_mode():
    x, p = arrays()
    tangents = jnp.cos(x), jnp.sin(p)
    _, got = jax.jit(lambda *at: jax.jvp(together(SUBJECTS), at, tangents))(x, p)
    for name, (y, slopes) in reference().items():
        expected = sum(np.vdot(g, t) for g, t in zip(slopes, tangents, strict=True))
        assert_close(np.vdot(got[name], np.cos(y)), expected)


def test_per_sample_gradients_and_a_batch_of_parameters():
    x, p = arrays()
    f = jax.jit(with_gradients(KINDS))
    xs, ps = jnp.stack([x, x / 2], axis=1), jnp.stack([p, p[::-1]])
    assert_close(jax.tree.map(lambda a: a[1], jax.vmap(f, (1, None))(xs, p)), f(x / 2, p))
    assert_close(jax.tree.map(lambda a: a[1], jax.vmap(f, (None, 0))(x, ps)), f(x, p[::-1]))


@pytest.mark.parametrize("name", ["own", "softmax", "quadrature"])
@pytest.mark.sampled(3)
def test_second_derivatives_in_every_order_of_modes(name):
    with jax.enable_x64():
        x, p = arrays(1, np.float64)

        def f(p):
            return jnp.sin(SUBJECTS[name](x * p[None], p)).sum()

        slope = jax.jit(jax.grad(f))
        expected = jnp.stack([(slope(p + h) - slope(p - h)) / 2e-6 for h in 1e-6 * jnp.eye(6)])
        for outer, inner in [(jax.jacfwd, jax.jacrev), (jax.jacrev, jax.jacrev), (jax.jacfwd,) * 2]:
            assert_close(jax.jit(outer(inner(f)))(p), expected, 1e-6)


def test_a_surrogate_survives_without_jit_and_under_linearize():
    x = arrays()[0][0]
    slope = jax.nn.sigmoid(x) * jax.nn.sigmoid(-x)
    with jax.disable_jit():
        assert_close(jax.grad(lambda x: spike(x).sum())(x), slope)
    assert_close(jax.linearize(spike, x)[1](x), slope * x)


def test_numbers_as_parameters_without_jit():
    x = jnp.array([-2, 3], jnp.float16)
    with jax.disable_jit():
        y = og.leaky_relu(x, alpha=0.25)
    assert (y.tolist(), y.dtype) == ([-0.5, 3], jnp.float16)


def test_scan_and_remat():
    def layer(x, p):
        return og.softmax(SUBJECTS["quadrature"](spike(x) + x, p)), None

    def scanned(x, ps):
        return jax.lax.scan(jax.checkpoint(layer), x, ps)[0]

    def unrolled(x, ps):
        return layer(layer(x, ps[0])[0], ps[1])[0]

    x, p = arrays()
    got = jax.jit(with_gradients({"a": scanned, "b": unrolled}))(x, jnp.stack([p, p[::-1]]))
    assert_close(got["a"], got["b"])


@pytest.mark.slow
def test_export_for_any_batch_size_and_platform_with_gradients():
    x, p = arrays()
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 6"), x.dtype)
    exporter = jax.export.export(jax.jit(together(SUBJECTS)), platforms=["cpu", "cuda", "tpu"])
    exported = exporter(shape, p)
    assert "custom_call @ogive" not in exported.mlir_module()
    loaded = jax.export.deserialize(exported.serialize(vjp_order=1))
    y, pull_back = jax.vjp(loaded.call, x, p)
    assert_close(y, {name: y for name, (y, _) in reference().items()})
    expected = jax.tree.map(lambda *each: sum(each), *(g for _, g in reference().values()))
    assert_close(pull_back(jax.tree.map(jnp.cos, y)), expected)


def test_export_with_a_symbolic_row_length():
    def f(x):
        return og.sparsemax(x), og.k_sparse(x, 2), og.maxout(x, 2), og.swiglu(x), og.gelu(x)

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2 * half"), jnp.float32)
    x = arrays()[0]
    assert_close(jax.export.export(jax.jit(f))(shape).call(x), f(x))


@pytest.mark.slow
def test_orbax_round_trip(tmp_path):
    import orbax.checkpoint as ocp
    from flax import nnx

    import ogive.flax as ogf

    def build(seed):
        draw = nnx.initializers.uniform(1)
        return nnx.Sequential(
            ogf.BiasSELUNorm(6, bias_init=draw, rngs=nnx.Rngs(seed)),
            ogf.Activation(subjects.root, 6, learn=True, knee=draw, rngs=nnx.Rngs(seed)),
        )

    model, x = build(0), arrays()[0]
    graph, blank = nnx.split(build(1))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(model))
        checkpointer.wait_until_finished()
        restored = nnx.merge(graph, checkpointer.restore(tmp_path / "model", blank))
    assert_close(restored(x), model(x), 0)
    assert not np.allclose(nnx.merge(graph, blank)(x), model(x))
