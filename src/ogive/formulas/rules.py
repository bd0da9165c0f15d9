"""Declared derivatives: what each argument of a rule stands for, and the node that holds them."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ogive.graph import rows
from ogive.graph.node import ZERO, Node, TraceError, hole, make, var
from ogive.graph.walk import Definition, rewrite

OUTPUT = hole("output")
_LIKE_OUTPUT = frozenset({"out", "outputs", "result", "value", "ans", "y", "fx"})


def with_partials(
    value: Node, arguments: Sequence[Node], partials: Mapping[Node, Node], *promises: bool
) -> Node:
    """`value`, with these derivatives in some of its arguments. They may use `OUTPUT`.

    A `call` sees one entry at a time, so the row's statistics become further arguments. A declared
    derivative stands for the whole dependence, so none passes through those of its argument.
    """
    declared = frozenset().union(*(argument.free for argument in partials))
    of_value, found = rows.statistics([value]), rows.statistics([value, *partials.values()])
    if any(OUTPUT.free <= each.free for each in found):
        raise TraceError(
            "a declared derivative takes a statistic of `output`. Compute that from the inputs"
        )
    if any(each.free & declared and each.free - declared for each in of_value):
        raise TraceError(
            "a statistic mixes arguments that have a declared derivative with others that have "
            "none. Declare one for each of them"
        )
    names = {node: var(i) for i, node in enumerate([*found, OUTPUT], len(arguments))}
    value, *graphs = rewrite([value, *partials.values()], replace=names)
    rules = dict(zip(partials, graphs, strict=True))
    stopped = [ZERO if each.free & declared else None for each in found]
    definition = Definition(value, (*map(rules.get, arguments), *stopped), *promises)
    return make("call", *arguments, *found, payload=definition)


def call_rule(
    rule: Callable[..., Any], x: Node, output: Node | None, params: Mapping[str, Any], x_name: str
) -> Any:
    """Call `rule` with what its arguments name. `x_name` is what the formula itself calls x.

    A first argument with any other name is x.
    """
    arguments = list(inspect.signature(rule).parameters.values())
    names = [argument.name for argument in arguments]
    if "output" in names and "output" in (x_name, *params):
        raise TraceError(
            "`output` could mean the formula's value or its argument of that name. Rename that one"
        )
    if "output" in names and output is None:
        raise TraceError("`output` is for a formula with one result. Compute it from the inputs")
    known = {"x": x, x_name: x, "output": output, **params}
    unused = [name for name in known if name not in ("x", x_name, *names)]
    bound = rule.keywords if isinstance(rule, functools.partial) else {}
    wants_x = not {"x", x_name} & {*names}
    positional: list[Any] = []
    keywords: dict[str, Any] = {}
    for index, argument in enumerate(arguments):
        name, is_first = argument.name, index == 0 and wants_x
        if argument.kind is argument.VAR_KEYWORD:
            keywords |= {each: known[each] for each in unused + ["x"] * is_first}
        elif argument.kind is argument.VAR_POSITIONAL:
            positional += [x] * is_first
        elif name not in bound:
            value = known[name] if name in known else _unknown(argument, x, is_first, unused)
            if argument.kind is argument.KEYWORD_ONLY:
                keywords[name] = value
            else:
                positional.append(value)
    return rule(*positional, **(keywords | bound))


def _unknown(argument: inspect.Parameter, x: Node, is_first: bool, unused: list[str]) -> Any:
    name, is_required = argument.name, argument.default is argument.empty
    if name in _LIKE_OUTPUT and (is_first or is_required):
        raise TraceError(
            f"it is not clear what its argument {name} stands for. Call it x for the formula's "
            "input, or output for its value"
        )
    close = difflib.get_close_matches(name, unused, n=1, cutoff=0.8)
    if close or (is_required and not is_first):
        hint = f"Did you mean {close[0]}?" if close else f"It may take {', '.join(['x', *unused])}."
        raise TraceError(
            f"its argument {name} is no parameter of the formula. {hint} Bind a constant with "
            "functools.partial"
        )
    return x if is_first else argument.default
