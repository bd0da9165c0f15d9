"""Ours and its peers on JAX arrays, all under jit. Layers are Flax's."""

import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import ogive.flax as layers
from benchmarks.accuracy.peers import JAX
from benchmarks.speed import textbook
from benchmarks.speed.blocks import BLOCKS, surrogate_slope
from benchmarks.speed.rivals import Contest, as_called, our_function, per_channel, sample


@jax.custom_jvp
def _spike(x):
    return (x > 0).astype(x.dtype)


_spike.defjvps(lambda tangent, _, x: tangent * surrogate_slope(x))
XP = textbook.namespace(
    jnp,
    relu=lambda x: jnp.where(x > 0, x, 0),
    sigmoid=jax.nn.sigmoid,
    softplus=lambda x: jnp.log1p(jnp.exp(x)),
    cast=lambda mask, like: mask.astype(like.dtype),
    ndtr=lambda x: 0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5),
    mean=lambda x: x.mean(-1, keepdims=True),
    erf=jax.lax.erf,
    rsqrt=jax.lax.rsqrt,
    detach=jax.lax.stop_gradient,
    spike=_spike,
)
BUILT_IN = JAX | {"log_softmax": jax.nn.log_softmax, "softmax": jax.nn.softmax}
NORMS = {"rms_norm": nnx.RMSNorm, "layer_norm": partial(nnx.LayerNorm, epsilon=1e-5)}


def _axis(case):
    return 1 if case.layout == "nchw" else -1


def _parameter_dtype(case):
    return jnp.float64 if case.dtype == "float64" else jnp.float32


def _stateless(f):
    """Every rival is a function (learned, state, *inputs) -> (value, state), and those two."""
    return (lambda learned, state, *inputs: (f(*inputs), state)), (), ()


def _learning(case, f):
    def make(start):
        return jnp.array(start[None] if start.ndim else start, case.dtype)

    learned = BLOCKS[case.function].learned(case.shape[-1], make)
    return (lambda learned, state, *inputs: (f(*inputs, **learned), state)), learned, ()


def _split(module, activation=lambda y: y):
    definition, learned, state = nnx.split(module, nnx.Param, ...)
    leaves, trees = zip(*map(jax.tree.flatten, (learned, state)), strict=True)

    def apply(learned, state, x):  # on plain lists, which jit takes faster than Flax's states
        module = nnx.merge(definition, *map(jax.tree.unflatten, trees, (learned, state)))
        return activation(module(x)), jax.tree.leaves(nnx.state(module, nnx.BatchStat))

    return apply, *leaves


def _k_sparse(x, k):
    values, kept = jax.lax.top_k(x, k)
    return jnp.put_along_axis(jnp.zeros_like(x), kept, values, -1, inplace=False)


def _peers(case):
    channels = case.shape[1]
    if case.kind == "block":
        peers = {"textbook": _learning(case, partial(BLOCKS[case.function].textbook, XP))}
        if norm := NORMS.get(case.function):
            peers["built-in"] = _split(norm(channels, rngs=nnx.Rngs(0)))
        return peers
    if case.kind == "normalized":
        dtypes = {"dtype": case.dtype, "param_dtype": _parameter_dtype(case)}
        norm = nnx.BatchNorm(channels, axis=_axis(case), rngs=nnx.Rngs(0), **dtypes)
        return {"BatchNorm": _split(norm, BUILT_IN[case.function])}
    if case.kind == "layer":
        formula = textbook.ELEMENTWISE[case.function]
        shape = (channels, 1, 1) if case.layout == "nchw" else (1, channels)

        def apply(learned, state, x):
            return formula(XP, x, **case.parameters | learned), state

        return {
            "textbook": (apply, per_channel(case, partial(jnp.full, shape, dtype=case.dtype)), ())
        }
    return {title: _stateless(f) for title, f in _functions(case).items()}


def _functions(case):
    name = case.function if case.kind == "rows" else case.formula.name
    peers = {"built-in": BUILT_IN[name]} if name in BUILT_IN else {}
    if name == "k_sparse":
        return {"top-k and scatter": partial(_k_sparse, **case.arguments)}
    if case.kind == "rows":
        if name == "maxout":
            peers["slices"] = partial(textbook.maxout_by_slices, jnp, **case.arguments)
        return peers | {"textbook": partial(textbook.ALONG_ROWS[name], jnp, **case.arguments)}
    peers["textbook"] = partial(textbook.ELEMENTWISE[name], XP, **case.parameters)
    return {title: as_called(case, f) for title, f in peers.items()}


def _ours(case):
    if case.kind == "block":
        return _learning(case, BLOCKS[case.function].ours)
    if case.kind not in ("layer", "normalized"):
        return _stateless(our_function(case))
    layer = layers.Activation if case.kind == "layer" else layers.Normalized
    settings = {"axis": _axis(case), "param_dtype": _parameter_dtype(case), "rngs": nnx.Rngs(0)}
    return _split(layer(case.function, case.shape[1], **settings, **case.arguments))


def _call(rival, inputs, cotangents):
    """Everything that is computed is returned, so that XLA can leave none of it out."""
    apply, learned, state = rival

    @jax.jit
    def run(learned, state, inputs, cotangents):
        if cotangents is None:
            return apply(learned, state, *inputs)
        y, pull, state = jax.vjp(lambda p, xs: apply(p, state, *xs), learned, inputs, has_aux=True)
        ys, structure = jax.tree.flatten(y)
        to_learned, to_inputs = pull(structure.unflatten(cotangents))
        return *ys, *to_inputs, to_learned, state

    return partial(run, learned, state, inputs, cotangents)


def _copier(x):
    copy = jax.jit(lambda buffer, x: jnp.copy(x), donate_argnums=0, keep_unused=True)
    buffer = jnp.copy(x)

    def call():
        nonlocal buffer
        buffer = copy(buffer, x)
        return buffer

    return call


def _clock(call, repeats, *, wait_for_each):
    started = time.perf_counter()
    for _ in range(repeats - 1):
        if wait_for_each:  # or the results pile up, each in fresh memory
            jax.block_until_ready(call())
        else:
            call()
    jax.block_until_ready(call())
    return (time.perf_counter() - started) / repeats


def contest(case):
    jax.config.update("jax_enable_x64", case.dtype == "float64")
    jax.config.update("jax_default_device", jax.devices(case.device)[0])
    inputs = case.inputs()
    if case.layout == "channels-last":
        inputs = [np.moveaxis(values, 1, -1) for values in inputs]
    inputs = [jnp.array(values, case.dtype) for values in inputs]
    apply, *held = ours = _ours(case)
    shape = jax.tree.leaves(jax.eval_shape(apply, *held, *inputs))[0].shape
    cotangents = (
        [jnp.array(c, case.dtype) for c in case.cotangents(shape)] if case.backward else None
    )
    return Contest(
        ours={"jax": _call(ours, inputs, cotangents)},
        peers={title: _call(rival, inputs, cotangents) for title, rival in _peers(case).items()},
        copy=_copier(inputs[0]),
        to_numpy=lambda array: sample(np.asarray(array)).astype(np.float64),
        clocks={"wall": partial(_clock, wait_for_each=case.device == "cpu")},
    )
