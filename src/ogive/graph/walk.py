"""Traversal, rewriting and a flat form of graphs. All are iterative, so depth is no limit."""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from ogive.graph.node import REDUCTIONS, Node, make, var

Listing = tuple[tuple[tuple[str, Any, tuple[int, ...]], ...], tuple[int, ...]]
_RENAMED = {"strict": "passing_nan", "vanish": "derivative_only"}  # since format 1


def ordered[T](
    roots: Iterable[T],
    skip: Container[T] = (),
    children: Callable[[T], Sequence[T]] = operator.attrgetter("args"),
) -> list[T]:
    """Every node under `roots` once, each after its children, not entering those in `skip`."""
    result: list[T] = []
    seen: set[T] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            result.append(node)
        elif node not in seen and node not in skip:
            seen.add(node)
            stack.append((node, True))
            stack.extend((child, False) for child in reversed(children(node)))
    return result


def frontier(roots: Iterable[Node], wanted: Callable[[Node], bool]) -> list[Node]:
    """The outermost nodes under `roots` that are `wanted`."""
    reached = ordered(roots, children=lambda node: () if wanted(node) else node.args)
    return [node for node in reached if wanted(node)]


def precise_values(roots: Sequence[Node]) -> list[Node]:
    """The results of the first stage: the outermost nodes that are marked `precise`."""
    return frontier(roots, lambda node: node.op == "precise")


def varying_nodes(nodes: Sequence[Node], leaves: Container[str]) -> set[Node]:
    """Which of these ordered nodes change along a row, given the operations that do."""
    varying: set[Node] = set()
    for node in nodes:
        if node.op in leaves or (node.op not in REDUCTIONS and varying.intersection(node.args)):
            varying.add(node)
    return varying


def rewrite(
    roots: Sequence[Node],
    rule: Callable[[Node], Node] = lambda node: node,
    replace: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Rebuild from the leaves up, passing each node through `rule` unless it is in `replace`."""
    return rewrite_into(dict(replace or {}), roots, rule)


def rewrite_into(
    new: dict[Node, Node], roots: Sequence[Node], rule: Callable[[Node], Node]
) -> list[Node]:
    """`rewrite`, which finds in `new` what is done already, and adds the rest."""
    for node in ordered(roots, skip=new):
        new[node] = rule(make(node.op, *(new[arg] for arg in node.args), payload=node.payload))
    return [new[root] for root in roots]


def substitute(root: Node, values: Sequence[Node]) -> Node:
    """`root` with `values` in place of its variables."""
    return substitute_all([root], values)[0]


def substitute_all(roots: Sequence[Node], values: Sequence[Node]) -> list[Node]:
    return rewrite(roots, replace={var(i): value for i, value in enumerate(values)})


class Definition:
    """A function that is differentiated by its own rules: the payload of a `call` node.

    `partials` has a graph for each argument, or None to differentiate `value`. In a partial, the
    variable after the last argument is the function's result. `smooth` promises that the
    branches in `value` make no kink and that the partials are exact. Only the catalogue's
    functions are tested for that. A user's is at most `claims_smooth`, on which no number relies.
    """

    def __init__(
        self,
        value: Node,
        partials: tuple[Node | None, ...],
        smooth: bool,
        claims_smooth: bool = False,
    ) -> None:
        self.claims_smooth = claims_smooth or smooth
        self.value, self.partials, self.smooth = value, partials, smooth
        self.derived: dict[int, Node] = {}  # the derivatives of `value` that have been needed
        # Now, while those of the definitions inside are known, so that nothing recurses later.
        self.size = size([value])
        self._digest = digest(self._flat())

    def __reduce__(self) -> tuple[Any, ...]:
        return _definition, self._flat()

    def __repr__(self) -> str:
        return self._digest

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Definition) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def _flat(self) -> tuple[Any, ...]:
        partials = tuple(None if p is None else flatten([p]) for p in self.partials)
        return flatten([self.value]), partials, self.smooth, self.claims_smooth


def size(roots: Iterable[Node]) -> int:
    """The number of operations, with each call counted as its definition's value."""
    nodes = ordered(roots)
    return sum(n.payload.size if n.op == "call" else bool(n.args) for n in nodes)


def definitions(roots: Iterable[Node]) -> list[Definition]:
    """All that these graphs use, inner ones first. Pickle meets them so, or it would recurse."""

    def called(graphs: Iterable[Node | None]) -> list[Definition]:
        nodes = ordered(graph for graph in graphs if graph is not None)
        return [node.payload for node in nodes if node.op == "call"]

    return ordered(called(roots), children=lambda each: called([each.value, *each.partials]))


def _definition(
    value: Listing, partials: tuple[Listing | None, ...], *promises: bool
) -> Definition:
    rules = tuple(None if p is None else unflatten(p)[0] for p in partials)
    return Definition(unflatten(value)[0], rules, *promises)


def flatten(roots: Sequence[Node]) -> Listing:
    """The graph as plain rows, to hash or pickle."""
    index = {node: i for i, node in enumerate(ordered(roots))}
    rows = tuple((n.op, n.payload, tuple(index[arg] for arg in n.args)) for n in index)
    return rows, tuple(index[root] for root in roots)


def unflatten(listing: Listing) -> list[Node]:
    nodes: list[Node] = []
    for op, payload, args in listing[0]:
        nodes.append(make(_RENAMED.get(op, op), *(nodes[i] for i in args), payload=payload))
    return [nodes[i] for i in listing[1]]


def digest(value: object) -> str:
    """A name for plain data that is the same in every process."""
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()
