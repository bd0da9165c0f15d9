"""JAX's spelling of the array operations, which XLA then fuses."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ogive.graph.program import Program
from ogive.targets import arrays
from ogive.targets.evaluator import LoopBody


class Namespace(arrays.Namespace):
    def __init__(self) -> None:
        super().__init__(jnp)

    def while_loop(self, loop: LoopBody, state: list[Any]) -> Sequence[Any]:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < loop.limit) & loop.test(carry[1]).any(),
            lambda carry: (carry[0] + 1, loop.step(carry[1])),
            (0, state),
        )[1]


def evaluate(program: Program, *values: jax.Array) -> list[jax.Array]:
    # The per-channel stage needs float64, whatever the user's settings are.
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        return arrays.evaluate(program, values, Namespace())
