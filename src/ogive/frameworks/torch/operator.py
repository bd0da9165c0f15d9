"""One operator for all programs, with the rules that a built-in has for autograd and vmap."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

import ogive.frameworks.torch as adapter
from ogive.frameworks import batching
from ogive.frameworks.torch import autograd, kept, kernels, namespace, private
from ogive.graph.program import Program, Shape, find
from ogive.graph.split import Split
from ogive.targets import geometry, handover

_library = torch.library.Library("ogive", "DEF")
# `numbers` take the `places` among the inputs that the tensors leave open.
_library.define(
    "run(str program, bool inferring, Tensor[] tensors, float[] numbers, int[] places) -> Tensor[]",
    # A kernel takes any strides, so a compiler may put images' channels last with no copies.
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout),
)
_OPERATOR = torch.ops.ogive.run.default
_BATCHABLE = SimpleNamespace(moveaxis=torch.movedim, broadcast_to=Tensor.expand)  # by an outer vmap
_LEVELS = 64  # of the older vmap
_TYPICAL_SIZE = 7
_in_graphs: dict[
    str, Program
] = {}  # a graph holds only the key, and we cannot tell when it is gone


def run(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    if private.is_watched():
        pinned(program.key)
    places = [i for i, value in enumerate(values) if type(value) is float]
    tensors = [value for value in values if type(value) is not float]
    # What a GPU remembers must not come from the memory of a compiler's CUDA graph.
    inferring = not torch.is_grad_enabled() and tensors[0].is_cpu
    return _OPERATOR(program.key, inferring, tensors, [values[i] for i in places], places)


def pinned(key: str) -> Program:
    """The program with this key, which from now on is never freed."""
    return _in_graphs.setdefault(key, find(key))


def _at_once(
    key: str, inferring: bool, tensors: list[Tensor], numbers: list[float], places: list[int]
) -> list[Tensor] | None:
    """Where the dispatcher would have nothing to do but take time, as in a compiled graph."""
    if torch.is_grad_enabled() or not autograd.is_eager():
        return None
    values = _merge(list(tensors), numbers, places) if places else tensors
    ready = kernels.prepare(_in_graphs.get(key) or find(key), values)
    return list(ready[0].run(ready[1], inferring)) if ready else None


def _differentiable(keys: Any, *arguments: Any) -> Sequence[Tensor]:
    key, _, tensors, numbers, places = arguments
    program, values = find(key), _merge(list(tensors), numbers, places)
    if split := adapter.routes.split_for_compiler(program, values):
        return autograd.record_split(program, _training(split, values), values)

    def compute() -> Sequence[Tensor]:
        with private.below_autograd():
            if adapter.routes.is_better_inline(program, values):
                return namespace.evaluate(program, values)
            return _OPERATOR.redispatch(keys & private.KEYS_BELOW_AUTOGRAD, *arguments)

    return autograd.record(program, compute, values)


def _training(split: Split, values: Sequence[Any]) -> kernels.Training:
    device = values[0].device
    dropped = {i: kept.Dropped(values[i].dtype, values[i].shape, (), device) for i in split.dropped}
    return kernels.Training(
        split,
        lambda inputs, _: run(split.forward, inputs),
        dropped,
        lambda: torch.zeros(0, device=device),
    )


def _batched(info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[list[Tensor], list[int]]:
    key, _, tensors, numbers, places = arguments
    values, value_axes = _merge(list(tensors), numbers, places), list(axes[2])
    for place in places:
        value_axes.insert(place, None)
    outputs = batching.batched(run, _BATCHABLE, find(key), values, value_axes, info.batch_size)
    return outputs, [0] * len(outputs)


def _batched_by_autograd(key: str, inferring: bool, tensors: list[Tensor], *rest: Any) -> Any:
    """The rule for the older vmap, which grad(is_grads_batched=True) uses. It has no way to ask
    for a tensor's level, but taking off a level that it lacks gives the size that is passed."""
    for level in range(1, _LEVELS):
        stacks = [private.remove_batch_dim(tensor, level, 0, 0) for tensor in tensors]
        if size := max(map(len, stacks)):
            break
    axes = [0 if len(stack) else None for stack in stacks]
    tensors = [stack if len(stack) else t for stack, t in zip(stacks, tensors, strict=True)]
    info = SimpleNamespace(batch_size=size)
    outputs, _ = _batched(info, (None, None, axes), key, inferring, tensors, *rest)
    return [private.add_batch_dim(output, 0, level) for output in outputs]


