"""Symbols: a formula that is called inside another becomes part of that one's graph."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from ogive.graph.node import Node, Operand, TraceError, number
from ogive.graph.program import Family
from ogive.graph.walk import substitute


def call(family: Family, variant: Hashable, values: Sequence[Operand]) -> list[Node]:
    nodes = [number(value) for value in values]
    return [substitute(output, nodes) for output in family.program(variant).outputs]


def asarray(value: Node) -> Node:
    raise TraceError("a symbol has no axes to split. Pass the parts as separate arguments")


def promote(x: Node, other: Node) -> Node:
    return x


def is_concrete(value: Node) -> bool:
    return False
