"""The stages of x @ UNIT(weights).T and of its gradients, for `Linked`.

A fast product copies its second factor into the cache, a block at a time. Here that copy also
multiplies by the inverse norms, so unit weights cost little more than raw ones, and are not stored.
"""

from __future__ import annotations

from functools import partial
from math import ceil

from ogive.graph.chain import FROM_SQUARES
from ogive.graph.node import var
from ogive.graph.ops import row_sum
from ogive.graph.program import ROW, program
from ogive.graph.rows import mean
from ogive.graph.walk import rewrite
from ogive.targets.cpu.chains import few_samples, matrices
from ogive.targets.cpu.chains.linked import Linked, Task, cut
from ogive.targets.cpu.chains.matrices import FEW_TERMS, Matrix

# The rows and columns of a block of a second factor. Its side along memory is long.
_BLOCK, _TRANSPOSED_BLOCK, _BLOCK_OF_SAMPLES = (256, 256), (512, 64), (128, 256)
_FEWEST_TO_SHARE = 1 << 14  # weights in a task

COPY = program(1, [var(0)])
_SCALED = program(2, [var(0) * var(1)])
# The dot products of rows, which lie along memory or across it. The third input gives a shape.
_DOTS_ALONG, _DOTS_ACROSS = (program(3, [var(0) * var(1)], [shape]) for shape in (ROW, 2))
# From the unit weights' gradient, the weights, their inverse norms, and that gradient's component
# along each row of unit weights.
_TO_WEIGHTS = (var(0) - var(1) * var(2) * var(3)) * var(2)
_TO_ROWS = program(3, rewrite([_TO_WEIGHTS], replace={var(3): row_sum(var(1) * var(2) * var(0))}))
_TO_CENTRED_ROWS = program(3, [_TO_ROWS.outputs[0] - mean(var(0)) * var(2)])


