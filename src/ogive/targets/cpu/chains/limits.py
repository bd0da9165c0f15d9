"""Which layers a chain takes, for an x of some shape. `holds` decides a comparison of sizes."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from ogive.graph.program import Shape

# These bound a plan's length, as each block of a product is a stage.
_MOST_WIDTH, _MOST_FAN_IN, _MOST_SAMPLES = 1 << 12, 1 << 16, 1 << 15
_FEW_SAMPLES = 256  # for which a framework's own steps for the unit weights cost much
_FEW_WEIGHTS = 1 << 17  # for which its steps between the products do


def fits(shape: Shape, width: int, holds: Callable[[Any], bool] = bool) -> bool:
    is_narrow = bool(len(shape)) and 0 < width <= _MOST_WIDTH
    return is_narrow and holds(shape[-1] <= _MOST_FAN_IN) and holds(prod(shape) > 0)


def gains(
    shape: Shape, width: int, most_products: int, holds: Callable[[Any], bool] = bool
) -> bool:
    """A large layer with many samples and more multiplications than that is left to a BLAS."""
    if not fits(shape, width, holds):
        return False
    weights = width * shape[-1]
    samples = _MOST_SAMPLES if holds(weights <= _FEW_WEIGHTS) else most_products // weights
    return holds(prod(shape[:-1]) <= max(samples, _FEW_SAMPLES))
