"""The private names of torch that only the backend needs."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from ogive.frameworks.torch import private as shared

# The homes of torch's and Python's operations, whose effects their names and arguments tell.
OWN_MODULES = frozenset(
    {
        *("_operator", "builtins", "math", "torch", "torch.functional", "torch.nn.functional"),
        *("torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft"),
        *("torch._tensor", "torch._VF", "torch._ops.aten"),
    }
)
CHECKPOINT, FUNCTION = "tag_activation_checkpoint", "autograd_function_apply"
CHECKPOINT_CONTEXT = "_checkpoint_context_fn"
SET_GRAD_ENABLED = torch._C._set_grad_enabled
# Nodes that enter torch.func or forward mode, or that forbid saved-tensor hooks.
TRANSFORMS = ("_increment_nesting", "_enter_dual_level", "_saved_tensors_hooks_disable")


def is_plain_example(value: Any) -> bool:
    """Whether Dynamo's stand-in is that of a dense tensor of no subclass."""
    return type(value) is FakeTensor and value.layout is torch.strided and not value.is_nested


def expression(number: Any) -> Hashable:
    """A number, or what a symbol stands for. To compare these adds no guard."""
    if not isinstance(number, torch.SymInt | torch.SymFloat):
        return number
    found = number.node.expr
    return found if found.free_symbols else int(found) if found.is_Integer else float(found)


safe_softmax = torch.ops.aten._safe_softmax.default  # 0 for a row of only −∞


@functools.cache
def is_attention_plain() -> bool:
    """Whether torch has no fused kernel for attention with dropout on a CPU."""
    x = torch.ones(1, 1, 8, 8, device="cpu")
    return torch._fused_sdp_choice(x, x, x, dropout_p=0.5) == SDPBackend.MATH.value


def are_hooks_allowed() -> bool:
    return shared.CAN_RECOMPUTE and torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]


def writes_to_arguments(name: str) -> bool:
    """Whether an ATen operator of this name changes an argument that is not its `out`."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if callable(getattr(packet, "overloads", None)) else ()  # type: ignore[union-attr]
    return any(
        argument.alias_info and argument.alias_info.is_write and not argument.kwarg_only
        for overload in overloads
        for argument in getattr(packet, overload)._schema.arguments
    )
