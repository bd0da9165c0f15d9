"""Graphs without their `call` nodes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ogive.graph.limits import one_job
from ogive.graph.node import Node, make, var
from ogive.graph.walk import ordered


@one_job()
def inline_calls(roots: Sequence[Node], *, keep_smooth: bool = False) -> list[Node]:
    """The graphs without their declared derivatives."""
    values: dict[Node, Node] = {}  # of the calls, once their arguments are inlined

    def inline(graphs: Sequence[Node], new: dict[Node, Node]) -> Iterator[Node]:
        """Fill in `new`, pausing at each call whose value is not known yet."""
        for node in ordered(graphs, skip=new):
            result = make(node.op, *(new[arg] for arg in node.args), payload=node.payload)
            if node.op == "call" and not (keep_smooth and node.payload.smooth):
                if result not in values:
                    yield result
                result = values[result]
            new[node] = result

    def enter(call: Node) -> Iterator[Node]:
        new = {var(i): arg for i, arg in enumerate(call.args)}
        yield from inline([call.payload.value], new)
        values[call] = new[call.payload.value]

    results: dict[Node, Node] = {}
    stack = [inline(roots, results)]  # not Python's, as definitions may nest to any depth
    while stack:
        call = next(stack[-1], None)
        if call is None:
            stack.pop()
        else:
            stack.append(enter(call))
    return [results[root] for root in roots]
