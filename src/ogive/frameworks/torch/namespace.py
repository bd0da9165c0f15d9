"""torch's spelling of the array operations."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import conversions, kernels
from ogive.graph.calls import without_steering
from ogive.graph.program import Program, Shape, program
from ogive.graph.walk import precise_values
from ogive.lowering.passes import Dialect
from ogive.lowering.quadrature.panels import ROW_LENGTH
from ogive.memo import memoized
from ogive.targets import arrays, blocks, geometry

# Loops run to their limit, and quadrature takes a fixed grid, so that no value has to be read.
_WITHOUT_WAITING = dataclasses.replace(arrays.EAGER, adaptive=False)
_CPU = torch.device("cpu")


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

    def zeros(self, shape: Shape, dtype: Any) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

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
        return type(self)(_CPU, self.dialect)


class _Eager(Namespace):
    """For operations that run at once. On a device they neither copy from the host nor wait."""

    def _new_constant(self, value: Any, dtype: Any) -> Tensor:
        if not isinstance(value, tuple) or self.device == _CPU:
            return super()._new_constant(value, dtype)
        # A quadrature's table is one panel's, and the same again at a fixed distance.
        first = torch.stack([self.constant(each, dtype) for each in value[:ROW_LENGTH]])
        panels = len(value) // ROW_LENGTH
        distance = (value[-1] - value[ROW_LENGTH - 1]) / max(panels - 1, 1)
        return (first + distance * self.positions(panels, dtype)[:, None]).flatten()

    def first_stage(self, original: Program, inputs: Sequence[Any], bits: int) -> Any:
        """A device without float64 leaves this to the CPU, where a kernel can do it."""
        stage, used = _first_stage(original)
        if conversions.has_float64(self.device) or not kernels.has_kernels(_CPU):
            return None
        dtype = torch.float64 if bits == 64 else torch.float32
        given: list[Any] = [each if i in used else 0.0 for i, each in enumerate(inputs)]
        given[0] = torch.tensor(given[0], device=_CPU) if type(given[0]) is float else given[0]
        values = [v if type(v) is float else conversions.moved(v, _CPU, dtype) for v in given]
        ready = kernels.prepare(stage, values)
        return ready and ready[0].run(ready[1], False)


@memoized
def _first_stage(original: Program) -> tuple[Program, frozenset[Any]]:
    precise = precise_values(without_steering(original.outputs))
    return program(original.inputs, precise), frozenset().union(*(node.free for node in precise))


def evaluate_into(outputs: Sequence[Tensor], program: Program, values: Sequence[Any]) -> None:
    """Compute the outputs here and now, in little memory."""
    device = values[0].device
    # Without float64, the host computes moments, and can look at them as it goes.
    may_look = device == _CPU or (not conversions.has_float64(device) and not program.has_rows)
    namespace = _Eager(device, arrays.EAGER if may_look else _WITHOUT_WAITING)
    blocks.evaluate_into(outputs, program, values, namespace)


def _is_surely_equal(first: Shape, second: Shape) -> bool:
    """Without asking a tracer about a symbolic size."""
    return str(tuple(first)) == str(tuple(second))


def evaluate(
    program: Program, values: Sequence[Any], namespace: Namespace | None = None
) -> list[Tensor]:
    results = arrays.evaluate(program, values, namespace or Namespace(values[0].device))
    # A result may be an input itself, or a broadcast view, and the caller may change it in place.
    return [result.clone() for result in results]
