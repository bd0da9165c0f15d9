"""Statistics of a row, and the programs of graphs that use them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ogive.graph import ops
from ogive.graph.node import CONDITIONS, INF, REDUCTIONS, Node, Operand, make, number, select
from ogive.graph.walk import frontier, ordered

_ALONG_ROWS = REDUCTIONS | {"position", "top", "item"}


def mean(x: Operand) -> Node:
    return ops.row_sum(x) / ops.row_sum(1)


def as_total(statistic: Node) -> Node:
    """What adds up to `statistic` along a row, as an output for each row must."""
    return select(ops.POSITION == 0, statistic, 0)


def is_extreme(square: Node) -> Node:
    """Whether float32 may have failed to hold the terms of this sum of squares."""
    return (square < 2.0**-64) | (square > 2.0**64)


def inverse_norm(w: Node, square: Node | None = None) -> Node:
    """With derivative 0. It is 0 for a row too short to have one, so that zeros stay zeros.

    Given the row's sum of squares, it reads the row only if that is extreme.
    """
    square = ops.row_sum(w * w) if square is None else square
    size = ops.row_sum(abs(w))
    careful = 1 / ops.sqrt(ops.row_sum((w / size) * (w / size))) / size
    careful = select((size == 0) | (careful == INF), 0, careful)
    return ops.stop_gradient(ops.rarely(is_extreme(square), careful, 1 / ops.sqrt(square)))


def as_one(square: Node) -> Node:
    """A unit row's sum of squares. Its inverse root has the derivatives that `inverse_norm` lacks,
    and they need no power of the raw norm, which could overflow."""
    return 1 + ops.derivative_only(square)


def unit(w: Node) -> Node:
    u = w * inverse_norm(w)
    return u * (1 / ops.sqrt(as_one(ops.row_sum(u * u))))


def amax(x: Operand) -> Node:
    """The maximum, or NaN if there is one. Entries that tie share its derivative equally."""
    x = number(x)
    largest, nan = ops.row_max(x), ops.stop_gradient(ops.row_sum(select(x == x, 0, x)))
    at_top = ops.row_sum(select(x == largest, x, 0)) / ops.row_sum(x == largest)
    return ops.passing_nan(nan, largest + ops.derivative_only(at_top))


def statistics(roots: Iterable[Node]) -> list[Node]:
    """The outermost nodes that look at more than one entry."""
    return frontier(roots, lambda node: node.op in _ALONG_ROWS)


def once_a_row(roots: Sequence[Node], shared: Collection[int]) -> tuple[list[Node], list[bool]]:
    """The graphs for when the inputs `shared` have one value along each row, and for each graph
    whether it then has too. What a statistic is combined with is computed once, not per entry."""
    new: dict[Node, Node] = {}
    varying: set[Node] = set()
    of_rows: set[Node] = set()  # statistics, and what is made of them without varying

    def as_statistic(node: Node) -> Node:
        if node in of_rows or not any(type(i) is int for i in node.free):
            return new[node]
        value = ops.row_max(new[node]) + ops.derivative_only(mean(new[node]))
        return value > 0 if node.op in CONDITIONS else value

    for node in ordered(roots):
        args = [new[arg] for arg in node.args]
        if node.op in REDUCTIONS or node.op in ("loop", "item"):
            of_rows.add(node)
        elif (
            node.op == "position"
            or (node.op == "var" and node.payload not in shared)
            or not varying.isdisjoint(node.args)
        ):
            varying.add(node)
        elif not of_rows.isdisjoint(node.args):
            of_rows.add(node)
            args = [as_statistic(arg) for arg in node.args]
        new[node] = make(node.op, *args, payload=node.payload)
    return [new[root] for root in roots], [root in of_rows for root in roots]
