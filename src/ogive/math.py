"""The functions that formulas are written with. Each is accurate over the whole number line.

They also take numbers and arrays. Those of one argument are formulas themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from math import e, inf, nan, pi

from ogive import frameworks
from ogive.formulas import Formula, Real, activation
from ogive.graph import ops
from ogive.graph.node import Node, select, var
from ogive.graph.ops import precise, stop_gradient
from ogive.graph.program import Family, Program, program
from ogive.lowering import polynomials

__all__ = [
    "abs",
    "atan",
    "clip",
    "cos",
    "e",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "exprel",
    "inf",
    "log",
    "log1p",
    "log1prel",
    "max",
    "min",
    "nan",
    "ndtr",
    "pi",
    "precise",
    "sigmoid",
    "sign",
    "sin",
    "sinc",
    "softplus",
    "sqrt",
    "stop_gradient",
    "tanh",
    "where",
]


def _primitive(function: Callable[[Real], Node]) -> Formula[[Real]]:
    formula = activation(function)
    formula.__module__ = __name__
    return formula


exp, expm1 = _primitive(ops.exp), _primitive(ops.expm1)
log, log1p, sqrt = _primitive(ops.log), _primitive(ops.log1p), _primitive(ops.sqrt)
sin, cos, atan = _primitive(ops.sin), _primitive(ops.cos), _primitive(ops.atan)
tanh, sigmoid, softplus = _primitive(ops.tanh), _primitive(ops.sigmoid), _primitive(ops.softplus)
erf, erfc, ndtr = _primitive(ops.erf), _primitive(ops.erfc), _primitive(ops.ndtr)


def _choice(
    name: str, build: Callable[..., Node], strict_in: slice = slice(None)
) -> Callable[..., Real]:
    """`build` on symbols, and its program on numbers and arrays, where NaN gives NaN."""

    def on_arrays(count: int) -> Program:
        inputs = [var(i) for i in range(count)]
        return program(count, [ops.guarded(inputs[strict_in], build(*inputs))])

    family = Family(f"math:{name}", on_arrays)

    def function(*values: Real) -> Real:
        if any(type(value) is Node for value in values):
            return build(*values)
        return frameworks.call(family, len(values), values)[0]

    return function


# A branch that is not taken is no input of the result.
_where = _choice("where", lambda yes, no, test: select(test, yes, no), strict_in=slice(2, 3))
_max, _min = _choice("max", ops.maximum), _choice("min", ops.minimum)
_clip = _choice("clip", ops.clip)


def where(test: Real, if_true: Real, if_false: Real) -> Real:
    """`if_true if test else if_false`, without adding a path for the tracer to follow."""
    return _where(if_true, if_false, test)  # the first array sets the result's dtype


def max(a: Real, b: Real) -> Real:
    """`a if a > b else b`."""
    return _max(a, b)


def min(a: Real, b: Real) -> Real:
    """`a if a < b else b`."""
    return _min(a, b)


def clip(x: Real, low: Real, high: Real) -> Real:
    """x limited to [low, high], with slope 0 at both corners."""
    return _clip(x, low, high)


@activation
def abs(x: Real) -> Real:
    """|x|, with slope 0 at 0."""
    return x.__abs__()


@activation
def sign(x: Real) -> Real:
    """−1, 0 or 1."""
    return 1 if x > 0 else -1 if x < 0 else 0


@activation(smooth=True)
def sinc(x: Real) -> Real:
    """sin(x) / x, and 1 at 0."""
    if x * x < 2.25:
        return ops.series(x * x, (1, *polynomials.SIN_REST), 0, 2.25)
    return ops.sin(select(ops.is_finite(x), x, 0)) / x


@activation(smooth=True)
def exprel(x: Real) -> Real:
    """(e^x − 1) / x, and 1 at 0."""
    if x * x < 1:
        return ops.series(x, (1, *polynomials.EXPM1_REST), -1, 1)
    # e^x overflows before the quotient does.
    return ops.rarely(x > 64, ops.exp(x - ops.log(ops.minimum(x, 1e4))), ops.expm1(x) / x)


@activation(smooth=True)
def log1prel(x: Real) -> Real:
    """ln(1 + x) / x, and 1 at 0."""
    if x * x < 0.25:  # 2 atanh(s) / x, with s = x / (2 + x)
        share = 1 / (2 + x)
        return 2 * share * ops.series((x * share) ** 2, (1, *polynomials.ATANH_REST), 0, 1 / 9)
    return 0 if x == inf else ops.log1p(x) / x
