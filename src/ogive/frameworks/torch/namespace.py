"""torch's spelling of the array operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.graph.program import Program, Shape
from ogive.lowering.passes import Dialect
from ogive.targets import arrays, geometry


class Namespace(arrays.Namespace):
    def __init__(self, device: torch.device, dialect: Dialect = arrays.EAGER) -> None:
        super().__init__(torch, dialect)
        self.device = device

    def constant(self, value: Any, dtype: Any) -> Tensor:
        return torch.tensor(value, dtype=dtype, device=self.device)

    def cast(self, array: Tensor, dtype: Any) -> Tensor:
        return (
            array
            if array.dtype == dtype and array.device == self.device
            else array.to(self.device, dtype)
        )

    def broadcast_to(self, array: Tensor, shape: Shape) -> Tensor:
        return array.expand(shape)

    def positions(self, length: int, dtype: Any) -> Tensor:
        return torch.arange(length, dtype=dtype, device=self.device)

    def ranks(self, x: Tensor) -> Tensor:
        return torch.argsort(torch.argsort(-x, dim=-1, stable=True), dim=-1)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        try:
            return tuple(torch.broadcast_shapes(*shapes))
        except RuntimeError:
            raise geometry.broadcast_error(shapes) from None

    def for_float64(self) -> Namespace:
        # Apple's GPUs have no float64.
        return Namespace(torch.device("cpu"), self.dialect) if self.device.type == "mps" else self


def evaluate(
    program: Program, values: Sequence[Any], dialect: Dialect = arrays.EAGER
) -> list[Tensor]:
    return arrays.evaluate(program, values, Namespace(values[0].device, dialect))
