"""Per-sample gradients as Opacus takes them, without importing it.

By default it replays a layer under `vmap`. Its "ew" mode swaps each parameter for one of torch's
expanded weights, which only the built-in layers know what to do with.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ogive.frameworks.torch import private

_PLAIN = (nn.Parameter, Tensor, type(None))


def is_asked_of(arrays: Mapping[str, Any]) -> bool:
    """Whether any of a layer's arrays is an expanded weight."""
    for array in arrays.values():  # noqa: SIM110 (every call of a layer pays for this)
        if type(array) not in _PLAIN and _is_expanded(array):
            return True
    return False


def is_replayed(layer: nn.Module) -> bool:
    """Whether Opacus will call `layer` again, for the gradients of its parameters."""
    return "ft_compute_sample_grad" in layer.__dict__


def has_no_samples(x: Tensor) -> bool:
    """Whether x stands for no tensors at all, in a `vmap` over an empty batch."""
    if type(x) is not Tensor or torch.compiler.is_compiling():
        return False
    whole = torch.func.debug_unwrap(x)
    return whole is not x and whole.numel() == 0 < x.numel()


def call(compute: Callable[..., Any], arrays: Mapping[str, Any], x: Tensor, *others: Any) -> Any:
    """`compute(x, arrays)`, with a copy of each expanded weight for each sample. Any `others` are
    further inputs, which `compute` gets as one more argument."""
    expanded = {name: array for name, array in arrays.items() if _is_expanded(array)}
    axis = 0 if next(iter(expanded.values())).batch_first else 1
    count, from_end = x.shape[axis], axis - x.ndim
    copies = {
        name: _Copies.apply(each.orig_weight, [each], count) for name, each in expanded.items()
    }
    # The samples share an input that only broadcasts against the batch.
    axes = [
        from_end
        if getattr(each, "ndim", 0) >= -from_end and each.shape[from_end] == count
        else None
        for each in (x, *others)
    ]

    def on_sample(own: dict[str, Tensor], *sample: Any) -> Any:
        pairs = zip(sample, axes, strict=True)
        first, *rest = (each if at is None else each.unsqueeze(at) for each, at in pairs)
        own = {**arrays, **own}
        y = compute(first, own, rest) if rest else compute(first, own)
        return tuple(each.squeeze(axis) for each in y) if isinstance(y, tuple) else y.squeeze(axis)

    return torch.vmap(on_sample, (0, *axes), axis)(copies, x, *others)


def _is_expanded(array: Any) -> bool:
    return type(array).__name__ == "ExpandedWeight"


class _Copies(torch.autograd.Function):
    """A weight for each sample, whose gradients become the weight's `grad_sample`."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, hidden: list[Tensor], count: int) -> Tensor:
        (ctx.expanded,) = hidden  # in a list, or autograd would take it for an input
        return weight.expand(count, *weight.shape)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[None, None, None]:
        private.set_per_sample_gradients(ctx.expanded, gradients)
        return None, None, None
