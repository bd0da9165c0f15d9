"""An MLP's native calls in JAX, against its layers one by one."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import AxisType, PartitionSpec

import ogive.equinox as oe
import ogive.flax as of
import ogive.linen as ol

KEY = jax.random.key(0)


def moved(tree, seed=0):
    random = np.random.default_rng(seed)
    return jax.tree.map(lambda a: a + jnp.asarray(random.normal(0, 0.2, a.shape), a.dtype), tree)


def mlp(fan_in=3, width=5, depth=3, **options):
    options = options if "f" in options else {"f": "leaky_relu", "alpha": 0.1, **options}
    shapes = nnx.eval_shape(lambda: of.MLP(fan_in, 2, width, depth, rngs=nnx.Rngs(0), **options))
    return moved(jax.tree.map(lambda a: np.zeros(a.shape, a.dtype), shapes))


def normal(*shape, dtype=np.float32):
    return jnp.asarray(np.random.default_rng(1).normal(size=shape), dtype)


def together(model, x):
    return model(x)


def one_by_one(model, x, masks=(1,) * 99):
    x = model.first.activation(model.first.linear(x)) * masks[0]
    for i in range(len(jax.tree.leaves(model.rest)[0])):
        layer = jax.tree.map(lambda a, i=i: a[i], model.rest)
        x = layer.activation(layer.linear(x)) * masks[1 + i]
    return model.head(x)


def loss(run):
    return lambda model, x: jnp.sin(run(model, x)).sum()


def assert_same(got, expected, tolerance=1e-4):
    for a, b in zip(*map(jax.tree.leaves, (got, expected)), strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, tolerance, tolerance * float(np.abs(b).max(initial=1e-3)))


def native_calls(function, *values):
    """How many foreign calls there are, if there is no loop of XLA's."""
    text = jax.jit(function).lower(*values).as_text()
    return 0 if "stablehlo.while" in text else text.count("custom_call @ogive")


def value_and_slopes(run):
    return jax.value_and_grad(loss(run), (0, 1))


@pytest.mark.kernels
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is about the CPU")
def test_each_pass_is_one_call_in_all_three_libraries():
    x, linen = normal(4, 3), ol.MLP(2, 5, 3, f="relu")
    models = [
        (together, mlp()),
        (linen.apply, jax.eval_shape(linen.init, KEY, x)),
        (
            lambda m, x: jax.vmap(m)(x),
            jax.eval_shape(lambda: oe.MLP(3, 2, 5, 3, f="relu", key=KEY)),
        ),
    ]
    for run, model in models:
        assert native_calls(run, model, x) == 1
        assert native_calls(value_and_slopes(run), model, x) == 2


@pytest.mark.sampled(4)
@pytest.mark.parametrize("library", ["nnx", "equinox"])
@pytest.mark.parametrize(
    ("fan_in", "width", "depth", "batch"),
    [
        (7, 19, 3, (2, 17)),
        (1, 1, 2, ()),
        (1, 6, 2, (1,)),
        (5, 1, 3, (3,)),
        (600, 70, 2, (2,)),  # whose weights go in blocks
        (9, 200, 3, (33,)),
        (4, 96, 13, (300,)),  # whose backward pass goes in rounds
    ],
)
def test_any_size_in_float64(library, fan_in, width, depth, batch):
    with jax.enable_x64():
        x, runs = normal(*batch, fan_in, dtype=np.float64), (together, one_by_one)
        if library == "nnx":
            model = mlp(fan_in, width, depth, param_dtype=jnp.float64)
        else:
            options = {"f": "leaky_relu", "alpha": 0.1, "dtype": jnp.float64, "key": KEY}
            model, x = moved(oe.MLP(fan_in, 2, width, depth, **options)), x.reshape(-1, fan_in)
            runs = [jax.vmap(run, (None, 0)) for run in runs]
        assert_same(*(jax.jit(value_and_slopes(run))(model, x) for run in runs), 1e-9)


def ensemble(model):
    return jax.tree.map(lambda a, b: jnp.stack([a, b], -1), model, moved(model, 1))


