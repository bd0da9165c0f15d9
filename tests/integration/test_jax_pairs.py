"""Wherever jax.nn's own function goes, ours goes and gives the same, two transformations deep.

Each transformation takes a function from four numbers to four numbers, and makes another.
`OGIVE_ALL_PAIRS=1` compares the values of all pairs, and not of a sample.
"""

import functools
import itertools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax, nn
from jax.experimental import checkify, jet

import ogive as og
import ogive.equinox as oe
import ogive.flax as of
import ogive.linen as ol
from tests.integration.jax_subjects import assert_close

X = np.float32([-1.3, 0.4, 2.1, -0.2])
SLOPES = np.float32([0.1, 0.2, 0.3, 0.4])


def normalized_relu(x):
    return (jnp.maximum(x, 0) - (2 * np.pi) ** -0.5) / (0.5 - 0.5 / np.pi) ** 0.5


def unit_layer():
    layer = of.UnitLinear(4, 4, rngs=nnx.Rngs(0), init_norm=3.0)
    kernel = layer.kernel[...]
    return layer, lambda x: x @ (kernel / jnp.linalg.norm(kernel, axis=0, keepdims=True))


def doubled(x):
    return jnp.concatenate([x, jnp.cos(x)])


@functools.cache
def kinds():
    """Ours and the built-in, for each kind of function and layer."""
    linen = ol.Activation("leaky_relu", 4, alpha=SLOPES)
    own = og.activation(lambda x: x * og.math.tanh(og.math.softplus(x)))
    return {
        "elementwise": (og.tanh, nn.tanh),
        "own": (own, lambda x: x * nn.tanh(jnp.log1p(jnp.exp(x)))),
        "parameter": (lambda x: og.swish(x, x[::-1]), lambda x: x * nn.sigmoid(x * x[::-1])),
        "gated": (lambda x: og.glu(doubled(x)), lambda x: nn.glu(doubled(x))),
        "rows": (og.softmax, nn.softmax),
        "masked": tuple(functools.partial(f, where=X > -1) for f in (og.softmax, nn.softmax)),
        "moments": (lambda x: og.moments("exp", x, 0.5)[0], lambda x: jnp.exp(x + 0.125)),
        "nnx": (of.BiasReluNorm(4), normalized_relu),
        "linen": (functools.partial(linen.apply, {}), lambda x: nn.leaky_relu(x, SLOPES)),
        "equinox": (oe.Activation("prelu", 4, alpha=SLOPES), lambda x: nn.leaky_relu(x, SLOPES)),
        "unit": unit_layer(),
    }


def total(f):
    return lambda x: jnp.sin(f(x)).sum()


def transposed(f):
    def run(x):
        _, linear = jax.linearize(f, x)
        return jax.linear_transpose(linear, x)(linear(x))[0]

    return run


def with_custom_vjp(f):
    g = jax.custom_vjp(lambda x: f(x))
    g.defvjp(lambda x: (f(x), x), lambda x, cotangent: jax.vjp(f, x)[1](2 * cotangent))
    return g


def with_custom_jvp(f):
    g = jax.custom_jvp(lambda x: f(x))
    g.defjvp(lambda x, tangent: jax.jvp(f, x, (2 * tangent[0],)))
    return g


def exported(f):
    def run(x):
        stored = jax.export.export(jax.jit(lambda x: f(x)))(jax.ShapeDtypeStruct(x.shape, x.dtype))
        return jax.export.deserialize(stored.serialize(vjp_order=1)).call(x)

    return run


def taylor(f):
    return lambda x: sum(jet.jet(lambda x: f(x), (x,), ((x * x, -x, x),))[1])


