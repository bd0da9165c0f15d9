"""Maps from a row of scores to probabilities.

Entries that are masked or −inf get probability 0, and so does every entry of a row that has no
others. Entries of +inf share all of it.
"""

from __future__ import annotations

from typing import NamedTuple

from ogive.formulas import Real, masks
from ogive.formulas.scores import Masked
from ogive.graph import ops
from ogive.graph.node import INF, NAN, Node, select
from ogive.graph.ops import derivative_only, row_max, row_sum, stop_gradient

_MAX_STEPS = 48  # thresholds converge quadratically or in finitely many steps, in under 20
# From here on a shift is exact in all of the support. Nearer 0 it would round small entries away.
_EXACT_SHIFT = 4


class _Scores(NamedTuple):
    x: Node  # with −inf where it is masked
    gap: Node  # x as a constant, shifted
    largest: Node  # of the gaps
    shift: Node


def _scores(x: Node, where: Node, unshifted: float = 0) -> _Scores:
    """The row shifted to put its largest entry at 0, unless that is within `unshifted` of 0."""
    x = masks.applied(where, x)
    largest = row_max(x)
    stays = abs(largest) < unshifted
    shift = select(stays | (largest == -INF), 0, largest)
    gap = stop_gradient(select(x == shift, 0, x - shift))
    return _Scores(x, gap, select(stays, largest, 0), shift)


def _unless_zero(divisor: Node) -> Node:
    """1 for a row with nothing left."""
    return select(divisor == 0, 1, divisor)


def _weights(x: Node, gap: Node) -> Node:
    """e^gap, which moves with x. Kernels take a shorter way where they see an exponent's sign."""
    return ops.exp(-abs(gap) + derivative_only(x))


@Masked
def softmax(x: Node, where: Real = 1.0) -> Node:
    """e^x / Σ e^x along `axis`, over the entries that `where` keeps.

    Bridle 1990, Probabilistic Interpretation of Feedforward Classification Network Outputs.
    """
    x, gap, _, shift = _scores(x, where)
    weight = _weights(x, gap)
    total = row_sum(weight)
    # The derivatives are those of a second form. In it, an entry that outweighs all the rest has
    # the probability 1 / (1 + rest / own), in whose derivatives nothing cancels as 1 − p would.
    has_leader = (total > 0) & (total < 2)
    is_leader = x == select(has_leader, shift, NAN)
    own = select(has_leader, 1, 0) + derivative_only(row_sum(select(is_leader, weight, 0)))
    rest = row_sum(select(is_leader, 0, weight))
    lead, share = 1 / (1 + rest / _unless_zero(own)), 1 / _unless_zero(own + rest)
    value = weight * (1 / _unless_zero(total))
    return stop_gradient(value) + derivative_only(select(is_leader, lead, weight * share))


@Masked
def log_softmax(x: Node, where: Real = 1.0) -> Node:
    """x − ln Σ e^x along `axis`, over the entries that `where` keeps; the others are −inf."""
    x, gap, _, shift = _scores(x, where)
    top, weight = x == shift, _weights(x, gap)
    tops, rest = row_sum(select(top, weight, 0)), row_sum(select(top, 0, weight))
    leads = (tops == 1) & (rest < 1)  # then its derivatives need a form in which nothing cancels
    empty, tops = tops + rest == 0, _unless_zero(tops)
    total, beyond = ops.log1p((tops - 1) + rest), ops.log1p(rest / tops)
    leader = derivative_only(row_sum(select(top, x, 0)))
    at_top = select(leads, 0, x) - select(leads, beyond, total)
    below = select(empty, 0, x) - select(leads, leader + beyond, select(empty, 0, total))
    result = stop_gradient(gap - total) + derivative_only(select(top, at_top, below))
    return select(where, result, -INF)


def _unless_nan(gap: Node, result: Node) -> Node:
    return ops.passing_nan(stop_gradient(row_sum(select(gap == gap, 0, gap))), result)


@Masked
def sparsemax(x: Node, where: Real = 1.0) -> Node:
    """max(0, x − τ), with τ such that the entries that `where` keeps sum to 1 along `axis`.

    Martins and Astudillo 2016, From Softmax to Sparsemax.
    """
    x, gap, largest, _ = _scores(x, where, _EXACT_SHIFT)

    def rest(excess: Node, support: Node) -> Node:
        """What the threshold must still rise by, if the support stays."""
        return (row_sum(select(support, excess, 0)) - 1) / _unless_zero(row_sum(support))

    def michelot(threshold: Node, count: Node, _: Node) -> list[Node]:
        support = gap > threshold
        return [threshold + rest(gap - threshold, support), row_sum(support), count]

    threshold, _, _ = ops.loop(
        "threshold", [largest - 1, 1e30, INF], lambda _, new, old: new < old, michelot, _MAX_STEPS
    )
    excess, support = (gap - threshold) + derivative_only(x), (gap > threshold) | (gap == largest)
    result = excess - rest(excess, support)
    return _unless_nan(gap, select(support & (result > 0), result, 0))


@Masked
def entmax15(x: Node, where: Real = 1.0) -> Node:
    """max(0, x/2 − τ)², with τ such that the entries that `where` keeps sum to 1 along `axis`.

    Peters et al. 2019, Sparse Sequence-to-Sequence Models.
    """
    x, gap, largest, _ = _scores(x, where, _EXACT_SHIFT)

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
    excess = select(support, (gap + derivative_only(x)) / 2 - threshold, 0)
    first, surplus = _unless_zero(row_sum(excess)), row_sum(excess * excess) - 1
    rest = surplus / (first + ops.sqrt(first * first - row_sum(support) * surplus))
    return _unless_nan(gap, select(support, (excess - rest) ** 2, 0))
