"""The decorator that turns a scalar Python function into a formula."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ParamSpec, overload

from ogive.formulas import parameters
from ogive.formulas.formula import Domains, Formula, Real
from ogive.graph.node import Node, TraceError, decide, hole, make, var
from ogive.graph.trace import trace
from ogive.graph.walk import Definition

P = ParamSpec("P")
Rule = Callable[..., Real]
_OPTIONS = ("derivative", "smooth", "learned", "domains", "moment_domains")


@overload
def activation(function: Callable[P, Real], /, **options: Any) -> Formula[P]: ...
@overload
def activation(
    *,
    derivative: Rule | Mapping[str, Rule] | None = None,
    smooth: bool = False,
    learned: Iterable[str] = (),
    domains: Domains | None = None,
    moment_domains: Domains | None = None,
) -> Callable[[Callable[P, Real]], Formula[P]]: ...
def activation(function: Callable[..., Real] | None = None, /, **options: Any) -> Any:
    """Trace a function of a number x, and of parameters with defaults, into a `Formula`.

    The function may use arithmetic, comparisons, `if`, `ogive.math` and other formulas.

    Args:
        derivative: A function to use as the derivative in x, or a mapping from "x" and parameters'
            names to such functions. They may be exact or surrogates. Each takes x, whichever of
            the parameters it names, and the formula's value if it has an argument `output`.
        smooth: Promises that the branches make no kink and that declared derivatives are exact,
            which lets the moments skip those branches.
        learned: The parameters that a layer learns by default.
        domains: For each parameter that has one, the interval (low, high) to keep it in.
        moment_domains: Narrower intervals for normalized layers, outside which it has no moments.
    """
    for option in options.keys() - _OPTIONS:
        raise TypeError(parameters.unknown_parameter("ogive.activation", option, _OPTIONS))
    if function is None:
        return functools.partial(activation, **options)
    return _formula(function, **options)


def _formula(
    function: Callable[..., Real],
    *,
    derivative: Rule | Mapping[str, Rule] | None = None,
    smooth: bool = False,
    **settings: Any,
) -> Formula[...]:
    name = getattr(function, "__name__", type(function).__name__)
    defaults = _defaults(function, name)
    rules = {"x": derivative} if callable(derivative) else dict(derivative or {})
    for wrt in rules:
        if wrt != "x" and wrt not in defaults:
            raise ValueError(parameters.unknown_parameter(name, wrt, defaults))
        if isinstance(defaults.get(wrt), tuple | list):
            raise ValueError(f"a derivative cannot be declared for the list {wrt}. Leave it out.")

    if decide.get(None) is not None:  # another formula is being traced
        _require_own_symbols(name, function, rules.values(), defaults)

    def with_rules(x: Node, /, **params: Any) -> Node:
        arguments = [x, *parameters.leaves(params)]
        available = {"output": var(len(arguments))} | params
        declared = {
            params.get(wrt, x): trace(_bind(rule, x, available), f"its derivative in {wrt}")
            for wrt, rule in rules.items()
        }
        value = trace(lambda: function(x, **params), "its value")
        definition = Definition(value, tuple(map(declared.get, arguments)), smooth)
        return make("call", *arguments, payload=definition)

    body = with_rules if rules or smooth else function
    formula: Formula[...] = Formula(name, body, defaults, doc=function.__doc__, **settings)
    formula.__module__ = getattr(function, "__module__", None) or __name__
    return formula


def _defaults(function: Callable[..., Real], name: str) -> dict[str, Any]:
    arguments = list(inspect.signature(function).parameters.values())
    variadic = any(a.kind in (a.VAR_POSITIONAL, a.VAR_KEYWORD) for a in arguments)
    if not arguments or variadic or any(a.name == "x" for a in arguments[1:]):
        raise TraceError(
            f"cannot trace {name}: a formula takes x first and then named parameters, as in "
            "f(x, alpha=1.0)."
        )
    return {argument.name: argument.default for argument in arguments[1:]}


def _require_own_symbols(
    name: str, function: Rule, rules: Iterable[Rule], defaults: Mapping[str, Any]
) -> None:
    """Raise if a function uses an enclosing formula's symbols, which would pass for its own."""
    own: list[Node] = []

    def fresh(default: Any = 0.0) -> Any:
        if isinstance(default, tuple | list):
            return tuple(map(fresh, default))
        own.append(hole(f"argument {len(own)} of {id(own)}"))
        return own[-1]

    x, params = fresh(), {key: fresh(default) for key, default in defaults.items()}
    runs = [_bind(rule, x, {"output": fresh()} | params) for rule in rules]
    for run in (lambda: function(x, **params), *runs):
        if trace(run, name).free - {symbol.payload for symbol in own}:
            raise TraceError(
                f"the inner formula {name} uses an argument of the formula around it. Pass that "
                "value as a parameter, or make the inner one a plain function"
            )


def _bind(rule: Rule, x: Node, available: Mapping[str, Any]) -> Callable[[], Real]:
    wanted = list(inspect.signature(rule).parameters.values())[1:]
    if any(argument.kind is argument.VAR_KEYWORD for argument in wanted):
        return lambda: rule(x, **available)
    return lambda: rule(x, **{a.name: available[a.name] for a in wanted if a.name in available})
