"""The operations that the libraries have in common, on nodes, by their usual names.

Where the libraries differ in the slope at a kink, it is that of torch 2.13 here.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from math import log, pi
from typing import Any, NoReturn

from ogive import math
from ogive.catalogue import exponential, periodic, sigmoidal
from ogive.formulas import activation
from ogive.graph import ops
from ogive.graph.node import INF, NAN, ONE, Node, Operand, condition, number, refuse, select

Rule = Callable[..., Any]
_LN2 = log(2)
_PACKED = "og.gated and og.glu take an array that holds a gate and a value"
_RANDOM = "A formula has no randomness. Draw the noise outside, and pass it as an argument"
_CURES = {
    **dict.fromkeys(("glu", "split", "chunk"), _PACKED),
    **dict.fromkeys(
        ("rand", "bernoulli", "dropout", "uniform", "exponential", "normal", "rrelu"), _RANDOM
    ),
}


def lacking(name: str) -> NoReturn:
    cure = next((cure for word, cure in _CURES.items() if word in name), None)
    refuse(
        f"it uses {name}, which a formula does not have. "
        + (cure or "Write that step with ogive.math, or do it outside the formula")
    )


def maximum(a: Node, b: Node) -> Node:
    """At a tie, each gets half of the gradient. The last branch also passes on a NaN."""
    return select(a > b, a, select(a < b, b, a / 2 + b / 2))


def minimum(a: Node, b: Node) -> Node:
    return select(a < b, a, select(a > b, b, a / 2 + b / 2))


def clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """The slope in x is 1 at both corners."""
    if min is not None:
        x = ops.passing_nan(min, select(x < min, min, x))
    return x if max is None else ops.passing_nan(max, select(x > max, max, x))


def root(square: Node) -> Node:
    """A norm from its square, with slope 0 at 0."""
    return select(square == 0, 0, ops.sqrt(square))


def variance(x: Node, ddof: Operand = 0) -> Node:
    squares = (x - math.mean(x)) ** 2
    count = ops.row_sum(ONE)
    return math.sum(squares) / ops.maximum(count - ddof, 0)


def norm(x: Node, order: float) -> Node:
    if abs(order) == math.inf:
        return math.amax(abs(x)) if order > 0 else amin(abs(x))
    if order in (0, 1):
        return math.sum(abs(x) if order else number(x != 0))
    if order == 2:
        return root(math.sum(x * x))
    total = math.sum(select(x == 0, 0 if order > 0 else INF, abs(x) ** order))
    return select(total == 0, 0, total ** (1 / order))


def amin(x: Node) -> Node:
    return -math.amax(-x)


def logsumexp(x: Node) -> Node:
    largest = ops.row_max(x)
    shift = select(ops.is_finite(largest), largest, 0)
    return ops.log(math.sum(ops.exp(x - shift))) + shift


def trunc(x: Node) -> Node:
    return select(x < 0, math.ceil(x), math.floor(x))


def fmod(a: Node, b: Node) -> Node:
    """The remainder with the sign of `a`."""
    return select(a < 0, -(-a % abs(b)), a % abs(b))


def _power(a: Node, b: Node) -> Node:
    """At 0⁰, the libraries give the exponent the slope 0."""
    return select((a == 0) & (b == 0), 1, a**b) if b.free else a**b


def _logaddexp(a: Node, b: Node) -> Node:
    gap = select(ops.is_finite(a) | (a != b), a - b, 0)
    return select(a > b, a + ops.softplus(-gap), b + ops.softplus(gap))


def _hypot(a: Node, b: Node) -> Node:
    size = ops.stop_gradient(ops.maximum(abs(a), abs(b)))
    size = select((size > 1e-30) & ops.is_finite(size), size, 1)
    return size * ops.sqrt((a / size) ** 2 + (b / size) ** 2)


def _is_negative(x: Node) -> Node:
    """The sign bit, which −0 has too."""
    return (x < 0) | (1 / x < 0)


def _atan2(y: Node, x: Node) -> Node:
    turn = select(_is_negative(y), -pi, pi)
    flat = ops.atan(select((y == 0) & (x == 0), 0, y / x)) + select(_is_negative(x), turn, 0)
    return select(abs(y) > abs(x), turn / 2 - ops.atan(x / y), flat)


def _times_log(x: Node, y: Node, logarithm: Node) -> Node:
    return ops.passing_nan(y, select((x == 0) & ~ops.is_finite(logarithm), 0, x * logarithm))


def _half_exp(x: Node) -> Node:
    """e^x / 2, which is finite for a little longer than e^x."""
    half = ops.exp(x / 2)
    return (half / 2) * half


@activation(derivative=lambda x: _half_exp(x) + _half_exp(-x), smooth=True)
def _sinh(x: Node) -> Node:
    return select(x * x < 1, (ops.expm1(x) - ops.expm1(-x)) / 2, _half_exp(x) - _half_exp(-x))


@activation(derivative=_sinh, smooth=True)
def _cosh(x: Node) -> Node:
    return _half_exp(x) + _half_exp(-x)


@activation(derivative=lambda x: 1 / _hypot(x, ONE), smooth=True)
def _asinh(x: Node) -> Node:
    size = abs(x)
    near = ops.log1p(size + x * x / (1 + ops.sqrt(1 + x * x)))
    return math.sign(x) * select(size > 1e9, ops.log(size) + _LN2, near)


@activation(derivative=lambda x: 1 / (ops.sqrt(x - 1) * ops.sqrt(x + 1)), smooth=True)
def _acosh(x: Node) -> Node:
    near = ops.log1p((x - 1) + ops.sqrt(x - 1) * ops.sqrt(x + 1))
    return select(x > 1e9, ops.log(x) + _LN2, near)


@activation(derivative=lambda x: 1 / ops.sqrt((1 - x) * (1 + x)), smooth=True)
def _asin(x: Node) -> Node:
    return ops.atan(x / ops.sqrt((1 - x) * (1 + x)))


@activation(derivative=lambda x: -1 / ops.sqrt((1 - x) * (1 + x)), smooth=True)
def _acos(x: Node) -> Node:
    return 2 * ops.atan(ops.sqrt((1 - x) / (1 + x)))


@activation(derivative=lambda x: select(abs(x - 0.5) > 0.5, NAN, 1 / (x * (1 - x))), smooth=True)
def logit(x: Node) -> Node:
    """ln(x / (1 − x))."""
    return select(x < 0.25, ops.log(x / (1 - x)), ops.log1p((2 * x - 1) / (1 - x)))


def _log_ndtr_slope(x: Node) -> Node:
    left = ops.NORMAL_PEAK / ops.scaled_tail(-x)
    return select(x < 0, left, ops.normal_density(x) / ops.ndtr(x))


@activation(derivative=_log_ndtr_slope, smooth=True)
def _log_ndtr(x: Node) -> Node:
    left = ops.log(ops.scaled_tail(-x)) - (x / 2) * x
    return select(x < 0, left, ops.log1p(-ops.ndtr(-x)))


def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Node:
    if posinf is None or neginf is None:
        refuse("nan_to_num puts the dtype's limits for infinities. Give it posinf and neginf")
    finite = select(x == INF, posinf, select(x == -INF, neginf, x))
    return select(x == x, finite, 0 if nan is None else nan)


def _logical(combine: Rule) -> Rule:
    return lambda *tests: combine(*map(condition, tests))


_OPERATORS = ("add", "sub", "mul", "neg", "abs", "lt", "le", "gt", "ge", "eq", "ne")
_PRIMITIVES = ("expm1", "log", "log1p", "sqrt", "cos", "erf", "erfc", "ndtr")

# All operands are nodes.
ELEMENTWISE: dict[str, Rule] = {
    **{name: getattr(operator, name) for name in _OPERATORS},
    **{name: getattr(ops, name) for name in _PRIMITIVES},
    "pow": _power,
    "div": operator.truediv,
    "remainder": operator.mod,
    "floor_divide": operator.floordiv,
    "fmod": fmod,
    "floor": math.floor,
    "ceil": math.ceil,
    "round": math.round,
    "trunc": trunc,
    "sign": math.sign,
    "signbit": _is_negative,
    "copysign": lambda a, b: select(_is_negative(b), -abs(a), abs(a)),
    "heaviside": lambda x, at_zero: ops.passing_nan(x, select(x == 0, at_zero, x > 0)),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "cbrt": lambda x: select(x < 0, -((-x) ** (1 / 3)), x ** (1 / 3)),
    "hypot": _hypot,
    "exp": exponential.exp,
    "exp2": lambda x: 2**x,
    "log2": lambda x: ops.log(x) / _LN2,
    "log10": lambda x: ops.log(x) / log(10),
    "logaddexp": _logaddexp,
    "xlogy": lambda x, y: _times_log(x, y, ops.log(y)),
    "xlog1py": lambda x, y: _times_log(x, y, ops.log1p(y)),
    "sin": periodic.sin,
    "tan": lambda x: ops.sin(x) / ops.cos(x),
    "sinc": lambda x: math.sinc(pi * x),
    "asin": _asin,
    "acos": _acos,
    "atan": sigmoidal.atan,
    "atan2": _atan2,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": sigmoidal.tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": lambda x: (ops.log1p(x) - ops.log1p(-x)) / 2,
    "sigmoid": sigmoidal.sigmoid,
    "log_sigmoid": exponential.log_sigmoid,
    "logit": logit,
    "log_ndtr": _log_ndtr,
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: select((a >= b) | (b != b), a, b),
    "fmin": lambda a, b: select((a <= b) | (b != b), a, b),
    "clamp": clamp,
    "where": select,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == INF,
    "isfinite": lambda x: ops.is_finite(number(x)),
    "nan_to_num": _nan_to_num,
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_not": _logical(operator.invert),
    "logical_xor": _logical(lambda a, b: (a | b) & ~(a & b)),
}