def _merge(values: list[Any], numbers: list[float], places: list[int]) -> list[Any]:
    for place, number in zip(places, numbers, strict=True):
        values.insert(place, float(number))
    return values


def _compute(
    key: str, inferring: bool, tensors: list[Tensor], numbers: list[float], places: list[int]
) -> Sequence[Tensor]:
    program, values = find(key), _merge(list(tensors), numbers, places) if places else tensors
    if not (ready := kernels.prepare(program, values)):
        # A subclass that has come this far is an ordinary tensor underneath.
        values = [v if type(v) is float else v.as_subclass(Tensor) for v in values]
        ready = kernels.prepare(program, values)
    if ready:
        return ready[0].run(ready[1], inferring)
    outputs = _allocate(program, values)
    namespace.evaluate_into(outputs, program, values)
    return outputs


def _fake(
    key: str, inferring: bool, tensors: list[Tensor], numbers: list[float], places: list[int]
) -> list[Tensor]:
    return _allocate(find(key), _merge(list(tensors), numbers, places))


def _allocate(program: Program, values: Sequence[Any]) -> list[Tensor]:
    values = values[:-1] if program.handover and not program.kept else values
    shapes = [getattr(value, "shape", ()) for value in values]
    broadcast = namespace.Namespace(values[0].device).broadcast_shapes
    full = broadcast(*shapes)
    order = _memory_order(values, full)
    outputs = []
    for shaped_as, shape in zip(
        program.shaped_as, program.output_shapes(full, shapes), strict=True
    ):
        missing = len(full) - len(shape)
        strides = [0] * len(shape)
        step: Any = 1
        for axis in (axis - missing for axis in reversed(order) if axis >= missing):
            strides[axis], step = step, step * torch.sym_max(shape[axis], 1)
        outputs.append(values[max(shaped_as, 0)].new_empty_strided(shape, strides))
    if program.handover and program.kept:
        per_channel = broadcast(*(shapes[i] for i in program.handover.channel_inputs))
        length = handover.starts(program.handover, full, per_channel)[-1]
        outputs.append(values[0].new_empty(length, dtype=torch.uint8))
    return outputs


def _memory_order(values: Sequence[Any], full: Shape) -> list[int]:
    """That of the kernel. Where a size depends on data, all symbols count as one typical size."""
    tensors = [value for value in values if type(value) is not float]
    lists = [full, *(each for tensor in tensors for each in (tensor.shape, tensor.stride()))]
    if any(private.first_size(n) is None for each in lists for n in each):
        lists = [tuple(map(_typical, each)) for each in lists]
    pairs = zip(lists[1::2], lists[2::2], strict=True)
    return geometry.memory_order([geometry.Layout("", tuple(n), s) for n, s in pairs], lists[0])


def _typical(size: Any) -> int:
    return private.size_with_symbols_at(size, _TYPICAL_SIZE)


private.shorten_call(_OPERATOR, _at_once)
_library.impl("run", _compute, "CompositeExplicitAutograd")
_library.impl("run", _differentiable, "Autograd", with_keyset=True)
_library.impl("run", _batched_by_autograd, "Batched")
torch.library.register_fake("ogive::run", _fake, lib=_library)
torch.library.register_vmap("ogive::run", _batched, lib=_library)
