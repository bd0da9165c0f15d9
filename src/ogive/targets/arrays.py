"""Programs as plain array operations, for exported graphs and devices that have no kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ogive.graph.node import Node
from ogive.graph.program import FULL, ROW, Program, Shape
from ogive.lowering.passes import Dialect, lower
from ogive.targets.evaluator import Evaluator, LoopBody
from ogive.targets.geometry import broadcast_error, working_bits

Array = Any
Step = Callable[[list[Array]], Any]

# The rest is built from these. Libraries' own log1p, tanh and so on are not all accurate enough.
EAGER = Dialect(frozenset({"exp", "expm1", "log", "sin", "cos", "pow", "top"}))

_ARITHMETIC = ("add", "sub", "mul", "lt", "le", "eq")
_OPERATORS: dict[str, Callable[..., Array]] = {
    name: getattr(operator, name) for name in (*_ARITHMETIC, "neg")
} | {"div": operator.truediv, "and": operator.and_, "or": operator.or_, "not": operator.invert}


class Namespace:
    """An array library. The defaults are NumPy's spelling; an adapter overrides what differs."""

    def __init__(self, module: ModuleType = np, dialect: Dialect = EAGER) -> None:
        self.xp = module
        self.dialect = dialect

    def constant(self, value: Any, dtype: Any) -> Array:
        return self.xp.asarray(value, dtype=dtype)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array.astype(dtype)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        try:
            return self.xp.broadcast_shapes(*shapes)
        except ValueError:
            raise broadcast_error(shapes) from None

    def for_float64(self) -> Namespace:
        """Where work in float64 runs."""
        return self

    def broadcast_to(self, array: Array, shape: Shape) -> Array:
        return self.xp.broadcast_to(array, shape)

    def positions(self, length: int, dtype: Any) -> Array:
        return self.xp.arange(length, dtype=dtype)

    def sort(self, x: Array) -> Array:
        return self.xp.sort(x, axis=-1)

    def function(self, node: Node) -> Callable[..., Array]:
        """What computes one of the dialect's native operations."""
        return getattr(self.xp, node.op)

    def finished(self, result: Array, operands: Sequence[Any]) -> Array:
        """What later operations read of each result."""
        return result

    def takes_number(self, value: float) -> bool:
        """Whether arithmetic may take this constant as a Python number, in place of an array."""
        return True

    def while_loop(self, test: Step, step: Step, state: list[Array], limit: int) -> list[Array]:
        for _ in range(limit):
            if self.dialect.adaptive and not test(state).any():
                break
            state = step(state)
        return state


def evaluate(program: Program, arrays: Sequence[Any], namespace: Namespace) -> list[Array]:
    """Run `program` on arrays of one library, of which any but the first may be a Python float."""
    xp = namespace.xp
    shapes = [getattr(array, "shape", ()) for array in arrays]
    full = namespace.broadcast_shapes(*shapes)
    bits = working_bits(program, full, is_double=arrays[0].dtype == xp.float64)
    dtype = xp.float64 if bits == 64 else xp.float32
    stages = lower(program, bits, namespace.dialect)

    per_channel = []
    if stages.precise:
        shape = namespace.broadcast_shapes(*(shapes[i] for i in stages.precise_inputs))
        inputs, has_row = list(arrays), "expect" in program.operations
        if has_row:  # quadrature takes place along a new last axis
            shape = (*shape, 1)
            for i in stages.precise_inputs:
                inputs[i] = inputs[i] if isinstance(inputs[i], float) else inputs[i][..., None]
        evaluator = _Arrays(namespace.for_float64(), xp.float64, inputs, shape)
        per_channel = [y[..., 0] if has_row else y for y in evaluator.arrays(stages.precise, shape)]
    place = namespace.for_float64() if bits == 64 else namespace
    results = _Arrays(place, dtype, [*arrays, *per_channel], full).arrays(stages.main, full)

    outputs = []
    wanted = program.output_shapes(full, shapes)
    for result, shape, shaped_as in zip(results, wanted, program.shaped_as, strict=True):
        summed = result if shaped_as == FULL else _sum_to(xp, result, shape, shaped_as == ROW)
        outputs.append(namespace.cast(summed, arrays[max(shaped_as, 0)].dtype))
    return outputs


