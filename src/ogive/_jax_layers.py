"""What the Flax NNX, Linen and Equinox adapters share."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod, sqrt
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.nn.initializers import Initializer, orthogonal, variance_scaling
from jax.typing import ArrayLike, DTypeLike

import ogive
from ogive.formulas.rows import unit_weights
from ogive.frameworks.jax import compiled
from ogive.graph.chain import AS_ONE, FROM_SQUARES
from ogive.layers import recipe
from ogive.layers.arguments import Function, Start, Traced
from ogive.layers.prior import scale_penalty
from ogive.layers.spec import Spec

Mode = Literal["fan_in", "fan_out", "fan_avg"]

_FEWEST_WEIGHTS = 1 << 14  # fewer take no time to normalize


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


def _norm_factors(kernel: Array) -> tuple[Array, Array]:
    """The columns' inverse norms as two factors, of which the second is 1 and has the slopes."""
    held = jax.lax.stop_gradient(kernel)
    inverses = compiled(FROM_SQUARES)(held.T, jnp.square(held).sum(0)[:, None])[0].T
    return inverses[0], jax.lax.rsqrt(compiled(AS_ONE)(jnp.square(kernel * inverses).sum(0))[0])


@dataclass(frozen=True)  # equal between equal layers, so that they share compiled code
class OnUnitKernel:
    """A product of input and kernel, with the kernel normalized first."""

    product: Callable[..., Array]
    centre: bool

    def __call__(self, inputs: Array, kernel: Array, *args: Any, **kwargs: Any) -> Array:
        recipe.checked_centre(self.centre, prod(kernel.shape[:-1]))
        if self._has_few_samples(inputs, kernel):  # so the output is the smaller array to divide
            y = self.product(inputs, kernel, *args, **kwargs)
            for factors in _norm_factors(kernel):
                y *= jax.lax.expand_dims(factors.astype(y.dtype), range(y.ndim - 1))
            return y
        kernel = unit_weights(kernel, outputs_first=False, centre=self.centre)
        return self.product(inputs, kernel, *args, **kwargs)

    def _has_few_samples(self, inputs: Array, kernel: Array) -> bool:
        if self.product is not jax.lax.dot_general or self.centre or kernel.dtype.itemsize < 4:
            return False  # half precision could overflow
        # A lone sample may be one of many under vmap.
        is_known = inputs.ndim > 1 and type(inputs.size) is type(kernel.size) is int
        return is_known and max(4 * inputs.size, _FEWEST_WEIGHTS) <= kernel.size


def orthogonal_groups(init_norm: float, groups: int = 1) -> Callable[..., Array]:
    """An initializer of a kernel with its outputs last, which is orthogonal in each group."""
    initializer = orthogonal(recipe.checked_init_norm(init_norm))

    def kernel_init(key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        group_shape = (*shape[:-1], shape[-1] // groups)
        wide = jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32  # QR has no half
        draw = jax.vmap(lambda key: initializer(key, group_shape, wide), out_axes=-2)
        return draw(jax.random.split(key, groups)).reshape(shape).astype(dtype)

    return kernel_init


def window(conv: Any, kernel_size: int | Sequence[int]) -> tuple[int, ...]:
    """A size for each axis of a convolution over `conv.rank` axes."""
    sizes = (kernel_size,) * conv.rank if isinstance(kernel_size, int) else tuple(kernel_size)
    if len(sizes) != conv.rank:
        raise ValueError(
            f"{type(conv).__name__} takes one kernel size or {conv.rank}, not {kernel_size}."
        )
    return sizes


def check_groups(keyword: str, groups: int, inputs: int, outputs: int) -> None:
    if inputs % groups or outputs % groups:
        raise ValueError(
            f"{keyword}={groups} must divide both the {inputs} inputs and the {outputs} outputs."
        )
