"""A program on short rows, written out as an elementwise one with an operand for each position."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ogive.graph import ops
from ogive.graph.node import REDUCTIONS, Node, const, make, var
from ogive.graph.program import Shape
from ogive.graph.walk import ordered
from ogive.memo import recent
from ogive.targets.geometry import Layout

LONGEST = 8

Parts = list[tuple[int, Layout]]  # the index of an operand, and one position of it


def applies(nodes: Sequence[Node], full: Shape) -> bool:
    return full[-1] <= LONGEST and not any(node.op == "loop" for node in ordered(nodes))


def unroll(
    nodes: tuple[Node, ...], inputs: Sequence[Layout], outputs: Sequence[Layout], full: Shape
) -> tuple[tuple[Node, ...], Parts, Parts]:
    """The new graphs, the part that each variable reads, and the part that each graph writes."""
    reads, writes = _parts(inputs), _parts(outputs)
    return (
        _unrolled(nodes, full[-1], *(tuple(i for i, _ in p) for p in (reads, writes))),
        reads,
        writes,
    )


def _parts(layouts: Sequence[Layout]) -> Parts:
    return [
        (i, Layout(dtype, shape[:-1], strides[:-1], offset + j * sum(strides[-1:])))
        if shape
        else (i, layouts[i])
        for i, (dtype, shape, strides, offset) in enumerate(layouts)
        for j in range(shape[-1] if shape else 1)
    ]


@recent
def _unrolled(
    nodes: tuple[Node, ...], length: int, reads: Shape, writes: Shape
) -> tuple[Node, ...]:
    at: dict[Node, list[Node]] = {}
    for node in ordered(nodes):
        if node.op == "var":
            first, count = reads.index(node.payload), reads.count(node.payload)
            at[node] = [var(first + j % count) for j in range(length)]
        elif node.op == "position":
            at[node] = [const(j) for j in range(length)]
        elif node.op in REDUCTIONS:
            combine = Node.__add__ if node.op == "row_sum" else ops.maximum
            at[node] = [functools.reduce(combine, at[node.args[0]])] * length
        else:
            at[node] = [
                make(node.op, *(at[arg][j] for arg in node.args), payload=node.payload)
                for j in range(length)
            ]
    results = [
        at[node] if writes.count(i) == length else [functools.reduce(Node.__add__, at[node])]
        for i, node in enumerate(nodes)
    ]
    return tuple(node for result in results for node in result)
