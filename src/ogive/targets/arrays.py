"""Programs as plain array operations, for exported graphs and devices that have no kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from ogive.graph.node import REDUCTIONS, Node, hole
from ogive.graph.program import FULL, ROW, Program, Shape
from ogive.graph.walk import frontier, ordered, varying_nodes
from ogive.lowering.passes import Dialect, Stages, lower
from ogive.memo import recent
from ogive.targets.evaluator import Evaluator, LoopBody
from ogive.targets.geometry import broadcast_error, working_bits

Array = Any
Step = Callable[[list[Array]], Any]

# The rest is built from these. Libraries' own log1p, tanh and so on are not all accurate enough.
EAGER = Dialect(frozenset({"exp", "expm1", "log", "sin", "cos", "pow", "top"}))

_SORTING = 8  # the arrays that `top` holds at once, with the sort's own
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

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        return self.xp.zeros(shape, dtype=dtype)

    def cast(self, array: Array, dtype: Any) -> Array:
        return array if array.dtype == dtype and self.xp is np else array.astype(dtype)

    def broadcast_shapes(self, *shapes: Shape) -> Shape:
        try:
            return self.xp.broadcast_shapes(*shapes)
        except ValueError:
            raise broadcast_error(shapes) from None

    def for_float64(self) -> Namespace:
        """Where work in float64 runs."""
        return self

    def first_stage(self, program: Program, inputs: Sequence[Any], bits: int) -> list[Array] | None:
        """The per-channel values, if there is a better way to them than array operations."""
        return None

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
    bits = precision(program, arrays, full, namespace)
    dtype = xp.float64 if bits == 64 else xp.float32
    stages = lower(program, bits, namespace.dialect)

    per_channel = first_stage(program, stages, arrays, namespace.for_float64())
    place = namespace.for_float64() if bits == 64 else namespace
    results = ArrayEvaluator(place, dtype, [*arrays, *per_channel], full).arrays(stages.main, full)

    outputs = []
    wanted = program.output_shapes(full, shapes)
    for result, shape, shaped_as in zip(results, wanted, program.shaped_as, strict=True):
        if shaped_as == ROW:
            result = xp.sum(result, axis=-1, keepdims=True)
        elif shaped_as != FULL:
            result = sum_to(xp, result, shape)
        outputs.append(namespace.cast(result, arrays[max(shaped_as, 0)].dtype))
    return outputs


def precision(program: Program, arrays: Sequence[Any], full: Shape, namespace: Namespace) -> int:
    return working_bits(program, full, is_double=arrays[0].dtype == namespace.xp.float64)


def first_stage(
    program: Program, stages: Stages, arrays: Sequence[Any], namespace: Namespace
) -> list[Array]:
    if not stages.precise:
        return []
    shapes = (getattr(arrays[i], "shape", ()) for i in stages.precise_inputs)
    shape = namespace.broadcast_shapes(*shapes)
    inputs, has_row = list(arrays), "expect" in program.operations
    if has_row:  # quadrature takes place along a new last axis
        shape = (*shape, 1)
        for i in stages.precise_inputs:
            inputs[i] = inputs[i] if isinstance(inputs[i], float) else inputs[i][..., None]
    evaluator = ArrayEvaluator(namespace, namespace.xp.float64, inputs, shape)
    return [y[..., 0] if has_row else y for y in evaluator.arrays(stages.precise, shape)]


def sum_to(xp: ModuleType, array: Array, shape: Shape) -> Array:
    padded = (1,) * (array.ndim - len(shape)) + tuple(shape)
    axes = tuple(i for i, size in enumerate(padded) if size != array.shape[i])
    return (xp.sum(array, axis=axes) if axes else array).reshape(shape)


@recent
def _schedule(roots: tuple[Node, ...], known: frozenset[Node]) -> list[tuple[Node, list[Node]]]:
    """The nodes to compute in turn, each with those that it is the last to read."""
    holes = {node.payload for node in known if node.op == "hole"}

    def is_available(node: Node) -> bool:
        return all(type(name) is int or name in holes for name in node.free)

    def operands(node: Node) -> Sequence[Node]:
        return frontier(node.args, is_available) if node.op == "loop" else node.args

    steps: dict[Node, list[Node]] = {node: [] for node in ordered(roots, known, operands)}
    last_readers = {operand: node for node in steps for operand in operands(node)}
    kept = known.union(roots)
    for operand, node in last_readers.items():
        if operand not in kept:
            steps[node].append(operand)
    return list(steps.items())


@recent
def most_alive(
    roots: tuple[Node, ...],
    small: frozenset[int] = frozenset(),
    has_long_rows: bool = False,
    known: frozenset[Node] = frozenset(),
) -> int:
    """A bound on the arrays that exist at once. Left out are those made of `small` inputs, and
    those with one value for each long row."""
    varying = varying_nodes(ordered(roots), ("var", "position"))
    alive: set[Node] = set()
    count = most = 0

    def weight(node: Node) -> int:
        if has_long_rows and node not in varying:
            return 0
        if node.op == "loop":
            return len(node.payload.holes)
        return int(node.op != "const" and not (node.free and node.free <= small))

    for node, finished in _schedule(roots, known):
        inside = _SORTING if node.op == "top" else 0
        if node.op == "loop":
            around = known.union(alive, map(hole, node.payload.holes))
            inside = most_alive(node.args[len(node.payload.holes) :], small, has_long_rows, around)
        count += weight(node)
        most = max(most, count + inside)
        count -= sum(map(weight, finished))
        alive = (alive | {node}).difference(finished)
    return most + 1  # a result on its way to an output


class ArrayEvaluator(Evaluator):
    """Values are arrays that broadcast to `shape`. A row begins at the position `start`."""

    def __init__(
        self, namespace: Namespace, dtype: Any, inputs: Sequence[Any], shape: Shape, start: int = 0
    ) -> None:
        super().__init__()
        self.namespace, self.xp = namespace, namespace.xp
        self.dtype, self.inputs, self.shape, self.start = dtype, inputs, shape, start

    def values(self, roots: Sequence[Node]) -> list[Any]:
        """Each other value is let go after its last use."""
        known = self.known
        for node, finished in _schedule(tuple(roots), frozenset(known)):
            is_reduction = node.op in REDUCTIONS
            known[node] = self.reductions([node])[0] if is_reduction else self._single(node)
            for each in finished:
                del known[each]
        return [known[root] for root in roots]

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
                positions = namespace.positions(self.shape[-1], self.dtype)
                return positions + self.start if self.start else positions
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
        for node in nodes:
            body = self.array(self.known[node.args[0]])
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
