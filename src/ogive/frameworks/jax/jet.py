"""Taylor mode, for `jax.experimental.jet`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from ogive.graph.node import var
from ogive.graph.program import Program, program
from ogive.graph.walk import substitute


def rule(apply: Callable[..., Any]) -> Callable[..., Any]:
    """The rule of the primitive that `apply` binds."""

    def propagate(values: Sequence[Any], series: Sequence[Any], *, program: Program) -> Any:
        terms, known = [], list(values)
        for order, coefficients in enumerate(zip(*series, strict=True), 1):
            known += [each * math.factorial(order) for each in coefficients]
            derivatives = apply(program.memo[_along_a_path](order), known)
            terms.append([each / math.factorial(order) for each in derivatives])
        return apply(program, values), [list(each) for each in zip(*terms, strict=True)]

    return propagate


def _along_a_path(original: Program, order: int) -> Program:
    """(inputs, their first derivatives in time, and so on up to `order`) → that of the outputs."""
    if not order:
        return original
    before, step = original.memo[_along_a_path](order - 1), original.inputs
    # Each input's tangent is the input one order up, so a program grows by `step` inputs.
    inputs = [var(i) for i in (*range(before.inputs), *range(step, before.inputs + step))]
    outputs = [substitute(each, inputs) for each in before.jvp((True,) * before.inputs).outputs]
    return program(before.inputs + step, outputs, original.shaped_as, original.row_depth)
