"""PyTorch tensors. Plain ones go straight to a kernel; all else goes through a custom operator."""

from __future__ import annotations

import numbers
from collections.abc import Hashable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ogive.frameworks.errors import mixed_libraries, unsupported_dtype
from ogive.frameworks.torch import autograd, fx, kernels
from ogive.frameworks.views import Views
from ogive.graph.program import Family, Program

moveaxis = torch.movedim


def asarray(value: Any) -> Tensor:
    if isinstance(value, Proxy):
        raise TypeError(
            "torch.fx.symbolic_trace knows no shapes, which a function along an axis needs. Call "
            "it from a function that is marked with torch.fx.wrap, or use torch.export."
        )
    return value


def promote(x: Tensor, other: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, other.dtype))


def is_concrete(value: Tensor) -> bool:
    """Whether reading the value neither breaks a trace nor waits for a device."""
    if torch.compiler.is_compiling() or not autograd.is_eager():
        return False
    return type(value) in kernels.PLAIN and value.is_cpu


def needs_halves(packed: Tensor) -> bool:
    """The standard operators of an export do better on two arrays than on rows of two."""
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def call(family: Family, variant: Hashable, values: Sequence[Any]) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        import ogive.frameworks.torch.dynamo as dynamo

        return dynamo.in_graph(family.key, variant, *values)
    return run(family.program(variant), values)


def call_directly(
    family: Family, variant: Hashable, values: Sequence[Any], views: Views
) -> Sequence[Tensor] | None:
    if is_dynamo_compiling():
        return None
    return autograd.apply_directly(family.program(variant), values, views)


def run(program: Program, values: Sequence[Any]) -> Sequence[Any]:
    if results := autograd.apply_directly(program, values):
        return results
    if any(isinstance(value, Proxy) for value in values):
        return fx.record(program, values)
    return autograd.apply(program, _convert(values))


def _convert(values: Sequence[Any]) -> list[Tensor | float]:
    """Floating-point tensors on one device, with Python floats for numbers after the first."""
    lead = next((value for value in values if isinstance(value, Tensor)), None)
    if lead is None:
        raise mixed_libraries(values[0], "torch")
    dtype = lead.dtype if lead.is_floating_point() else torch.get_default_dtype()
    result: list[Tensor | float] = []
    for value in values:
        if isinstance(value, numbers.Real) and result:
            result.append(float(value))
            continue
        if isinstance(value, torch.SymInt | torch.SymFloat | numbers.Real):
            # The compiler keeps a float variable in arithmetic, but not in torch.tensor(value).
            wide = torch.ones((), dtype=torch.float64, device=lead.device) * cast(float, value)
            value = wide if result else wide.to(dtype)
        elif isinstance(value, np.ndarray | np.generic | list | tuple):
            value = torch.tensor(np.array(value), device=lead.device)
        elif isinstance(value, complex | str | None):
            raise unsupported_dtype(type(value).__name__)
        elif not isinstance(value, Tensor):
            raise mixed_libraries(value, "torch")
        if value.layout is not torch.strided or value.is_nested:
            raise TypeError(
                "ogive needs dense tensors. Call .to_dense(), or pass a nested tensor's values."
            )
        if not value.is_floating_point() and not value.is_complex():
            value = value.to(dtype)
        if value.dtype not in kernels.DTYPES:
            raise unsupported_dtype(value.dtype)
        if value.device != lead.device:
            if value.ndim:
                raise ValueError(
                    f"the input is on {lead.device} but a parameter is on {value.device}. "
                    "Move both to one device with .to()."
                )
            value = value.to(lead.device)
        result.append(value.resolve_neg())
    return result
