"""Functions that keep the largest entries along an axis. NaN counts as larger than any number."""

from __future__ import annotations

import operator

from ogive import frameworks
from ogive.formulas import Real
from ogive.formulas.rows import along, axes_behind, row_family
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


_MAXOUT, _K_SPARSE = row_family("maxout", _maximum, ROW), row_family("k_sparse", _k_sparse)


def maxout(x: Real, pieces: int | None = None, axis: int = -1) -> Real:
    """The maximum along `axis`, which is dropped; or of each run of `pieces` neighbours on it.

    On a tie the first gets the gradient.

    Goodfellow et al. 2013, Maxout Networks.
    """
    x = frameworks.asarray(x)
    depth = axes_behind(axis, x.ndim)
    length = x.shape[axis]
    if pieces is None:
        if length == 0:
            raise ValueError("maxout needs at least one entry along its axis, which is empty.")
        view = View(depth=depth)
    elif operator.index(pieces) < 1 or length % pieces:
        raise ValueError(
            f"maxout cannot split an axis of length {length} into runs of {pieces}. Choose a "
            "positive number of pieces that divides it."
        )
    else:
        view = View((length,), (length // pieces, pieces), depth, depth)
    return frameworks.call_on_views(_MAXOUT, (1, depth), (x,), (view, ONE_MORE_AXIS))[0]


def k_sparse(x: Real, k: int, axis: int = -1) -> Real:
    """The k largest entries along `axis`, the first on a tie, with 0 in place of the rest.

    Makhzani and Frey 2014, k-Sparse Autoencoders.
    """
    if operator.index(k) < 0:
        raise ValueError(f"k_sparse cannot keep {k} entries. Pass a k of 0 or more.")
    return along(_K_SPARSE, x, axis, float(k))
