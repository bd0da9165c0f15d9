"""A program with its derivatives written into its operations, for graphs that drop custom rules.

The program runs on detached inputs. Added to it are the terms of its Taylor series in the steps
δ = x − x.detach(), which are 0, but give a framework's own autodiff our first two derivatives.
No term may change the value, so every factor beside a step is made finite first.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import combinations
from math import isfinite, nan

from ogive.graph import ops
from ogive.graph.derivatives import derivative, push_forward, total
from ogive.graph.node import ZERO, Node, select, var
from ogive.graph.program import ROW, Program, program
from ogive.graph.walk import ordered, rewrite
from ogive.memo import memoized

Steps = Mapping[Node, Node]


@memoized
def with_steps(original: Program, moving: tuple[bool, ...], largest: float) -> Program:
    """(inputs, a step for each `moving` input) → the same outputs.

    Where an input is not finite, its step is the input itself. `largest` is the largest float.
    """
    moved = [var(i) for i, moves in enumerate(moving) if moves]
    steps = {wrt: var(original.inputs + i) for i, wrt in enumerate(moved)}
    outputs = []
    for value, like in zip(original.outputs, original.like, strict=True):
        terms = (
            _row_terms(value, steps, ops.row_sum(value) if like == ROW else value)
            if original.has_rows
            else _elementwise_terms(value, steps, largest)
        )
        outputs.append(value + (ZERO if (rest := total(terms)) is None else rest))
    return program(original.inputs + len(steps), outputs, original.like)


def _elementwise_terms(value: Node, steps: Steps, largest: float) -> Iterator[Node]:
    undefined = value != value

    def term(coefficient: Node, step: Node, order: int) -> Node:
        if _is_zero(coefficient):
            return ZERO
        # An infinite step is harmless where the value is that same infinity.
        step = select(undefined | (coefficient * step**order == value), step, _finite(step))
        if all(map(isfinite, _values(coefficient))):
            return step * coefficient * step ** (order - 1)
        known = select(undefined | (coefficient == coefficient), coefficient, 0)
        # An infinite coefficient becomes two finite factors, whose product overflows.
        overflow = select(ops.is_finite(coefficient), 1, largest)
        return step * ops.clip(known, -largest, largest) * overflow * step ** (order - 1)

    slopes = {wrt: derivative(value, wrt) for wrt in steps}
    for wrt, step in steps.items():
        yield term(slopes[wrt], step, 1)
        yield term(derivative(slopes[wrt], wrt), step, 2) / 2
    for first, second in combinations(steps, 2):
        if not _is_zero(mixed := derivative(slopes[first], second)):
            yield _finite(steps[first]) * _finite(mixed) * _finite(steps[second])


def _row_terms(value: Node, steps: Steps, result: Node) -> Iterator[Node]:
    """A row has too many partial derivatives, so these are derivatives along the steps."""
    inputs = frozenset().union(*(step.free for step in steps.values()))

    def tame(node: Node) -> Node:
        if not node.free & inputs or node.op not in ("mul", "damp", "div", "strict"):
            return node
        a, b = node.args
        if node.op == "strict":
            return b
        factors = (a, 1 / b if node.op == "div" else b)
        a, b = (factor if factor.free & inputs else _finite(factor) for factor in factors)
        return a * b

    # Put in afterwards, or the derivative rules would move the guard outside the products.
    guarded = {step: _finite(step) for step in steps.values()}
    along: Node | None = value
    for order in (1, 2):
        if (
            along is not None
            and (along := push_forward([along], steps, through_rows=True)[0]) is not None
        ):
            yield rewrite([along], tame, guarded)[0] / order
    slope, step = derivative(value, var(0)), steps[var(0)]
    passes = ~ops.is_finite(step) & (slope * step == result)  # as maxout passes on an infinity
    yield select(passes, slope, 0) * select(passes, step, 0)


def _values(node: Node) -> list[float]:
    """The constants among which `node` chooses, with NaN for each branch that is not one."""

    def branches(node: Node) -> tuple[Node, ...]:
        return node.args[1:] if node.op in ("select", "strict") else ()

    ends = (each for each in ordered([node], children=branches) if not branches(each))
    return [end.payload if end.op == "const" else nan for end in ends]


def _is_zero(node: Node) -> bool:
    return not any(_values(node))


def _finite(node: Node) -> Node:
    return select(ops.is_finite(node), node, 0)
