"""Functions along an axis. Their programs work on the last axis, and a call moves it there."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from numpy.exceptions import AxisError

from ogive import frameworks
from ogive.formulas.formula import Real
from ogive.frameworks.views import View
from ogive.graph import ops
from ogive.graph.node import Node, select, var
from ogive.graph.program import FULL, Family, Program, program


def row_family(name: str, body: Callable[..., Node], like: int = FULL) -> Family:
    """The programs `body(x, *others)`. The variant is (the number of inputs, `row_depth`)."""

    def build(variant: tuple[int, int]) -> Program:
        count, depth = variant
        return program(count, [body(*map(var, range(count)))], [like], depth)

    return Family(f"rows:{name}", build)


def axes_behind(axis: int, ndim: int) -> int:
    """How many axes follow `axis`, which must exist."""
    if not -ndim <= operator.index(axis) < ndim:
        raise AxisError(axis, ndim)
    return ndim - 1 - axis % ndim


def along(family: Family, x: Real, axis: int, *numbers: float, where: Real = None) -> Real:
    """Run a row program along `axis`. `where` becomes its last input."""
    x = frameworks.asarray(x)
    depth = axes_behind(axis, x.ndim)
    values = (x, *numbers) if where is None else (x, *numbers, _mask(where, x))
    if not depth:
        return frameworks.call(family, (len(values), 0), values)[0]
    views = (View(depth=depth),) * (len(values) + 1)
    return frameworks.call_on_views(family, (len(values), depth), values, views)[0]


def _mask(where: Real, x: Any) -> Any:
    """`where` with as many axes as x."""
    mask = frameworks.asarray(where)
    if mask.ndim < x.ndim:
        mask = mask[(None,) * (x.ndim - mask.ndim)]
    if mask.ndim > x.ndim or any(
        m != 1 and m != n for m, n in zip(mask.shape, x.shape, strict=True)
    ):
        raise ValueError(
            "`where` must broadcast to the shape of x. Give it length 1 where it is shared."
        )
    return mask


def _unit_norm(w: Node) -> Node:
    square = ops.row_sum(w * w)
    return w * select(square == 0, 0, 1 / ops.sqrt(square))


_UNIT = row_family("unit_norm", _unit_norm)
_CENTRED = row_family(
    "centred_unit_norm", lambda w: _unit_norm(w - ops.row_sum(w) / ops.row_sum(1))
)


def unit_weights(w: Real, *, outputs_first: bool, centre: bool) -> Real:
    """Each output's weights divided by their norm, less their mean first if `centre`.

    The outputs are on the first or the last axis. Zeros stay zeros.
    """
    family, depth = _CENTRED if centre else _UNIT, 0 if outputs_first else 1
    if w.ndim == 2 and outputs_first:
        return frameworks.call(family, (1, 0), (w,))[0]
    inputs = tuple(w.shape[1:] if outputs_first else w.shape[:-1])
    view = View(inputs, (math.prod(inputs),), depth, depth)
    return frameworks.call_on_views(family, (1, depth), (w,), (view, view))[0]
