"""The stages of x @ unit(weight).T and of its gradients, for `Linked`.

The weights go a block of rows at a time. A block's unit weights are made in the cache and used
there, so they cause no traffic to memory. A row has one output's weights. In Flax, its entries are
not neighbours in memory.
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
        (self._dtype, (self._width, self._fan_in), self._strides, _), self._weight = weight
        self._is_by_rows = self._strides[1] == 1
        self._item = ITEM_SIZES[self._dtype]
        self._x, self._y = self._dense(batch, self._fan_in), self._dense(batch, self._width)
        step = _BLOCK_STEP * max(1, _BLOCK_ENTRIES // (_BLOCK_STEP * self._fan_in))
        rows = range(self._width)
        self._blocks = [rows[start : start + step] for start in rows[::step]]

    def add_forward(self, x: Address, y: Address) -> None:
        def one_by_one(rows: range) -> None:
            layouts = self._stored(rows), self._dense(1, self._fan_in)
            plan = self._linked.plan(_dot(self._unit), *layouts)
            for sample in range(self._x.shape[0]):
                own, result = (
                    array.after(sample * length * self._item)
                    for array, length in ((x, self._fan_in), (y, self._width))
                )
                weights = self._rows(self._weight, rows)
                self._linked.add(plan, weights, own, self._columns(result, rows))

        def together(rows: range) -> None:
            layout, unit = self._add_unit(rows, is_by_rows=False)
            product = matrices.product(self._x, layout, row_length=self._width)
            self._linked.add(product, x, unit, self._columns(y, rows))

        add = one_by_one if self._is_by_rows and self._x.shape[0] <= _FEW_SAMPLES else together
        self._linked.share([partial(add, rows) for rows in self._blocks], self._threads)

    def add_to_input(self, cotangent: Address, result: Address) -> None:
        def add(numbers: range, total: Address) -> None:
            for number in numbers:
                rows = self._blocks[number]
                layout, unit = self._add_unit(rows, is_by_rows=True)
                part, at = self._add_part(cotangent, rows)
                product = matrices.product(part, layout, adds=number > numbers.start)
                self._linked.add(product, at, unit, total)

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
            own, other = self._add_part(cotangent, rows), (self._x, x)
            (a, at_a), (b, at_b) = (own, other) if self._is_by_rows else (other, own)
            to_unit, stored = self._room("unit"), self._stored(rows)
            self._linked.add(
                matrices.product(a.moveaxis(0, 1), b, row_length=max(self._block(rows).strides)),
                at_a,
                at_b,
                to_unit,
            )
            vjp = self._linked.plan(
                self._unit.vjp((True,)), stored, self._block(rows), outputs=(stored,)
            )
            self._linked.add(vjp, self._rows(self._weight, rows), to_unit, self._rows(result, rows))

        return [partial(add, rows) for rows in self._blocks]

    def _add_unit(self, rows: range, *, is_by_rows: bool) -> tuple[Layout, Address]:
        """A block's unit weights or their transpose, as the second factor of a product."""
        block, unit = self._block(rows), self._room("unit")
        plan = self._linked.plan(self._unit, self._stored(rows), outputs=(block,))
        self._linked.add(plan, self._rows(self._weight, rows), unit)
        layout = block if self._is_by_rows else block.moveaxis(0, 1)
        if is_by_rows == self._is_by_rows:
            return layout, unit
        transpose, layout = matrices.transpose(layout)
        self._linked.add(transpose, unit, self._room("transposed"))
        return layout, self._room("transposed")

    def _add_part(self, cotangent: Address, rows: range) -> tuple[Layout, Address]:
        """A block's columns of the cotangent, side by side, where a product reads them faster."""
        part = self._y._replace(shape=(self._y.shape[0], len(rows)))
        if len(self._blocks) == 1:
            return part, cotangent
        copy = self._linked.plan(_sum(1), part)
        room = self._linked.room("part", part.size * self._item)
        self._linked.add(copy, self._columns(cotangent, rows), room)
        return copy.outputs[0], room

    def _room(self, name: str) -> Address:
        return self._linked.room(name, matrices.padded_bytes(self._block(self._blocks[0])))

    def _stored(self, rows: range) -> Layout:
        return Layout(self._dtype, (len(rows), self._fan_in), self._strides)

    def _block(self, rows: range) -> Layout:
        """The same in a room."""
        if self._is_by_rows:
            return matrices.padded(self._stored(rows))
        return matrices.padded(self._stored(rows).moveaxis(0, 1)).moveaxis(0, 1)

    def _dense(self, *shape: int) -> Layout:
        return geometry.dense(self._dtype, shape, (0, 1))

    def _rows(self, matrix: Address, rows: range) -> Address:
        return matrix.after(rows.start * self._strides[0] * self._item)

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
