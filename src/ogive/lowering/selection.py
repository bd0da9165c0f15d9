"""The k largest entries of a row, found by counting passes, which vectorize, unlike sorting."""

from __future__ import annotations

from ogive.graph import ops
from ogive.graph.node import INF, Node, Operand, select

# Every pass drops an entry or more. Even a row that spans all exponents needs far fewer.
_MAX_PASSES = 2**24


def top(x: Node, k: Node) -> Node:
    """1 at the `k` largest entries, the lowest positions on a tie, else 0. x has no NaN."""
    length, k = ops.row_max(ops.POSITION) + 1, ops.row_max(k)  # one value for the whole row
    cut, above, count = _threshold("by value", x, k, ops.row_min(x), ops.row_max(x), length)
    # Among the entries that tie with the threshold, the earliest fill the places that are left.
    earliness = select(x == cut, -ops.POSITION, -INF)
    last, _, _ = _threshold("by position", earliness, k - above, -length, 0, count - above)
    return select((k > 0) & ((x > cut) | (earliness >= last)), 1, 0)


def _threshold(name: str, x: Node, k: Node, low: Node, high: Operand, count: Node) -> list[Node]:
    """(t, a, n), where n entries are t or more, and either n ≤ k or just a < k are above t.

    At the start, `count` entries are between `low` and `high`, and none is above.
    """

    def unsettled(low: Node, above: Node, count: Node, high: Node) -> Node:
        return (count > k) & (low < high) & (k > 0)

    def narrow(low: Node, above: Node, count: Node, high: Node) -> list[Node]:
        middle = ops.maximum(low, -1e38) / 2 + high / 2
        upper = x >= select((middle > low) & (middle < high), middle, high)
        found = ops.row_sum(upper)
        enough = found >= k
        # The bounds move to actual entries, so gaps between them cost no passes.
        return [
            select(enough, ops.row_min(select(upper, x, INF)), low),
            select(enough, above, found),
            select(enough, found, count),
            select(enough, high, ops.row_max(select(upper, -INF, x))),
        ]

    return ops.loop(name, [low, 0, count, high], unsettled, narrow, _MAX_PASSES)[:3]
