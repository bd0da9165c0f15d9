"""Unit layers and their activations, any number of them, as one autograd node.

In a narrow network a layer's arithmetic takes less time than torch needs to record it. In a wide
one with few samples, it takes less than to store the unit weights.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from itertools import compress
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ogive.frameworks.torch import autograd, kernels, layered, private
from ogive.frameworks.torch.repeating import PLAIN, Passes, Ready, Run, Site, Way
from ogive.graph.chain import CENTRED, UNIT, Chain
from ogive.graph.program import Program, Shape
from ogive.targets.cpu.chains import limits
from ogive.targets.geometry import dense

_MOST_PRODUCTS = 1 << 27  # in a layer on a CPU
# Beyond these a GPU is busy anyway, and to hold all layers' gradients at once takes much memory.
_MOST_GPU_WIDTH, _MOST_GPU_ENTRIES = 1 << 10, 1 << 19
_MOST_LAUNCHES = 64  # few, as each holds a record of all its layers
_DTYPES = (torch.float32, torch.float64)
_traits = operator.attrgetter("dtype", "shape", "device")


def takes(x: Tensor) -> bool:
    """Whether x `is_usual`, and nothing could tell the difference."""
    return not is_dynamo_compiling() and private.is_eager() and is_usual(x)


def is_usual(x: Tensor) -> bool:
    if type(x) not in PLAIN:
        return False
    is_plain = (x.is_cpu or x.is_cuda) and x.layout is torch.strided and not x.is_nested
    return is_plain and not torch.is_autocast_enabled("cpu" if x.is_cpu else "cuda")


def is_layered(device: torch.device) -> bool:
    return device.type == "cuda"


def gains(shape: Shape, width: int, device: torch.device) -> bool:
    """Whether a layer of this width is quicker in a chain, for an x of this shape."""
    holds: Any = bool
    if is_dynamo_compiling():  # a size that depends on data does not count as small
        from torch.fx.experimental.symbolic_shapes import guard_or_false as holds
    if not is_layered(device):
        return limits.gains(shape, width, _MOST_PRODUCTS, holds)
    fits = width <= _MOST_GPU_WIDTH and limits.fits(shape, width, holds)
    return fits and holds(prod(shape[:-1]) * width <= _MOST_GPU_ENTRIES)


def fits(chain: Chain, tensors: Sequence[Tensor]) -> bool:
    """Whether x and the parameters have the dtypes and shapes that a launch needs."""
    (x, weight, *_), depth = tensors, (len(tensors) - 1) // (1 + chain.arrays)
    shapes = _shapes_of_inputs(chain, x.shape, weight.shape[0], depth)
    are_alike = list(map(_traits, tensors)) == [(x.dtype, each, x.device) for each in shapes]
    return are_alike and can_launch(x.dtype, x.device, depth)


def can_launch(dtype: torch.dtype, device: torch.device, depth: int) -> bool:
    return (
        dtype in _DTYPES and (depth > 1 or not is_layered(device)) and kernels.has_kernels(device)
    )


def _shapes_of_inputs(chain: Chain, x: Shape, width: int, depth: int) -> list[Shape]:
    arrays = [(width,)] * chain.arrays
    layers = [(width, x[-1]), *arrays] + [(width, width), *arrays] * (depth - 1)
    return [tuple(x), *layers, *[(depth, *x[:-1], width)] * chain.has_masks]


def run(x: Tensor, chain: Chain, width: int, parameters: Sequence[Any]) -> Tensor | None:
    """The last layer's output, for an x that it `takes`; or None if there is no gain, or if a
    parameter is unusual. `parameters` has each layer's weights and then its arrays, and
    ends with any masks."""
    modes = torch.is_grad_enabled(), torch.get_num_threads()
    calls = _site(chain, width, len(parameters), x.device, x.shape, *modes)
    if not (ready := calls.prepare((x, *parameters))):
        could_run = x.layout is torch.strided and gains(x.shape, width, x.device)
        if not could_run or (x.is_contiguous() and not x.is_neg()):
            return None
        x = x.resolve_neg().contiguous()
        ready = calls.prepare((x, *parameters))
    return ready and ready[0](ready[1], x, *parameters)[0]


@functools.lru_cache(maxsize=_MOST_LAUNCHES)
def _site(chain: Chain, width: int, count: int, device: torch.device, *_key: Any) -> Site[Way]:
    def find(tensors: Sequence[Any]) -> Ready[Way]:
        wanted = [type(each) in PLAIN and each.requires_grad for each in tensors]
        is_training = torch.is_grad_enabled() and any(wanted)
        if not (launch := launch_for(chain, tensors[0], width, count, is_training)):
            return None
        ready = launch.for_forward.prepare(tensors)
        return ready and (launch.way(wanted[0]), ready[1])

    return _site_on(device, find)


class Launch:
    """Runs a chain on tensors of fixed shapes. Its passes are those of `Passes`."""

    def __init__(self, chain: Chain, dtype: torch.dtype, device: torch.device, *sizes: Any) -> None:
        shape, width, depth, self._is_training, _ = sizes
        self._chain, self._is_layered = chain, is_layered(device)
        self._inputs = inputs = _shapes_of_inputs(chain, shape, width, depth)
        kept = chain.kept_size(prod(shape[:-1]), width, depth, self._is_training)
        results = [(*shape[:-1], width), (kept,)]
        self._passes = passes = (
            layered.Layered(chain, *sizes[:-1])
            if self._is_layered
            else Native(chain, kernels.DTYPES[dtype], inputs, results, *sizes[1:])
        )
        self._expecting = functools.partial(_expecting, dtype, device)
        self._backward_inputs = inputs + results
        self.for_forward = self._expecting(inputs, passes.forward)
        self.for_backward = functools.cache(self._for_backward)
        self.way = functools.cache(self._way)

    def _for_backward(self, is_x_wanted: bool, *, in_stacks: bool = False) -> Site[Run]:
        run = self._passes.backward(is_x_wanted)
        if self._is_layered and not in_stacks:
            return self._expecting(
                self._backward_inputs, lambda *given: layered.unstacked(run(*given), is_x_wanted)
            )
        return self._expecting(self._backward_inputs, run)

    def _way(self, is_x_wanted: bool) -> Way:
        forward: Run = self._passes.forward
        if not self._is_training:
            return lambda arguments, *_: forward(arguments, True)
        masks = self._chain.has_masks
        wanted = is_x_wanted, *[True] * (len(self._inputs) - 1 - masks), *[False] * masks

        def recorded(*tensors: Tensor) -> list[Any]:
            return [*compress(recorded_backward(self._chain, *tensors), wanted)]

        return Passes(forward, self.for_backward(is_x_wanted), recorded, wanted).way


class _OfTensors[T](Site[T]):
    """For `Layered`, which takes tensors in place of their addresses."""

    def prepare(self, values: Sequence[Any]) -> Ready[T]:
        ready = super().prepare(values)
        return ready and (ready[0], [*values])


def _site_on[T](device: torch.device, find: Callable[[Sequence[Any]], Ready[T]]) -> Site[T]:
    return _OfTensors(find) if is_layered(device) else Site(find)


def _expecting(
    dtype: torch.dtype, device: torch.device, shapes: list[Shape], run: Run
) -> Site[Run]:
    """Only tensors of these shapes, in C order."""
    traits = [(dtype, each, device) for each in shapes]

    def find(tensors: Sequence[Any]) -> Ready[Run]:
        if not PLAIN.issuperset(map(type, tensors)):
            return None
        try:
            if list(map(_traits, tensors)) != traits:
                return None
            addresses = list(map(Tensor.data_ptr, tensors))
        except RuntimeError:  # it has no memory of its own, as a sparse or batched tensor
            return None
        is_dense = all(each.is_contiguous() and not each.is_neg() for each in tensors)
        return (run, addresses) if is_dense and all(addresses) else None

    return _site_on(device, find)


class Native:
    """A chain on a CPU, in one native call each way."""

    def __init__(
        self, chain: Chain, dtype: str, inputs: list[Shape], results: list[Shape], *sizes: Any
    ) -> None:
        from ogive.targets.cpu.chains.call import ChainCall  # which loads the compiler of kernels
        from ogive.targets.cpu.chains.passes import Sizes

        *batch, fan_in = inputs[0]
        self._call = ChainCall(chain, Sizes(dtype, prod(batch), fan_in, *sizes))
        outputs, self._gradients = (
            [dense(dtype, shape, range(len(shape))) for shape in shapes]
            for shapes in (results, inputs[: len(inputs) - chain.has_masks])
        )
        self.forward = kernels.NativeLaunch(outputs, self._call.forward).run

    def backward(self, is_x_wanted: bool) -> Run:
        gradients = self._gradients[not is_x_wanted :]
        return kernels.NativeLaunch(gradients, self._call.backward(is_x_wanted)).run


def launch_for(chain: Chain, x: Tensor, width: int, count: int, is_training: bool) -> Launch | None:
    """For `count` parameters."""
    sizes = x.shape, width, count, is_training, torch.get_num_threads()
    return _launch(chain, x.dtype, x.device, *sizes)


@functools.lru_cache(maxsize=_MOST_LAUNCHES)
def _launch(chain: Chain, dtype: torch.dtype, device: torch.device, *sizes: Any) -> Launch | None:
    shape, width, count, *options = sizes
    depth = count // (1 + chain.arrays)
    shapes = [shape] if depth == 1 else [shape, (*shape[:-1], width)]
    if all(gains(each, width, device) for each in shapes) and can_launch(dtype, device, depth):
        return Launch(chain, dtype, device, shape, width, depth, *options)
    return None


def recorded(chain: Chain, x: Tensor, *parameters: Tensor) -> tuple[Tensor, list[Any]]:
    """The same output from operations that torch can see, and the inputs of each layer's parts."""
    each, activation, layers = 1 + chain.arrays, chain.activation, []
    for i in range(len(parameters) // each):
        weight, *arrays = parameters[i * each : (i + 1) * each]
        weight = _value(CENTRED, weight)[0] if chain.centre else weight
        (unit,) = _value(UNIT, weight)
        product = x @ unit.T
        layers.append((x, weight, unit, [product, *arrays, *chain.numbers]))
        x = _value(activation, *layers[-1][-1])[0] if activation else product
        x = x * parameters[-1][i] if chain.has_masks else x
    return x, layers


def recorded_backward(chain: Chain, cotangent: Tensor, *inputs: Tensor) -> list[Tensor | None]:
    """The same for the gradients, beginning with the forward pass."""
    each, activation = 1 + chain.arrays, chain.activation
    gradients: list[Tensor | None] = [None] * chain.has_masks
    for i, (x, weight, unit, own) in reversed([*enumerate(recorded(chain, *inputs)[1])]):
        sums: Sequence[Tensor] = ()
        cotangent = cotangent * inputs[-1][i] if chain.has_masks else cotangent
        if activation:
            wanted = (True,) * each + (False,) * len(chain.numbers)
            cotangent, *sums = autograd.run_recorded(activation, wanted, (True,), [*own, cotangent])
        to_unit = cotangent.reshape(-1, len(unit)).T @ x.reshape(-1, x.shape[-1])
        to_weight = autograd.run_recorded(UNIT, (True,), (True,), [weight, to_unit])
        if chain.centre:  # which is its own transpose
            to_weight = _value(CENTRED, *to_weight)
        gradients, cotangent = [*to_weight, *sums, *gradients], cotangent @ unit
    return [cotangent, *gradients]


def _value(source: Program, *inputs: Any) -> Sequence[Tensor]:
    return autograd.run_recorded(source, None, (), inputs)
