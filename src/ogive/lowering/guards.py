"""Guards for NaN as plain operations, as few as will do.

A guard moves outward through arithmetic, which passes NaN on. Where it stops it joins the others,
or is left out because the value is NaN there anyway.
"""

from __future__ import annotations

import functools
from collections.abc import Container, Sequence

from ogive.graph.node import ARITHMETIC, NAN, Node, make, select
from ogive.graph.walk import ordered

_FEW_GUARDS = 8  # of more, none is left out, so that all outputs share one test

Guards = dict[Node, None]  # a set, in order


class Effort:
    """Walks for an optimization. They find nothing once they have cost many times the graph."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self._left = 4 * len(ordered(roots)) + 20_000

    def ordered(self, root: Node, skip: Container[Node] = ()) -> list[Node]:
        nodes = ordered([root], skip) if self._left > 0 else []
        self._left -= len(nodes)
        return nodes


def spelled_out(roots: Sequence[Node]) -> list[Node]:
    """The graphs without `passing_nan`."""
    effort = Effort(roots)
    bare: dict[Node, Node] = {}
    pending: dict[Node, Guards] = {}

    def guarded(node: Node, outside: Container[Node] = ()) -> Node:
        return _applied(bare[node], [g for g in pending[node] if g not in outside], effort)

    for node in ordered(roots):
        args = node.args
        if node.op == "passing_nan":
            bare[node] = bare[args[1]]
            pending[node] = _union([pending[args[0]], {bare[args[0]]: None}, pending[args[1]]])
        elif node.op in ARITHMETIC:
            bare[node] = make(node.op, *(bare[arg] for arg in args))
            pending[node] = _union([pending[arg] for arg in args])
        elif node.op == "select":
            common = pending[node] = {g: None for g in pending[args[1]] if g in pending[args[2]]}
            branches = (guarded(branch, common) for branch in args[1:])
            bare[node] = make("select", bare[args[0]], *branches, payload=node.payload)
        else:
            bare[node] = make(node.op, *map(guarded, args), payload=node.payload)
            pending[node] = {}
    return [guarded(root) for root in roots]


def _union(sets: Sequence[Guards]) -> Guards:
    return functools.reduce(lambda a, b: a | b if a and b and a is not b else a or b, sets)


def _applied(value: Node, guards: list[Node], effort: Effort) -> Node:
    if len(guards) <= _FEW_GUARDS:
        guards = [guard for guard in guards if not _passes_nan(value, guard, effort)]
    # Parameters go on their own, so that their part is found once for each channel.
    for group in ([g for g in guards if 0 not in g.free], [g for g in guards if 0 in g.free]):
        if group:
            value -= select(functools.reduce(Node.__and__, [g == g for g in group]), 0, NAN)
    return value


def _passes_nan(root: Node, source: Node, effort: Effort) -> bool:
    """Whether `root` is sure to be NaN where `source` is."""
    nan, false = {source, NAN}, set()
    for node in effort.ordered(root, skip={source}):
        if node.op in ("lt", "le", "eq"):
            false.update([node] if nan.intersection(node.args) else [])
        elif node.op == "and":
            false.update([node] if false.intersection(node.args) else [])
        elif node.op == "select":
            test, yes, no = node.args
            nan.update([node] if no in nan and (test in false or yes in nan) else [])
        elif node.op not in ("pow", "expect", "loop", "row_max", "top"):
            decisive = node.args[1:] if node.op == "damp" else node.args
            nan.update([node] if nan.intersection(decisive) else [])
    return root in nan
