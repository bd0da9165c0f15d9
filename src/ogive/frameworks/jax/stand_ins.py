"""Primitives that stand in for a JAX function, and have all their rules from it until they are
given better ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ogive.memo import recent

Function = Callable[..., Sequence[Array]]


def stand_in(name: str, function: Function, types: Callable[..., Sequence[Any]]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(partial(run_compiled, primitive))
    primitive.def_abstract_eval(types)
    ad.primitive_jvps[primitive] = partial(_jvp, function)
    batching.primitive_batchers[primitive] = partial(vmapped, function)
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    return primitive


def run_compiled(primitive: Primitive, *values: Array, **options: Any) -> Sequence[Array]:
    with jax.disable_jit(False):
        return _compiled(primitive, **options)(*values)


@recent  # in a program's memo, JAX's own caches would keep it alive
def _compiled(primitive: Primitive, **options: Any) -> Function:
    return jax.jit(partial(primitive.bind, **options))


def _jvp(function: Function, values: Any, tangents: Any, **options: Any) -> Any:
    moving, given = without_zeros(tangents)
    along = in_some(partial(function, **options), values, moving)
    return jax.jvp(along, [*compress(values, moving)], given)


def vmapped(function: Function, values: Any, axes: Any, **options: Any) -> Any:
    results = jax.vmap(partial(function, **options), tuple(axes))(*values)
    return results, [0] * len(results)


def without_zeros(tangents: Sequence[Any]) -> tuple[tuple[bool, ...], list[Array]]:
    """Which of them are not known to be zero, and those."""
    moving = tuple(type(tangent) is not ad.Zero for tangent in tangents)
    return moving, list(compress(tangents, moving))


def in_some(function: Function, values: Sequence[Array], chosen: Sequence[bool]) -> Function:
    """A function of the chosen arguments, with these values for the others."""

    def of_chosen(*given: Array) -> Sequence[Array]:
        rest = iter(given)
        return function(*(next(rest) if c else v for c, v in zip(chosen, values, strict=True)))

    return of_chosen
