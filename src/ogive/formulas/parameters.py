"""How a formula's named parameters become a program's numbered inputs."""

from __future__ import annotations

import difflib
import inspect
import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from ogive.graph.node import Node, TraceError, const, var

type Default = float | tuple[float, ...]  # a tuple is a list of coefficients
# The parameters that a call gives: a name, or the name and length of a list.
type Signature = tuple[str | tuple[str, int], ...]
type Symbols = dict[str, Any]

MAX_COEFFICIENTS = 64
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def declared_by(signature: inspect.Signature, name: str) -> tuple[tuple[str, ...], dict[str, Any]]:
    """A function's required arguments, and the defaults of its other ones. The first counts as
    required in any case."""
    arguments = list(signature.parameters.values())
    required = [a.name for i, a in enumerate(arguments) if not i or a.default is a.empty]
    defaults = {a.name: a.default for a in arguments if a.name not in required}
    if not arguments or "x" in defaults or any(a.kind in _VARIADIC for a in arguments):
        raise TraceError(
            f"cannot trace {name}: a formula takes its inputs first and then named parameters, as "
            "in f(x, alpha=1.0)."
        )
    return tuple(required), defaults


def free_name(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name


def flatten(
    defaults: Mapping[str, Default], params: Mapping[str, Any]
) -> tuple[Signature, list[Any]]:
    """A call's signature, and its values with each coefficient of a list on its own."""
    signature: list[str | tuple[str, int]] = []
    values = []
    for name, value in params.items():
        if isinstance(defaults.get(name), tuple):
            coefficients = _coefficients(name, value)
            signature.append((name, len(coefficients)))
            values += coefficients
        else:
            signature.append(name)
            values.append(value)
    return tuple(signature), values


def _coefficients(name: str, value: Any) -> list[Any]:
    if not isinstance(value, list | tuple) and not getattr(value, "ndim", 0):
        raise TypeError(
            f"{name} is a list of coefficients: pass a sequence, or an array whose first axis "
            "runs over them."
        )
    if len(value) > MAX_COEFFICIENTS:
        raise ValueError(
            f"{name} has {len(value)} coefficients, and the limit is {MAX_COEFFICIENTS}. In an "
            "array of coefficients, their own axis must come first."
        )
    return list(value.to_numpy() if hasattr(value, "columns") else value)  # not a frame's names


def symbols(
    owner: str, defaults: Mapping[str, Default], signature: Signature, first: int
) -> tuple[Symbols, int]:
    """Variables from `first` on for the given parameters and constants for the rest; the count."""
    result: Symbols = {name: _each(const, default) for name, default in defaults.items()}
    index = itertools.count(first)
    for given in signature:
        if isinstance(given, tuple):
            result[given[0]] = tuple(var(next(index)) for _ in range(given[1]))
        elif given in defaults:
            result[given] = var(next(index))
        else:
            raise TypeError(unknown_parameter(owner, given, defaults))
    return result, next(index)


def all_of(params: Mapping[str, Any]) -> Signature:
    """The signature that gives every parameter, with lists as long as those in `params`."""
    return tuple((n, len(v)) if isinstance(v, tuple) else n for n, v in params.items())


def has_lists(defaults: Mapping[str, Any]) -> bool:
    return any(isinstance(value, tuple | list) for value in defaults.values())


def leaves(params: Symbols) -> list[Node]:
    return [node for v in params.values() for node in (v if isinstance(v, tuple) else [v])]


def as_default(owner: str, name: str, value: Any) -> Default:
    entries = value if isinstance(value, list | tuple) else [value]
    if any(getattr(each, "requires_grad", False) for each in entries):
        raise TraceError(
            f"cannot trace {owner}: the default of {name} tracks gradients, but a default is a "
            "constant. Give it a number, and pass the tensor in the call or to the layer."
        )
    try:
        if not isinstance(value, str):
            return _each(float, tuple(value) if isinstance(value, list) else value)
    except (TypeError, ValueError):
        pass
    raise TraceError(
        f"cannot trace {owner}: its parameter {name} needs a number as its default, as in "
        f"{name}=1.0. Bind other settings first, with a closure."
    )


def unknown_parameter(owner: str, name: str, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {close[0]}?" if close else ""
    listing = f"Its parameters are {', '.join(known)}." if known else "It has no parameters."
    return f"{owner} has no parameter {name!r}.{hint} {listing}"


def _each(convert: Callable[[Any], Any], value: Any | Sequence[Any]) -> Any:
    return tuple(map(convert, value)) if isinstance(value, tuple) else convert(value)
