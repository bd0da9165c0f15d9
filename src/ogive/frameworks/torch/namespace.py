"""torch's spelling of the array operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ogive.graph.program import Program, Shape
from ogive.lowering.passes import Dialect
from ogive.targets import arrays, geometry


class Namespace(arrays.Namespace):
    def __init__(self, device: torch.device, dialect: Dialect = arrays.EAGER) -> None:
        super().__init__(torch, dialect)
        self.device = device
        self._constants: dict[tuple[str, Any], Tensor] = {}

    def takes_number(self, value: float) -> bool:
        # The ONNX exporter rounds Python numbers to float32.
        return (
            abs(value) < 1e38
            and float(np.float32(value)) == value
            and not _is_nearly_neutral(value)
        )

    def constant(self, value: Any, dtype: Any) -> Tensor:
        key = repr(value), dtype
        if key not in self._constants:
            hidden = isinstance(value, float) and _is_nearly_neutral(value)
            data = [value] if hidden else value
            self._constants[key] = torch.tensor(data, dtype=dtype, device=self.device)
        return self._constants[key]

    def cast(self, array: Tensor, dtype: Any) -> Tensor:
        return (
            array
            if array.dtype == dtype and array.device == self.device
            else array.to(self.device, dtype)
        )

    def broadcast_to(self, array: Tensor, shape: Shape) -> Tensor:
        if not torch.jit.is_tracing() and array.shape == shape:
            return array
        return array.expand(shape) if shape else array.reshape(())

    def positions(self, length: int, dtype: Any) -> Tensor:
        return torch.arange(length, dtype=dtype, device=self.device)

    def sort(self, x: Tensor) -> Tensor:
        return torch.sort(x).values

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        try:
            return tuple(torch.broadcast_shapes(*shapes))
        except RuntimeError:
            raise geometry.broadcast_error(shapes) from None

    def for_float64(self) -> Namespace:
        # Apple's GPUs have no float64.
        return Namespace(torch.device("cpu"), self.dialect) if self.device.type == "mps" else self


def _is_nearly_neutral(value: float) -> bool:
    """ONNX's optimizer drops a term or factor that is merely close to 0 or 1, if it is a scalar."""
    return 0 < abs(value) < 1e-7 or 0 < abs(value - 1) < 1e-4


def evaluate(
    program: Program, values: Sequence[Any], dialect: Dialect = arrays.EAGER
) -> list[Tensor]:
    return arrays.evaluate(program, values, Namespace(values[0].device, dialect))
