"""A layer's usual call, straight to its kernel. In a small network, most of the time is Python."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ogive.formulas import rows
from ogive.frameworks.torch.autograd import apply_directly
from ogive.frameworks.torch.kernels import PLAIN
from ogive.frameworks.torch.private import is_eager
from ogive.layers.spec import Spec
from ogive.memo import recent


def applied(spec: Spec, x: Tensor, arrays: dict[str, Tensor], others: Sequence[Any] = ()) -> Any:
    """`spec.apply(x, arrays, others)`."""
    is_usual = not is_dynamo_compiling() and not others and type(x) is Tensor and is_eager()
    views = spec.views_for_program(x.shape) if is_usual and not x.is_nested else None
    if views is not None and spec.as_program:
        program, numbers = spec.as_program
        if results := apply_directly(program, (x, *arrays.values(), *numbers), views):
            return results[0]
    return spec.apply(x, arrays, others)


def unit_weights(weight: Tensor, centre: bool) -> Tensor | None:
    """Those of a layer, or None if that takes the general way."""
    if is_dynamo_compiling() or type(weight) not in PLAIN or not is_eager():
        return None
    program, views = _for_unit_weights(weight.shape, centre)
    results = apply_directly(program, (weight,), views)
    return results[0] if results else None


def product_in_inference(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    """A unit linear layer on a few samples, or None. It divides the output by the weights' norms,
    and so makes no unit weights."""
    if is_dynamo_compiling() or torch.is_grad_enabled() or not is_eager():
        return None
    if type(x) is not Tensor or type(weight) not in PLAIN or x.is_nested:
        return None
    is_wide = x.dtype.itemsize >= 4 and not torch.is_autocast_enabled(x.device.type)
    if not (is_wide and 0 < 4 * x.numel() <= weight.numel()):  # half precision could overflow
        return None
    norms = torch.linalg.vector_norm(weight, dim=1)
    y = torch.nn.functional.linear(x, weight).div_(norms.masked_fill_(norms == 0, torch.inf))
    return y if bias is None else y + bias


@recent
def _for_unit_weights(shape: Sequence[int], centre: bool) -> tuple[Any, Any]:
    view = rows.weights_as_rows(tuple(shape), outputs_first=True)
    return rows.unit_program(centre=centre), (view, view)
