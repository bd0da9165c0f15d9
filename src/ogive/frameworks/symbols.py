"""Symbols: a formula that is called inside another becomes part of that one's graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ogive.frameworks.adapter import Adapter
from ogive.graph.node import Node, Operand, TraceError, number
from ogive.graph.program import ProgramFamily
from ogive.graph.walk import substitute_all


class StandIn:
    """An array of some library that holds a symbol, for a function in that library's spelling."""

    __slots__ = ()

    def through(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """`function` on the nodes of `values`, with its results as stand-ins again."""
        raise NotImplementedError


def on_symbols(function: Callable[..., Any], values: Sequence[Any]) -> Any:
    """`function(*values)`, where it takes nodes and they may be stand-ins."""
    for value in values:
        if issubclass(type(value), StandIn):
            return value.through(function, values)
    return function(*values)


class SymbolAdapter(Adapter):
    def moveaxis(self, array: Node, source: Any, destination: Any) -> Node:
        return self.asarray(array)

    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Operand]
    ) -> list[Node]:
        outputs = family.program(signature).outputs
        return on_symbols(lambda *nodes: substitute_all(outputs, [*map(number, nodes)]), values)

    def asarray(self, value: Node) -> Node:
        raise TraceError("a symbol has no axes to split. Pass the parts as separate arguments")

    def promote(self, x: Node, other: Node) -> Node:
        return x

    def is_concrete(self, value: Node) -> bool:
        return False


ADAPTER = SymbolAdapter()
