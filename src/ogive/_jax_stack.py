"""An MLP's hidden layers as one scan, for Flax NNX and Equinox."""

import functools
from collections.abc import Callable, Sequence
from math import sqrt
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from ogive.frameworks.jax import compiled
from ogive.graph.chain import Apart, apart
from ogive.layers.spec import Spec

FEWEST_TO_RECOMPUTE = 1 << 15  # entries. Below it, a further kernel costs more than it is worth.

# A normalized layer's spec, arrays and dtype; or None if it may do more than those say.
Opened = tuple[Spec, dict[str, Array], DTypeLike | None] | None


def run_stack(
    first: Any,
    rest: Any,
    x: Array,
    dropout: Any,
    rate: float,
    opened: Callable[[Any], Opened],
    prepare: Callable[[Any], Any] = lambda linears: linears,
) -> Array:
    """Each layer has a `linear` and an `activation`. `rest` is None, or has its arrays stacked.
    `dropout` is the framework's own, at this rate, and `prepare` may speed up the stacked linear
    layers."""
    h = first.linear(x)
    depth = 1 + (0 if rest is None else len(jax.tree.leaves(rest)[0]))
    ones = (depth, *h.shape), sqrt(1 - rate), h.dtype  # the framework's dropout adds variance
    masks = None if dropout is None else dropout(jnp.full(*ones))

    def activated(layer: Any, h: Array, mask: Array | None) -> Array:
        return layer(h) if mask is None else layer(h) * mask

    def step(h: Array, parts: Any) -> tuple[Array, None]:
        activation, mask, linear = parts
        return linear(activated(activation, h, mask)), None

    if rest is None:
        return activated(first.activation, h, jax.tree.map(lambda m: m[0], masks))
    layers = jax.tree.map(
        lambda a, b: jnp.concatenate([a[None], b]), first.activation, rest.activation
    )
    layers = _with_moments(opened(layers), h) or layers
    # A step is an activation and the product after it, so that it keeps one array and not two.
    is_large = type(h.size) is int and h.size >= FEWEST_TO_RECOMPUTE
    before = jax.tree.map(lambda array: array[:-1], (layers, masks))
    body = jax.checkpoint(step, prevent_cse=False) if is_large else step
    h, _ = jax.lax.scan(body, h, (*before, prepare(rest.linear)))
    last, mask = jax.tree.map(lambda array: array[-1], (layers, masks))
    return activated(last, h, mask)


def _with_moments(layers: Opened, h: Array) -> Partial | None:
    """Stacked layers whose moments are computed now, in one call. In the scan, each layer would
    compute its own on one thread, and again for the backward pass."""
    if layers is None:
        return None
    spec, named, dtype = layers
    fits = spec.axis == -1 and spec.features == h.shape[-1] and not spec.fixed_per_channel
    if not (fits and spec.learned and spec.in_family):
        return None
    family, signature, numbers = spec.in_family
    arrays = [named[name] for name, _ in spec.learned]
    parts = apart(family.program(signature), len(arrays))
    wide = jnp.float64 if jnp.dtype(dtype or h.dtype).itemsize == 8 else jnp.float32

    def layer(arrays: Sequence[Array], values: Sequence[Array], h: Array) -> Array:
        return compiled(parts.main)(jnp.asarray(h, dtype), *arrays, *numbers, *values)[0]

    like = (len(arrays[0]), h.shape[-1]), wide
    return Partial(layer, arrays, _per_channel(parts, numbers, like, arrays))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _per_channel(parts: Apart, numbers: Any, like: Any, arrays: list[Array]) -> list[Array]:
    return list(compiled(parts.values)(jnp.zeros(*like), *arrays, *numbers))


@_per_channel.defjvp
def _with_tangents(parts: Apart, numbers: Any, like: Any, primals: Any, tangents: Any) -> Any:
    """One integration gives the values and their slopes."""
    results = iter(compiled(parts.with_slopes)(jnp.zeros(*like), *primals[0], *numbers))
    values = [next(results) for _ in parts.values.outputs]
    return values, [sum(next(results) * t.astype(like[1]) for t in tangents[0]) for _ in values]
