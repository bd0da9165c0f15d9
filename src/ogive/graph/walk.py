"""Traversal, rewriting and a flat form of graphs. All are iterative, so depth is no limit."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ogive.graph.node import REDUCTIONS, Node, make, var

Listing = tuple[tuple[tuple[str, Any, tuple[int, ...]], ...], tuple[int, ...]]


def ordered(
    roots: Iterable[Node],
    skip: Container[Node] = (),
    children: Callable[[Node], Sequence[Node]] = lambda node: node.args,
) -> list[Node]:
    """Every node under `roots` once, each after its children, not entering those in `skip`."""
    result: list[Node] = []
    seen: set[Node] = set()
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
    new = dict(replace or {})
    for node in ordered(roots, skip=new):
        new[node] = rule(make(node.op, *(new[arg] for arg in node.args), payload=node.payload))
    return [new[root] for root in roots]


def substitute(root: Node, values: Sequence[Node]) -> Node:
    """`root` with `values` in place of its variables."""
    return rewrite([root], replace={var(i): value for i, value in enumerate(values)})[0]


@dataclass(frozen=True, eq=False)
class Definition:
    """A function that is differentiated by its own rules: the payload of a `call` node.

    `partials` has a graph for each argument, or None to differentiate `value`. In a partial, the
    variable after the last argument is the function's result. `smooth` promises that the
    branches in `value` make no kink and that the partials are exact.
    """

    value: Node
    partials: tuple[Node | None, ...]
    smooth: bool

    def __reduce__(self) -> tuple[Any, ...]:
        return _definition, self._flat()

    def __repr__(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        return digest(self._flat())

    def _flat(self) -> tuple[Any, ...]:
        partials = tuple(None if p is None else flatten([p]) for p in self.partials)
        return flatten([self.value]), partials, self.smooth


def _definition(value: Listing, partials: tuple[Listing | None, ...], smooth: bool) -> Definition:
    rules = tuple(None if p is None else unflatten(p)[0] for p in partials)
    return Definition(unflatten(value)[0], rules, smooth)


def flatten(roots: Sequence[Node]) -> Listing:
    """The graph as plain rows, to hash or pickle."""
    index = {node: i for i, node in enumerate(ordered(roots))}
    rows = tuple((n.op, n.payload, tuple(index[arg] for arg in n.args)) for n in index)
    return rows, tuple(index[root] for root in roots)


def unflatten(listing: Listing) -> list[Node]:
    nodes: list[Node] = []
    for op, payload, args in listing[0]:
        nodes.append(make(op, *(nodes[i] for i in args), payload=payload))
    return [nodes[i] for i in listing[1]]


def digest(value: object) -> str:
    """A name for plain data that is the same in every process."""
    return hashlib.blake2b(repr(value).encode(), digest_size=16).hexdigest()
