"""Functions that keep the largest entries along an axis. NaN counts as larger than any number."""

from __future__ import annotations

import operator

from ogive import frameworks
from ogive.formulas import Real
from ogive.formulas.rows import Axis, RowFunction, row_axes
from ogive.frameworks import labelled, shapes
from ogive.frameworks.views import ONE_MORE_AXIS, View
from ogive.graph import ops
from ogive.graph.node import INF, Node, make, select
from ogive.graph.ops import POSITION
from ogive.graph.program import ROW


def _maximum(x: Node) -> Node:
    nan = ops.stop_gradient(ops.row_sum(select(x == x, 0, x)))
    largest = ops.row_max(x)
    first = ops.row_min(select(x == largest, POSITION, INF))
    return ops.strict(
        nan, select(POSITION == 0, largest, 0) + ops.vanish(select(first == POSITION, x, 0))
    )


def _k_sparse(x: Node, k: Node) -> Node:
    kept = make("top", select(x == x, x, INF), k) > 0
    return ops.strict(x, select(kept, x, 0))


_MAXOUT = RowFunction("maxout", _maximum, (ROW,), needs_entries=True)
_K_SPARSE = RowFunction("k_sparse", _k_sparse)


def maxout(x: Real, pieces: int | None = None, axis: Axis = -1) -> Real:
    """The maximum along `axis`, which is dropped; or of each run of `pieces` neighbours on it.

    On a tie the first gets the gradient.

    Goodfellow et al. 2013, Maxout Networks.
    """
    given, x = x, frameworks.asarray(x)
    axes = () if pieces is None and given is x else row_axes(axis, x.ndim)
    if pieces is None or (not axes and pieces == 1):
        return labelled.like(given, _MAXOUT.run((x,), axis)[0], axes)
    pieces = operator.index(pieces)
    if len(axes) != 1:
        raise ValueError(
            f"maxout splits one axis into runs of {pieces}, but axis={axis} names {len(axes)} of "
            "this array's. Choose one axis, or leave `pieces` out."
        )
    length, depth = x.shape[axes[0]], -1 - axes[0]
    if pieces < 1 or not shapes.holds(length % pieces == 0):
        raise ValueError(
            f"maxout cannot split an axis of length {length} into runs of {pieces}. Choose a "
            "positive number of pieces that divides it."
        )
    views = View((length,), (length // pieces, pieces), depth, depth), ONE_MORE_AXIS
    (largest,) = frameworks.call_on_views(_MAXOUT.family, (1, depth), (x,), views)
    return labelled.like(given, largest, axes)


def k_sparse(x: Real, k: int, axis: Axis = -1) -> Real:
    """The k largest entries along `axis`, the first on a tie, with 0 in place of the rest.

    Makhzani and Frey 2014, k-Sparse Autoencoders.
    """
    k = operator.index(k)
    if k < 0:
        raise ValueError(f"k_sparse cannot keep {k} entries. Pass a k of 0 or more.")
    return labelled.like(x, _K_SPARSE.run((frameworks.asarray(x), float(k)), axis)[0])
