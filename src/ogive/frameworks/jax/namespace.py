"""JAX's spelling of the array operations, which XLA then fuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ogive.frameworks.jax import sharded
from ogive.graph.program import Program
from ogive.targets import arrays
from ogive.targets.arrays import Step

_SHORT_LOOP = 64


class Namespace(arrays.Namespace):
    def __init__(self, inputs: Sequence[jax.Array] = (), *, shared: bool = False) -> None:
        """`shared` says that the work on `inputs` may be split among devices."""
        super().__init__(jnp)
        self.inputs, self.shared = inputs, shared

    def while_loop(self, test: Step, step: Step, state: list[Any], limit: int) -> list[Any]:
        def typed(state: list[Any]) -> list[Any]:
            return sharded.varying_alike([*state, *self.inputs])[: len(state)]

        if self.shared and limit <= _SHORT_LOOP:  # devices would have to agree on stopping early
            return jax.lax.fori_loop(0, limit, lambda _, state: typed(step(state)), typed(state))
        return jax.lax.while_loop(
            lambda carry: (carry[0] < limit) & test(carry[1]).any(),
            lambda carry: (carry[0] + 1, typed(step(carry[1]))),
            (0, typed(state)),
        )[1]


def evaluate(program: Program, *values: jax.Array, shared: bool = False) -> list[jax.Array]:
    # The per-channel stage needs float64, whatever the user's settings are.
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return arrays.evaluate(program, values, Namespace(values, shared=shared))
