"""Statistics of a row, and the programs of graphs that use them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ogive.graph import ops
from ogive.graph.node import CONDITIONS, REDUCTIONS, Node, Operand, make, number, select
from ogive.graph.walk import frontier, ordered

_ALONG_ROWS = REDUCTIONS | {"position", "top", "item"}


def mean(x: Operand) -> Node:
    return ops.row_sum(x) / ops.row_sum(1)


def inverse_norm(square: Node) -> Node:
    """From a sum of squares. It is 0 for 0, so that a row of zeros stays one."""
    return select(square == 0, 0, 1 / square**0.5)


def norm_factors(square: Node) -> tuple[Node, Node]:
    """`inverse_norm` as two factors, to be applied in turn. The second is 1 and carries the
    derivative, which would otherwise need the norm's cube and overflow long before its square."""
    held = ops.stop_gradient(inverse_norm(square))
    return held, inverse_norm(square * held * held)


def unit(w: Node) -> Node:
    first, second = norm_factors(ops.row_sum(w * w))
    return w * first * second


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
