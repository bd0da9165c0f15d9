"""The tensors that autograd saves when a program runs as a `Split`.

These are the inputs that are not dropped, the handover's array if there is one, and an *anchor* if
an input is dropped. The anchor is an empty result of the forward pass. Through it a gradient stays
connected to the inputs that were let go, so that it can be differentiated again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ogive.graph.program import Shape
from ogive.targets.geometry import PER_BYTE

_orders: list[Shape] = []
_FIRST_MARK = 1 << 30  # far above the stride that a copy of an anchor gets


class Dropped(NamedTuple):
    """What is remembered of an input that the backward pass does not read."""

    dtype: torch.dtype
    shape: Shape
    strides: Shape
    device: torch.device


def as_tensors(values: Sequence[Any], anchor: Any) -> tuple[Any, ...]:
    """With zeros for those that are dropped, which take no memory and hang on the anchor."""
    return tuple(
        anchor.sum().to(each.dtype).expand(each.shape) if type(each) is Dropped else each
        for each in values
    )


def mark(order: Shape) -> int:
    """The stride of an anchor whose packed values lie in this order of axes.

    A checkpoint computes them again, perhaps from an input that has come back in another order.
    """
    if order not in _orders:
        _orders.append(order)
    return _FIRST_MARK + _orders.index(order)


def order_of(anchor: Tensor, original: Shape) -> Shape:
    """The order of the packed values that were saved with `anchor`."""
    index = anchor.stride(0) - _FIRST_MARK
    return _orders[index] if index >= 0 else original


def unpacked(array: Tensor, inputs: Sequence[Any], order: Shape) -> Tensor:
    """The packed values as numbers, in the shape that the inputs broadcast to."""
    full = torch.broadcast_shapes(*(each.shape for each in inputs if type(each) is not float))
    shifts = torch.arange(0, 8, 8 // PER_BYTE, dtype=torch.uint8, device=array.device)
    flat = ((array[:, None] >> shifts) & 3).flatten()[: full.numel()]
    dense = flat.reshape([full[axis] for axis in order])
    return dense.movedim(tuple(range(len(order))), order).to(inputs[0].dtype)