def _sum_to(xp: ModuleType, array: Array, shape: Shape, is_row: bool) -> Array:
    if is_row:
        return xp.sum(array, axis=-1, keepdims=True)
    padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
    axes = tuple(i for i, size in enumerate(padded) if size != array.shape[i])
    return (xp.sum(array, axis=axes) if axes else array).reshape(shape)


class _Arrays(Evaluator):
    def __init__(self, namespace: Namespace, dtype: Any, inputs: Sequence[Any], shape: Shape):
        super().__init__()
        self.namespace, self.xp = namespace, namespace.xp
        self.dtype, self.inputs, self.shape = dtype, inputs, shape

    def array(self, value: Any) -> Array:
        """Constants stay Python numbers for as long as they can, which keeps graphs small."""
        return self.namespace.constant(value, self.dtype) if type(value) is float else value

    def arrays(self, roots: Sequence[Node], shape: Shape) -> list[Array]:
        return [self.namespace.broadcast_to(self.array(v), shape) for v in self.values(roots)]

    def operation(self, node: Node, *operands: Any) -> Array:
        return self.namespace.finished(self._operation(node, *operands), operands)

    def _operation(self, node: Node, *operands: Any) -> Array:
        namespace, xp = self.namespace, self.xp
        numbers = [operand for operand in operands if type(operand) is float]
        if node.op in _ARITHMETIC and len(numbers) == 1 and namespace.takes_number(*numbers):
            return _OPERATORS[node.op](*operands)
        args = [self.array(operand) for operand in operands]
        match node.op:
            case "var":
                value = self.inputs[node.payload]
                convert = namespace.constant if isinstance(value, float) else namespace.cast
                return convert(value, self.dtype)
            case "const":
                with np.errstate(over="ignore"):
                    return float(
                        node.payload if self.dtype == xp.float64 else np.float32(node.payload)
                    )
            case "table":
                return namespace.constant(node.payload, self.dtype)
            case "flag":
                return namespace.constant(node.payload, xp.bool)
            case "position":
                return namespace.positions(self.shape[-1], self.dtype)
            case "select":
                return xp.where(*args)
            case "top":
                return self._top(*args)
        return (_OPERATORS.get(node.op) or namespace.function(node))(*args)

    def _top(self, x: Array, k: Array) -> Array:
        """1 at the k largest of a row, the first on a tie. ONNX has no stable sort to do it."""
        namespace, xp = self.namespace, self.xp
        among = namespace.positions(self.shape[-1], self.dtype) < k
        least = xp.where(among, namespace.sort(-x), self.array(-np.inf))
        cut = -xp.amax(least, axis=-1, keepdims=True)
        above, tied = namespace.cast(x > cut, self.dtype), namespace.cast(x == cut, self.dtype)
        room = k - xp.sum(above, axis=-1, keepdims=True)
        return above + tied * namespace.cast(xp.cumsum(tied, axis=-1) <= room, self.dtype)

    def reductions(self, nodes: Sequence[Node]) -> list[Array]:
        results = []
        for node, body in zip(nodes, self.values([node.args[0] for node in nodes]), strict=True):
            body = self.array(body)
            body = self.namespace.broadcast_to(
                body, self.namespace.broadcast_shapes(body.shape, self.shape)
            )
            if node.op == "row_sum":
                results.append(self.xp.sum(body, axis=-1, keepdims=True))
            else:
                results.append(self.xp.amax(body, axis=-1, keepdims=True))
        return results

    def loop(self, loop: LoopBody, start: list[Array]) -> Sequence[Array]:
        shape = (*self.shape[:-1], 1)

        def whole(state: Sequence[Any]) -> list[Array]:
            return [self.namespace.broadcast_to(self.array(value), shape) for value in state]

        return self.namespace.while_loop(
            loop.test, lambda state: whole(loop.step(state)), whole(start), loop.limit
        )
