"""An MLP's chain under torch.compile: one node of Dynamo's graph, and one operator each way.

Only a compilation imports this module, because its decorator loads the compiler.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import chain, dynamo, layered, operator, private
from ogive.frameworks.torch.repeating import Run, Site
from ogive.graph.chain import Chain

_library = torch.library.Library("ogive", "FRAGMENT")
# The tensors are x, the parameters and any masks. For a backward pass, the cotangent and what was
# kept follow. `kept` is the length of that. `activation` is a program's key.
_CHAIN = "str activation, float[] numbers, bool has_masks, Tensor[] tensors"
_TAGS = (torch.Tag.pt2_compliant_tag,)
_library.define(f"chain({_CHAIN}, bool is_training, SymInt kept) -> Tensor[]", tags=_TAGS)
_library.define(f"chain_backward({_CHAIN}, bool is_x_wanted) -> Tensor[]", tags=_TAGS)


@torch.compiler.allow_in_graph
def run(has_masks: bool, key: str, signature: Hashable, count: int, *values: Any) -> Tensor:
    """The activation is a formula's program. `values` are its `count` numbers, then the tensors."""
    numbers, tensors = tuple(map(float, values[:count])), values[count:]
    described = Chain(dynamo.pinned(key, signature), numbers, has_masks)
    x, weight, *_ = tensors
    if chain.takes(x) and (y := chain.run(x, described, len(weight), tensors[1:])) is not None:
        return y
    is_transformed = private.are_transforms_active() or private.is_in_forward_mode()
    if is_transformed or private.is_eager() or not chain.fits(described, tensors):
        return chain.recorded(described, *tensors)[0]
    is_training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return _Node.apply(described, is_training, *tensors)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, described: Chain, is_training: bool, *tensors: Tensor) -> Tensor:
        (*batch, _), (width, _) = tensors[0].shape, tensors[1].shape
        depth = (len(tensors) - 1) // (1 + described.arrays)
        size = described.kept_size(prod(batch), width, depth, is_training)
        y, kept = torch.ops.ogive.chain(*_as_arguments(described), tensors, is_training, size)
        ctx.described = described
        ctx.save_for_backward(kept, *tensors)
        return y

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        (kept, *tensors), is_x_wanted = ctx.saved_tensors, ctx.needs_input_grad[2]
        if torch.is_grad_enabled():
            return None, None, *chain.recorded_backward(ctx.described, cotangent, *tensors)
        gradients = torch.ops.ogive.chain_backward(
            *_as_arguments(ctx.described), [*tensors, cotangent, kept], is_x_wanted
        )
        if chain.is_layered(kept.device):  # here, as an operator's results may not share memory
            gradients = layered.unstacked(gradients, is_x_wanted)
        return *[None] * (3 - is_x_wanted), *gradients, *[None] * ctx.described.has_masks


def _as_arguments(described: Chain) -> tuple[Any, ...]:
    assert described.activation
    return operator.pinned(described.activation.key).key, described.numbers, described.has_masks


def _from_arguments(activation: str, numbers: Sequence[float], has_masks: bool) -> Chain:
    return Chain(operator.pinned(activation), tuple(numbers), has_masks)


def _launch(keys: Sequence[Any], tensors: Sequence[Tensor], is_training: bool) -> chain.Launch:
    x, weight, *_ = tensors
    launch = chain.launch_for(_from_arguments(*keys), x, len(weight), len(tensors) - 1, is_training)
    assert launch, "the graph's guards let only such sizes in"
    return launch


def _run(site: Site[Run], tensors: list[Tensor]) -> list[Tensor]:
    if not (ready := site.prepare(tensors)):
        tensors = [each.as_subclass(Tensor).resolve_neg().contiguous() for each in tensors]
        ready = site.prepare(tensors)
    assert ready, "the graph's guards let only such shapes in"
    return list(ready[0](ready[1], False))


def _forward(*arguments: Any) -> list[Tensor]:
    *keys, tensors, is_training, _ = arguments
    return _run(_launch(keys, tensors, is_training).for_forward, tensors)


def _backward(*arguments: Any) -> list[Tensor]:
    *keys, tensors, is_x_wanted = arguments
    launch = _launch(keys, tensors[:-2], is_training=True)
    return _run(launch.for_backward(is_x_wanted, in_stacks=True), tensors)


def _fake_forward(*arguments: Any) -> list[Tensor]:
    *_, (x, weight, *_), _, kept = arguments
    return [x.new_empty((*x.shape[:-1], weight.shape[0])), x.new_empty(kept)]


def _fake_backward(*arguments: Any) -> list[Tensor]:
    *keys, (x, *parameters, _, _), is_x_wanted = arguments
    described = _from_arguments(*keys)
    shapes = [each.shape for each in parameters[: len(parameters) - described.has_masks]]
    if chain.is_layered(x.device):
        arrays = described.arrays
        shapes = layered.shapes_of_stacks(shapes[0], len(shapes) // (1 + arrays), arrays)
    return [x.new_empty(shape) for shape in [x.shape] * is_x_wanted + shapes]


_library.impl("chain", _forward, "CompositeExplicitAutograd")
_library.impl("chain_backward", _backward, "CompositeExplicitAutograd")
torch.library.register_fake("ogive::chain", _fake_forward, lib=_library)
torch.library.register_fake("ogive::chain_backward", _fake_backward, lib=_library)
