"""Array operations that run at once, in blocks whose temporaries are small beside the input.

A compiler needs none of this, and gets the whole arrays from `arrays.evaluate`.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from math import ceil, prod
from typing import Any

from ogive.graph.node import Node
from ogive.graph.program import Program, Shape
from ogive.graph.walk import ordered, varying_nodes
from ogive.lowering.passes import Stages, lower
from ogive.targets import arrays
from ogive.targets.arrays import Array, ArrayEvaluator, Namespace
from ogive.targets.evaluator import Evaluator
from ogive.targets.geometry import broadcast

Block = tuple[slice, ...]

_ROOM = 3  # for temporaries, as a multiple of the largest input
_LEAST_ROOM = 1 << 20  # bytes. Smaller blocks would only add operations.
_ROOM_FOR_MOMENTS = 64 << 20
_NEGLIGIBLE = 64  # an array that is this many times smaller than the others is not counted
_WHOLE = slice(None)


def evaluate_into(
    outputs: Sequence[Array], program: Program, inputs: Sequence[Any], namespace: Namespace
) -> None:
    """Write the results of `program` to `outputs`."""
    xp = namespace.xp
    full = namespace.broadcast_shapes(*(_shape(each) for each in inputs))
    if 0 in full:  # what is left of the outputs are sums of nothing
        for output in outputs:
            output[...] = 0
        return
    bits = arrays.precision(program, inputs, full, namespace)
    place, dtype = (namespace.for_float64(), xp.float64) if bits == 64 else (namespace, xp.float32)
    largest = max(prod(each.shape) * each.itemsize for each in inputs if type(each) is not float)
    room = max(_ROOM * largest, _LEAST_ROOM)
    stages = lower(program, bits, namespace.dialect)
    if stages.precise:
        per_channel = namespace.first_stage(program, inputs, bits) or _first_stage(
            program, stages, inputs, namespace.for_float64(), max(room, _ROOM_FOR_MOMENTS)
        )
        inputs = [*inputs, *(place.cast(each, dtype) for each in per_channel)]

    # A sum over several blocks is added up in working precision.
    totals = [y if tuple(y.shape) == full else place.zeros(y.shape, dtype) for y in outputs]
    has_long_rows = program.has_rows and full[-1] >= _NEGLIGIBLE
    alive = arrays.most_alive(stages.main, _small(inputs, full), has_long_rows)
    elements = room // (bits // 8 * alive)
    for block, results in _results(stages.main, program, inputs, place, dtype, full, elements):
        for total, output in zip(totals, outputs, strict=True):
            target, result = _part(total, block), results.pop(0)
            if total is output:
                target[...] = namespace.cast(result, output.dtype)
            else:
                target += arrays.sum_to(xp, result, target.shape)
            del result  # before the next block is computed
    for total, output in zip(totals, outputs, strict=True):
        if total is not output:
            output[...] = namespace.cast(total, output.dtype)


def _first_stage(
    program: Program, stages: Stages, inputs: Sequence[Any], namespace: Namespace, room: int
) -> list[Array]:
    used = [each if i in stages.precise_inputs else 0.0 for i, each in enumerate(inputs)]
    shape = namespace.broadcast_shapes(*map(_shape, used))
    points = max((len(n.payload) for n in ordered(stages.precise) if n.op == "table"), default=1)
    results = [namespace.zeros(shape, namespace.xp.float64) for _ in stages.precise]
    for block in _blocks(shape, room // (8 * points * arrays.most_alive(stages.precise))):
        own = [_part(each, block) for each in used]
        values = arrays.first_stage(program, stages, own, namespace)
        for result, value in zip(results, values, strict=True):
            _part(result, block)[...] = value
    return results


def _results(
    roots: Sequence[Node],
    program: Program,
    inputs: Sequence[Any],
    namespace: Namespace,
    dtype: Any,
    full: Shape,
    elements: int,
) -> Iterator[tuple[Block, list[Array]]]:
    """Each block with its results, which have its shape."""
    length = full[-1] if program.has_rows else 1
    # A row that is too long takes several passes, unless it has to be sorted.
    is_long = length > elements and "top" not in program.operations
    for outer in _blocks(full[:-1] if program.has_rows else full, elements // length):
        block = (*outer, _WHOLE) if program.has_rows else outer
        own, shape = [_part(each, block) for each in inputs], _extent(block, full)
        if not is_long:
            yield block, ArrayEvaluator(namespace, dtype, own, shape).arrays(roots, shape)
            continue
        passes = _InPasses(namespace, dtype, own, shape, roots, elements)
        passes.prepare(roots)
        for columns, inside in passes.pieces():
            yield (*outer, columns), inside.arrays(roots, inside.shape)


class _InPasses(ArrayEvaluator):
    """Knows what is the same all along a row. Each reduction goes through the row in pieces."""

    values = Evaluator.values  # which lets reductions share a pass

    def __init__(
        self,
        namespace: Namespace,
        dtype: Any,
        inputs: Sequence[Any],
        shape: Shape,
        roots: Sequence[Node],
        elements: int,
    ) -> None:
        super().__init__(namespace, dtype, inputs, shape)
        self._columns = _runs(shape[-1], elements)
        self._varying = varying_nodes(ordered(roots), ("var", "position"))

    def is_available(self, node: Node) -> bool:
        return node not in self._varying and super().is_available(node)

    def pieces(self) -> Iterator[tuple[slice, ArrayEvaluator]]:
        for columns in self._columns:
            inputs = [_part(each, (columns,)) for each in self.inputs]
            shape = (*self.shape[:-1], columns.stop - columns.start)
            inside = ArrayEvaluator(self.namespace, self.dtype, inputs, shape, columns.start)
            inside.known.update(self.known)
            yield columns, inside

    def reductions(self, nodes: Sequence[Node]) -> list[Array]:
        parts = zip(*(inside.values(nodes) for _, inside in self.pieces()), strict=True)
        return [
            functools.reduce(operator.add if node.op == "row_sum" else self.xp.maximum, each)
            for node, each in zip(nodes, parts, strict=True)
        ]


def _blocks(shape: Shape, elements: int) -> Iterator[Block]:
    """Blocks of at most this many elements, or of one, with the last axes whole if they can be."""
    runs = []
    for size in reversed(shape):
        runs.append(_runs(size, elements))
        elements //= size
    return itertools.product(*reversed(runs))


def _runs(size: int, longest: int) -> list[slice]:
    count = ceil(size / max(longest, 1))
    return [slice(size * i // count, size * (i + 1) // count) for i in range(count)]


def _part(array: Any, block: Block) -> Any:
    """The view of an array that broadcasts to a block, whose axes are counted from the last."""
    if type(array) is float:
        return array
    pairs = zip(reversed(array.shape), reversed(block), strict=False)
    return array[(..., *reversed([_WHOLE if size == 1 else run for size, run in pairs]))]


def _extent(block: Block, full: Shape) -> Shape:
    return tuple(len(range(size)[run]) for size, run in zip(full, block, strict=True))


def _shape(value: Any) -> Shape:
    return tuple(getattr(value, "shape", ()))


def _small(inputs: Sequence[Any], full: Shape) -> frozenset[int]:
    """Inputs from which nothing large can be made, as is usual for parameters."""
    most = prod(full) // _NEGLIGIBLE
    small = {i: _shape(each) for i, each in enumerate(inputs) if prod(_shape(each)) <= most}
    return frozenset(small if prod(broadcast([*small.values()])) <= most else ())
