"""torch's spelling of the array operations."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import conversions
from ogive.graph.program import Program, Shape
from ogive.lowering.passes import Dialect
from ogive.targets import arrays, geometry


class Namespace(arrays.Namespace):
    def __init__(self, device: torch.device, dialect: Dialect = arrays.EAGER) -> None:
        super().__init__(torch, dialect)
        self.device = device
        self._constants: dict[tuple[str, Any], Tensor] = {}

    def constant(self, value: Any, dtype: Any) -> Tensor:
        key = repr(value), dtype
        if key not in self._constants:
            self._constants[key] = self._new_constant(value, dtype)
        return self._constants[key]

    def _new_constant(self, value: Any, dtype: Any) -> Tensor:
        if isinstance(value, tuple):
            return torch.tensor(value, dtype=dtype, device=self.device)
        if dtype == torch.float32 and abs(value) > torch.finfo(dtype).max:
            value *= math.inf
        return torch.full((), value, dtype=dtype, device=self.device)  # with no copy from the host

    def cast(self, array: Tensor, dtype: Any) -> Tensor:
        return conversions.moved(array, self.device, dtype)

    def broadcast_to(self, array: Tensor, shape: Shape) -> Tensor:
        if not torch.jit.is_tracing() and _is_surely_equal(array.shape, shape):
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
        if conversions.has_float64(self.device):
            return self
        return type(self)(torch.device("cpu"), self.dialect)


def _is_surely_equal(first: Shape, second: Shape) -> bool:
    """Without asking a tracer about a symbolic size."""
    return str(tuple(first)) == str(tuple(second))


def evaluate(
    program: Program, values: Sequence[Any], namespace: Namespace | None = None
) -> list[Tensor]:
    results = arrays.evaluate(program, values, namespace or Namespace(values[0].device))
    # A result may be an input itself, or a broadcast view, and the caller may change it in place.
    return [result.clone() for result in results]
