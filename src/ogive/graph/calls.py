"""Graphs without their `call` nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from ogive.graph.limits import one_job
from ogive.graph.node import ZERO, Node, make, var
from ogive.graph.walk import Definition, ordered, precise_values, rewrite


def inline_calls(roots: Sequence[Node], *, keep_smooth: bool = False) -> list[Node]:
    """The graphs without their declared derivatives."""
    return _inline(roots, keep=lambda definition: keep_smooth and definition.smooth)


def inline_undeclared(roots: Sequence[Node]) -> list[Node]:
    """The graphs with the same derivatives, and only the calls that declare one."""
    return _inline(roots, keep=lambda definition: any(p is not None for p in definition.partials))


def without_steering(roots: Sequence[Node]) -> list[Node]:
    """Without what only steers derivatives, so that equal values are one node."""
    inlined = inline_calls(roots)
    precise = {node: node for node in precise_values(inlined)}
    return rewrite(
        inlined,
        lambda node: (
            ZERO if node.op == "derivative_only" else node.args[0] if node.op == "stop" else node
        ),
        replace=precise,
    )


def trusting(root: Node) -> Node:
    """`root`, with each definition that claims to be smooth taken at its word."""

    def rule(node: Node) -> Node:
        if node.op != "call":
            return node
        trusted = Definition(node.payload.value, node.payload.partials, smooth=True)
        return make("call", *node.args, payload=trusted)

    return rewrite(_inline([root], keep=lambda definition: definition.claims_smooth), rule)[0]


@one_job()
def _inline(roots: Sequence[Node], keep: Callable[[Definition], bool]) -> list[Node]:
    values: dict[Node, Node] = {}  # of the calls, once their arguments are inlined

    def inline(graphs: Sequence[Node], new: dict[Node, Node]) -> Iterator[Node]:
        """Fill in `new`, pausing at each call whose value is not known yet."""
        for node in ordered(graphs, skip=new):
            result = make(node.op, *(new[arg] for arg in node.args), payload=node.payload)
            if node.op == "call" and not keep(node.payload):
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
