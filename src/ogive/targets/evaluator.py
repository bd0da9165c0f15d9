"""The order in which every target goes through a graph with loops and row reductions."""

from __future__ import annotations

import abc
import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from ogive.graph.node import REDUCTIONS, Node, hole, is_rare
from ogive.graph.walk import frontier, ordered


class Evaluator(abc.ABC):
    """Maps nodes to a target's values, each node once, and as far outside loops as it can."""

    def __init__(self) -> None:
        self.known: dict[Node, Any] = {}

    @abc.abstractmethod
    def operation(self, node: Node, *args: Any) -> Any:
        """The value of a node that is no loop or reduction."""

    @abc.abstractmethod
    def reductions(self, nodes: Sequence[Node]) -> list[Any]:
        """The values of reductions that do not depend on each other."""

    @abc.abstractmethod
    def loop(self, loop: LoopBody, start: list[Any]) -> Sequence[Any]:
        """The final state."""

    def is_available(self, node: Node) -> bool:
        """Whether `node` has a value here, and not only further inside a loop."""
        return all(hole(name) in self.known for name in node.free if isinstance(name, str))

    def scope(self, known: Mapping[Node, Any]) -> Self:
        """An evaluator for an inner block, whose values do not outlive it."""
        inner = copy.copy(self)
        inner.known = {**self.known, **known}
        return inner

    def prepare(self, roots: Iterable[Node]) -> None:
        """Evaluate those parts of `roots` that are available."""
        self.values(frontier(roots, self.is_available))

    def rare_selects(self, test: Any, nodes: Sequence[Node]) -> list[Any]:
        """The values of selects that share a test which is seldom true."""
        self.values([node.args[1] for node in nodes])
        return [self._single(node) for node in nodes]

    def values(self, roots: Sequence[Node]) -> list[Any]:
        needs: dict[Node, Sequence[Node]] = {}

        def children(node: Node) -> Sequence[Node]:
            if node.op == "loop" or node.op in REDUCTIONS:
                needs[node] = frontier(node.args, self.is_available)
            else:
                needs[node] = node.args[::2] if is_rare(node) else node.args
            return needs[node]

        # In rounds, so that reductions share a pass and rare selects a branch.
        rounds: dict[int, list[Node]] = {}
        ready_in: dict[Node, int] = {}
        for node in ordered(roots, skip=self.known, children=children):
            turn = max((ready_in.get(child, 0) for child in needs[node]), default=0)
            rounds.setdefault(turn, []).append(node)
            ready_in[node] = turn + (node.op in REDUCTIONS or is_rare(node))
        for turn in sorted(rounds):
            batches: dict[Node | None, list[Node]] = {}
            for node in rounds[turn]:
                if node in self.known:
                    continue
                if node.op in REDUCTIONS or is_rare(node):
                    batches.setdefault(node.args[0] if is_rare(node) else None, []).append(node)
                else:
                    self.known[node] = self._single(node)
            for test, batch in batches.items():
                results = (
                    self.reductions(batch)
                    if test is None
                    else self.rare_selects(self.known[test], batch)
                )
                self.known.update(zip(batch, results, strict=True))
        return [self.known[root] for root in roots]

    def _single(self, node: Node) -> Any:
        if node.op == "loop":
            body = LoopBody(self, node)
            return self.loop(body, [self.known[start] for start in body.start])
        if node.op == "item":
            return self.known[node.args[0]][node.payload]
        return self.operation(node, *(self.known[arg] for arg in node.args))


class LoopBody:
    """A loop's test and step, as functions of a target's values."""

    def __init__(self, outside: Evaluator, node: Node) -> None:
        self._outside = outside
        self._holes = [hole(name) for name in node.payload.holes]
        size = len(self._holes)
        self.start, self._test, self._next = (
            node.args[:size],
            node.args[size],
            node.args[size + 1 :],
        )
        self.limit: int = node.payload.limit

    def test(self, state: Sequence[Any]) -> Any:
        return self._inside(state).values([self._test])[0]

    def step(self, state: Sequence[Any]) -> list[Any]:
        return self._inside(state).values(self._next)

    def _inside(self, state: Sequence[Any]) -> Evaluator:
        return self._outside.scope(dict(zip(self._holes, state, strict=True)))
