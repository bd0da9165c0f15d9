"""The stages of a chain's passes, and where their operands are."""

from __future__ import annotations

import abc
import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

from ogive.graph.chain import Chain
from ogive.graph.node import var
from ogive.graph.program import Program, program
from ogive.targets import geometry
from ogive.targets.cpu.chains.linked import Address, Linked, Task, cut
from ogive.targets.cpu.chains.matrices import Matrix
from ogive.targets.cpu.chains.unit_layer import COPY, UnitLayer
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout

_MOST_PRODUCTS_TO_SHARD = 1 << 22  # in a layer
_NARROW = 128
_ENTRIES_OF_A_ROUND = 1 << 18  # of its layers' outputs, which then stay in the cache


class Sizes(NamedTuple):
    """x is `batch` × `fan_in`, in C order, and all layers are `width` wide."""

    dtype: str
    batch: int
    fan_in: int
    width: int
    depth: int
    is_training: bool
    threads: int


class Operands(NamedTuple):
    """Where a pass finds its arrays, which are in C order. Numbers are float64."""

    numbers: Sequence[Address]
    y: Address  # or its cotangent
    kept: Address
    x: Address
    parameters: Sequence[Sequence[Address]]  # for each layer, the weights and then the arrays
    masks: Address | None
    to_x: Address | None = None  # if that gradient is wanted
    gradients: Sequence[Sequence[Address]] = ()


class Pass(abc.ABC):
    def __init__(self, chain: Chain, sizes: Sizes, operands: Operands) -> None:
        self._chain, self._sizes, self._linked = chain, sizes, Linked()
        self._numbers, self._y, self._kept, self._x, self._parameters, self._masks = operands[:6]
        self._row = sizes.width * ITEM_SIZES[sizes.dtype]  # in bytes
        self._parts = _parts(sizes)
        shares = cut(len(self._parts), min(sizes.threads, len(self._parts)))
        self._shards = [range(self._parts[n[0]].start, self._parts[n[-1]].stop) for n in shares]
        self._tables = chain.tables(sizes.is_training)
        kept = chain.kept_size(sizes.batch, sizes.width, sizes.depth, sizes.is_training)
        self._kept_bytes = kept * ITEM_SIZES[sizes.dtype]

    def linked(self) -> Linked:
        self._add_stages()
        return self._linked

    @abc.abstractmethod
    def _add_stages(self) -> None: ...

    def _in_shards(self, add: Callable[[range], None]) -> None:
        self._linked.share([partial(add, rows) for rows in self._shards], self._sizes.threads)

    def _layer(self, layer: int, *, is_whole: bool = False) -> UnitLayer:
        """For a shard, unless it `is_whole`."""
        factors = self._kept.after(self._kept_bytes - (self._sizes.depth - layer) * self._row)
        return UnitLayer(
            self._linked,
            self._like_weights(layer, self._parameters[layer][0]),
            Matrix(self._dense(1, self._sizes.width), factors).T,
            self._sizes.threads if is_whole or len(self._shards) == 1 else 1,
        )

    def _like_weights(self, layer: int, array: Address) -> Matrix:
        order = (0, 1) if self._chain.outputs_first else (1, 0)
        shape = self._sizes.width, self._fan_in(layer)
        return Matrix(geometry.dense(self._sizes.dtype, shape, order), array)

    def _samples(self, array: Address, columns: int = 0) -> Matrix:
        """As wide as a layer's output, unless told."""
        return Matrix(self._dense(self._sizes.batch, columns or self._sizes.width), array)

    def _add_activation(
        self,
        stage: Program,
        layer: int,
        rows: range,
        cotangents: Sequence[Address],
        results: Sequence[Address],
    ) -> None:
        whole, row = self._dense(len(rows), self._sizes.width), self._dense(self._sizes.width)
        tables = [(row, self._table(i, layer)) for i in range(self._tables)]
        masks = [self._masks.after(layer * self._sizes.batch * self._row)] if self._masks else []
        inputs = [
            (whole, self._at(self._input_of_activation(layer), rows)),
            *tables[: self._chain.arrays],
            *[(NUMBER, number) for number in self._numbers],
            *tables[self._chain.arrays :],
            *[(whole, self._at(mask, rows)) for mask in masks],
            *[(whole, cotangent) for cotangent in cotangents],
        ]
        layouts, addresses = zip(*inputs, strict=True)
        self._linked.add(self._linked.plan(stage, *layouts), *addresses, *results)

    def _table(self, which: int, layer: int = 0) -> Address:
        return self._kept.after((which * self._sizes.depth + layer) * self._row)

    def _input_of_activation(self, layer: int) -> Address:
        before = self._sizes.batch * layer if self._sizes.is_training else 0
        return self._table(self._tables).after(before * self._row)

    def _at(self, array: Address, rows: range) -> Address:
        return array.after(rows.start * self._row)

    def _fan_in(self, layer: int) -> int:
        return self._sizes.width if layer else self._sizes.fan_in

    def _dense(self, *shape: int) -> Layout:
        return geometry.dense(self._sizes.dtype, shape, range(len(shape)))


class Gather(Pass):
    """Copies the arrays to their tables, so that one call finds all per-channel values."""

    def _add_stages(self) -> None:
        copy = self._linked.plan(COPY, self._dense(self._sizes.width))
        for layer, (_, *arrays) in enumerate(self._parameters):
            for i, array in enumerate(arrays):
                self._linked.add(copy, array, self._table(i, layer))


