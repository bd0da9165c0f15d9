"""The stages of x @ unit(weight).T and of its gradients, for `Linked`.

The weights go a block of rows at a time. A block's unit weights are made in the cache and used
there, so they cause no traffic to memory.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache, partial, reduce
from math import ceil

from ogive.graph.node import var
from ogive.graph.program import ROW, Program, program
from ogive.targets import geometry
from ogive.targets.cpu.chains import matrices
from ogive.targets.cpu.chains.linked import Address, Linked, Task, cut
from ogive.targets.geometry import ITEM_SIZES, Layout

_BLOCK_ENTRIES = 1 << 14
_BLOCK_STEP = 32  # rows, which fill a product's vectors
_FEW_SAMPLES = 2  # for which it does not pay to transpose the weights
_MOST_PARTS = 8  # of a sum over the blocks. They do not depend on the number of threads.


class UnitLayer:
    """For `batch` samples in C order. Its blocks are shared out among up to this many `threads`."""

    def __init__(
        self,
        linked: Linked,
        unit: Program,
        weight: tuple[Layout, Address],
        batch: int,
        threads: int,
    ) -> None:
        self._linked, self._unit, self._threads = linked, unit, threads
        (self._dtype, (self._width, self._fan_in), *_), self._weight = weight
        self._item = ITEM_SIZES[self._dtype]
        self._x, self._y = self._dense(batch, self._fan_in), self._dense(batch, self._width)
        step = _BLOCK_STEP * max(1, _BLOCK_ENTRIES // (_BLOCK_STEP * self._fan_in))
        rows = range(self._width)
        self._blocks = [rows[start : start + step] for start in rows[::step]]

    def add_forward(self, x: Address, y: Address) -> None:
        def one_by_one(rows: range) -> None:
            layouts = self._block(rows), self._dense(1, self._fan_in)
            plan = self._linked.plan(_dot(self._unit), *layouts)
            for sample in range(self._x.shape[0]):
                result = self._columns(y.after(sample * self._width * self._item), rows)
                own = self._rows(self._weight, rows), self._rows(x, range(sample, sample + 1))
                self._linked.add(plan, *own, result)

        def together(rows: range) -> None:
            transpose, layout = matrices.transpose(self._block(rows))
            transposed = self._room("transposed")
            self._linked.add(transpose, self._add_unit(rows), transposed)
            product = matrices.product(self._x, layout, row_length=self._width)
            self._linked.add(product, x, transposed, self._columns(y, rows))

        add = one_by_one if self._x.shape[0] <= _FEW_SAMPLES else together
        self._linked.share([partial(add, rows) for rows in self._blocks], self._threads)

    def add_to_input(self, cotangent: Address, result: Address) -> None:
        def add(numbers: range, total: Address) -> None:
            for number in numbers:
                rows = self._blocks[number]
                factors = self._part_of_y(rows), self._block(rows)
                product = matrices.product(*factors, adds=number > numbers.start)
                unit = self._add_unit(rows)
                self._linked.add(product, self._columns(cotangent, rows), unit, total)

        groups = cut(len(self._blocks), min(_MOST_PARTS, ceil(len(self._blocks) / 2)))
        if len(groups) == 1:
            return add(groups[0], result)
        parts = [self._linked.room(i, self._x.size * self._item) for i in range(len(groups))]
        tasks = [partial(add, *each) for each in zip(groups, parts, strict=True)]
        self._linked.share(tasks, self._threads)
        add_sum(self._linked, self._x, parts, result)

    def tasks_to_weight(self, x: Address, cotangent: Address, result: Address) -> list[Task]:
        """One for each block. Those of several layers can be shared out together."""

        def add(rows: range) -> None:
            to_unit, block = self._room("unit"), self._block(rows)
            product = matrices.product(self._part_of_y(rows).moveaxis(0, 1), self._x)
            self._linked.add(product, self._columns(cotangent, rows), x, to_unit)
            vjp = self._linked.plan(self._unit.vjp((True,)), block, block)
            self._linked.add(vjp, self._rows(self._weight, rows), to_unit, self._rows(result, rows))

        return [partial(add, rows) for rows in self._blocks]

    def _add_unit(self, rows: range) -> Address:
        plan = self._linked.plan(self._unit, self._block(rows))
        self._linked.add(plan, self._rows(self._weight, rows), self._room("unit"))
        return self._room("unit")

    def _room(self, name: str) -> Address:
        return self._linked.room(name, matrices.padded_bytes(self._block(self._blocks[0])))

    def _block(self, rows: range) -> Layout:
        return self._dense(len(rows), self._fan_in)

    def _part_of_y(self, rows: range) -> Layout:
        return self._y._replace(shape=(self._y.shape[0], len(rows)))

    def _dense(self, *shape: int) -> Layout:
        return geometry.dense(self._dtype, shape, (0, 1))

    def _rows(self, matrix: Address, rows: range) -> Address:
        return matrix.after(rows.start * self._fan_in * self._item)

    def _columns(self, y: Address, rows: range) -> Address:
        return y.after(rows.start * self._item)


def add_sum(linked: Linked, layout: Layout, terms: Sequence[Address], result: Address) -> None:
    flat = Layout(layout.dtype, (layout.size,), (1,))
    linked.add(linked.plan(_sum(len(terms)), *[flat] * len(terms)), *terms, result)


@cache
def _dot(unit: Program) -> Program:
    """(weights, a sample) → its outputs, with no unit weights stored at all."""
    return program(2, [unit.outputs[0] * var(1)], [ROW])


@cache
def _sum(count: int) -> Program:
    return program(count, [reduce(operator.add, map(var, range(count)))])
