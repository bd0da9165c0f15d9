"""The stages of x @ unit(weight).T and of its gradients, for `Linked`.

The weights go a block of rows at a time. A block's unit weights are made in the cache and used
there, so they cause no traffic to memory.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from math import ceil
from typing import TypeVar

from ogive.graph.node import var
from ogive.graph.program import ROW, Program, program
from ogive.targets import geometry
from ogive.targets.cpu import matrices
from ogive.targets.cpu.linked import Address, Linked
from ogive.targets.geometry import ITEM_SIZES, Layout

T = TypeVar("T")

_BLOCK_ENTRIES = 1 << 14
_BLOCK_STEP = 32  # rows, which fill a product's vectors
_FEW_SAMPLES = 2  # for which it does not pay to transpose the weights
_MOST_PARTS = 8  # of a sum over the blocks. They do not depend on the number of threads.


class UnitLayer:
    """For `batch` samples in C order. Its blocks are shared out among up to this many `threads`."""

    def __init__(
        self, linked: Linked, unit: Program, weight: Layout, batch: int, threads: int
    ) -> None:
        self._linked, self._unit, self._dtype, self._threads = linked, unit, weight.dtype, threads
        (self._width, self._fan_in), self._item = weight.shape, ITEM_SIZES[weight.dtype]
        self._x, self._y = self._dense(batch, self._fan_in), self._dense(batch, self._width)
        step = _BLOCK_STEP * max(1, _BLOCK_ENTRIES // (_BLOCK_STEP * self._fan_in))
        rows = range(self._width)
        self._blocks = [rows[start : start + step] for start in rows[::step]]

    def add_forward(self, weight: Address, x: Address, y: Address) -> None:
        def one_by_one(rows: range) -> None:
            layouts = self._block(rows), self._dense(1, self._fan_in)
            plan = self._linked.plan(_dot(self._unit), *layouts)
            for sample in range(self._x.shape[0]):
                result = self._columns(y.after(sample * self._width * self._item), rows)
                own = self._rows(weight, rows), self._rows(x, range(sample, sample + 1))
                self._linked.add(plan, *own, result)

        def together(rows: range) -> None:
            transpose, layout = matrices.transpose(self._block(rows))
            transposed = self._room("transposed")
            self._linked.add(transpose, self._add_unit(weight, rows), transposed)
            product = matrices.product(self._x, layout, row_length=self._width)
            self._linked.add(product, x, transposed, self._columns(y, rows))

        self._share(self._blocks, one_by_one if self._x.shape[0] <= _FEW_SAMPLES else together)

    def add_to_input(self, weight: Address, cotangent: Address, result: Address) -> None:
        def add(task: tuple[range, Address]) -> None:
            numbers, total = task
            for number in numbers:
                rows = self._blocks[number]
                own = self._y._replace(shape=(self._y.shape[0], len(rows)))
                product = matrices.product(own, self._block(rows), adds=number > numbers.start)
                unit = self._add_unit(weight, rows)
                self._linked.add(product, self._columns(cotangent, rows), unit, total)

        groups = cut(len(self._blocks), min(_MOST_PARTS, ceil(len(self._blocks) / 2)))
        if len(groups) == 1:
            return add((groups[0], result))
        parts = [self._linked.room(i, self._x.size * self._item) for i in range(len(groups))]
        self._share(list(zip(groups, parts, strict=True)), add)
        add_sum(self._linked, self._x, parts, result)

    def add_to_weight(
        self, weight: Address, x: Address, cotangent: Address, result: Address
    ) -> None:
        def add(rows: range) -> None:
            self.add_to_unit(x, cotangent, self._room("unit"), rows)
            self.add_through_unit(weight, self._room("unit"), result, rows)

        self._share(self._blocks, add)

    def add_to_unit(self, x: Address, cotangent: Address, result: Address, rows: range) -> None:
        """The gradient of these rows of the unit weights."""
        own = self._y._replace(shape=(self._y.shape[0], len(rows))).moveaxis(0, 1)
        self._linked.add(matrices.product(own, self._x), self._columns(cotangent, rows), x, result)

    def add_through_unit(
        self, weight: Address, to_unit: Address, result: Address, rows: range
    ) -> None:
        """From that to the gradient of the same rows of the weights."""
        vjp = self._linked.plan(self._unit.vjp((True,)), *[self._block(rows)] * 2)
        self._linked.add(vjp, self._rows(weight, rows), to_unit, self._rows(result, rows))

    def _add_unit(self, weight: Address, rows: range) -> Address:
        plan = self._linked.plan(self._unit, self._block(rows))
        self._linked.add(plan, self._rows(weight, rows), self._room("unit"))
        return self._room("unit")

    def _share(self, tasks: Sequence[T], add: Callable[[T], None]) -> None:
        def branch(numbers: range) -> None:
            for number in numbers:
                add(tasks[number])

        shares = cut(len(tasks), min(self._threads, len(tasks)))
        self._linked.fork([functools.partial(branch, each) for each in shares])

    def _room(self, name: str) -> Address:
        return self._linked.room(name, matrices.padded_bytes(self._block(self._blocks[0])))

    def _block(self, rows: range) -> Layout:
        return self._dense(len(rows), self._fan_in)

    def _dense(self, *shape: int) -> Layout:
        return geometry.dense(self._dtype, shape, (0, 1))

    def _rows(self, matrix: Address, rows: range) -> Address:
        return matrix.after(rows.start * self._fan_in * self._item)

    def _columns(self, y: Address, rows: range) -> Address:
        return y.after(rows.start * self._item)


def cut(length: int, count: int) -> list[range]:
    ends = [length * i // count for i in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


def add_sum(linked: Linked, layout: Layout, terms: Sequence[Address], result: Address) -> None:
    flat = Layout(layout.dtype, (layout.size,), (1,))
    linked.add(linked.plan(_sum(len(terms)), *[flat] * len(terms)), *terms, result)


@functools.cache
def _dot(unit: Program) -> Program:
    """(weights, a sample) → its outputs, with no unit weights stored at all."""
    return program(2, [unit.outputs[0] * var(1)], [ROW])


@functools.cache
def _sum(count: int) -> Program:
    return program(count, [functools.reduce(operator.add, map(var, range(count)))])
