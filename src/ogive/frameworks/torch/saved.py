"""Holding a tensor for the backward pass from inside our own saved-tensor hooks."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ogive.frameworks.torch import private


def version(tensor: Tensor) -> int:
    """How often it has been changed in place. Tensors of inference mode do not count."""
    return 0 if tensor.is_inference() else private.version(tensor)


class Saved:
    """Only the innermost hooks count, so this calls the user's `hooks`, as for checkpointing. If
    there are none, it notices a change in place, which autograd under hooks does not."""

    def __init__(self, tensor: Tensor, hooks: Any = None) -> None:
        self._unpack = hooks and hooks[1]
        if hooks:
            self._packed = hooks[0](tensor)
        else:  # a result that held its own node would never be freed
            self._packed = tensor if tensor.grad_fn is None else tensor.detach()
            self._version = version(tensor)

    def get(self) -> Tensor:
        if self._unpack:
            return self._unpack(self._packed)
        if version(self._packed) != self._version:
            raise RuntimeError(
                f"a tensor of shape {tuple(self._packed.shape)} that is needed for gradient "
                "computation has been modified by an inplace operation. Change a copy of it, or "
                "change it after the backward pass."
            )
        return self._packed