class UnitLayer:
    """`weights` has a row for each output, in either order in memory, and `factors` is the column
    of their inverse norms. Other matrices have a row for each sample, and are in C order."""

    def __init__(
        self,
        linked: Linked,
        weights: Matrix,
        factors: Matrix,
        threads: int,
        *,
        batch: int,
        is_centred: bool = False,
    ) -> None:
        self._linked, self._threads = linked, threads
        self._add = partial(matrices.add_program, linked)
        self._has_few_samples = batch <= few_samples.MOST
        self._to_rows = _TO_CENTRED_ROWS if is_centred else _TO_ROWS
        self._weights, self._factors = weights, factors
        self._spread = factors.repeated(weights.shape[1])
        self._column_bytes = factors.shape[0] * factors.strides[0]

    def add_norms(self, outputs: range | None = None) -> None:
        outputs = outputs or range(self._weights.shape[0])
        weights, factors = self._weights.rows(outputs), self._factors.rows(outputs)
        squares = self._room("squares", factors)
        source = _DOTS_ALONG if weights.is_by_rows else _DOTS_ACROSS
        self._add(source, [weights, weights, squares], squares)
        self._add(FROM_SQUARES, [weights, squares], factors)

    def add_forward(self, x: Matrix, y: Matrix, *, finds_norms: bool) -> None:
        """To find them now brings the weights into the cache, and best a strip at a time."""
        if self._has_few_samples:
            few_samples.add_forward(self._linked, self._weights, self._factors, x, y)
        elif self._weights.is_by_rows:
            self._add_product(x, self._weights.T, self._spread.T, y, finds_norms)
        else:
            if finds_norms:
                self.add_norms()
            self._add_product(x, self._weights.T, self._spread.T, y)

    def add_to_input(self, cotangent: Matrix, result: Matrix) -> None:
        if self._has_few_samples:
            few_samples.add_to_input(self._linked, self._weights, self._factors, cotangent, result)
        else:
            self._add_product(cotangent, self._weights, self._spread, result)

    def tasks_to_weights(
        self, x: Matrix, y: Matrix | None, cotangent: Matrix, result: Matrix
    ) -> list[Task]:
        """Those of several layers can be shared out together.

        The gradient loses its component along each row of unit weights. That is a sum over the
        row, or over y's samples. Only the latter serves weights that are not in C order.
        """
        if y is not None and (not result.is_by_rows or x.shape[0] < x.shape[1]):
            return self._tasks_with_outputs(x, y, cotangent, result)

        def add(outputs: range) -> None:
            weights, factors = self._weights.rows(outputs), self._factors.rows(outputs)
            to_unit = matrices.room(self._linked, "to unit", weights)
            self._add_outer(cotangent.columns(outputs), x, to_unit)
            self._add(self._to_rows, [to_unit, weights, factors], result.rows(outputs))

        # Each task copies x, but its part of the gradient should stay in the cache.
        longest = min(_BLOCK[0], 32 * ceil(x.shape[0] / 8))
        return [partial(add, strip) for strip in self._strips(result, longest)]

    def _tasks_with_outputs(
        self, x: Matrix, y: Matrix, cotangent: Matrix, result: Matrix
    ) -> list[Task]:
        along = self._factors._replace(at=self._linked.reserve(self._column_bytes))
        a, b = cotangent, x
        stored = [result, self._weights, self._spread, along.repeated(x.shape[1])]
        if not result.is_by_rows:
            a, b, stored = b, a, [each.T for each in stored]
        strips = self._strips(stored[0], _BLOCK[0])
        add_along = partial(self._add, _DOTS_ACROSS, [cotangent.T, y.T, along], along)

        def add(strip: range) -> None:
            if len(strips) == 1:
                add_along()
            self._add_outer(a.columns(strip), b, *(each.rows(strip) for each in stored))

        if len(strips) > 1:
            add_along()
        return [partial(add, strip) for strip in strips]

    def _add_product(
        self, a: Matrix, b: Matrix, factors: Matrix, result: Matrix, finds_norms: bool = False
    ) -> None:
        """a @ (b · factors). Threads share out strips of the result's columns."""
        depth, width = _BLOCK if b.is_by_rows else _TRANSPOSED_BLOCK

        def add(strip: range) -> None:
            if finds_norms:
                self.add_norms(strip)
            for part in _steps(a.shape[1], depth):
                block, scale = (each.columns(strip).rows(part) for each in (b, factors))
                unit = matrices.room(self._linked, "b", block)
                if b.is_by_rows:
                    self._add(_SCALED, [block, scale], unit)
                else:
                    matrices.add_transpose(self._linked, block.T, scale.T, unit)
                operands = a.columns(part), unit, result.columns(strip)
                matrices.add_product(self._linked, *operands, part.start > 0)

        self._linked.share([partial(add, n) for n in self._strips(b.T, width)], self._threads)

    def _add_outer(self, a: Matrix, b: Matrix, result: Matrix, *others: Matrix) -> None:
        """a.T @ b, which with `others` goes through `_TO_WEIGHTS`."""
        (samples, columns), (depth, width) = b.shape, _BLOCK_OF_SAMPLES
        for part in _steps(samples, depth):
            left = self._close_together("a", a.rows(part)).T
            for strip in _steps(columns, columns if samples <= FEW_TERMS else width):
                right = self._close_together("b", b.rows(part).columns(strip))
                operands = left, right, result.columns(strip), part.start > 0
                last = [each.columns(strip) for each in others if part.stop == samples]
                matrices.add_product(self._linked, *operands, _TO_WEIGHTS if last else var(0), last)

    def _close_together(self, name: str, block: Matrix) -> Matrix:
        """A copy, if its rows are many and far apart."""
        if block.shape[0] <= FEW_TERMS or block.layout.strides[0] <= 128:
            return block
        copy = matrices.room(self._linked, name, block)
        self._add(COPY, [block], copy)
        return copy

    def _room(self, name: str, column: Matrix) -> Matrix:
        return column._replace(at=self._linked.room(name, self._column_bytes))

    def _strips(self, weights: Matrix, longest: int) -> list[range]:
        """Of its rows. They cut no sum, so results do not depend on the number of threads."""
        (length, other), grain = weights.shape, matrices.FEWEST_COLUMNS
        threads = min(self._threads, ceil(length * other / _FEWEST_TO_SHARE))
        grains = ceil(length / grain)
        count = threads * ceil(length / longest / threads)  # so that all threads have as much to do
        return [range(length)[n.start * grain : n.stop * grain] for n in cut(grains, count) if n]


def _steps(length: int, step: int) -> list[range]:
    return [range(length)[start : start + step] for start in range(0, length, step)]
