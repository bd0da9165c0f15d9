"""One `Adapter` for each array library, found from an array's type without importing any."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from numpy import ndarray

from ogive.frameworks import labelled, symbols
from ogive.frameworks import numpy as numpy_adapter
from ogive.frameworks.adapter import Adapter
from ogive.frameworks.views import Views, inward, outward
from ogive.graph.node import Node
from ogive.graph.program import ProgramFamily

_NUMPY_TYPES = (ndarray, float, int)
_SYMBOLS = (Node, symbols.StandIn)
_adapters: dict[type, Adapter] = {}  # to spare each call an import statement


def call(family: ProgramFamily, signature: Hashable, values: Sequence[Any]) -> Sequence[Any]:
    """Run one of a family's programs in the library that `values` belong to."""
    return adapter_for(values).call(family, signature, values)


def call_on_views(
    family: ProgramFamily, signature: Hashable, values: Sequence[Any], views: Views
) -> Sequence[Any]:
    """The results of a program that takes its arrays rearranged."""
    adapter = adapter_for(values)
    if (results := adapter.call_without_reshaping(family, signature, values, views)) is not None:
        return results
    results = adapter.call(family, signature, inward(values, views, _moveaxis))
    return [outward(y, views[i], _moveaxis) for i, y in enumerate(results, len(values))]


def are_symbols(values: Sequence[Any]) -> bool:
    """Whether a formula is being called inside another."""
    return adapter_for(values) is symbols.ADAPTER


def asarray(value: Any) -> Any:
    """`value` as an array of its own library."""
    return adapter_for((value,)).asarray(value)


def _moveaxis(array: Any, source: int, destination: int) -> Any:
    return adapter_for((array,)).moveaxis(array, source, destination)


def adapter_for(values: Sequence[Any]) -> Adapter:
    """The adapter for the first framework array among `values`, or else NumPy's."""
    if _is_compiling():  # Dynamo traces this function, and would guard on the table
        import ogive.frameworks.torch.dynamo as dynamo

        return _search(values) or dynamo.ADAPTER
    adapter = _adapters.get(type(values[0]))
    if adapter is None and (adapter := _search(values[:1])):
        _adapters[type(values[0])] = adapter
    return adapter or _search(values[1:]) or numpy_adapter.ADAPTER


def _search(values: Sequence[Any]) -> Adapter | None:
    # Dynamo follows import statements, but not importlib.
    for value in values:
        if type(value) in _NUMPY_TYPES:
            continue
        if issubclass(type(value), _SYMBOLS):
            return symbols.ADAPTER
        if hasattr(value, "__torch_function__"):
            import ogive.frameworks.torch as torch_adapter

            return torch_adapter.ADAPTER
        jax = sys.modules.get("jax")
        if jax and (isinstance(value, jax.Array) or hasattr(value, "__jax_array__")):
            import ogive.frameworks.jax as jax_adapter

            return jax_adapter.ADAPTER
        if labelled.has_labels(value):
            return labelled.ADAPTER
    return None


def untraced[T](function: Callable[..., T], *constants: Hashable) -> T:
    """`function(*constants)`. torch.compile calls it while compiling, and does not look inside."""
    if _is_compiling():
        import ogive.frameworks.torch.dynamo as dynamo

        return dynamo.constant(function, *constants)
    return function(*constants)


def _is_compiling() -> bool:
    return "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_dynamo_compiling()
