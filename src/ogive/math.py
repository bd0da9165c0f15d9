"""The functions that formulas are written with. Each is accurate over the whole number line.

They also take numbers and arrays. Those of one argument are formulas themselves.
"""

from __future__ import annotations

from collections.abc import Callable
from math import e, inf, nan, pi

from ogive import frameworks
from ogive.formulas import Formula, Real, activation
from ogive.formulas.axes import Axis
from ogive.frameworks.symbols import on_symbols
from ogive.graph import ops, rows
from ogive.graph.node import Node, decide, select, var
from ogive.graph.program import Program, ProgramFamily, program
from ogive.lowering import polynomials

__all__ = [
    "abs",
    "amax",
    "atan",
    "ceil",
    "clip",
    "cos",
    "e",
    "erf",
    "erfc",
    "exp",
    "expm1",
    "exprel",
    "floor",
    "inf",
    "log",
    "log1p",
    "log1prel",
    "max",
    "mean",
    "min",
    "nan",
    "ndtr",
    "pi",
    "precise",
    "product_or_zero",
    "rarely",
    "round",
    "sigmoid",
    "sign",
    "sin",
    "sinc",
    "softplus",
    "sqrt",
    "stop_gradient",
    "straight_through",
    "sum",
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
floor, round = _primitive(ops.floor), _primitive(ops.round)


def stop_gradient(x: Real) -> Real:
    """x, with derivative 0."""
    return on_symbols(ops.stop_gradient, (x,))


def precise(x: Real) -> Real:
    """x, computed in float64 before the main pass, once for each value of the parameters in it."""
    return on_symbols(ops.precise, (x,))


def _choice(
    name: str, build: Callable[..., Node], nan_from: slice = slice(None)
) -> Callable[..., Real]:
    """`build` on symbols, and its program on numbers and arrays, where NaN gives NaN."""

    def on_arrays(count: int) -> Program:
        inputs = [var(i) for i in range(count)]
        return program(count, [ops.guarded(inputs[nan_from], build(*inputs))])

    family = ProgramFamily(f"math:{name}", on_arrays)

    def function(*values: Real) -> Real:
        if any(type(value) is Node for value in values):
            return build(*values)
        return frameworks.call(family, len(values), values)[0]

    return function


# A branch that is not taken is no input of the result.
_where = _choice("where", lambda yes, no, test: select(test, yes, no), nan_from=slice(2, 3))
_max, _min = _choice("max", ops.maximum), _choice("min", ops.minimum)
_clip = _choice("clip", ops.clip)
_rarely = _choice("rarely", lambda yes, no, test: ops.unlikely(test, yes, no), nan_from=slice(2, 3))
_product_or_zero = _choice("product_or_zero", ops.damp)
_straight_through = _choice(
    "straight_through", lambda value, other: stop_gradient(value) + ops.derivative_only(other)
)


def where(test: Real, if_true: Real, if_false: Real) -> Real:
    """`if_true if test else if_false`, without adding a path for the tracer to follow."""
    return _where(if_true, if_false, test)  # the first array sets the result's dtype


def rarely(test: Real, if_true: Real, if_false: Real) -> Real:
    """`where`, for a test that is seldom true. CPU kernels skip `if_true` while it is false."""
    return _rarely(if_true, if_false, test)


def product_or_zero(a: Real, b: Real) -> Real:
    """a · b, but 0 where b is 0, even if a is infinite."""
    return _product_or_zero(a, b)


def straight_through(value: Real, surrogate: Real) -> Real:
    """`value`, with the derivatives of `surrogate`, whose own value is not computed."""
    return _straight_through(value, surrogate)


def max(a: Real, b: Real) -> Real:
    """`a if a > b else b`."""
    return _max(a, b)


def min(a: Real, b: Real) -> Real:
    """`a if a < b else b`."""
    return _min(a, b)


def clip(x: Real, low: Real, high: Real) -> Real:
    """x limited to [low, high], with slope 0 at both corners."""
    return _clip(x, low, high)


def _statistic(name: str, build: Callable[[Real], Node], doc: str) -> Callable[..., Real]:
    on_arrays: Formula[...] = Formula(name, build, {})

    def function(x: Real, axis: Axis = -1) -> Real:
        # Inside a formula, a plain number stands for a row of that number.
        is_tracing = decide.get(None) is not None
        if axis == -1 and (type(x) is Node or (type(x) in (int, float) and is_tracing)):
            return build(x)
        return on_arrays(x, axis=axis)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"{doc} On an array, the row's axes are kept, with length 1."
    return function


sum = _statistic("sum", ops.row_sum, "The sum of the row.")
mean = _statistic("mean", rows.mean, "The mean of the row.")
amax = _statistic("amax", rows.amax, "The row's maximum. Entries that tie share its gradient.")


@activation
def abs(x: Real) -> Real:
    """|x|, with slope 0 at 0."""
    return x.__abs__()


@activation
def ceil(x: Real) -> Real:
    """The smallest whole number that is not below x."""
    return x.__ceil__()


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
