"""Maps from a row of scores to probabilities.

Entries that are masked or −inf get probability 0, and so does every entry of a row that has no
others. Entries of +inf share all of it.
"""

from __future__ import annotations

from ogive.formulas import Real
from ogive.formulas.rows import along, row_family
from ogive.graph import ops
from ogive.graph.node import INF, Node, select
from ogive.graph.ops import row_max, row_sum, stop_gradient, vanish

_MAX_STEPS = 48  # thresholds converge quadratically or in finitely many steps, in under 20
# From here on a shift is exact in all of the support. Nearer 0 it would round small entries away.
_EXACT_SHIFT = 4


def _scores(x: Node, mask: Node | None, unshifted: float = 0) -> tuple[Node, Node, Node]:
    """The masked row; the same as a constant, shifted to put its largest entry at 0; that entry.

    A row whose largest entry is smaller in size than `unshifted` stays where it is.
    """
    x = x if mask is None else select(mask, x, -INF)
    largest = row_max(x)
    stays = abs(largest) < unshifted
    shift = select(stays | (largest == -INF), 0, largest)
    return x, stop_gradient(select(x == shift, 0, x - shift)), select(stays, largest, 0)


def _logits(x: Node, mask: Node | None) -> tuple[Node, Node]:
    """The row less its largest entry, and where that is."""
    x, gap, _ = _scores(x, mask)
    top = gap == 0
    # A lone winner is the reference point of derivatives too, or 1 − p would cancel in them.
    winner = top & (row_sum(top) == 1)
    return gap + vanish(select(winner, 0, x - row_sum(select(winner, x, 0)))), top


def _unless_zero(divisor: Node) -> Node:
    """1 for a row with nothing left. Its NaN would reach the gradient from an unused branch."""
    return select(divisor == 0, 1, divisor)


def _softmax(x: Node, mask: Node | None = None) -> Node:
    weight = ops.exp(_logits(x, mask)[0])
    return weight * (1 / _unless_zero(row_sum(weight)))


def _log_softmax(x: Node, mask: Node | None = None) -> Node:
    logits, top = _logits(x, mask)
    weight, tops = ops.exp(logits), row_sum(top)
    excess = row_sum(select(top, weight - 1, weight)) + (_unless_zero(tops) - 1)  # the total less 1
    result = select((tops == 0) & (excess == 0), -INF, logits - ops.log1p(excess))
    return result if mask is None else select(mask, result, -INF)


def _unless_nan(gap: Node, result: Node) -> Node:
    return ops.strict(stop_gradient(row_sum(select(gap == gap, 0, gap))), result)


def _sparsemax(x: Node, mask: Node | None = None) -> Node:
    x, gap, largest = _scores(x, mask, _EXACT_SHIFT)

    def rest(excess: Node, support: Node) -> Node:
        """What the threshold must still rise by, if the support stays."""
        return (row_sum(select(support, excess, 0)) - 1) / _unless_zero(row_sum(support))

    def michelot(threshold: Node, count: Node, _: Node) -> list[Node]:
        support = gap > threshold
        return [threshold + rest(gap - threshold, support), row_sum(support), count]

    threshold, _, _ = ops.loop(
        "threshold", [largest - 1, 1e30, INF], lambda _, new, old: new < old, michelot, _MAX_STEPS
    )
    excess, support = (gap - threshold) + vanish(x), (gap > threshold) | (gap == largest)
    result = excess - rest(excess, support)
    return _unless_nan(gap, select(support & (result > 0), result, 0))


def _entmax15(x: Node, mask: Node | None = None) -> Node:
    x, gap, largest = _scores(x, mask, _EXACT_SHIFT)

    def newton(new: Node, old: Node) -> list[Node]:
        """Newton's method on the norm of the excess, which is convex, so it never overshoots."""
        excess = ops.maximum(gap / 2 - new, 0)
        square = row_sum(excess * excess)
        return [new + (square - ops.sqrt(square)) / row_sum(excess), new]

    _, threshold = ops.loop(
        "threshold", [largest / 2 - 1, -INF], lambda new, old: new - old > 1e-15, newton, _MAX_STEPS
    )
    # On a known support, what is left of the threshold solves a quadratic.
    support = gap / 2 > threshold
    excess = select(support, (gap + vanish(x)) / 2 - threshold, 0)
    first, surplus = _unless_zero(row_sum(excess)), row_sum(excess * excess) - 1
    rest = surplus / (first + ops.sqrt(first * first - row_sum(support) * surplus))
    return _unless_nan(gap, select(support, (excess - rest) ** 2, 0))


_SOFTMAX, _LOG_SOFTMAX = row_family("softmax", _softmax), row_family("log_softmax", _log_softmax)
_SPARSEMAX, _ENTMAX15 = row_family("sparsemax", _sparsemax), row_family("entmax15", _entmax15)


def softmax(x: Real, axis: int = -1, where: Real = None) -> Real:
    """e^x / Σ e^x along `axis`, over the entries that `where` keeps.

    Bridle 1990, Probabilistic Interpretation of Feedforward Classification Network Outputs.
    """
    return along(_SOFTMAX, x, axis, where=where)


def log_softmax(x: Real, axis: int = -1, where: Real = None) -> Real:
    """x − ln Σ e^x along `axis`, over the entries that `where` keeps; the others are −inf."""
    return along(_LOG_SOFTMAX, x, axis, where=where)


def sparsemax(x: Real, axis: int = -1, where: Real = None) -> Real:
    """max(0, x − τ), with τ such that the entries that `where` keeps sum to 1 along `axis`.

    Martins and Astudillo 2016, From Softmax to Sparsemax.
    """
    return along(_SPARSEMAX, x, axis, where=where)


def entmax15(x: Real, axis: int = -1, where: Real = None) -> Real:
    """max(0, x/2 − τ)², with τ such that the entries that `where` keeps sum to 1 along `axis`.

    Peters et al. 2019, Sparse Sequence-to-Sequence Models.
    """
    return along(_ENTMAX15, x, axis, where=where)
