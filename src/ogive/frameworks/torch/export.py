"""Programs as standard operators, for torch.export, ONNX and torch.jit.trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks import taylor
from ogive.frameworks.torch import namespace
from ogive.graph.program import Program
from ogive.targets.arrays import PORTABLE


def apply(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    # `no_grad` is no such promise: a graph that is exported under it can still be trained.
    if torch.is_inference_mode_enabled() or torch.onnx.is_in_onnx_export():
        return _evaluate(program, values)
    fixed = [value.detach() if isinstance(value, Tensor) else value for value in values]
    steps = [
        value - torch.nan_to_num(still, 0.0, 0.0, 0.0)
        for value, still in zip(values, fixed, strict=True)
        if isinstance(value, Tensor)
    ]
    moving = tuple(isinstance(value, Tensor) for value in values)
    largest = torch.finfo(torch.promote_types(values[0].dtype, torch.float32)).max
    return _evaluate(taylor.with_steps(program, moving, largest), fixed + steps)


def _evaluate(program: Program, values: Sequence[Any]) -> list[Tensor]:
    # A result may be an input itself, or a broadcast view, and the caller may change it in place.
    return [result.clone() for result in namespace.evaluate(program, values, PORTABLE)]
