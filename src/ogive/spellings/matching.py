"""Comparing the forms of two graphs."""

from __future__ import annotations

import math

from ogive.graph.node import Node


def match(pattern: Node, root: Node, tolerance: float = 0) -> dict[Node, Node] | None:
    """What stands under `root` for each hole of `pattern`, or None if their forms differ.

    Constants may differ by the relative `tolerance`.
    """
    bound: dict[Node, Node] = {}
    seen: set[tuple[int, int]] = set()
    pending: list[tuple[Node | None, Node | None]] = [(pattern, root)]
    while pending:
        want, node = pending.pop()
        if want is None or node is None:  # a derivative that is not declared
            if want is not node:
                return None
            continue
        if (id(want), id(node)) in seen:
            continue
        seen.add((id(want), id(node)))
        if want.op == "hole":
            agree = bound.setdefault(want, node) is node
        elif want.op != node.op or len(want.args) != len(node.args):
            agree = False
        elif want.op == "const":
            agree = want is node or math.isclose(want.payload, node.payload, rel_tol=tolerance)
        elif want.op == "call" and tolerance:
            pending.append((want.payload.value, node.payload.value))
            pending += zip(want.payload.partials, node.payload.partials, strict=True)
            agree = True
        else:
            agree = want.payload == node.payload
        if not agree:
            return None
        if want.op != "hole":
            pending += zip(want.args, _in_order_of(want, node), strict=True)
    return bound


def _in_order_of(want: Node, node: Node) -> tuple[Node, ...]:
    """The arguments of `node`, whose constant term or factor was moved to the front."""
    moved = node.op in ("add", "mul") and node.args[0].op == "const" != want.args[0].op
    return node.args[::-1] if moved and want.args[1].op == "hole" else node.args


def are_alike(a: Node, b: Node, tolerance: float) -> bool:
    """Whether two graphs are the same, but for constants that were rounded."""
    bound = {} if a is b else match(a, b, tolerance)
    return bound is not None and all(hole is node for hole, node in bound.items())
