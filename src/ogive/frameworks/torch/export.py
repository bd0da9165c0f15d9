"""Programs as standard operators, for torch.export, ONNX and torch.jit.trace.

An exported graph drops custom derivative rules, so its own operations carry ours: the value, plus
Taylor terms in δ = x − x.detach(), which are 0 but have the right first and second derivatives.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import namespace
from ogive.graph.program import Program
from ogive.targets.arrays import PORTABLE


def apply(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    moving = tuple(isinstance(value, Tensor) for value in values)
    if not torch.is_grad_enabled() or torch.onnx.is_in_onnx_export():
        return namespace.evaluate(program, values, PORTABLE)
    fixed = [
        value.detach() if moves else value for value, moves in zip(values, moving, strict=True)
    ]
    steps = [
        torch.where(still.isfinite(), value - still, 0)
        for value, still, moves in zip(values, fixed, moving, strict=True)
        if moves
    ]
    return namespace.evaluate(program.taylor(moving), fixed + steps, PORTABLE)