def tangents_at_once(run, model, x):
    _, linear = jax.linearize(lambda x: run(model, x), x)
    both = jnp.stack([x, x**2])
    return jax.linear_transpose(jax.vmap(linear), both)(jax.vmap(linear)(both))


def in_a_scan(run, model, x):
    def total(model):
        return jax.lax.scan(lambda x, _: (x + loss(run)(model, x) / 9, None), x, length=2)[0].sum()

    return jax.grad(total)(model)


def exported(function, *values):
    leaves, tree = jax.tree.flatten(values)
    flat = jax.jit(lambda *leaves: jax.tree.leaves(function(*tree.unflatten(leaves))))
    stored = jax.export.export(flat)(*leaves)
    assert "custom_call @ogive" not in stored.mlir_module()
    return stored.call(*leaves)


def pulled_back_after_an_export(run, model, x):
    forward = lambda x: jax.vjp(lambda x: run(model, x), x)  # noqa: E731
    tree = jax.tree.structure(jax.eval_shape(forward, x))
    y, back = tree.unflatten(exported(forward, x))
    return back(y)


TRANSFORMATIONS = {
    "x alone": lambda run, m, x: jax.grad(loss(run), 1)(m, x),
    "forward mode": lambda run, m, x: jax.jvp(run, (m, x), (m, x)),
    "jacfwd": lambda run, m, x: jax.jacfwd(run, 1)(m, x[:2]),
    "jacrev": lambda run, m, x: jax.jacrev(run)(m, x[:2]),
    "hessian": lambda run, m, x: jax.hessian(loss(run), 1)(m, x[0]),
    "reverse twice": lambda run, m, x: jax.grad(loss(jax.grad(loss(run), 1)))(m, x),
    "reverse over forward": lambda run, m, x: jax.grad(loss(jax.jacfwd(run, 1)))(m, x[0]),
    "per sample": lambda run, m, x: jax.vmap(value_and_slopes(run), (None, 1))(m, x.T),
    "ensemble": lambda run, m, x: jax.vmap(value_and_slopes(run), (-1, None))(ensemble(m), x),
    "small ensemble": lambda run, m, x: jax.vmap(jax.grad(loss(run)), (-1, 0))(ensemble(m), x[:2]),
    "of an ensemble": lambda run, m, x: jax.grad(loss(jax.vmap(run, (-1, None))))(ensemble(m), x),
    "remat": lambda run, m, x: value_and_slopes(jax.checkpoint(run))(m, x),
    "no samples": lambda run, m, x: value_and_slopes(jax.vmap(run, (None, 0)))(m, x[:0]),
    "tangents at once": tangents_at_once,
    "in a scan": in_a_scan,
    "export": lambda run, m, x: exported(value_and_slopes(run), m, x),
}


@pytest.mark.sampled(8)
@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_transformations(name):
    with jax.enable_x64():
        model, x = mlp(f="silu", param_dtype=jnp.float64), normal(300, 3, dtype=np.float64)
        transformed = jax.jit(TRANSFORMATIONS[name], static_argnums=0)
        assert_same(*(transformed(run, model, x) for run in (together, one_by_one)), 1e-8)


@pytest.mark.slow
def test_what_an_exported_pass_keeps_serves_a_native_one():
    model, x = mlp(f="silu"), normal(4, 3)
    assert_same(*(pulled_back_after_an_export(run, model, x) for run in (together, one_by_one)))


@pytest.mark.slow
def test_without_jit_and_from_numpy():
    model, x = mlp(), np.asarray(normal(4, 3), np.float64)
    with jax.disable_jit():
        assert_same(*(jax.grad(loss(run))(model, x) for run in (together, one_by_one)))


