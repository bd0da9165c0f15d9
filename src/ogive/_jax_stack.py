"""An MLP's hidden layers in JAX: as one chain where nothing could tell the difference, or as a scan
over the framework's own layers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import sqrt
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from ogive.frameworks.jax import chain, scanned
from ogive.graph.chain import Chain
from ogive.graph.program import Program
from ogive.layers.spec import Spec


class OpenedActivation(NamedTuple):
    """All there is to a normalized layer, or to several with stacked arrays."""

    spec: Spec
    arrays: dict[str, Array]
    dtype: DTypeLike | None


class OpenedLinear(NamedTuple):
    """The same for a unit layer that has no bias and is not centred."""

    weights: Array
    outputs_first: bool
    dtype: DTypeLike | None


@dataclass(frozen=True)
class Dropout:
    """The framework's own layer, at this rate."""

    layer: Callable[[Array], Array]
    rate: float

    def masks(self, depth: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """The layer keeps the mean, which is 0 anyway, and would add variance."""
        masks = self.layer(jnp.full((depth, *shape), sqrt(1 - self.rate), dtype))
        return jax.lax.stop_gradient(masks)


def run_stack(
    first: Any,
    rest: Any,
    x: Array,
    dropout: Dropout | None,
    opened: Callable[[Any], Any],
    prepare: Callable[[Any], Any] = lambda linears: linears,
) -> Array:
    """Each layer has a `linear` and an `activation`, which are `opened` unless that gives None.
    `rest` is None, or has its arrays stacked. `prepare` may speed up the stacked linear layers."""
    if rest is None:
        h = first.linear(x)
        mask = dropout.masks(1, h.shape, h.dtype)[0] if dropout else None
        return scanned.masked(first.activation(h), mask)
    layers = stacked(first.activation, rest.activation)
    found = opened(layers)
    if (y := run_chain(x, dropout, opened(first.linear), opened(rest.linear), found)) is not None:
        return y
    h, depth = first.linear(x), 1 + len(jax.tree.leaves(rest)[0])
    masks = dropout.masks(depth, h.shape, h.dtype) if dropout else None
    if found and (parts := _as_program(found, h.shape)):
        layers = scanned.with_moments(*parts, found.dtype or h.dtype)
    return scanned.scan(h, layers, prepare(rest.linear), masks)[0]


def stacked(first: Any, rest: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), first, rest)


def run_chain(
    x: Any,
    dropout: Dropout | None,
    first: OpenedLinear | None,
    rest: OpenedLinear | None,
    layers: OpenedActivation | None,
) -> Array | None:
    """None if the layers are unusual, or if x does not fit them."""
    if not (first and rest and layers and isinstance(x, Array | np.ndarray) and x.ndim):
        return None
    depth, width = len(rest.weights) + 1, rest.weights.shape[-1]
    if not (parts := _as_program(layers, (*x.shape[:-1], width))):
        return None
    activation, arrays, numbers = parts
    inputs = list(map(jnp.asarray, (x, first.weights, rest.weights, *arrays)))
    # Equinox, which has the outputs first, takes one sample.
    weights = (width, *x.shape) if first.outputs_first else (x.shape[-1], width)
    shapes = [x.shape, weights, (depth - 1, width, width), *[(depth, width)] * len(arrays)]
    dtypes = [n for n in (first.dtype, rest.dtype, layers.dtype) if n is not None]
    dtypes += [each.dtype for each in inputs]
    if [each.shape for each in inputs] != shapes or any(n != inputs[0].dtype for n in dtypes):
        return None
    masks = [dropout.masks(depth, (*x.shape[:-1], width), inputs[0].dtype)] if dropout else []
    described = Chain(activation, numbers, bool(masks), first.outputs_first)
    return chain.run(described, *inputs, *masks)


def _as_program(
    layers: OpenedActivation, shape: tuple[int, ...]
) -> tuple[Program, Sequence[Array], tuple[float, ...]] | None:
    """A program, and the arrays and numbers that follow x among its inputs."""
    spec = layers.spec
    fits = spec.axis in (-1, len(shape) - 1) and spec.features == shape[-1]
    if not (fits and spec.learned and spec.in_family) or spec.fixed_per_channel:
        return None
    family, signature, numbers = spec.in_family
    return family.program(signature), [layers.arrays[name] for name, _ in spec.learned], numbers
