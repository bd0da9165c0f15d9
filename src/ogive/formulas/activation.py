"""The decorator that turns a scalar Python function into a formula."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

from ogive import spellings
from ogive.formulas import parameters
from ogive.formulas.formula import Domains, Formula, Real
from ogive.formulas.parameters import Signature
from ogive.formulas.rules import OUTPUT, call_rule, with_partials
from ogive.formulas.snapshot import Snapshot
from ogive.graph.limits import ScopeError
from ogive.graph.node import Node, TraceError, decide, hole
from ogive.graph.trace import no_lookups, trace

Rule = Callable[..., Real]
_OPTIONS = ("derivative", "smooth", "learned", "shared", "domains", "moment_domains")


@overload
def activation[**P](function: Callable[P, Real], /, **options: Any) -> Formula[P]: ...
@overload
def activation[**P](
    *,
    derivative: Rule | Mapping[str, Rule] | None = None,
    smooth: bool = False,
    learned: Iterable[str] = (),
    shared: Iterable[str] = (),
    domains: Domains | None = None,
    moment_domains: Domains | None = None,
) -> Callable[[Callable[P, Real]], Formula[P]]: ...
def activation(function: Callable[..., Real] | None = None, /, **options: Any) -> Any:
    """Trace a function of numbers into a `Formula`.

    Arguments without a default are its inputs, and the others its parameters. It may return a
    tuple, and may use arithmetic, comparisons, `if`, `ogive.math`, other formulas, and the
    functions of torch, JAX or NumPy. It may also be one of those, or a module without parameters.

    Args:
        derivative: A function to use as the derivative in the first input, or a mapping from
            arguments' names to such functions. They may be exact or surrogates. Each takes what its
            arguments name: inputs, parameters, and the formula's value as `output`.
        smooth: Says that the branches make no kink, so that `kinks` leaves them out.
        learned: The parameters that a layer learns by default.
        shared: The parameters of which it learns one value for all channels by default.
        domains: For each parameter that has one, the interval (low, high) to keep it in.
        moment_domains: Narrower intervals for normalized layers, outside which it has no moments.
    """
    for option in options.keys() - _OPTIONS:
        raise TypeError(parameters.unknown_parameter("ogive.activation", option, _OPTIONS))
    if function is None:
        return functools.partial(activation, **options)
    return spellings.formula_for(function, _formula, **options)


def _formula(
    function: Callable[..., Real],
    *,
    derivative: Rule | Mapping[str, Rule] | None = None,
    smooth: bool = False,
    **settings: Any,
) -> Formula[...]:
    name = getattr(function, "__name__", type(function).__name__)
    signature = spellings.without_flags(inspect.signature(function))
    inputs, defaults = parameters.declared_by(signature, name)
    x_name = inputs[0]
    rules = {x_name: derivative} if callable(derivative) else dict(derivative or {})
    for wrt in rules:
        if wrt not in ("x", *inputs, *defaults):
            raise ValueError(parameters.unknown_parameter(name, wrt, [*inputs[1:], *defaults]))
        if isinstance(defaults.get(wrt), tuple | list):
            raise ValueError(f"a derivative cannot be declared for the list {wrt}. Leave it out.")

    module = getattr(function, "__module__", None) or ""
    is_ours = module.startswith("ogive.")

    def run(function: Rule, x: Node, /, **params: Any) -> Real:
        if is_ours:
            return function(x, **params)
        return spellings.on_nodes(function, [x, *map(params.get, inputs[1:])], x, **params)

    def run_rule(rule: Rule, x: Node, output: Node | None, params: Mapping[str, Any]) -> Real:
        rule = spellings.with_inputs_only(rule) if spellings.is_built_in(rule) else rule

        def call(x: Real, output: Real, /, **params: Real) -> Real:
            return call_rule(rule, x, output, params, x_name)

        if is_ours:
            return call(x, output, **params)
        arrays = [x, output, *map(params.get, inputs[1:])]
        return spellings.on_nodes(call, arrays, x, output, **params)

    def body_for(function: Rule, rules: Mapping[str, Rule]) -> Rule:
        def with_rules(x: Node, /, **params: Any) -> Real:
            value = trace(lambda: run(function, x, **params), "its value")
            given = x, OUTPUT if value.length is None else None, params
            partials = {}
            for wrt, rule in rules.items():
                slope = trace(functools.partial(run_rule, rule, *given), f"its derivative in {wrt}")
                if slope.length != value.length:
                    raise TraceError(f"its derivative in {wrt} must return one for each result")
                partials[params.get(wrt, x)] = slope.nodes
            arguments, promises = [x, *parameters.leaves(params)], (smooth and is_ours, smooth)
            calls = [
                with_partials(node, arguments, {a: p[k] for a, p in partials.items()}, *promises)
                for k, node in enumerate(value.nodes)
            ]
            return value.as_returned(calls)

        return with_rules if rules or smooth else functools.partial(run, function)

    body = body_for(function, rules)
    if not is_ours and parameters.has_lists(defaults):
        snapshot = Snapshot(function, rules)
        body = _as_it_was(body, body_for(*snapshot.values), snapshot)
    with contextlib.nullcontext() if is_ours else no_lookups:
        if decide.get(None) is not None:  # another formula is being traced
            others = dict.fromkeys(inputs[1:], 0.0) | defaults
            runs = [functools.partial(run_rule, rule) for rule in rules.values()]
            _require_own_symbols(name, functools.partial(run, function), runs, others)
        formula: Formula[...] = Formula(
            name, body, defaults, inputs=inputs, doc=function.__doc__, **settings
        )
    formula.__module__ = module or __name__
    return formula


def _as_it_was(body: Rule, copied: Rule, snapshot: Snapshot) -> Rule:
    """`body` for the lengths that it is first traced with, and its copy for any other."""
    first: list[Signature] = []

    def unchanged(x: Node, /, **params: Any) -> Real:
        first[:] = first or [parameters.all_of(params)]
        if parameters.all_of(params) == first[0]:
            return body(x, **params)
        snapshot.require_unchanged()
        with no_lookups:
            return copied(x, **params)

    return unchanged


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
    runs: list[Callable[[], Real]] = [functools.partial(rule, x, fresh(), params) for rule in rules]
    for run in (lambda: function(x, **params), *runs):
        if any(node.free - {symbol.payload for symbol in own} for node in trace(run, name).nodes):
            raise ScopeError(
                f"the inner formula {name} uses an argument of the formula around it. Pass that "
                "value as a parameter, or make the inner one a plain function"
            )
