"""A layer's usual call, straight to its kernel. In a small network, most of the time is Python."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ogive.formulas import rows
from ogive.frameworks.torch.autograd import apply_directly, site
from ogive.frameworks.torch.private import is_eager
from ogive.frameworks.torch.repeating import PLAIN
from ogive.graph.chain import INVERSE_NORMS
from ogive.graph.program import Shape
from ogive.layers.recipe import residual_program
from ogive.layers.spec import Spec
from ogive.memo import recent
from ogive.targets.geometry import dense

# A small convolution has few products, and few rows in one window of each sample.
_MOST_PRODUCTS, _MOST_ROWS = 3 << 20, 32
_POSITIONS_PER_READING = 16  # what it costs that each sample reads the weights again


def applied(spec: Spec, x: Tensor, arrays: Mapping[str, Any]) -> Tensor | None:
    """`spec.apply(x, arrays)`, or None if that takes the general way or an array is missing."""
    if is_dynamo_compiling() or type(x) is not Tensor or not is_eager() or x.is_nested:
        return None
    if not (found := spec.memo[_site](x.shape, torch.is_grad_enabled())):
        return None
    calls, names, numbers = found
    ready = calls.prepare(values := (x, *map(arrays.get, names), *numbers))
    return ready and ready[0](ready[1], *values)[0]


def _site(spec: Spec, shape: Shape, is_recording: bool) -> Any:
    call = spec.plain_call(shape)
    return call and (site(call.program, call.views, is_recording), call.names, call.numbers)


def unit_weights(weight: Tensor, centre: bool) -> Tensor | None:
    """Those of a layer, in the layout of the raw ones; or None if that takes the general way."""
    if is_dynamo_compiling() or type(weight) not in PLAIN or not is_eager():
        return None
    program, views = _for_unit_weights(weight.shape, weight.stride(), centre)
    results = apply_directly(program, (weight,), views)
    return results[0] if results else None


def residual(x: Any, added: Any, share: float) -> Tensor | None:
    """`recipe.residual`, or None if that takes the general way."""
    if is_dynamo_compiling() or not (type(x) is type(added) is Tensor and is_eager()):
        return None
    if x.is_nested or x.shape != added.shape or x.dtype is not added.dtype:
        return None
    program, *weights = residual_program(share)
    results = apply_directly(program, (x, added, *weights))
    return results[0] if results else None


def small_convolution(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor | None:
    """By torch's plain way, or None. Its usual choice, oneDNN, takes longer to prepare a small
    convolution than that takes to compute one."""
    if is_dynamo_compiling() or type(x) is not Tensor or not x.is_cpu or not is_eager():
        return None
    if groups != 1 or x.is_nested or x.layout is not torch.strided:
        return None
    if not (x.dtype is weight.dtype is torch.float32) or torch.is_autocast_enabled("cpu"):
        return None
    if not (type(stride) is type(padding) is type(dilation) is tuple):
        return None
    layouts = x.shape, weight.shape, (x.stride(), weight.stride())
    if not (settings := _small_settings(*layouts, stride, padding, dilation)):
        return None
    window, *steps = settings
    if x.ndim == 4:
        return torch.ops.aten.thnn_conv2d(x, weight, window, bias, *steps)
    y = torch.ops.aten.thnn_conv2d(x.unsqueeze(2), weight.unsqueeze(2), window, bias, *steps)
    return y.squeeze(2)


@recent
def _small_settings(
    x: Shape, weight: Shape, strides: tuple[Shape, ...], *settings: Shape
) -> tuple[Shape, ...]:
    """The window, stride and padding as pairs. There are none unless the convolution is small, and
    both operands are in C order. On others, that way gives wrong gradients."""
    (stride, padding, dilation), axes = settings, len(weight) - 2
    if axes > 2 or not len(x) - 2 == len(stride) == len(padding) == axes or dilation != (1,) * axes:
        return ()
    if x[1] != weight[1] or strides != (_in_c_order(x), _in_c_order(weight)):
        return ()
    products = x[0] * (prod(x[2:]) // prod(stride) + _POSITIONS_PER_READING) * prod(weight)
    window = (1, *weight[2:])[-2:]
    is_small = all(x) and 0 < products <= _MOST_PRODUCTS and x[0] * window[0] <= _MOST_ROWS
    if not is_small or x[0] == 1:  # for a lone sample, torch mostly takes that way itself
        return ()
    return window, (1, *stride)[-2:], (0, *padding)[-2:]


def _in_c_order(shape: Shape) -> Shape:
    return dense("", shape, range(len(shape))).strides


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
    if not (inverses := apply_directly(INVERSE_NORMS, (weight,))):
        return None
    y = torch.nn.functional.linear(x, weight).mul_(inverses[0].view(-1))
    return y if bias is None else y + bias


@recent
def _for_unit_weights(shape: Shape, strides: Shape, centre: bool) -> Any:
    view = rows.weights_as_rows(tuple(shape), outputs_first=True)
    if len(shape) > 3 and strides[1] == 1 and strides != _in_c_order(shape):  # channels last
        window = tuple(range(2 - len(shape), 0))
        view = view._replace(outer=(*shape[2:], shape[1]), gathered=(*window, 1 - len(shape)))
    return rows.unit_program(centre=centre), (view, view)
