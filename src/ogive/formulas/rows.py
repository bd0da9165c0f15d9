"""Functions along an axis. Their programs work on the last axis, and a call moves it there."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable
from typing import Any

from numpy.exceptions import AxisError

from ogive import frameworks
from ogive.formulas.formula import Real
from ogive.graph import ops
from ogive.graph.node import Node, select, var
from ogive.graph.program import FULL, Family, Program, program


def row_family(name: str, body: Callable[..., Node], like: int = FULL) -> Family:
    """The programs `body(x, *others)`. The variant is (the number of inputs, `row_depth`)."""

    def build(variant: tuple[int, int]) -> Program:
        count, depth = variant
        return program(count, [body(*map(var, range(count)))], [like], depth)

    return Family(f"rows:{name}", build)


def to_rows(x: Real, axis: int) -> Any:
    """`x` as an array with `axis` last."""
    adapter = frameworks.adapter_for((x,))
    x = adapter.asarray(x)
    return x if checked_axis(axis, x.ndim) == x.ndim - 1 else adapter.moveaxis(x, axis, -1)


def from_rows(y: Any, axis: int) -> Any:
    return y if axis in (-1, y.ndim - 1) else frameworks.adapter_for((y,)).moveaxis(y, -1, axis)


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise AxisError(axis, ndim)
    return axis % ndim


def along(family: Family, x: Real, axis: int, *others: Hashable, where: Real = None) -> Real:
    """Run a row program along `axis`. `where` becomes its last input."""
    rows = to_rows(x, axis)
    values = [rows, *others]
    if where is not None:
        mask = frameworks.adapter_for((where,)).asarray(where)
        mask = (
            to_rows(mask[(None,) * (rows.ndim - mask.ndim)], axis)
            if mask.ndim <= rows.ndim
            else mask
        )
        if mask.ndim > rows.ndim or any(
            m != 1 and m != n for m, n in zip(mask.shape, rows.shape, strict=True)
        ):
            raise ValueError(
                "`where` must broadcast to the shape of x. Give it length 1 where it is shared."
            )
        values.append(mask)
    return from_rows(frameworks.call(family, (len(values), ~axis % rows.ndim), values)[0], axis)


def _unit_norm(w: Node) -> Node:
    square = ops.row_sum(w * w)
    return w * select(square == 0, 0, 1 / ops.sqrt(square))


_UNIT = row_family("unit_norm", _unit_norm)
_CENTRED = row_family(
    "centred_unit_norm", lambda w: _unit_norm(w - ops.row_sum(w) / ops.row_sum(1))
)


def unit_norm(w: Real, axis: int = -1, *, centre: bool = False) -> Real:
    """`w` divided by its norm along `axis`, less its mean first if `centre`. Zeros stay zeros."""
    return along(_CENTRED if centre else _UNIT, w, axis)
