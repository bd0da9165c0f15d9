"""Graphs without their `call` nodes."""

from __future__ import annotations

from collections.abc import Sequence

from ogive.graph.node import Node
from ogive.graph.walk import rewrite, substitute


def inline_calls(roots: Sequence[Node], *, keep_smooth: bool = False) -> list[Node]:
    """The graphs without their declared derivatives."""

    def rule(node: Node) -> Node:
        if node.op != "call" or (keep_smooth and node.payload.smooth):
            return node
        (value,) = inline_calls([node.payload.value], keep_smooth=keep_smooth)
        return substitute(value, node.args)

    return rewrite(roots, rule)
