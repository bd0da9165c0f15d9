"""The operations that graphs are built from, as functions on nodes and numbers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ogive.graph.node import (
    INF,
    NAN,
    ONE,
    Node,
    Operand,
    apply,
    condition,
    hole,
    make,
    number,
    select,
)
from ogive.graph.primitives import (  # noqa: F401
    NORMAL_PEAK,
    atan,
    bell,
    cos,
    erf,
    erfc,
    exp,
    expm1,
    floor,
    log,
    log1p,
    ndtr,
    normal_density,
    round,
    scaled_tail,
    sigmoid,
    sin,
    softplus,
    sqrt,
    tanh,
    unary,
)

stop_gradient = unary("stop", "x, with derivative 0.")
derivative_only = unary("derivative_only", "0, with the derivative of x.")
precise = unary(
    "precise",
    "x, computed in float64 before the main pass, once for each value of the parameters in it.",
)
row_sum = unary("row_sum", "The sum along the row.")
row_max = unary("row_max", "The maximum along the row, with derivative 0.")

POSITION = make("position")  # an element's index in its row


def maximum(a: Operand, b: Operand) -> Node:
    """`a if a > b else b`."""
    return select(number(a) > b, a, b)


def minimum(a: Operand, b: Operand) -> Node:
    """`a if a < b else b`."""
    return select(number(a) < b, a, b)


def clip(x: Operand, low: Operand, high: Operand) -> Node:
    """x limited to [low, high], with slope 0 at both corners. NaN stays NaN."""
    x = select(number(x) <= low, low, x)
    return select(x >= high, high, x)


def row_min(x: Operand) -> Node:
    return -row_max(-number(x))


def is_finite(x: Node) -> Node:
    return abs(x) < INF


def damp(growth: Operand, decay: Operand) -> Node:
    """growth · decay, but 0 where `decay` is 0, even if `growth` has overflowed."""
    return apply("damp", growth, decay)


def passing_nan(x: Node, value: Operand) -> Node:
    """`value`, but NaN where `x` is, and likewise its derivatives."""
    return apply("passing_nan", x, value)


def guarded(inputs: Iterable[Node], value: Operand) -> Node:
    """`passing_nan` in several inputs. They are merged first, which is cheap for parameters."""
    merged = ONE
    for each in inputs:
        merged = each if merged.op == "const" and merged is not NAN else passing_nan(each, merged)
    return passing_nan(merged, value)


def rarely(test: Node, if_true: Operand, if_false: Operand) -> Node:
    """A select between two forms of one function: a careful one for extreme x, and the usual one.

    Kernels skip the first wherever no element needs it, and moments leave it out.
    """
    return make("select", test, number(if_true), number(if_false), payload="rare")


def unlikely(test: Operand, if_true: Operand, if_false: Operand) -> Node:
    """Like `rarely`, but the branches may be different functions, so moments keep both."""
    return make("select", condition(test), number(if_true), number(if_false), payload="unlikely")


def horner(x: Node, coefficients: Sequence[Operand]) -> Node:
    """Σ cₙ xⁿ, with all its terms."""
    result = number(coefficients[-1] if coefficients else 0)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


def series(x: Node, coefficients: Iterable[float], low: float, high: float) -> Node:
    """Σ cₙ xⁿ for x in [low, high]. Each precision keeps the degree that it needs."""
    return make("series", x, payload=(tuple(map(float, coefficients)), low, high))


def table(values: Iterable[float]) -> Node:
    """A constant row."""
    return make("table", payload=tuple(values))


class Loop(NamedTuple):
    """The payload of a `loop` node, whose arguments are the start, the test and the next state."""

    holes: tuple[str, ...]
    limit: int


def loop(
    name: str,
    start: Sequence[Operand],
    running: Callable[..., Node],
    step: Callable[..., Sequence[Operand]],
    limit: int,
) -> list[Node]:
    """Apply `step` to the state while `running`, at most `limit` times. It has no derivative.

    A loop's name must differ from those of the loops around it.
    """
    holes = tuple(f"{name} {i}" for i in range(len(start)))
    state = [hole(each) for each in holes]
    test = running(*state)
    # Elements run in lockstep, so those that are done must stand still.
    after = [select(test, new, old) for new, old in zip(step(*state), state, strict=True)]
    node = make("loop", *map(number, start), test, *after, payload=Loop(holes, limit))
    return [make("item", node, payload=i) for i in range(len(start))]
