"""A unit layer computes the activation before it again for its backward pass, and keeps no input.

The activation keeps its own input anyway, so that halves what a network holds between the passes.
"""

import weakref
from collections.abc import Callable
from typing import Any

import jax
from jax import Array

from ogive._jax_layers import apply
from ogive.frameworks.jax.scanned import FEWEST_TO_RECOMPUTE
from ogive.layers.spec import Spec

_recipes: dict[int, tuple[Callable[..., Array], tuple[Any, ...]]] = {}  # by the id of a tracer


def remembered(spec: Spec, arrays: dict[str, Array], dtype: Any, *inputs: Any) -> Any:
    """A layer's result, with a note of how it came about."""
    y = apply(spec, arrays, dtype, *inputs)
    is_large = (
        isinstance(y, jax.core.Tracer) and type(y.size) is int and y.size >= FEWEST_TO_RECOMPUTE
    )
    if is_large and spec.keeps_its_input:
        _recipes[id(y)] = (lambda arrays, x: apply(spec, arrays, dtype, x)), (arrays, inputs[0])
        weakref.finalize(y, _recipes.pop, id(y), None)
    return y


def without_keeping(y: Array, layer: Callable[[Array], Array]) -> Array:
    """`layer(y)`. If y is a remembered result, its computation becomes part of a checkpoint."""
    if id(y) not in _recipes:
        return layer(y)
    compute, arguments = _recipes[id(y)]
    no_products = jax.checkpoint_policies.dots_saveable  # in case the layer scales its product
    return jax.checkpoint(lambda *given: layer(compute(*given)), policy=no_products)(*arguments)
