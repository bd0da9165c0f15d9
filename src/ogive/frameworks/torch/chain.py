"""Unit layers and their activations, any number of them, as one autograd node.

In a narrow network a layer's arithmetic takes less time than torch needs to record it. In a wide
one with few samples, it takes less than to store the unit weights.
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

# Beyond these, a layer's time goes to its products, and torch's are better tuned.
_MOST_PRODUCTS, _MOST_SAMPLES = 1 << 24, 128
_MOST_WIDTH, _MOST_FAN_IN = 1 << 12, 1 << 16  # which bound a plan's length and a sum's error
_DTYPES = (torch.float32, torch.float64)
_traits = operator.attrgetter("dtype", "shape", "is_cpu")


def takes(x: Tensor) -> bool:
    """Whether x is a plain tensor on the CPU, and nothing could tell the difference."""
    if is_dynamo_compiling() or type(x) not in PLAIN or not private.is_eager():
        return False
    is_plain = x.is_cpu and x.layout is torch.strided and not x.is_nested
    return is_plain and not torch.is_autocast_enabled("cpu")


def gains(shape: Shape, width: int) -> bool:
    """Whether a layer of this width is quicker in a chain, for an x of this shape."""
    if not (shape and 0 < width <= _MOST_WIDTH and shape[-1] <= _MOST_FAN_IN) or 0 in shape:
        return False
    return prod(shape[:-1]) <= _MOST_SAMPLES or prod(shape) * width <= _MOST_PRODUCTS


def run(x: Tensor, chain: Chain, width: int, parameters: Sequence[Any]) -> Tensor | None:
    """The last layer's output, for an x that it `takes`; or None if there is no gain, or if a
    parameter is unusual. `parameters` has each layer's weights, and then its arrays."""
    is_training = torch.is_grad_enabled() and (
        x.requires_grad or any(type(each) in PLAIN and each.requires_grad for each in parameters)
    )
    sizes = x.shape, width, len(parameters)
    if not (launch := _launch(chain, x.dtype, *sizes, is_training, torch.get_num_threads())):
        return None
    x = x.resolve_neg().contiguous()
    if not (addresses := launch.for_forward.addresses(x, *parameters)):
        return None
    if not is_training:
        return launch.forward(addresses)[0]
    return _apply(launch, addresses, x, *parameters)


class _Planned:
    """The tensors that a native call expects."""

    def __init__(self, dtype: torch.dtype, shapes: Sequence[Shape]) -> None:
        self._traits = [(dtype, each, True) for each in shapes]
        self._are_alike = private.likeness_to()

    def addresses(self, *tensors: Any) -> list[int]:
        """Empty unless all are as planned, in C order."""
        if not self._are_alike(*tensors):
            if not self._fit(tensors):
                return []
            self._are_alike = private.likeness_to(tensors)
        addresses = list(map(Tensor.data_ptr, tensors))
        return addresses if all(addresses) else []

    def _fit(self, tensors: Sequence[Any]) -> bool:
        if not PLAIN.issuperset(map(type, tensors)):
            return False
        try:
            is_planned = list(map(_traits, tensors)) == self._traits
            is_dense = is_planned and all(each.data_ptr() for each in tensors)
        except RuntimeError:  # it has no memory of its own, as a sparse or batched tensor
            return False
        return is_dense and all(each.is_contiguous() and not each.is_neg() for each in tensors)


class _Launch:
    """Runs a chain on tensors of fixed shapes."""

    def __init__(
        self, chain: Chain, dtype: torch.dtype, shape: Shape, width: int, depth: int, *options: Any
    ) -> None:
        from ogive.targets.cpu.chains.call import ChainCall  # which loads the compiler of kernels
        from ogive.targets.cpu.chains.passes import Sizes

        *batch, fan_in = shape
        self.chain, name, arrays = chain, kernels.DTYPES[dtype], [(width,)] * chain.arrays
        self._call = ChainCall(chain, Sizes(name, prod(batch), fan_in, width, depth, *options))
        inputs = [tuple(shape), (width, fan_in), *arrays] + [(width, width), *arrays] * (depth - 1)
        results = [(*batch, width), (self._call.kept_size,)][: 1 + bool(chain.activation)]
        self.for_forward = _Planned(dtype, inputs)
        self.for_backward = _Planned(dtype, results + inputs)
        self._new_results, self._new_gradients = (
            [kernels.allocator(dense(name, n, range(len(n))), kernels.CPU) for n in shapes]
            for shapes in (results, inputs)
        )

    def forward(self, addresses: Sequence[int]) -> list[Tensor]:
        """y, and then what the backward pass needs if there is an activation."""
        results = list(map(operator.call, self._new_results))
        team = kernels.team(torch.get_num_threads())
        self._call.forward([*map(Tensor.data_ptr, results), *addresses], team)
        return results

    def backward(self, addresses: list[int], is_x_wanted: bool) -> list[Any]:
        """The gradients of x and of the parameters."""
        gradients = list(map(operator.call, self._new_gradients[not is_x_wanted :]))
        addresses += map(Tensor.data_ptr, gradients)
        self._call.backward(is_x_wanted)(addresses, kernels.team(torch.get_num_threads()))
        return gradients if is_x_wanted else [None, *gradients]


@functools.lru_cache(maxsize=64)  # few, as each holds a record of all its layers
def _launch(
    chain: Chain, dtype: torch.dtype, shape: Shape, width: int, count: int, *options: Any
) -> _Launch | None:
    depth = count // (1 + chain.arrays)
    fits = gains(shape, width) and (depth == 1 or gains((*shape[:-1], width), width))
    if fits and dtype in _DTYPES and kernels.has_kernels(kernels.CPU):
        return _Launch(chain, dtype, shape, width, depth, *options)
    return None


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, launch: _Launch, addresses: Any, *inputs: Tensor) -> Tensor:
        y, *kept = launch.forward(addresses)
        ctx.launch = launch
        ctx.save_for_backward(*kept, *inputs)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        launch, saved = ctx.launch, ctx.saved_tensors
        # Nothing may differentiate or watch it. Hooks may have changed what was saved.
        if not is_dynamo_compiling() and not torch.is_grad_enabled() and private.is_eager():
            tensors = cotangent.contiguous(), *saved
            if addresses := launch.for_backward.addresses(*tensors):
                return None, None, *launch.backward(addresses, ctx.needs_input_grad[2])
        inputs = saved[bool(launch.chain.activation) :]
        return None, None, *_recorded_backward(launch.chain, cotangent, *inputs)


_apply = private.bare_apply(_Node)
private.shorten_backward(_Node, _Node.backward)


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
