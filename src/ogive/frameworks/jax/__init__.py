"""JAX arrays, through one primitive that every transformation knows."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ogive.frameworks.adapter import Adapter
from ogive.frameworks.errors import mixed_libraries, unsupported_dtype
from ogive.frameworks.jax import primitive
from ogive.graph.program import Program, ProgramFamily
from ogive.memo import recent
from ogive.targets.geometry import FLOAT_SIZES


def _convert(value: Any) -> Any:
    if isinstance(value, numbers.Real):
        return float(value)
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        return jnp.asarray(value)
    if isinstance(value, complex | str | None):
        raise unsupported_dtype(type(value).__name__)
    raise mixed_libraries(value, "JAX")


@recent  # in the program's memo, JAX's own caches would keep it alive
def compiled(program: Program) -> Any:
    """The program as a function of arrays and numbers."""

    def ogive(*given: jax.Array | float) -> Sequence[jax.Array]:
        values = list(map(jnp.asarray, given))  # jit does so too, unless it is disabled
        for value in values:
            if jnp.issubdtype(value.dtype, jnp.inexact) and value.dtype.name not in FLOAT_SIZES:
                raise unsupported_dtype(value.dtype)
        floats = [v if v.dtype.name in FLOAT_SIZES else v.astype(float) for v in values]
        if not values[0].weak_type or values[0].ndim:
            return primitive.apply(program, floats)
        # A number takes the arrays' dtype, but half precision only in the results: it may not fit.
        dtype = next((v for v in floats if not v.weak_type), floats[0]).dtype
        floats[0] = floats[0].astype(dtype if dtype.itemsize >= 4 else jnp.float32)
        return [result.astype(dtype) for result in primitive.apply(program, floats)]

    return jax.jit(ogive)


class JaxAdapter(Adapter):
    def asarray(self, value: Any) -> Any:
        return jnp.asarray(value)

    def moveaxis(self, array: Any, source: Any, destination: Any) -> Any:
        return jnp.moveaxis(array, source, destination)

    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]
    ) -> Sequence[jax.Array]:
        ready = [v if type(v) is float or isinstance(v, jax.Array) else _convert(v) for v in values]
        return compiled(family.program(signature))(*ready)

    def promote(self, x: jax.Array, other: jax.Array) -> jax.Array:
        dtype = jnp.result_type(x, other)
        if dtype.itemsize < 4 and not jnp.issubdtype(x.dtype, jnp.floating):
            return x  # half precision may not hold it, and `call` gives it the default float
        return x.astype(dtype)

    def is_concrete(self, value: jax.Array) -> bool:
        return not isinstance(value, jax.core.Tracer) and all(
            d.platform == "cpu" for d in value.devices()
        )


ADAPTER = JaxAdapter()