@pytest.mark.slow
def test_on_a_mesh_of_one_device():
    model, x = mlp(), normal(4, 3)
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Auto,), devices=jax.devices()[:1])
    split = PartitionSpec("data")
    mapped = jax.shard_map(together, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    assert_same(*(jax.jit(jax.grad(loss(run)))(model, x) for run in (mapped, one_by_one)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "transformed",
    [
        lambda run, m, x, keys: value_and_slopes(
            lambda m, x: jax.vmap(run, (None, 0, 0))(m, x, keys)
        )(m, x),
        lambda run, m, x, keys: jax.vmap(run, (None, None, 0))(m, x[0], keys),
        lambda run, m, x, keys: jax.vmap(run, (None, 0, None))(m, x, keys[0]),
        lambda run, m, x, keys: jax.hessian(loss(lambda m, x: run(m, x, keys[0])), 1)(m, x[0]),
        lambda run, m, x, keys: jax.vmap(
            lambda x, key: jax.grad(loss(lambda m, x: run(m, x, key)))(m, x)
        )(x, keys),
    ],
)
def test_dropout_in_equinox(transformed):
    model = oe.MLP(3, 2, 5, 3, f="silu", dropout=0.25, key=KEY)
    arrays, others = eqx.partition(model, eqx.is_array)

    def ours(arrays, x, key):
        return eqx.combine(arrays, others)(x, key=key)

    def theirs(arrays, x, key):
        masks = jax.random.bernoulli(key, 0.75, (3, 5)).astype(x.dtype) / 0.75**0.5
        return one_by_one(eqx.combine(arrays, others), x, masks)

    values = moved(arrays), normal(40, 3), jax.random.split(KEY, 40)
    assert_same(*(jax.jit(transformed, static_argnums=0)(run, *values) for run in (ours, theirs)))


class Doubling(of.UnitLinear):
    def __call__(self, x):
        return 2 * super().__call__(x)


def with_a_subclass(linear):
    linear.__class__ = Doubling


def with_a_bias(linear):
    linear.use_bias, linear.bias = True, nnx.data(nnx.Param(jnp.ones(5)))


def with_a_product(linear):
    product = lambda *given, **options: jnp.tanh(jax.lax.dot_general(*given, **options))  # noqa: E731
    linear.dot_general = type(linear.dot_general)(product, False)


def centred(linear):
    linear.dot_general = type(linear.dot_general)(jax.lax.dot_general, True)


@pytest.mark.slow
@pytest.mark.parametrize("change", [with_a_subclass, with_a_bias, with_a_product, centred])
def test_a_changed_layer_is_called(change):
    model, x = mlp(), normal(4, 3)
    before = model(x)
    change(model.first.linear)
    assert not np.allclose(before, model(x))
    assert_same(model(x), one_by_one(model, x))


@pytest.mark.slow
@pytest.mark.parametrize("dropout", [0, 0.25])
def test_linens_submodules_can_be_watched_and_boxed(dropout):
    model = ol.MLP(2, 5, 3, f="leaky_relu", alpha=0.1, dropout=dropout, deterministic=False)
    apply, x = partial(model.apply, rngs={"dropout": KEY}), normal(4, 3)
    variables, seen = moved(model.init(KEY, x)), []

    def interceptor(method, args, kwargs, context):
        seen.append(type(context.module))
        return method(*args, **kwargs)

    with nn.intercept_methods(interceptor):
        expected = jax.value_and_grad(loss(apply))(variables, x)
    assert {ol.UnitLinear, ol.Normalized} <= set(seen)
    assert_same(jax.value_and_grad(loss(apply))(variables, x), expected)
    y, state = apply(variables, x, capture_intermediates=True)
    assert state["intermediates"]["first"]["linear"]["__call__"][0].shape == (4, 5)
    first = variables["params"]["first"]["linear"]
    first["kernel"] = nn.Partitioned(first["kernel"], (None, None))
    assert_same(apply(variables, x), y)


def test_parameters_of_another_size_are_refused():
    x = normal(4, 3)
    variables = jax.eval_shape(ol.MLP(2, 5, 3, f="relu").init, KEY, x)
    with pytest.raises(ValueError, match="length"):
        jax.eval_shape(ol.MLP(2, 5, 4, f="relu").apply, variables, x)
    with pytest.raises(TypeError, match="contracting dimensions"):
        jax.eval_shape(mlp(), normal(4, 2))
