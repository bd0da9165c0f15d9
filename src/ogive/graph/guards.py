"""Guards for NaN as plain operations, as few as will do.

A guard moves outward through arithmetic, which passes NaN on. Where it stops it joins the others,
or is left out because the value is NaN there anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Mapping, Sequence

from ogive.graph.node import ARITHMETIC, NAN, Node, make, select
from ogive.graph.walk import ordered, rewrite

_FEW_GUARDS = 8  # of more, none is left out, so that all outputs share one test
_MAY_LOSE_NAN = ("pow", "expect", "loop", "row_max", "top", "derivative_only")

Guards = dict[Node, None]  # a set, in order


class Effort:
    """Walks for an optimization. They find nothing once they have cost many times the graph."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._left = 4 * len(ordered(roots)) + 20_000

    def ordered(self, *roots: Node, skip: Container[Node] = ()) -> list[Node]:
        nodes = ordered(roots, skip) if self._left > 0 else []
        self._left -= len(nodes)
        return nodes


def spelled_out(roots: Sequence[Node], moved: Mapping[Node, Node] | None = None) -> list[Node]:
    """The graphs without `passing_nan`, and with a variable for each value that is `moved` to
    another pass. Where such a value is NaN with a parameter, that needs no guard of its own."""
    spread = _Spread(roots, moved or {})
    roots = rewrite(roots, replace=moved) if moved else roots
    bare: dict[Node, Node] = {}
    pending: dict[Node, Guards] = {}

    def guarded(node: Node, outside: Container[Node] = ()) -> Node:
        guards = [guard for guard in pending[node] if guard not in outside]
        return _applied(bare[node], spread.needed(bare[node], guards))

    for node in ordered(roots):
        args = node.args
        if node.op == "passing_nan":
            bare[node] = bare[args[1]]
            pending[node] = _union([pending[args[0]], {bare[args[0]]: None}, pending[args[1]]])
        elif node.op in ARITHMETIC:
            bare[node] = make(node.op, *(bare[arg] for arg in args))
            pending[node] = _union([pending[arg] for arg in args])
        elif node.op == "damp":
            bare[node] = make("damp", guarded(args[0]), bare[args[1]])
            pending[node] = pending[args[1]]
        elif node.op == "select":
            common = pending[node] = {g: None for g in pending[args[1]] if g in pending[args[2]]}
            branches = (guarded(branch, common) for branch in args[1:])
            bare[node] = make("select", bare[args[0]], *branches, payload=node.payload)
        else:
            bare[node] = make(node.op, *map(guarded, args), payload=node.payload)
            pending[node] = {}
    return _on_results([bare[root] for root in roots], [pending[root] for root in roots], spread)


def _union(sets: Sequence[Guards]) -> Guards:
    return functools.reduce(lambda a, b: a | b if a and b and a is not b else a or b, sets)


def _on_results(values: Sequence[Node], guards: Sequence[Guards], spread: _Spread) -> list[Node]:
    """Results that were given the same guards share one test, of all that any of them needs."""
    needs = [spread.needed(value, list(own)) for value, own in zip(values, guards, strict=True)]
    shared: dict[frozenset[Node], Guards] = {}
    for own, needed in zip(guards, needs, strict=True):
        shared.setdefault(frozenset(own), {}).update(dict.fromkeys(needed))
    return [
        _applied(value, list(shared[frozenset(own)]) if needed else [])
        for value, own, needed in zip(values, guards, needs, strict=True)
    ]


def _applied(value: Node, guards: list[Node]) -> Node:
    # Parameters go on their own, so that their part is found once for each channel.
    groups = [g for g in guards if 0 not in g.free], [g for g in guards if 0 in g.free]
    tests = [functools.reduce(Node.__and__, [g == g for g in group]) for group in groups if group]
    return value - sum(select(test, 0, NAN) for test in tests) if tests else value


class _Spread:
    """Where a NaN is sure to get to."""

    def __init__(self, roots: Sequence[Node], moved: Mapping[Node, Node]) -> None:
        self._effort, self._moved = Effort(roots), moved
        self._carriers: dict[Node, set[Node]] = {}

    def needed(self, value: Node, guards: list[Node]) -> list[Node]:
        """The guards whose NaN gets neither to the value nor to another guard."""
        if len(guards) > _FEW_GUARDS:
            return guards
        left = dict.fromkeys(guards)
        for guard in guards:
            others = [value, *(each for each in left if each is not guard)]
            if self._reached(others, self._carriers_of(guard)).intersection(others):
                del left[guard]
        return list(left)

    def _carriers_of(self, source: Node) -> set[Node]:
        if source not in self._carriers:
            values = [value for value in self._moved if source.free <= value.free]
            found = self._reached(values, {source}).intersection(values)
            self._carriers[source] = {source, *map(self._moved.__getitem__, found)}
        return self._carriers[source]

    def _reached(self, roots: Sequence[Node], sources: set[Node]) -> set[Node]:
        """The nodes under `roots` that are NaN if the `sources` are."""
        nan, false = {*sources, NAN}, set()
        for node in self._effort.ordered(*roots, skip=sources):
            if node.op in ("lt", "le", "eq"):
                false.update([node] if nan.intersection(node.args) else [])
            elif node.op == "and":
                false.update([node] if false.intersection(node.args) else [])
            elif node.op == "select":
                test, yes, no = node.args
                nan.update([node] if no in nan and (test in false or yes in nan) else [])
            elif node.op not in _MAY_LOSE_NAN:
                decisive = node.args[1:] if node.op == "damp" else node.args
                nan.update([node] if nan.intersection(decisive) else [])
        return nan
