"""The mean and standard deviation of an activation under Gaussian input."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping
from typing import Any

from ogive import frameworks
from ogive.catalogue import get_formula
from ogive.formulas import Formula, Real, parameters, per_formula
from ogive.formulas.parameters import Symbols, Variant
from ogive.graph import kinks, ops
from ogive.graph.derivatives import Z
from ogive.graph.expectation import mean_and_variance
from ogive.graph.node import NAN, Node, const, number, select, var
from ogive.graph.program import Family, Program, program
from ogive.graph.walk import rewrite
from ogive.statistics.closed_forms import CLOSED_FORMS, root

_PROBES = (-1e150, 0, 1e150)  # the quadrature itself meets any other gap that matters


def moments(
    f: Formula[...] | str, /, bias: Real = 0.0, scale: Real = 1.0, **params: Real
) -> tuple[Real, Real]:
    """The mean and standard deviation of f(scale · z + bias) for a standard normal z.

    All arguments broadcast, and both results are differentiable in all of them. `params` are f's
    own. A formula that has no moments raises `ValueError`, or gives NaN where that depends on
    values that are being traced or are on a GPU.
    """
    f = get_formula(f)
    require_defined(f, params)
    variant, values = parameters.flatten(f.defaults, params)
    values = [bias, scale, *values]
    mean, std = frameworks.call(_moments_family(f), variant, values)
    if _is_concrete(std) and _any(std != std) and _all_finite(values):
        raise ValueError(
            f"{f.name} has no moments for some of these arguments: it is undefined or has a pole "
            "on part of the line, grows too fast, or oscillates too fast to integrate. Use a "
            "smaller scale, or a formula that is finite everywhere."
        )
    return mean, std


def moment_graphs(f: Formula[...], bias: Node, scale: Node, params: Symbols) -> tuple[Node, Node]:
    if f in CLOSED_FORMS:
        mean, std = CLOSED_FORMS[f](bias, scale, **params)
    else:
        mean, variance = mean_and_variance(lambda u: f.inline(u, params), bias, scale)
        std = root(variance)
    missing = _undefined(f, params)
    mean, std = select(missing, NAN, mean), select(missing, NAN, select(scale == 0, 0, std))
    return ops.strict(bias, ops.strict(scale, mean)), ops.strict(bias, ops.strict(scale, std))


def require_defined(f: Formula[...], params: Mapping[str, Any]) -> None:
    """Raise if f is undefined somewhere, as far as that can be told without breaking a trace."""
    family = _undefined_family(f)
    if family is None:
        return
    variant, values = parameters.flatten(f.defaults, params)
    if all(map(_is_concrete, values)) and _any(
        frameworks.call(family, variant, [0.0, *values])[0] > 0
    ):
        given = f" with these values of {', '.join(params)}" if params else ""
        raise ValueError(
            f"{f.name} has no moments{given}, because it is undefined on part of the real line, "
            "and Gaussian input reaches all of it. Use a formula and parameters that are defined "
            "for every x."
        )


def _undefined(f: Formula[...], params: Symbols) -> Node:
    somewhere = kinks.undefined(f.inline(Z, params))
    cases = (rewrite([somewhere], replace={Z: const(x)})[0] for x in _PROBES)
    return functools.reduce(Node.__or__, cases)


@per_formula
def _moments_family(f: Formula[...]) -> Family:
    def build(variant: Variant) -> Program:
        symbols, count = parameters.symbols(f.name, f.defaults, variant, first=2)
        return program(count, [*map(ops.precise, moment_graphs(f, var(0), var(1), symbols))])

    return Family(f"moments:{f.key}", build)


@per_formula
def _undefined_family(f: Formula[...]) -> Family | None:
    """Programs that give 1 where f is undefined somewhere, or None if it never is."""

    def build(variant: Variant) -> Program:
        symbols, count = parameters.symbols(f.name, f.defaults, variant, first=1)
        return program(count, [ops.precise(number(_undefined(f, symbols)))])

    family = Family(f"undefined:{f.key}", build)
    (answer,) = family.program(parameters.all_of(f.defaults)).outputs
    return None if answer is const(0) else family


def _is_concrete(value: Real) -> bool:
    return frameworks.adapter_for((value,)).is_concrete(value)


def _any(flags: Any) -> bool:
    return bool(flags if isinstance(flags, bool) else flags.any())


def _all_finite(values: list[Real]) -> bool:
    arrays = map(frameworks.asarray, values)
    return all((abs(array) < math.inf).all() for array in arrays)
