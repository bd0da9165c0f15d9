"""Which layers a chain takes, for an x of some shape. `holds` decides a comparison of sizes."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any

from ogive.graph.program import Shape

_MOST_WIDTH, _MOST_FAN_IN = 1 << 12, 1 << 16  # which bound a plan's length and a sum's error
# Beyond these, a layer's time goes to its products, and a framework's are better tuned.
_MOST_PRODUCTS, _MOST_SAMPLES = 1 << 24, 512


def fits(shape: Shape, width: int, holds: Callable[[Any], bool] = bool) -> bool:
    is_narrow = bool(len(shape)) and 0 < width <= _MOST_WIDTH
    return is_narrow and holds(shape[-1] <= _MOST_FAN_IN) and holds(prod(shape) > 0)


def gains(shape: Shape, width: int, holds: Callable[[Any], bool] = bool) -> bool:
    if not fits(shape, width, holds):
        return False
    return holds(prod(shape) <= max(_MOST_PRODUCTS // width, _MOST_SAMPLES * shape[-1]))
