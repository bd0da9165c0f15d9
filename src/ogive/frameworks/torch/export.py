"""Programs as standard operators, for torch.export, ONNX and torch.jit.trace."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ogive.frameworks.differentiable import opened, rewritten
from ogive.frameworks.torch import namespace, standard, weights
from ogive.graph.node import Node, var
from ogive.graph.program import Program, program
from ogive.graph.walk import Definition, ordered
from ogive.lowering.passes import Dialect
from ogive.memo import memoized

# Graphs have no loops. ONNX turns expm1 into exp − 1, and its runtime has few functions in float64.
_ONNX_64 = Dialect(frozenset({"exp", "log", "sin", "cos", "pow", "top"}), adaptive=False)
_ONNX = Dialect(_ONNX_64.native | {"tanh", "atan", "erf", "sigmoid", "softplus"}, adaptive=False)
_ATEN = Dialect(
    _ONNX.native | {"expm1", "log1p", "erfc", "ndtr", "bell", "scaled_tail"}, adaptive=False
)
_LARGEST_TREE = 128
# These declare derivatives only for accuracy, so their values can be differentiated to any order.
_PLAIN = (
    *("bent_identity", "celu", "gelu_tanh", "isrlu", "isru", "mish", "rational", "snake"),
    *("snake_beta", "softplus", "softsign", "squareplus", "tanh_shrink"),
)


def is_active() -> bool:
    return torch.compiler.is_exporting() or torch.jit.is_tracing()


def is_for_deployment() -> bool:
    # `no_grad` is no such promise: a graph that is exported under it can still be trained.
    return torch.is_inference_mode_enabled() or torch.onnx.is_in_onnx_export()


def apply(original: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    is_onnx = torch.onnx.is_in_onnx_export()
    if is_for_deployment() and (results := standard.along_axis(original, values, -1)):
        return results
    if standard.is_row_function(original, "maxout") and not is_onnx:  # whose maximum drops NaN
        return [values[0].max(-1, keepdim=True).values]
    original, values = weights.folded(original, values, weights=is_onnx)
    if not is_for_deployment():
        return with_derivatives(original, values)
    is_double = values[0].dtype == torch.float64
    if not (is_onnx and is_double):
        numbers = {var(i): value for i, value in enumerate(values) if type(value) is float}
        outputs = standard.marked(opened(original.outputs), numbers)
        original = program(original.inputs, outputs, original.shaped_as)
        if results := _as_torch_would(outputs, values):
            return results
    if is_onnx:
        dialect = _ONNX_64 if is_double or "precise" in original.operations else _ONNX
        return namespace.evaluate(original, values, _Onnx(values[0].device, dialect))
    if "detach" not in _differentiable(original, _moving(values)).operations:
        return with_derivatives(original, values)
    results = namespace.evaluate(original, values, _Aten(values[0].device, _ATEN))
    return [result - _without_derivative(values).to(result.dtype) for result in results]


def with_derivatives(original: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    """The outputs, from operators whose own derivatives add up to ours."""
    plain = _differentiable(original, _moving(values))
    results = namespace.evaluate(plain, values, _Aten(values[0].device, _ATEN))
    if standard.is_row_function(original, "log_softmax"):
        # Beside an entry of ∞ the others are −∞, and only that entry itself can carry their slope.
        x, is_kept = values[0], values[1] > 0 if len(values) > 1 else True
        leader = torch.where((x == math.inf) & is_kept, x, 0).sum(-1, keepdim=True)
        return [results[0] - torch.where((x < math.inf) & is_kept, leader, 0)]
    return results


def _moving(values: Sequence[Any]) -> tuple[int, ...]:
    return tuple(i for i, value in enumerate(values) if isinstance(value, Tensor))


@memoized
def _differentiable(original: Program, moving: tuple[int, ...]) -> Program:
    outputs = opened(original.outputs, _is_plain)
    return rewritten(program(original.inputs, outputs, original.shaped_as), moving)


def _is_plain(definition: Definition) -> bool:
    return repr(definition) in _plain_definitions()


@functools.cache
def _plain_definitions() -> set[str]:
    from ogive.catalogue import get_formula

    graphs = [f._family.program(()).outputs[0] for f in map(get_formula, _PLAIN)]
    return {repr(node.payload) for node in ordered(graphs) if node.op == "call"}


def _as_torch_would(outputs: Sequence[Node], values: Sequence[Any]) -> list[Tensor] | None:
    """A function that torch has, or its gated unit, with no cast and no copy."""
    (root, *others), dtypes = outputs, {values[i].dtype for i in _moving(values)}
    is_gated = root.op == "mul" and root.args[1] is var(1) and isinstance(values[1], Tensor)
    call = root.args[0] if is_gated else root
    if others or len(dtypes) > 1 or call.op != "standard" or any(a.op != "var" for a in call.args):
        return None
    if not root.free.issuperset(_moving(values)):  # an unused input may still widen the shape
        return None
    result = standard.function(call)(*(values[arg.payload] for arg in call.args))
    return [result * values[1] if is_gated else result]


def _without_derivative(values: Sequence[Any]) -> Tensor:
    """0, at no cost: an empty sum, over an operator that raises when it is differentiated."""
    nothing = [values[i][..., None][..., :0].float() for i in _moving(values)]
    return functools.reduce(torch.add, (torch.special.zeta(each, 1.0).sum() for each in nothing))


def _detach(x: Tensor) -> Tensor:
    # Decomposition drops `detach`, but keeps a view as a dtype, which has no derivative either.
    return x.view(x.dtype) if torch.compiler.is_exporting() else x.detach()


def _stored(result: Tensor) -> Tensor:
    """The same values through a strided view, whose base a compiler must have in memory."""
    dense = result.clone(memory_format=torch.contiguous_format)
    return dense.as_strided(dense.shape, dense.stride())


def _left(x: Tensor) -> Tensor:
    """−|x|, with a slope at 0 too."""
    return torch.where(x > 0, -x, x)


def _bell(x: Tensor) -> Tensor:
    tail = torch.sigmoid(_left(x))
    return tail * (1 - tail)


_ATEN_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "detach": _detach,
    "bell": _bell,
    "softplus": lambda x: torch.where(x > 0, x, 0) + torch.log1p(torch.exp(_left(x))),
    "ndtr": lambda x: 0.5 * torch.erfc(x.clamp(-40, 40) * -math.sqrt(0.5)),
    "scaled_tail": lambda x: 0.5 * torch.special.erfcx(x * math.sqrt(0.5)),
}


class _Aten(namespace.Namespace):
    def __init__(self, device: torch.device, dialect: Dialect) -> None:
        super().__init__(device, dialect)
        self._sizes: dict[Tensor, int] = {}  # of each result's expression, as a tree
        # Inductor expands shared operations into trees, whose size is then what it spends time on.
        self._stores = torch.compiler.is_exporting() and not torch.onnx.is_in_onnx_export()

    def cast(self, array: Tensor, dtype: Any) -> Tensor:
        result = super().cast(array, dtype)
        is_per_channel = result is not array and dtype == torch.float64
        # It also writes a short parameter out as a search among its values, at each use.
        return _stored(result) if self._stores and is_per_channel else result

    def finished(self, result: Any, operands: Sequence[Any]) -> Any:
        if not self._stores or not isinstance(result, Tensor):
            return result
        size = 1 + sum(self._sizes.get(each, 1) for each in operands if isinstance(each, Tensor))
        if size > _LARGEST_TREE and result.is_floating_point():
            size, result = 1, _stored(result)
        self._sizes[result] = size
        return result

    def function(self, node: Node) -> Callable[..., Tensor]:
        if node.op == "standard":
            return standard.function(node)
        return _ATEN_FUNCTIONS.get(node.op) or super().function(node)


class _Onnx(_Aten):
    def function(self, node: Node) -> Callable[..., Tensor]:
        return functional.softplus if node.op == "softplus" else super().function(node)

    def takes_number(self, value: float) -> bool:
        # The exporter rounds Python numbers to float32.
        is_exact = abs(value) < 1e38 and float(np.float32(value)) == value
        return is_exact and not _is_nearly_neutral(value)

    def _new_constant(self, value: Any, dtype: Any) -> Tensor:
        is_hidden = isinstance(value, float) and _is_nearly_neutral(value)
        return torch.tensor([value] if is_hidden else value, dtype=dtype, device=self.device)


def _is_nearly_neutral(value: float) -> bool:
    """ONNX's optimizer drops a term or factor that is merely close to 0 or 1, if it is a scalar."""
    return 0 < abs(value) < 1e-7 or 0 < abs(value - 1) < 1e-4
