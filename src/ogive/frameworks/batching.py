"""The vmap rule that torch and JAX share: a batch is one more axis to broadcast over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ogive.graph.program import Program


def batched(
    apply: Callable[[Program, Sequence[Any]], Sequence[Any]],
    xp: Any,
    program: Program,
    values: Sequence[Any],
    axes: Sequence[int | None],
    size: int,
) -> list[Any]:
    """The outputs of `program`, each with the batch on axis 0.

    `xp` has the library's `moveaxis` and `broadcast_to`.
    """
    ranks = [
        getattr(v, "ndim", 0) - (axis is not None) for v, axis in zip(values, axes, strict=True)
    ]
    aligned, shapes = list(values), {}
    for i, (value, axis) in enumerate(zip(values, axes, strict=True)):
        if axis is not None:
            value = xp.moveaxis(value, axis, 0)
        elif i in program.shaped_as:  # each member of the batch needs a sum of its own
            value = xp.broadcast_to(value[None], (size, *value.shape))
        else:
            continue
        shapes[i] = value.shape
        missing = max(ranks) - ranks[i]
        aligned[i] = value[(slice(None), *[None] * missing)] if missing else value
    outputs = zip(apply(program, aligned), program.shaped_as, strict=True)
    return [out if shaped_as < 0 else out.reshape(shapes[shaped_as]) for out, shaped_as in outputs]
