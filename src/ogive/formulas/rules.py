"""What each argument of a declared derivative stands for."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from ogive.graph.node import Node, TraceError

_LIKE_OUTPUT = frozenset({"out", "outputs", "result", "value", "ans", "y", "fx"})


def call_rule(
    rule: Callable[..., Any], x: Node, output: Node, params: Mapping[str, Any], x_name: str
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
    known = {"x": x, x_name: x, "output": output, **params}
    unused = [name for name in ("output", *params) if name not in names]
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
