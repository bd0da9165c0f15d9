"""What the Flax NNX, Linen and Equinox adapters share."""

from collections.abc import Iterable
from math import prod, sqrt
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, orthogonal, variance_scaling
from jax.typing import ArrayLike, DTypeLike

import ogive
from ogive.layers.arguments import Function, Start, Traced
from ogive.layers.prior import scale_penalty
from ogive.layers.spec import Spec

Mode = Literal["fan_in", "fan_out", "fan_avg"]


def mark_traced(value: Any) -> Any:
    """A start as it is, or marked if JAX is tracing it."""
    return Traced(value) if isinstance(value, jax.core.Tracer) else value


def mark_all_traced(params: Any) -> dict[str, Any]:
    """`mark_traced` for each of a formula's parameters."""
    return {name: mark_traced(value) for name, value in params.items()}


def first_value(key: Array | None, start: Start, shape: tuple[int, ...], dtype: Any) -> Array:
    """A parameter's first value. Only an initializer needs the key."""
    if callable(start):
        return jnp.asarray(start(key, shape, dtype), dtype)
    return jnp.broadcast_to(jnp.asarray(start, dtype), shape)


def with_constants(spec: Spec, learned: dict[str, Array]) -> dict[str, Array]:
    """Add the fixed per-channel values. They are no leaves, so no optimizer can touch them."""
    return learned | {name: jnp.asarray(values) for name, values in spec.fixed_per_channel}


def apply(
    spec: Spec, arrays: dict[str, Array], dtype: DTypeLike | None, *inputs: ArrayLike | None
) -> Any:
    """Compute a layer on the inputs that are given, in this dtype or with None in their own."""
    x, *others = (jnp.asarray(each, dtype) for each in inputs if each is not None)
    return spec.apply(x, arrays, others)


def rrelu(x: ArrayLike, lower: float, upper: float, key: Array | None) -> Array:
    """prelu with a uniform slope for each element, or with no key the mean slope."""
    x = jnp.asarray(x)
    if key is None:
        return ogive.prelu(x, alpha=(lower + upper) / 2)
    dtype = jnp.float64 if x.dtype == jnp.float64 else jnp.float32
    return ogive.prelu(x, alpha=jax.random.uniform(key, x.shape, dtype, lower, upper))


def penalty(
    scales: Iterable[tuple[Array, float]], strength: float, train_size: int, kind: str
) -> Array:
    """The scale prior as an array, summed in at least single precision."""
    widened = [(raw.astype(jnp.float32) if raw.itemsize < 4 else raw, c) for raw, c in scales]
    return jnp.asarray(scale_penalty(widened, strength, train_size, kind))


def gain_normal(
    f: Function, *, mode: Mode = "fan_in", in_axis: int = -2, out_axis: int = -1, **params: Any
) -> Initializer:
    """Like `he_normal`, with standard deviation gain(f) / √fan. `params` are `f`'s."""
    return variance_scaling(_gain(f, params) ** 2, mode, "truncated_normal", in_axis, out_axis)


def gain_uniform(
    f: Function, *, mode: Mode = "fan_in", in_axis: int = -2, out_axis: int = -1, **params: Any
) -> Initializer:
    """Like `he_uniform`, with standard deviation gain(f) / √fan. `params` are `f`'s."""
    return variance_scaling(_gain(f, params) ** 2, mode, "uniform", in_axis, out_axis)


def gain_orthogonal(f: Function, *, out_axis: int = -1, **params: Any) -> Initializer:
    """A scaled orthogonal matrix whose entries have mean square gain(f)² / fan_in."""
    gain = _gain(f, params)

    def init(key: Array, shape: Any, dtype: Any = None, out_sharding: Any = None) -> Array:
        outputs = shape[out_axis]
        widening = sqrt(max(1, outputs**2 / max(prod(shape), 1)))  # more outputs than inputs
        return orthogonal(gain * widening, out_axis)(key, shape, dtype, out_sharding)

    return init


def _gain(f: Function, params: dict[str, Any]) -> float:
    return float(ogive.gain(f, **params))
