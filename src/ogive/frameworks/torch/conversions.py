"""From a call's arguments to floating-point tensors on one device."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ogive.frameworks.errors import mixed_libraries, unsupported_dtype
from ogive.frameworks.torch.kernels import DTYPES

_NUMBERS = (torch.SymInt, torch.SymFloat, numbers.Real)


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """`tensor.to(device, dtype)`, which in one step would put float64 on a device that has none."""
    if tensor.device == device:
        return tensor if tensor.dtype == dtype else tensor.to(dtype)
    return tensor.to(device).to(dtype) if dtype == torch.float64 else tensor.to(dtype).to(device)


def convert(values: Sequence[Any]) -> tuple[list[Any], torch.dtype | None]:
    """Tensors, with Python floats for numbers after the first.

    Nothing is narrowed to half precision. So if the first value is a number beside such tensors,
    the second result is their dtype, for the outputs.
    """
    lead = next((value for value in values if isinstance(value, Tensor)), None)
    if lead is None:
        raise mixed_libraries(values[0], "torch")
    expected = lead.dtype if lead.is_floating_point() else torch.get_default_dtype()
    exact = torch.float64 if expected == torch.float64 else torch.float32
    first = _tensor(values[0], lead.device, exact)
    if is_number := isinstance(values[0], _NUMBERS):
        first = moved(first, lead.device, exact)
    rest = [
        float(value) if isinstance(value, numbers.Real) else _tensor(value, lead.device, exact)
        for value in values[1:]
    ]
    return [first, *rest], expected if is_number and exact != expected else None


def _tensor(value: Any, device: torch.device, for_integers: torch.dtype) -> Tensor:
    widest = torch.float64 if has_float64(device) else torch.float32
    if isinstance(value, _NUMBERS):
        # The compiler keeps a float variable in arithmetic, but not in torch.tensor(value).
        return torch.ones((), dtype=widest, device=device) * cast(float, value)
    if isinstance(value, np.ndarray | np.generic | list | tuple):
        value = torch.tensor(np.array(value), device="cpu")
    elif isinstance(value, complex | str | None):
        raise unsupported_dtype(type(value).__name__)
    elif not isinstance(value, Tensor):
        raise mixed_libraries(value, "torch")
    elif value.layout is not torch.strided or value.is_nested:
        raise TypeError(
            "ogive needs dense tensors. Call .to_dense(), or pass a nested tensor's values."
        )
    elif value.device != device and value.ndim:
        raise ValueError(
            f"the input is on {device} but a parameter is on {value.device}. "
            "Move both to one device with .to()."
        )
    dtype = value.dtype if value.is_floating_point() or value.is_complex() else for_integers
    if dtype not in DTYPES:
        raise unsupported_dtype(dtype)
    value = moved(value, device, widest if dtype == torch.float64 else dtype)
    return value.resolve_neg() if value.is_neg() else value
