"""The `where` of a function along an axis: true or 1 keeps an entry, and false or 0 drops it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ogive import frameworks
from ogive.formulas.formula import Real
from ogive.frameworks import shapes
from ogive.graph.node import INF, NAN, Node, select

_CURE = (
    "`where` takes booleans, which are true for the entries to keep. For a mask that is meant to "
    "be added, of 0 and −inf, pass `where=mask == 0` or add it to x. For one of 1 and 0, pass "
    "`where=mask != 0`."
)


class MaskError(TypeError, ValueError):
    """A mask may be of the other convention, in which 0 keeps an entry."""


def checked(where: Real, x: Any) -> Any:
    """`where` as an array that broadcasts to x, and cannot be a mask that is meant to be added."""
    mask = frameworks.asarray(where)
    sizes = zip(mask.shape[::-1], x.shape[::-1], strict=False)
    if mask.ndim > x.ndim or not all(shapes.holds((m == 1) | (m == n)) for m, n in sizes):
        raise ValueError(
            "`where` must broadcast to the shape of x. Give it length 1 where it is shared."
        )
    dtype = shapes.dtype_text(mask)
    if "bool" in dtype:
        return mask
    is_concrete = frameworks.adapter_for((mask,)).is_concrete(mask)
    # Under jax.jit, even operations on a concrete array are traced, but NumPy's are not.
    values = np.asarray(mask) if is_concrete and hasattr(mask, "__array_namespace__") else mask
    if "int" in dtype:
        if is_concrete and (values < 0).any():
            raise MaskError(f"the mask has negative entries. {_CURE}")
    # Floats that are all 0 keep everything in one convention, and nothing in the other.
    elif not (is_concrete and ((values == 0) | (values == 1)).all() and (values == 1).any()):
        raise MaskError(f"the mask holds floats, so 0 could mean to keep or to drop. {_CURE}")
    return mask


def applied(mask: Node, x: Node) -> Node:
    """x with −inf where it is masked, and NaN for a negative integer that `checked` cannot see."""
    return select(mask > 0, x, select(mask == 0, -INF, NAN))
