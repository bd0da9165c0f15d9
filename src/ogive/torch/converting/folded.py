"""What is left of a layer when `fold` cannot merge all of it into its neighbours."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ogive.torch.base import is_fx_leaf, record_fx_leaf
from ogive.torch.converting.absorbing import handed_on


@torch.fx.wrap
def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    return values.view([-1] + [1] * (x.dim() - 1 - axis % x.dim())).to(x.dtype)


@torch.fx.wrap
def _of_rank(x: Tensor, rank: int) -> Tensor:
    if x.dim() != rank:
        raise ValueError(
            "fold took axis 1 of this layer for the last axis of the linear layer next to it, but "
            "the input has more axes. Give the layer a negative `axis`, and fold again."
        )
    return x


class Folded(nn.Module):
    """gain · x + shift, an activation or a clamp, and a gain and shift again. Any may be absent.

    If the first is, x comes from the layer that it was merged into, and so may be written over.
    """

    gain: Tensor | None
    shift: Tensor | None
    low: Tensor | None
    high: Tensor | None
    last_gain: Tensor | None
    last_shift: Tensor | None

    def __init__(
        self,
        before: Sequence[Tensor] | None,
        act: nn.Module | None,
        bounds: Sequence[Tensor],
        after: Sequence[Tensor] | None,
        like: Tensor,
        axis: int,
        rank: int,
        overwrites: bool,
    ) -> None:
        super().__init__()
        self.act, self.axis, self.rank, self.overwrites = act, axis, rank, overwrites
        names = ("gain", "shift"), ("low", "high"), ("last_gain", "last_shift")
        for pair, given in zip(names, (before, bounds, after), strict=True):
            values = [each.to(like) for each in given or ()]
            for name, value in zip(pair, [*values, None, None], strict=False):
                self.register_buffer(name, value)

    def forward(self, input: Tensor) -> Tensor:
        y, axis = _of_rank(input, self.rank) if self.rank else input, self.axis
        if self.gain is not None and self.shift is not None:
            y = torch.addcmul(_along(self.shift, y, axis), y, _along(self.gain, y, axis))
        if self.act is not None:
            y = self.act(y)
        if self.low is not None:
            y = y.clamp_min_(_along(self.low, y, axis))
        if self.high is not None:  # two passes are quicker than one `clamp_` with both tensors
            y = y.clamp_max_(_along(self.high, y, axis))
        if self.last_gain is not None and self.last_shift is not None:
            y = torch.addcmul(_along(self.last_shift, y, axis), y, _along(self.last_gain, y, axis))
        return input.copy_(y) if self.overwrites else y

    def extra_repr(self) -> str:
        return ", ".join(name for name, _ in self.named_buffers(recurse=False))


class FoldedBeforeCall(Folded):
    """For a model whose own code calls the activation next."""

    skips_next_call = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return handed_on(self, super().__call__(*args, **kwargs))

    def forward(self, input: Tensor) -> Tensor:
        return record_fx_leaf(self, input) if is_fx_leaf(self, input) else super().forward(input)
