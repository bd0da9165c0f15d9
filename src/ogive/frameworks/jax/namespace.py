"""JAX's spelling of the array operations, which XLA then fuses."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ogive.graph.program import Program
from ogive.targets import arrays
from ogive.targets.arrays import Step

_SHORT_LOOP = 64


class Namespace(arrays.Namespace):
    def __init__(self, *, shared: bool = False) -> None:
        """`shared` says that the work may be split among devices."""
        super().__init__(jnp)
        self.shared = shared

    def while_loop(self, test: Step, step: Step, state: list[Any], limit: int) -> list[Any]:
        if self.shared and limit <= _SHORT_LOOP:  # devices would have to agree on stopping early
            return jax.lax.fori_loop(0, limit, lambda _, state: step(state), state)
        return jax.lax.while_loop(
            lambda carry: (carry[0] < limit) & test(carry[1]).any(),
            lambda carry: (carry[0] + 1, step(carry[1])),
            (0, state),
        )[1]


def evaluate(program: Program, *values: jax.Array, shared: bool = False) -> list[jax.Array]:
    # The per-channel stage needs float64, whatever the user's settings are.
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return arrays.evaluate(program, values, Namespace(shared=shared))
