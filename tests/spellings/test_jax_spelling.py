"""Functions written with JAX give what JAX gives, or are refused."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import lax
from jax.scipy import special

import ogive as og
from tests.spellings.agreement import assert_agrees, assert_same, in_jax, inputs, label

NOT_FORMULAS = {"glu", "one_hot", "dot_product_attention", "scaled_matmul", "scaled_dot_general"}
NOT_FORMULAS |= {"get_scaled_dot_general_config", "initializers", "logsumexp", "logmeanexp"}
IN_NN = dict.fromkeys(
    getattr(jax.nn, n) for n in dir(jax.nn) if n[0] != "_" and n not in NOT_FORMULAS
)


@pytest.mark.slow
def test_the_functions_of_jax_nn_agree():
    def side_by_side(functions):  # so that XLA compiles once
        return lambda *arrays: tuple(f(x) for f, x in zip(functions, arrays, strict=True))

    functions = [*IN_NN]
    formulas = [og.activation(each) for each in functions]
    assert_same(side_by_side(formulas), side_by_side(functions), in_jax, inputs() * len(functions))


@jax.custom_jvp
def spike(x):
    return (x > 0).astype(x.dtype)


@spike.defjvp
def _(primals, tangents):
    y = spike(*primals)
    return y, tangents[0] * (y + jax.nn.sigmoid(primals[0]))


@jax.custom_vjp
def product(x, y):
    return x * y


product.defvjp(lambda x, y: (x * y, (x, y)), lambda kept, g: (g * kept[0] ** 2, -g * kept[1]))
leaky = jax.custom_jvp(lambda x: jax.nn.relu(x))
leaky.defjvps(lambda t, _, x: jnp.where(x > 0, t, t / 4))
clipped = jax.custom_vjp(lambda x: x)
clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))

FUNCTIONS = [
    lambda x: jnp.abs(x) + jnp.maximum(x, 1) + jnp.clip(x, -2, 0.5) + lax.clamp(-1.0, x, 3.0),
    lambda x: jnp.round(x) + lax.round(x) + jnp.trunc(x) + x % 2 + x // 2 + jnp.sign(x),
    lambda x: jnp.arcsinh(x) + jnp.sinh(x) * jnp.sinc(x) + jnp.exp2(x) + jnp.tan(x) + x**-2,
    lambda x: special.erf(x) + special.ndtr(x) + special.log_ndtr(x) + special.expit(x),
    lambda x: special.logit(x) + special.xlogy(x, x) + jnp.log2(x) + lax.rsqrt(x) + jnp.cbrt(x),
    lambda x: x + lax.stop_gradient(jnp.floor(x) - x) + jnp.ones_like(x) * jnp.sqrt(2 / jnp.pi),
    lambda x, a=0.5: jax.nn.elu(x, a) + jax.nn.celu(x, a) + jax.nn.leaky_relu(x, a),
    lambda x, y: (jnp.logaddexp(x, y), jnp.where((x > 0) & ~(y > 1), x, 0.1 * y)),
    lambda x: jax.nn.softplus(-x) + jax.nn.squareplus(x, 3) + jax.checkpoint(jnp.sin)(x),
    lambda x: jax.jit(lambda v: og.gelu(v) * 2)(x) + og.math.sin(jnp.tanh(x)),
    lambda x, w=2.0: w * x * lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6),
    lambda x: x.var(-1, keepdims=True, ddof=1) + x.max(-1)[..., None] * x / x.shape[-1],
    lambda x: jax.nn.logsumexp(x, -1, keepdims=True) + jax.nn.logmeanexp(x, -1, keepdims=True),
    functools.partial(jax.nn.gelu, approximate=False),
    lambda x, y: jnp.hypot(x, 2) + jnp.hypot(x, y + 1) * jax.nn.softmax(y),
    lambda x: 0.1 * jnp.exp(x.astype(jnp.float32) if x.dtype == jnp.bfloat16 else x),
    eqx.nn.Lambda(jax.nn.silu),
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=label)
@pytest.mark.sampled(4)
def test_functions_agree(function):
    assert_agrees(function, in_jax)


@pytest.mark.parametrize("function", [lambda x: x * spike(2 * x), product, leaky], ids=label)
def test_a_custom_derivative_is_kept(function):
    assert_agrees(function, in_jax, order=2)


def test_softmax_becomes_ours():
    assert og.activation(lambda x: jax.nn.softmax(x)) == og.activation(lambda x: og.softmax(x))


def test_a_custom_derivative_may_read_another_output():
    """As that of `jax.nn.soft_sign` does since JAX 0.12. These slopes are surrogates."""

    @jax.custom_jvp
    def pair(x):
        return x * x, jnp.tanh(x)

    @pair.defjvp
    def slopes(primals, tangents):
        first, second = pair(*primals)
        return (first, second), (second * second * tangents[0], 3 * second * tangents[0])

    assert_agrees(lambda x: pair(x)[0], in_jax, order=2)


REFUSED = [
    (special.gammaln, "lgamma"),
    (lambda x: jnp.cumsum(x, -1), "cumsum"),
    (lambda x: jnp.sin(x) + jax.random.normal(jax.random.key(0), x.shape), "random"),
    (lambda x: x + jnp.finfo(x.dtype).eps, "dtype"),
    (lambda x: jnp.tanh(x) + (1e-3 if x.dtype == jnp.float16 else 1e-6), "dtype"),
    (lambda x: jnp.tanh(x) / x.shape[0], "another axis"),
    (lambda x: jax.nn.softmax(x, axis=1), "last axis"),
    (jax.nn.logsumexp, "last axis"),
    (lambda x: jnp.sum(x, -1), "keepdims"),
    (lambda x: x.astype(jnp.int32) * 1.0, "integers"),
    (lambda x: x.astype(jnp.bfloat16).astype(x.dtype), "bfloat16"),
    (lambda x: jnp.tanh(x) * jnp.arange(3.0), "iota"),
    (jax.nn.glu, "cannot trace glu"),
    (clipped, "not a slope"),
    (eqx.nn.PReLU(), "parameters"),
    (nnx.PReLU(), "parameters"),
    (eqx.nn.Dropout(inference=True), "training"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED, ids=[label(f) for f, _ in REFUSED])
def test_refusals_name_the_cause(function, cause):
    with pytest.raises(og.TraceError, match=cause):
        og.activation(function)


def test_a_function_is_traced_inside_a_transform():
    def loss(x):
        return og.get(lambda v: jnp.tanh(v) * jax.nn.relu(v))(x)

    expected = jax.grad(lambda v: jnp.tanh(v) * v)(0.5)
    assert float(jax.jit(jax.grad(loss))(0.5)) == pytest.approx(float(expected), rel=1e-6)
