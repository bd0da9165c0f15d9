"""Per-channel work as constants of an ONNX graph, whose runtimes may have no float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Node as FxNode
from torch.fx.node import map_arg

from ogive.frameworks import numpy as numpy_adapter
from ogive.frameworks.torch import private
from ogive.graph.node import const, var
from ogive.graph.program import Program, program
from ogive.graph.walk import precise_values, rewrite


def folded(original: Program, values: Sequence[Any], *, weights: bool) -> tuple[Program, list[Any]]:
    """The call without its first stage, if that reads only numbers and, if asked, `weights`."""
    precise = precise_values(original.outputs)
    used = [i for i in range(len(values)) if any(i in node.free for node in precise)]
    tensors = [i for i in used if isinstance(values[i], Tensor)]
    if not precise or (tensors and not weights):
        return original, list(values)
    held = {i: array for i in tensors if (array := _weight(values[i])) is not None}
    if len(held) < len(tensors):
        return original, list(values)
    inputs = [held.get(i, values[i]) if i in used else 0.0 for i in range(len(values))]
    first_stage = program(original.inputs, precise)
    results = numpy_adapter.run(first_stage, [np.asarray(each, np.float64) for each in inputs])
    constants, nodes = [], [const(math.nan if held else float(each)) for each in results]
    if held:
        dtype = torch.float64 if values[0].dtype == torch.float64 else torch.float32
        # A runtime can be given other weights. If it cannot, the exporter folds these checks.
        checks = [
            (values[i] == values[i].new_tensor(array.tolist())).all() for i, array in held.items()
        ]
        factor = torch.where(torch.stack(checks).all(), 1.0, math.nan).to(dtype)
        constants = [factor * factor.new_tensor(np.asarray(each).tolist()) for each in results]
        nodes = [var(original.inputs + i) for i in range(len(results))]
    outputs = rewrite(original.outputs, replace=dict(zip(precise, nodes, strict=True)))
    return program(original.inputs + len(constants), outputs, original.shaped_as), [
        *values,
        *constants,
    ]


def _weight(tensor: Tensor) -> np.ndarray | None:
    """The value of a traced tensor that comes from parameters and buffers alone."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    @torch.no_grad()
    def read(node: FxNode | None, sources: dict[FxNode, Tensor]) -> np.ndarray | None:
        real = _replay(node, sources) if node else tensor
        is_weight = node or _is_weight_in_jit_trace(tensor)
        return np.array(real.tolist()).reshape([*map(int, real.shape)]) if is_weight else None

    try:
        mode = get_proxy_mode()
        found = private.origin(tensor, mode) if mode else (None, {})
        return private.untraced(lambda: read(*found))
    except (AttributeError, KeyError):  # it depends on an input, or torch has changed
        return None


def _is_weight_in_jit_trace(tensor: Tensor) -> bool:
    return torch.jit.is_tracing() and isinstance(tensor, nn.Parameter)


def _replay(node: FxNode, known: dict[FxNode, Any]) -> Any:
    if node not in known:
        is_pure = node.op == "call_function" and not node.is_impure()
        if not is_pure:
            raise KeyError(node)
        args, kwargs = map_arg((node.args, node.kwargs), lambda each: _replay(each, known))
        known[node] = node.target(*args, **kwargs)  # type: ignore[operator]
    return known[node]
