"""The mean and standard deviation of an activation under Gaussian input."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ogive import frameworks
from ogive.catalogue import get_formula
from ogive.formulas import Formula, Real, parameters, per_formula
from ogive.formulas.parameters import Signature, Symbols
from ogive.graph import kinks, ops
from ogive.graph.expectation import mean_and_variance, value_alone
from ogive.graph.features import may_diverge
from ogive.graph.node import NAN, Node, const, number, select, var
from ogive.graph.pieces import Pieces, U, fill
from ogive.graph.program import Program, ProgramFamily, program
from ogive.statistics.closed_forms import CLOSED_FORMS, root

Summary = Callable[[Node, Node], Sequence[Node]]

_PROBES = (-1e150, 0, 1e150)  # the quadrature itself meets any other gap that matters


def moments(
    f: Callable[..., Any] | str, bias: Real = None, scale: Real = None, /, **params: Real
) -> tuple[Real, Real]:
    """The mean and standard deviation of f(scale · z + bias) for a standard normal z.

    `bias` and `scale` are 0 and 1 by default, and may be given by name. The other `params` are f's
    own. All arguments broadcast, and both results are differentiable in all of them.

    Moments that do not exist, or that cannot be made sure of, raise `ValueError`. They are NaN
    where that depends on values that are being traced or are on a GPU, and so is such a gradient.
    """
    f = get_formula(f)
    bias, scale = _gaussian(f, "bias", bias, 0.0, params), _gaussian(f, "scale", scale, 1.0, params)
    mean, std = statistics(f, _mean_and_std, bias, scale, params)
    return mean, std


def _gaussian(f: Formula[...], name: str, given: Real, default: float, params: Any) -> Real:
    """The input's bias or scale. It is taken out of `params` if it came by name."""
    if given is not None:
        if name in params and name not in f.defaults:
            raise TypeError(f"moments got {name} both by position and by name. Give it once.")
        return given
    if name in params and name in f.defaults:
        raise TypeError(
            f"{name}= could mean the Gaussian's {name} or {f.name}'s own. Give the Gaussian's bias "
            f"and scale by position, as in moments(f, 0.0, 1.0, {name}=...)."
        )
    return params.pop(name, default)


def _mean_and_std(mean: Node, std: Node) -> Sequence[Node]:
    return mean, std


def statistics(
    f: Formula[...], summary: Summary, bias: Real, scale: Real, params: Mapping[str, Real]
) -> Sequence[Real]:
    """`summary(mean, std)`, computed in float64 and rounded once."""
    require_defined(f, params)
    signature, values = parameters.flatten(f.defaults, params)
    # A program's first input takes the arrays' dtype, which may be too narrow for the bias.
    lead = [0.0] if isinstance(bias, int | float) else []
    values = [*lead, bias, scale, *values]
    results = frameworks.call(_family(f, summary), (len(lead), signature), values)
    if any(_is_concrete(each) and _any(each != each) for each in results) and _all_finite(values):
        raise ValueError(
            f"{f.name} has no moments for some of these arguments, or none that can be made sure "
            "of: it is undefined or has a pole on part of the line, grows too fast, or oscillates "
            "too fast to integrate. Use a smaller scale, or a formula that is finite everywhere."
        )
    return results


def moment_graphs(f: Formula[...], bias: Node, scale: Node, params: Symbols) -> tuple[Node, Node]:
    if f in CLOSED_FORMS:
        mean, std = CLOSED_FORMS[f](bias, scale, **params)
    else:
        mean, variance = mean_and_variance(lambda u: f.inline(u, params), bias, scale)
        std = root(variance)
    missing = _undefined(f, params)
    mean, std = select(missing, NAN, mean), select(missing, NAN, select(scale == 0, 0, std))
    return ops.passing_nan(bias, ops.passing_nan(scale, mean)), ops.passing_nan(
        bias, ops.passing_nan(scale, std)
    )


def require_defined(f: Formula[...], params: Mapping[str, Any]) -> None:
    """Raise if f is undefined somewhere, as far as that can be told without breaking a trace."""
    family = _undefined_family(f)
    if family is None:
        return
    signature, values = parameters.flatten(f.defaults, params)
    if all(map(_is_concrete, values)) and _any(
        frameworks.call(family, signature, [0.0, *values])[0] > 0
    ):
        given = f" with these values of {', '.join(params)}" if params else ""
        raise ValueError(
            f"{f.name} has no moments{given}, because it is undefined on part of the real line, "
            "and Gaussian input reaches all of it. Use a formula and parameters that are defined "
            "for every x."
        )


def require_moments(f: Formula[...], bias: Real, scale: Real, params: Mapping[str, Any]) -> None:
    """`require_defined`, and the whole integral too for the few formulas whose may be infinite."""
    values = [bias, scale, *parameters.flatten(f.defaults, params)[1]]
    if _may_diverge(f) and all(map(_is_concrete, values)):
        statistics(f, _mean_and_std, bias, scale, params)
    else:
        require_defined(f, params)


@per_formula
def _may_diverge(f: Formula[...]) -> bool:
    symbols, _ = parameters.symbols(f.name, f.defaults, parameters.all_of(f.defaults), first=0)
    return may_diverge(Pieces.split(value_alone(f.inline(U, symbols))))


def _undefined(f: Formula[...], params: Symbols) -> Node:
    somewhere = kinks.undefined(f.inline(U, params))
    return functools.reduce(Node.__or__, (fill([somewhere], {U: const(x)})[0] for x in _PROBES))


@per_formula
def _family(f: Formula[...], summary: Summary) -> ProgramFamily:
    def build(signature: tuple[int, Signature]) -> Program:
        first = signature[0]
        symbols, count = parameters.symbols(f.name, f.defaults, signature[1], first=first + 2)
        results = summary(*moment_graphs(f, var(first), var(first + 1), symbols))
        return program(count, [*map(ops.precise, results)])

    return ProgramFamily(f"{summary.__name__}:{f.key}", build)


@per_formula
def _undefined_family(f: Formula[...]) -> ProgramFamily | None:
    """Programs that give 1 where f is undefined somewhere, or None if it never is."""

    def build(signature: Signature) -> Program:
        symbols, count = parameters.symbols(f.name, f.defaults, signature, first=1)
        return program(count, [ops.precise(number(_undefined(f, symbols)))])

    family = ProgramFamily(f"undefined:{f.key}", build)
    (answer,) = family.program(parameters.all_of(f.defaults)).outputs
    return None if answer is const(0) else family


def _is_concrete(value: Real) -> bool:
    return frameworks.adapter_for((value,)).is_concrete(value)


def _any(flags: Any) -> bool:
    return bool(flags if isinstance(flags, bool) else flags.any())


def _all_finite(values: list[Real]) -> bool:
    arrays = map(frameworks.asarray, values)
    return all((abs(array) < math.inf).all() for array in arrays)
