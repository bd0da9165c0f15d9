"""Layers with stacked parameters as one scan, which compiles as fast at any depth."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import DTypeLike

from ogive.frameworks.jax import compiled
from ogive.graph.chain import INVERSE_NORMS, UNIT, UNIT_BY_COLUMNS, Apart, Chain, apart
from ogive.graph.program import Program
from ogive.memo import recent

FEWEST_TO_RECOMPUTE = 1 << 15  # entries. Below it, a further kernel costs more than it is worth.


def scan(
    h: Array, activations: Any, linears: Any, masks: Array | None, *, keeps: bool = False
) -> list[Array]:
    """The last activation's output, and if it `keeps` them, all their inputs. `h` is that of the
    first. The layers are callable pytrees, with one linear layer between each two activations."""

    def step(h: Array, parts: Any) -> tuple[Array, Array | None]:
        activation, mask, linear = parts
        return linear(masked(activation(h), mask)), h if keeps else None

    # A step is an activation and the product after it, so that it keeps one array and not two.
    is_large = type(h.size) is int and h.size >= FEWEST_TO_RECOMPUTE
    before = jax.tree.map(lambda array: array[:-1], (activations, masks))
    body = jax.checkpoint(step, prevent_cse=False) if is_large else step
    h, inputs = jax.lax.scan(body, h, (*before, linears))
    last, mask = jax.tree.map(lambda array: array[-1], (activations, masks))
    y = masked(last(h), mask)
    return [y] if inputs is None else [y, jnp.concatenate([inputs, h[None]])]


def masked(y: Array, mask: Array | None) -> Array:
    return y if mask is None else y * mask


def with_moments(
    activation: Program, arrays: Sequence[Array], numbers: tuple[float, ...], dtype: DTypeLike
) -> Partial:
    """Stacked activations whose moments are computed now, in one call. In the scan, each layer
    would compute its own on one thread, and again for the backward pass."""
    parts = apart(activation, len(arrays))
    wide = jnp.float64 if jnp.dtype(dtype).itemsize == 8 else jnp.float32

    def layer(arrays: Sequence[Array], values: Sequence[Array], h: Array) -> Array:
        return compiled(parts.main)(jnp.asarray(h, dtype), *arrays, *numbers, *values)[0]

    like = jnp.broadcast_shapes(*(each.shape for each in arrays)), wide
    return Partial(layer, arrays, _per_channel(parts, numbers, like, list(arrays)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _per_channel(parts: Apart, numbers: Any, like: Any, arrays: list[Array]) -> list[Array]:
    return list(compiled(parts.values)(jnp.zeros(*like), *arrays, *numbers))


@_per_channel.defjvp
def _with_tangents(parts: Apart, numbers: Any, like: Any, primals: Any, tangents: Any) -> Any:
    """One integration gives the values and their slopes."""
    results = iter(compiled(parts.with_slopes)(jnp.zeros(*like), *primals[0], *numbers))
    values = [next(results) for _ in parts.values.outputs]
    return values, [sum(next(results) * t.astype(like[1]) for t in tangents[0]) for _ in values]


@recent  # in a program's memo, JAX's own caches would keep it alive
def forward(chain: Chain, is_training: bool) -> Callable[..., list[Array]]:
    """For the inputs of `chain.run`, y and in training what is kept."""

    def layers(x: Array, first: Array, others: Array, *arrays: Array) -> list[Array]:
        assert chain.activation
        arrays, masks = arrays[: chain.arrays], arrays[-1] if chain.has_masks else None
        rows = [each if chain.outputs_first else each.mT for each in (first, others)]
        unit = compiled(UNIT if chain.outputs_first else UNIT_BY_COLUMNS)
        first, others = (unit(each)[0].mT for each in rows)
        activations = with_moments(chain.activation, arrays, chain.numbers, x.dtype)
        linears = Partial(lambda w, h: h @ w, others)
        y, *products = scan(x @ first, activations, linears, masks, keeps=is_training)
        if not is_training:
            return [y]
        values = compiled(chain.stages(is_training).per_channel)(arrays[0], *arrays, *chain.numbers)
        norms = (compiled(INVERSE_NORMS)(each)[0] for each in rows)
        kept = *arrays, *values, *products, *norms
        return [y, jnp.concatenate([each.ravel() for each in kept])]

    return jax.jit(layers)
