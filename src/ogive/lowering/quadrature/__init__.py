"""Expectations as loops, which are graphs like any other and so run in every target.

A result counts only if its error estimate is small and no feature of the function can hide between
its samples. What cannot be made sure of is NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

from ogive.graph.expectation import Expectation
from ogive.graph.node import Node
from ogive.graph.walk import ordered, rewrite
from ogive.lowering.quadrature.grid import on_grid
from ogive.lowering.quadrature.integrals import Integrals, Rule
from ogive.lowering.quadrature.march import March

ADAPTIVE = {32: Rule(8.5, 1e-5, 1e-5, tries_grid=True), 64: Rule(12, 1e-12, 5e-11)}
FIXED = {32: Rule(8.5, 1e-4, fixed_panels=64), 64: Rule(12, 1e-8, fixed_panels=160)}


def expand_expectations(roots: Sequence[Node], rule: Rule) -> list[Node]:
    """The graphs with one quadrature for all the expectations that share a measure."""
    while found := {n: Expectation.of(n) for n in ordered(roots) if n.op == "expect"}:
        first = next(iter(found.values())).measure.node  # later ones may be built on this
        group = {node: each for node, each in found.items() if each.measure.node is first}
        integrals = Integrals(list(group.values()), rule)
        values = March(integrals).results(*on_grid(integrals))
        roots = rewrite(roots, replace=dict(zip(group, values, strict=True)))
    return list(roots)
