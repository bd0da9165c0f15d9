"""A function of one variable as smooth pieces, and the switches that choose among them."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from enum import IntEnum

from ogive.graph.derivatives import derivative
from ogive.graph.node import INF, ZERO, Node, flag, hole, is_second_form, make, number, select
from ogive.graph.primitives import PRIMITIVES, Kind
from ogive.graph.walk import frontier, ordered, rewrite

U = hole("u")  # the variable
MAX_SWITCHES = 64


class Form(IntEnum):
    """What the operations alone show of how a node depends on U, within one piece."""

    CONSTANT = 0
    AFFINE = 1
    MONOTONE = 2
    ANY = 3


def side(index: int) -> Node:
    """1 where the switch with this index is positive, else 0; or the whole number it rounds to."""
    return hole(f"side {index}")


def moves(node: Node) -> bool:
    return U.free <= node.free


def fill(roots: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """The graphs with values for some holes, except where an inner integral binds those."""
    names = frozenset().union(*(each.free for each in values))
    untouched = frontier(roots, lambda node: names.isdisjoint(node.free))
    return rewrite(roots, replace={node: node for node in untouched} | dict(values))


class Pieces:
    """`function` has `side(j) > 0` for each comparison. A switch may use the sides before it.

    A switch that is given as floor(g) or round(g) has a side for each whole number.
    `others` are further graphs of the same sides, to be analysed with them.
    """

    def __init__(self, function: Node, switches: Sequence[Node], others: Sequence[Node] = ()):
        self.function, self._others = function, others
        self.given = {side(j): switch for j, switch in enumerate(switches)}
        self.steps = {each: g.op for each, g in self.given.items() if _has_steps(g)}
        self.switches = {each: g.args[0] if _has_steps(g) else g for each, g in self.given.items()}
        self._holes = U.free.union(*(each.free for each in self.switches))

    @classmethod
    def split(cls, root: Node) -> Pieces:
        sides: dict[Node, Node] = {}

        def side_of(switch: Node) -> Node:
            sides.setdefault(switch, side(len(sides)))
            if len(sides) > MAX_SWITCHES:
                raise ValueError(
                    f"the formula compares x in more than {MAX_SWITCHES} ways, which is the "
                    "limit for kinks and moments. Use fewer comparisons."
                )
            return sides[switch]

        def rule(node: Node) -> Node:
            if _has_steps(node):
                return side_of(node)
            if node.op not in ("lt", "le", "abs") or not moves(node):
                return node
            a, b = node.args[0], node.args[-1]
            if node.op == "abs":
                return select(side_of(a) > 0, a, -a)
            return side_of(b - a) > 0 if node.op == "lt" else ~(side_of(a - b) > 0)

        return cls(rewrite([root], rule)[0], list(sides))

    def side_at(self, side: Node, value: Node) -> Node:
        """The side that a switch is on when it has this value."""
        return make(self.steps[side], value) if side in self.steps else number(value > 0)

    def edges(self, side: Node) -> tuple[Node, Node]:
        """The values of a switch between which it stays on its present side."""
        if side in self.steps:
            low = side - (0.5 if self.steps[side] == "round" else 0)
            return low, low + 1
        return select(side > 0, 0, -INF), select(side > 0, INF, 0)

    def varies(self, node: Node) -> bool:
        """Whether a node changes along the line, inside the pieces or between them."""
        return not self._holes.isdisjoint(node.free)

    def children(self, node: Node) -> Sequence[Node]:
        if node in self.switches:
            return [self.switches[node]]
        return node.args if self.varies(node) else ()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        """Those of the function and the switches, each after all that it depends on."""
        return ordered([*self.switches, self.function, *self._others], children=self.children)

    @functools.cached_property
    def forms(self) -> dict[Node, Form]:
        forms: dict[Node, Form] = {}
        for node in self.nodes:
            forms[node] = (
                _form(node, [forms[a] for a in node.args]) if moves(node) else Form.CONSTANT
            )
        return forms

    @functools.cached_property
    def used(self) -> dict[Node, Node]:
        """For each node, the condition under which its value reaches the function's."""
        used = dict.fromkeys(self.nodes, flag(False)) | {self.function: flag(True)}
        for node in reversed(self.nodes):
            children = self.children(node)
            conditions = [used[node]] * len(children)
            if node.op == "select" and children:
                test = flag(False) if is_second_form(node) else node.args[0]
                conditions[1:] = used[node] & test, used[node] & ~test
            for child, condition in zip(children, conditions, strict=True):
                used[child] = used[child] if used[child] is condition else used[child] | condition
        return used

    @functools.cached_property
    def whole(self) -> Node:
        """The function of U alone."""
        return self.joined([self.function])[0]

    def joined(self, roots: Sequence[Node]) -> list[Node]:
        """The graphs with comparisons again in place of the sides."""
        new: dict[Node, Node] = {}
        for each, switch in self.switches.items():
            new[each] = self.side_at(each, fill([switch], new)[0])
        return fill(roots, new)

    def is_absolute_value(self, node: Node) -> bool:
        switch = self._switch_of(node)
        return switch is not None and switch is node.args[1] and node.args[2] is -switch

    def is_corner(self, node: Node) -> bool:
        """Whether it chooses between branches that meet, as abs, max and min do."""
        if (switch := self._switch_of(node)) is None:
            return False
        _, yes, no = node.args
        return switch is yes - no or switch is no - yes or self.is_absolute_value(node)

    def sides_with_jumps(self, root: Node) -> set[Node]:
        """Those that `root` uses for more than a corner, or that other switches use."""

        def children(node: Node) -> Sequence[Node]:
            return node.args[self.is_corner(node) :] if self.varies(node) else ()

        in_switches = frozenset().union(*(switch.free for switch in self.switches.values()))
        reached = set(ordered([root], children=children))
        return {each for each in self.switches if each in reached or each.free <= in_switches}

    def is_affine(self, node: Node) -> bool:
        return self.forms[node] <= Form.AFFINE

    def _switch_of(self, node: Node) -> Node | None:
        """The switch, if this is a select on whether one is positive."""
        if node.op != "select" or node.args[0].op != "lt" or node.args[0].args[0] is not ZERO:
            return None
        return self.given.get(node.args[0].args[1])


def line(affine: Node, at: Node = ZERO) -> tuple[Node, Node]:
    """The value at a point, and the slope."""
    value, slope = fill([affine, derivative(affine, U)], {U: at})
    return value, slope


def _has_steps(node: Node) -> bool:
    return node.op in PRIMITIVES and PRIMITIVES[node.op].kind is Kind.STEPS and moves(node)


def _form(node: Node, args: Sequence[Form]) -> Form:
    if node is U:
        return Form.AFFINE
    most, is_alone = max(args), sum(map(bool, args)) == 1
    if node.op in ("add", "sub") and most is Form.AFFINE:
        return most
    if node.op in ("add", "sub", "neg", "mul", "damp") and is_alone:
        return most
    if (node.op == "div" and not args[1]) or (node.op == "select" and not args[0]):
        return most
    is_monotone = node.op in PRIMITIVES and PRIMITIVES[node.op].is_monotone
    return max(most, Form.MONOTONE) if is_monotone else Form.ANY
