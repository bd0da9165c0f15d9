"""Symbols: a formula that is called inside another becomes part of that one's graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from ogive.frameworks.adapter import Adapter
from ogive.graph.node import Node, Operand, TraceError, number
from ogive.graph.program import Family
from ogive.graph.walk import substitute


class SymbolAdapter(Adapter):
    def moveaxis(self, array: Node, source: Any, destination: Any) -> Node:
        return self.asarray(array)

    def call(self, family: Family, variant: Hashable, values: Sequence[Operand]) -> list[Node]:
        nodes = [number(value) for value in values]
        return [substitute(output, nodes) for output in family.program(variant).outputs]

    def asarray(self, value: Node) -> Node:
        raise TraceError("a symbol has no axes to split. Pass the parts as separate arguments")

    def promote(self, x: Node, other: Node) -> Node:
        return x

    def is_concrete(self, value: Node) -> bool:
        return False


ADAPTER = SymbolAdapter()
