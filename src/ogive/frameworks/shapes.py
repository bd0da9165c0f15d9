"""Questions about any library's arrays, whose sizes may be symbols that depend on the data."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

from ogive.frameworks import _is_compiling
from ogive.graph.program import Shape


def is_surely(condition: Any) -> bool:
    """A condition on sizes. It counts as false if only the data can decide it."""
    if not _is_symbolic(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def holds(condition: Any) -> bool:
    """A condition on sizes. If only the data can decide it, the compiled graph checks it."""
    if condition is True or not _is_symbolic(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    import ogive.frameworks.torch.private as private

    if not guard_or_true(condition):
        return False
    private.check_in_graph(condition)
    return True


def strides(array: Any) -> Sequence[int] | None:
    """An array's strides, in its library's unit, if it has some and they are no symbols."""
    if _is_compiling():
        return None
    found = array.stride() if hasattr(array, "stride") else getattr(array, "strides", None)
    return found if found and all(type(stride) is int for stride in found) else None


def dtype_text(array: Any) -> str:
    """Text that holds the name of an array's dtype."""
    if _is_compiling():  # Dynamo cannot read the dtype of a NumPy array
        array = sys.modules["torch"].as_tensor(array)
    return str(getattr(array.dtype, "type", array.dtype))  # NumPy takes long to spell a dtype


def repeated(array: Any, axis: int, length: int) -> Any:
    """`array` with this length on an axis where it has length 1."""
    if not hasattr(array, "expand"):
        return array.repeat(length, axis)
    shape: Shape = tuple(length if i == axis else -1 for i in range(-array.ndim, 0))
    return array.expand(shape)


def _is_symbolic(condition: Any) -> bool:
    if condition is True or condition is False or "torch" not in sys.modules:
        return False
    return isinstance(condition, bool | sys.modules["torch"].SymBool)  # Dynamo shows a bool
