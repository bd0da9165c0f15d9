"""Small unit layers and their activations, any number of them, as one autograd node.

In a narrow network a layer's arithmetic takes less time than torch needs to record it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ogive.frameworks.torch import autograd, kernels, private
from ogive.frameworks.torch.kernels import PLAIN
from ogive.graph.chain import Chain
from ogive.graph.program import Program, Shape
from ogive.targets.geometry import dense

MOST_WEIGHTS = 1 << 16  # in one layer
_MOST_PRODUCTS = 1 << 24  # in one layer. Beyond these, Python's share is small.
_DTYPES = (torch.float32, torch.float64)
_traits = operator.attrgetter("dtype", "shape", "is_cpu")


def takes(x: Tensor, fan_in: int, width: int) -> bool:
    """Whether a layer of this size gains on x, and nothing could tell the difference."""
    if torch.compiler.is_compiling() or type(x) not in PLAIN or not private.is_eager():
        return False
    if not x.is_cpu or x.dtype not in _DTYPES or x.layout is not torch.strided or x.is_nested:
        return False
    is_small = 0 < x.numel() * width <= _MOST_PRODUCTS and fan_in * width <= MOST_WEIGHTS
    fits = is_small and x.ndim > 0 and x.shape[-1] == fan_in
    return fits and not torch.is_autocast_enabled("cpu")


def run(x: Tensor, chain: Chain, width: int, parameters: Sequence[Any]) -> Tensor | None:
    """The last layer's output, for an x that it `takes`; or None if a parameter is unusual.

    `parameters` has each layer's weights, and then its arrays.
    """
    x, depth = x.resolve_neg().contiguous(), len(parameters) // (1 + chain.arrays)
    is_training = torch.is_grad_enabled() and (
        x.requires_grad or any(type(each) in PLAIN and each.requires_grad for each in parameters)
    )
    launch = _launch(chain, x.dtype, x.shape, width, depth, is_training)
    if not (launch and (addresses := launch.addresses(parameters)) and x.data_ptr()):
        return None
    if not is_training:
        return launch.forward(x, addresses)[0]
    return _apply(launch, addresses, x, *parameters)


class _Launch:
    """Runs a chain on tensors of fixed shapes."""

    def __init__(
        self, chain: Chain, dtype: torch.dtype, shape: Shape, width: int, depth: int, training: bool
    ) -> None:
        from ogive.targets.cpu.chain import ChainCall  # which loads the compiler of kernels

        *batch, fan_in = self.shape = shape
        self.chain, name, arrays = chain, kernels.DTYPES[dtype], [(width,)] * chain.arrays
        self._call = ChainCall(chain, name, (prod(batch), fan_in), width, depth, training)
        shapes = [(width, fan_in), *arrays] + [(width, width), *arrays] * (depth - 1)
        self._expected = [(dtype, each, True) for each in shapes]
        self._are_alike = private.likeness_to()
        self._new_x, self._new_y, self._new_kept, *self._new_gradients = (
            kernels.allocator(dense(name, each, range(len(each))), kernels.CPU)
            for each in (tuple(shape), (*batch, width), (self._call.kept_size,), *shapes)
        )

    def addresses(self, parameters: Sequence[Any]) -> list[int]:
        """Empty unless all are as planned, in C order."""
        if not self._are_alike(*parameters):
            if not self._fit(parameters):
                return []
            self._are_alike = private.likeness_to(parameters)
        addresses = list(map(Tensor.data_ptr, parameters))
        return addresses if all(addresses) else []

    def _fit(self, parameters: Sequence[Any]) -> bool:
        if not PLAIN.issuperset(map(type, parameters)):
            return False
        try:
            is_planned = list(map(_traits, parameters)) == self._expected
            is_dense = is_planned and all(each.data_ptr() for each in parameters)
        except RuntimeError:  # it has no memory of its own, as a sparse tensor
            return False
        return is_dense and all(each.is_contiguous() and not each.is_neg() for each in parameters)

    def forward(self, x: Tensor, addresses: Sequence[int]) -> tuple[Tensor, Tensor]:
        y, kept = self._new_y(), self._new_kept()
        self._call.forward(x.data_ptr(), kept.data_ptr(), y.data_ptr(), addresses, kernels.team())
        return y, kept

    def backward(
        self, tensors: Sequence[Tensor], addresses: Sequence[int], is_x_wanted: bool
    ) -> list[Any]:
        """The gradients, from x, what was kept and the cotangent."""
        to_x, gradients = self._new_x() if is_x_wanted else None, [n() for n in self._new_gradients]
        results = [0 if to_x is None else to_x.data_ptr(), *map(Tensor.data_ptr, gradients)]
        x, kept, cotangent = map(Tensor.data_ptr, tensors)
        self._call.backward(x, kept, cotangent, addresses, results, kernels.team())
        return [to_x, *gradients]


@functools.lru_cache(maxsize=64)  # few, as each holds a record of all its layers
def _launch(chain: Chain, *sizes: Any) -> _Launch | None:
    return _Launch(chain, *sizes) if kernels.has_kernels(kernels.CPU) else None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: _Launch, addresses: Any, x: Tensor, *parameters: Any) -> Tensor:
        y, kept = launch.forward(x, addresses)
        ctx.launch = launch
        ctx.save_for_backward(x, kept, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        launch, (x, kept, *parameters) = ctx.launch, ctx.saved_tensors
        if not is_dynamo_compiling() and _is_unobserved(cotangent, x, kept):
            addresses = launch.addresses(parameters)  # which hooks may have changed
            tensors = x.contiguous(), kept.contiguous(), cotangent.resolve_neg().contiguous()
            fits = x.shape == launch.shape and x.dtype is kept.dtype is cotangent.dtype
            if addresses and fits and cotangent.data_ptr():
                return None, None, *launch.backward(tensors, addresses, ctx.needs_input_grad[2])
        return None, None, *_recorded_backward(launch.chain, cotangent, x, *parameters)


_apply = private.bare_apply(_Node)
private.shorten_backward(_Node, _Node.backward)


def _is_unobserved(cotangent: Tensor, *saved: Tensor) -> bool:
    """Whether nothing differentiates, batches or watches the backward pass."""
    is_plain = type(cotangent) is Tensor and not private.is_batched_by_autograd(cotangent)
    is_plain = is_plain and PLAIN.issuperset(map(type, saved))
    return is_plain and not torch.is_grad_enabled() and private.is_eager()


def _recorded_backward(
    chain: Chain, cotangent: Tensor, x: Tensor, *parameters: Tensor
) -> list[Tensor]:
    """The same gradients from operations that torch can see, beginning with the forward pass."""
    each, activation, layers = 1 + chain.arrays, chain.activation, []
    for start in range(0, len(parameters), each):
        weight, *arrays = parameters[start : start + each]
        (unit,) = _value(chain.unit, weight)
        inputs = [x @ unit.T, *arrays, *chain.numbers] if activation else []
        layers.append((x, weight, unit, inputs))
        x = _value(activation, *inputs)[0] if activation else x
    gradients: list[Tensor] = []
    for x, weight, unit, inputs in reversed(layers):
        sums: Sequence[Tensor] = ()
        if activation:
            wanted = (True,) * each + (False,) * len(chain.numbers)
            cotangent, *sums = autograd.run_recorded(
                activation, wanted, (True,), [*inputs, cotangent]
            )
        to_unit = cotangent.reshape(-1, len(unit)).T @ x.reshape(-1, x.shape[-1])
        to_weight = autograd.run_recorded(chain.unit, (True,), (True,), [weight, to_unit])
        gradients, cotangent = [*to_weight, *sums, *gradients], cotangent @ unit
    return [cotangent, *gradients]


def _value(source: Program, *inputs: Any) -> Sequence[Tensor]:
    return autograd.run_recorded(source, None, (), inputs)
