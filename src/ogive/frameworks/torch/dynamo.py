"""What torch.compile records in place of our Python. Only a compilation imports this module,
because its decorators load the compiler, which takes seconds.

It is also the adapter for Python numbers and NumPy arrays inside a compiled function.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value

from ogive.frameworks import numpy as numpy_adapter
from ogive.frameworks.torch import autograd, conversions, operator, private, routes
from ogive.graph.program import Program, ProgramFamily

_NUMBERS = (int, float)
_in_graphs: dict[
    str, ProgramFamily
] = {}  # a graph holds only the key, and we cannot tell when it is gone


@torch.compiler.allow_in_graph
def in_graph(key: str, signature: Hashable, *values: Any) -> Sequence[Tensor]:
    """`run`, as one node of Dynamo's graph. Tracing further down sees our derivative rules."""
    program = pinned(key, signature)
    if autograd.is_eager() and any(map(_has_tangent, values)):
        # A graph that runs as it is enters forward mode without telling Python.
        inputs, _ = conversions.convert(values)
        if not private.HAS_OPERATOR_RULES:
            return tuple(routes.by_public_names(program, inputs))
        plain = [each.detach() if isinstance(each, Tensor) else each for each in inputs]
        return autograd.record(program, lambda: routes.run(program, plain), inputs)
    return tuple(routes.run(program, values))


def pinned(key: str, signature: Hashable) -> Program:
    """A program of the family with this key, which from now on is never freed."""
    return _in_graphs.setdefault(key, ProgramFamily.find(key)).program(signature)


def _has_tangent(value: Any) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value, level=0)[1] is not None


@torch.compiler.allow_in_graph
def vjp_in_graph(
    key: str, wanted: tuple[bool, ...] | None, given: tuple[bool, ...], *values: Any
) -> Sequence[Tensor]:
    """The same for a backward pass under compiled autograd."""
    program = autograd.backward_program(operator.pinned(key), wanted, tuple(given))
    return tuple(routes.run(program, values))


class _Results:
    """Holds the results of `constant`. Dynamo can guard an object only if it has such a home."""


def constant(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, computed while compiling."""
    return getattr(_Results, _store(function, *fixed(arguments)))


def fixed(values: Sequence[Any]) -> list[Any]:
    """Numbers as constants: if one changes, the caller is compiled again."""
    return [guard_scalar(value) if isinstance(value, _NUMBERS) else value for value in values]


@torch.compiler.assume_constant_result
def _store(function: Callable[..., Any], *arguments: Any) -> str:
    result = function(*arguments)
    setattr(_Results, name := f"object_{id(result)}", result)
    return name


@torch.compiler.assume_constant_result
def _on_numbers(key: str, signature: Hashable, *values: float) -> str:
    """As text, which Dynamo takes for a constant, while it would try to guard a tuple."""
    return " ".join(
        map(repr, numpy_adapter.ADAPTER.call(ProgramFamily.find(key), signature, values))
    )


class TracedNumPyAdapter(numpy_adapter.NumPyAdapter):
    def asarray(self, value: Any) -> Any:
        return np.asarray(value)

    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]
    ) -> Sequence[Any]:
        if not any(isinstance(value, np.ndarray) for value in values):
            return [float(y) for y in _on_numbers(family.key, signature, *fixed(values)).split()]
        tensors = [torch.from_numpy(v) if isinstance(v, np.ndarray) else v for v in values]
        return [result.numpy() for result in in_graph(family.key, signature, *tensors)]

    def is_concrete(self, value: Any) -> bool:
        return isinstance(value, _NUMBERS) and has_static_value(value)

    def can_pair_halves(self, packed: Any) -> bool:
        return True


ADAPTER = TracedNumPyAdapter()
