"""Functions that keep the largest entries along an axis. NaN counts as larger than any number."""

from __future__ import annotations

import operator

from ogive import frameworks
from ogive.formulas import Real
from ogive.formulas.axes import Axis, row_axes
from ogive.formulas.scores import OnScores
from ogive.frameworks import labelled, shapes
from ogive.frameworks.views import ONE_MORE_AXIS, View
from ogive.graph import ops
from ogive.graph.node import INF, Node, make, select
from ogive.graph.ops import POSITION
from ogive.graph.program import Shape


class _Maxout(OnScores):
    def __call__(self, x: Real, pieces: int | None = None, axis: Axis = -1) -> Real:
        if pieces is None and frameworks.are_symbols((x,)):
            return self.apply(x, {}, axis)
        given, x = x, frameworks.asarray(x)
        axes = row_axes(axis, x.ndim)
        if pieces is None or (not axes and pieces == 1):
            return labelled.relabelled(given, self._of_axes(x, axes), axes)
        pieces = operator.index(pieces)
        if len(axes) != 1:
            raise ValueError(
                f"maxout splits one axis into runs of {pieces}, but axis={axis} names {len(axes)} "
                "of this array's. Choose one axis, or leave `pieces` out."
            )
        length, depth = x.shape[axes[0]], -1 - axes[0]
        if pieces < 1 or not shapes.holds(length % pieces == 0):
            raise ValueError(
                f"maxout cannot split an axis of length {length} into runs of {pieces}. Choose a "
                "positive number of pieces that divides it."
            )
        views = View((length,), (length // pieces, pieces), depth, depth), ONE_MORE_AXIS
        return labelled.relabelled(given, self.on_views(x, {}, views), axes)

    def _of_axes(self, x: Real, axes: Shape) -> Real:
        if len(axes) == 1 and (x.shape[axes[0]] > 0) is True:  # a view drops the axis for free
            return self.on_views(x, {}, (View(depth=-1 - axes[0]), ONE_MORE_AXIS))
        largest = self.apply(x, {}, axes)
        return largest.squeeze(axes) if axes else largest


@_Maxout
def maxout(x: Node) -> Node:
    """The maximum along `axis`, which is dropped; or of each run of `pieces` neighbours on it.

    On a tie the first gets the gradient.

    Goodfellow et al. 2013, Maxout Networks.
    """
    nan, largest = ops.stop_gradient(ops.row_sum(select(x == x, 0, x))), ops.row_max(x)
    first = ops.row_min(select(x == largest, POSITION, INF))
    return ops.passing_nan(
        nan, largest + ops.derivative_only(ops.row_sum(select(first == POSITION, x, 0)))
    )


class _KSparse(OnScores):
    def __call__(self, x: Real, k: int, axis: Axis = -1) -> Real:
        k = operator.index(k)
        if k < 0:
            raise ValueError(f"k_sparse cannot keep {k} entries. Pass a k of 0 or more.")
        return self.apply(x, {"k": float(k)}, axis)


@_KSparse
def k_sparse(x: Node, k: Node) -> Node:
    """The k largest entries along `axis`, the first on a tie, with 0 in place of the rest.

    Makhzani and Frey 2014, k-Sparse Autoencoders.
    """
    kept = make("top", select(x == x, x, INF), k) > 0
    return ops.passing_nan(x, select(kept, x, 0))
