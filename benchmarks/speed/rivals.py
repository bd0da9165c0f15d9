"""What the libraries' modules share: a contest, and the rivals that need no library's help."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import ogive as og


@dataclass
class Contest:
    """Calls without arguments that return the values, and then any gradients, inputs' first."""

    ours: dict[str, Callable[[], Any]]  # by interface
    peers: dict[str, Callable[[], Any]]
    copy: Callable[[], Any]  # one input into a buffer that is already in use
    to_numpy: Callable[[Any], Any]  # a sample of an array, the same entries in any layout
    clocks: dict[str, Callable[[Callable[[], Any], int], float]] = field(default_factory=dict)
    peak_memory: Callable[[Callable[[], Any]], int] | None = None


def sample(array):
    """Some 64 rows of any library's array."""
    return array[:: max(1, len(array) // 64)]


def our_function(case):
    function = og.get(case.function)
    return partial(function, **case.arguments) if case.arguments else function


def as_called(case, f):
    """A peer's elementwise f as the case calls it: plain, or as a gate."""
    if case.kind == "gated":
        return lambda gate, value: f(gate) * value
    if case.kind == "packed":
        half = case.shape[-1] // 2
        return lambda x: f(x[:, half:]) * x[:, :half]
    return f


def per_channel(case, make):
    """The formula's parameters, with `make(start)` in place of each learned number."""

    def each(value):
        return tuple(map(make, value)) if isinstance(value, tuple) else make(value)

    return {name: each(case.parameters[name]) for name in case.formula.learned}
