"""One adapter for each array library, found from an array's type without importing any library.

An adapter has `call(family, variant, values)`, for arrays and Python numbers, and the helpers
`asarray`, `moveaxis`, `promote` and `is_concrete`.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any

from numpy import ndarray

from ogive.frameworks import symbols
from ogive.graph.node import Node
from ogive.graph.program import Family

_NUMPY_TYPES = (ndarray, float, int)


def call(family: Family, variant: Hashable, values: Sequence[Any]) -> Sequence[Any]:
    """Run one of a family's programs in the library that `values` belong to."""
    return adapter_for(values).call(family, variant, values)


def adapter_for(values: Sequence[Any]) -> ModuleType:
    """The adapter for the first framework array among `values`, or else NumPy's."""
    # Dynamo traces this function. It follows import statements, but not importlib.
    for value in values:
        if hasattr(value, "__torch_function__"):
            import ogive.frameworks.torch as torch_adapter

            return torch_adapter
        if type(value) in _NUMPY_TYPES:
            continue
        if type(value) is Node:
            return symbols
        jax = sys.modules.get("jax")
        if jax and (isinstance(value, jax.Array) or hasattr(value, "__jax_array__")):
            import ogive.frameworks.jax as jax_adapter

            return jax_adapter
    import ogive.frameworks.numpy as numpy_adapter

    return numpy_adapter