class Forward(Pass):
    """The layers, once the tables are complete."""

    def _add_stages(self) -> None:
        self._linked.add_new(self._kept, self._kept_bytes)
        self._linked.add_new(self._y, self._sizes.batch * self._row)
        if len(self._shards) > 1:  # which all need the same norms
            tasks = [self._layer(layer).add_norms for layer in range(self._sizes.depth)]
            self._linked.share(tasks, self._sizes.threads)
        self._in_shards(self._add_layers)

    def _add_layers(self, rows: range) -> None:
        for layer in range(self._sizes.depth):
            x = self._samples(self._y if layer else self._x, self._fan_in(layer))
            product = self._samples(self._input_of_activation(layer) if self._tables else self._y)
            self._layer(layer).add_forward(
                x.rows(rows), product.rows(rows), finds_norms=len(self._shards) == 1
            )
            if self._tables:
                stage = self._chain.stages(self._sizes.is_training).forward
                self._add_activation(stage, layer, rows, [], [self._at(self._y, rows)])


class WholeForward(Gather, Forward):
    """Both, and between them the per-channel values."""

    def _add_stages(self) -> None:
        if self._tables:
            Gather._add_stages(self)
            tables, arrays = list(map(self._table, range(self._tables))), self._chain.arrays
            plan = self._linked.plan(*per_channel(self._chain, self._sizes))
            self._linked.add(plan, self._kept, *tables[:arrays], *self._numbers, *tables[arrays:])
        Forward._add_stages(self)


class Backward(Pass):
    """It goes in *rounds* of some layers. First the shards go back through them, and leave each
    one's output and the cotangent of its product. Then the threads share out the weights'
    gradients."""

    def __init__(self, chain: Chain, sizes: Sizes, operands: Operands) -> None:
        super().__init__(chain, sizes, operands)
        self._to_x, self._gradients = operands.to_x, operands.gradients
        self._round = max(1, _ENTRIES_OF_A_ROUND // (sizes.batch * sizes.width))
        self._left_at: dict[Hashable, Address] = {}

    def _add_stages(self) -> None:
        depth = self._sizes.depth
        for top in range(depth - 1, -1, -self._round):
            layers = range(top, max(top - self._round, -1), -1)
            self._in_shards(partial(self._go_back, layers))
            for layer in layers if len(self._parts) > 1 else ():
                terms = zip(*(self._sums(layer, part) for part in self._parts), strict=True)
                for each, total in zip(terms, self._gradients[layer][1:], strict=True):
                    layouts = [self._dense(self._sizes.width)] * len(each)
                    self._linked.add(self._linked.plan(_sum(len(each)), *layouts), *each, total)
            # A layer's input is known again only when the layer below it has been gone through.
            ready = range(min(top + 1, depth - 1), layers[-1] or -1, -1)
            tasks = [task for layer in ready for task in self._tasks_to_weight(layer)]
            self._linked.share(tasks, self._sizes.threads)

    def _go_back(self, layers: range, rows: range) -> None:
        passed_on = self._left("cotangent", 0, self._sizes.batch)
        for layer in layers:
            given = passed_on if layer + 1 < self._sizes.depth else self._y
            if self._tables and (stage := self._chain.stages(is_training=True).backward):
                for part in (part for part in self._parts if part.start in rows):
                    slope, y = (
                        self._at(n, part) for n in (self._slope(layer), self._output(layer))
                    )
                    results = [slope, *self._sums(layer, part), y]
                    self._add_activation(stage, layer, part, [self._at(given, part)], results)
            if result := passed_on if layer else self._to_x:
                self._layer(layer).add_to_input(
                    self._samples(self._slope(layer)).rows(rows),
                    self._samples(result, self._fan_in(layer)).rows(rows),
                )

    def _tasks_to_weight(self, layer: int) -> list[Task]:
        return self._layer(layer, is_whole=True).tasks_to_weights(
            self._samples(self._output(layer - 1) if layer else self._x, self._fan_in(layer)),
            self._samples(self._input_of_activation(layer)) if self._tables else None,
            self._samples(self._slope(layer)),
            self._like_weights(layer, self._gradients[layer][0]),
        )

    def _slope(self, layer: int) -> Address:
        """The cotangent of a layer's product."""
        return self._left("slope", layer, self._sizes.batch) if self._tables else self._y

    def _output(self, layer: int) -> Address:
        return self._left("output", layer, self._sizes.batch)

    def _sums(self, layer: int, part: range) -> Sequence[Address]:
        """A part's share of the gradients of a layer's arrays."""
        if len(self._parts) == 1:
            return self._gradients[layer][1:]
        return [self._left((part, i), layer, 1) for i in range(self._chain.arrays)]

    def _left(self, name: Hashable, layer: int, rows: int) -> Address:
        """Scratch that lasts for a round, and one layer more."""
        if (key := (name, layer % (self._round + 1))) not in self._left_at:
            self._left_at[key] = self._linked.reserve(rows * self._row)
        return self._left_at[key]


def per_channel(chain: Chain, sizes: Sizes) -> tuple[Program, *tuple[Layout, ...]]:
    """The program that fills the other tables from those of the arrays, and its inputs."""
    table = Layout(sizes.dtype, (sizes.depth * sizes.width,), (1,))
    inputs = [table] * (1 + chain.arrays) + [NUMBER] * len(chain.numbers)
    return chain.stages(sizes.is_training).per_channel, *inputs


def _parts(sizes: Sizes) -> list[range]:
    """Those of the batch that have sums of their own. A shard has one or more. They do not depend
    on the number of threads, and so neither do the results."""
    _, batch, _, width, depth, *_ = sizes
    # Each shard copies all the weights again, while a wide layer's threads would share that.
    fewest = 16 if width <= _NARROW else width // 2
    gains = depth > 1 and fewest <= batch <= _MOST_PRODUCTS_TO_SHARD // width**2
    return cut(batch, 1 if not gains else 2 if batch < 256 else 4)


@cache
def _sum(count: int) -> Program:
    return program(count, [reduce(operator.add, map(var, range(count)))])
