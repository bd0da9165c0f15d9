"""Matrix products and an activation in turn, many times over, as one autograd node.

In a narrow network a layer's arithmetic takes less time than torch needs to record it. Here a layer
costs one product and one kernel each way, and the weights' gradients are one batched product.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ogive import frameworks
from ogive.frameworks.torch import autograd, kernels, private
from ogive.graph.program import Program, ProgramFamily, Shape
from ogive.memo import memoized
from ogive.targets import geometry
from ogive.targets.cpu.call import Call


def chain(
    family: ProgramFamily, first: Tensor, weights: Tensor, params: Sequence[Tensor]
) -> Tensor:
    """The last of y = f(h, *params[l]), where h is `first` and then y @ weights[l − 1].T.

    `first` is (batch, width), `weights` (layers − 1, width, width), and each of `params` (layers,
    width). All are plain CPU tensors of one dtype. `family.program(False)` is f, and
    `family.program(True)` its vjp in all inputs.
    """
    return _Chain.apply(family, first, weights, *params)


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, family: ProgramFamily, first: Tensor, weights: Tensor, *given: Tensor
    ) -> Any:
        params = [each.contiguous() for each in given]
        layers, (batch, width) = len(weights) + 1, first.shape
        is_kept = any(ctx.needs_input_grad)
        inputs = first.new_empty(layers if is_kept else 1, batch, width)
        rows = inputs.unbind() * (1 if is_kept else layers)
        rows[0].copy_(first)
        y = torch.empty_like(rows[0])
        run, team = _call(family.program(False), y, len(params), 0).run, kernels.team()
        columns = [[h.data_ptr() for h in rows], *map(_addresses, params), [y.data_ptr()] * layers]
        steps = map(list, zip(*columns, strict=True))
        run(next(steps), team)
        for addresses, weight, h in zip(steps, weights.mT.unbind(), rows[1:], strict=True):
            torch.mm(y, weight, out=h)
            run(addresses, team)
        ctx.family = family
        ctx.save_for_backward(inputs, first, weights, *given)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        inputs, first, weights, *params = ctx.saved_tensors
        if is_dynamo_compiling() or not _is_plain(cotangent):
            return None, *_recorded_backward(ctx.family, cotangent, first, weights, params)
        inputs, params = inputs.contiguous(), [each.contiguous() for each in params]
        cotangent = cotangent.clone(memory_format=torch.contiguous_format)
        slopes, sums = torch.empty_like(inputs), [torch.empty_like(each) for each in params]
        run, team = _call(ctx.family.program(True), cotangent, len(params), 1).run, kernels.team()
        reads = [*map(_addresses, (inputs, *params)), [cotangent.data_ptr()] * len(inputs)]
        steps = [*map(list, zip(*reads, *map(_addresses, (slopes, *sums)), strict=True))]
        layers = zip(steps[1:], slopes[1:].unbind(), weights.unbind(), strict=True)
        for addresses, slope, weight in reversed(list(layers)):
            run(addresses, team)
            torch.mm(slope, weight, out=cotangent)
        run(steps[0], team)
        to_weights = None
        if ctx.needs_input_grad[2]:  # the activations' outputs were not kept
            earlier = [inputs[:-1], *(each[:-1, None] for each in params)]
            to_weights = torch.bmm(slopes[1:].mT, frameworks.call(ctx.family, False, earlier)[0])
        return None, slopes[0], to_weights, *sums


def _is_plain(cotangent: Tensor) -> bool:
    """Whether nothing differentiates, batches or watches the backward pass."""
    is_batched = private.is_batched_by_autograd(cotangent)
    is_watched = torch.is_grad_enabled() or not autograd.is_eager()
    return type(cotangent) is Tensor and not is_batched and not is_watched


def _recorded_backward(
    family: ProgramFamily, cotangent: Tensor, h: Tensor, weights: Tensor, params: Sequence[Tensor]
) -> list[Tensor]:
    """The same gradients from operations that torch can see, beginning with the forward pass."""
    arguments = list(zip(*[each.unbind() for each in params], strict=True))
    matrices, inputs, outputs = weights.unbind(), [h], []
    for weight, own in zip(matrices, arguments, strict=False):
        outputs.append(frameworks.call(family, False, (inputs[-1], *own))[0])
        inputs.append(outputs[-1] @ weight.T)
    to_weights, sums = [], []
    for layer in reversed(range(len(inputs))):
        slope, *own_sums = frameworks.call(
            family, True, (inputs[layer], *arguments[layer], cotangent)
        )
        sums.append(own_sums)
        if layer:
            to_weights.append(slope.T @ outputs[layer - 1])
            cotangent = slope @ matrices[layer - 1]
    return [slope, *[torch.stack([*each][::-1]) for each in (to_weights, *zip(*sums, strict=True))]]


def _addresses(array: Tensor) -> range:
    """Those of the rows on the first axis."""
    start, step = array.data_ptr(), array[0].numel() * array.element_size()
    return range(start, start + len(array) * step, step)


def _call(program: Program, array: Tensor, params: int, cotangents: int) -> Call:
    return _planned(program, kernels.DTYPES[array.dtype], tuple(array.shape), params, cotangents)


@memoized
def _planned(program: Program, dtype: str, shape: Shape, params: int, more: int) -> Call:
    whole, row = geometry.dense(dtype, shape, (0, 1)), geometry.dense(dtype, shape[1:], (0,))
    return Call(program, [whole, *[row] * params, *[whole] * more])