TRANSFORMATIONS = {
    "jit": lambda f: jax.jit(lambda x: f(x)),
    "vmap": lambda f: lambda x: jax.vmap(f, 1)(jnp.stack([x, x / 2], 1)).sum(0),
    "grad": lambda f: jax.grad(total(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x * x,))[1],
    "jacfwd": lambda f: lambda x: jax.jacfwd(f)(x)[1],
    "hessian": lambda f: lambda x: jax.hessian(total(f))(x)[1],
    "transpose": transposed,
    "checkpoint": lambda f: jax.checkpoint(lambda x: f(x)),
    "scan": lambda f: lambda x: lax.scan(lambda x, _: (x + f(x) / 9, None), x, length=2)[0],
    "cond": lambda f: lambda x: lax.cond(x[0] < 0, lambda x: f(x), jnp.sin, x),
    "while": lambda f: (
        lambda x: lax.while_loop(lambda c: c[0], lambda c: (False, f(c[1])), (True, x))[1]
    ),
    "custom_vjp": with_custom_vjp,
    "custom_jvp": with_custom_jvp,
    "checkify": lambda f: lambda x: checkify.checkify(lambda x: f(x), checkify.float_checks)(x)[1],
    "export": exported,
    "eval_shape": lambda f: lambda x: x * jax.eval_shape(f, x).size,
    "jet": taylor,
}


def under(names, f):
    for name in reversed(names):
        f = TRANSFORMATIONS[name](f)
    return jax.jit(f)


def works(run):
    try:
        run()
    except Exception:  # JAX has many ways to refuse
        return False
    return True


KINDS = (
    *("elementwise", "own", "parameter", "gated", "rows", "masked", "moments"),
    *("nnx", "linen", "equinox", "unit"),
)
PAIRS = list(zip(itertools.product(TRANSFORMATIONS, repeat=2), itertools.cycle(KINDS)))
if not os.environ.get("OGIVE_ALL_PAIRS"):  # they take two minutes to compile
    PAIRS = PAIRS[1 :: len(TRANSFORMATIONS) + 1]  # each transformation around the next


@pytest.mark.parametrize("outer", TRANSFORMATIONS)
@pytest.mark.sampled(3)
def test_every_pair_can_be_traced(outer):
    ours, theirs = kinds()["elementwise"]
    for names in itertools.product([outer], TRANSFORMATIONS):
        if not works(functools.partial(under(names, ours).trace, X)):
            assert not works(functools.partial(under(names, theirs).trace, X)), names


@pytest.mark.parametrize(("names", "kind"), PAIRS, ids=str)
@pytest.mark.sampled(3)
def test_a_pair_gives_what_the_built_in_gives(names, kind):
    ours, theirs = (under(names, f) for f in kinds()[kind])
    if not works(lambda: theirs(X)):
        pytest.skip("JAX refuses its own function here")
    assert_close(ours(X), theirs(X), 2e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sampled(6)
def test_taylor_mode(kind):
    ours, theirs = kinds()[kind]
    if kind in ("rows", "masked"):  # jet fails on the softmax of JAX 0.12
        theirs = functools.partial(textbook_softmax, keep=(X > -1) | (kind == "rows"))
    assert_close(*(under(["jet"], f)(X) for f in (ours, theirs)), 2e-4)


def textbook_softmax(x, keep):
    terms = jnp.exp(x) * keep.astype(x.dtype)
    return terms / terms.sum(-1, keepdims=True)


def test_taylor_mode_to_a_high_order():
    series = [jnp.ones(4), *[jnp.zeros(4)] * 5]
    assert_close(*(jet.jet(f, (X,), (series,)) for f in (og.tanh, jnp.tanh)), 1e-3)


@pytest.mark.slow
def test_inside_an_interpreted_pallas_kernel():
    from jax.experimental import pallas

    def kernel(x, y):
        y[...] = og.softmax(og.tanh(x[...]))

    like = jax.ShapeDtypeStruct(X.shape, X.dtype)
    assert_close(pallas.pallas_call(kernel, like, interpret=True)(X), nn.softmax(jnp.tanh(X)))
