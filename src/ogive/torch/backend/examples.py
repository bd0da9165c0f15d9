"""What Dynamo knows of a node's value: a tensor without data, whose sizes may be symbols."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, fx

from ogive.frameworks.torch.private import first_size
from ogive.torch.backend import private

Sizes = tuple[Hashable, ...]


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def is_dense(node: fx.Node) -> bool:
    """Whether it is an ordinary tensor, with sizes that do not depend on data."""
    value = example(node)
    return private.is_plain_example(value) and None not in map(
        first_size, (*value.shape, *value.stride(), value.storage_offset())
    )


def sizes(node: fx.Node) -> Sizes:
    return tuple(map(private.expression, getattr(example(node), "shape", ())))


def entries(node: fx.Node) -> float:
    """How many it has. If that varies from call to call, it may be any number."""
    own: Any = sizes(node)
    return math.prod(own) if all(type(size) is int for size in own) else math.inf


def constant(argument: Any) -> Any:
    """An argument's value, if it is the same in every call. Otherwise it stays a node."""
    value = example(argument)
    if isinstance(argument, fx.Node):
        value = None if isinstance(value, Tensor) else private.expression(value)
        return value if type(value) in (int, float) else argument
    return value


def order(node: fx.Node) -> tuple[int, ...] | None:
    """The axes from slowest to fastest in memory, or None if the entries have gaps or overlap."""
    shape, strides = _first_layout(node)
    axes = sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1))
    step = 1
    for axis in reversed(axes):
        if shape[axis] != 1 and strides[axis] != step:
            return None
        step *= shape[axis]
    return tuple(axes)


def ranking(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The axes that take up memory, from slowest to fastest. A result's layout follows from it."""
    axes = (axis for axis, size in enumerate(shape) if size > 1 and strides[axis])
    return tuple(sorted(axes, key=lambda axis: -strides[axis]))


def ranking_of(node: fx.Node) -> tuple[int, ...]:
    return ranking(*_first_layout(node))


def _first_layout(node: fx.Node) -> list[list[int]]:
    value = example(node)
    return [[first_size(n) or 0 for n in each] for each in (value.shape, value.stride())]


def share_of_storage(node: fx.Node) -> float:
    """How much a view shows of the memory that it holds."""
    value = example(node)
    shown, held = first_size(value.numel()), first_size(value.untyped_storage().nbytes())
    return shown * value.element_size() / held if shown and held else 1.0
