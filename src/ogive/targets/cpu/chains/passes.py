"""Where the operands of a chain's passes are, and the stages of the forward pass.

The batch is cut into *parts*, which have sums of their own. They do not depend on the number of
threads, and so neither do the results. A *shard* is one or more parts that a thread takes together.
"""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ogive.graph.chain import CENTRED, Chain
from ogive.graph.program import Program
from ogive.targets import geometry
from ogive.targets.cpu.chains.linked import Address, Linked, cut
from ogive.targets.cpu.chains.matrices import Matrix
from ogive.targets.cpu.chains.unit_layer import COPY, UnitLayer
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout

_MOST_PRODUCTS_TO_SHARD = 1 << 22  # in a layer
_NARROW = 128
_SHORTEST_LONG_PART, _MOST_LONG_PARTS = 256, 16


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
        if parts := long_parts(sizes):
            self._parts = self._shards = parts
            is_serial = sizes.threads > 2 * len(parts)  # then all threads work on each in turn
        else:
            self._parts = parts = _short_parts(sizes)
            shares = cut(len(parts), min(sizes.threads, len(parts)))
            self._shards = [range(parts[n[0]].start, parts[n[-1]].stop) for n in shares]
            is_serial = len(shares) == 1
        self._threads_of_a_shard = sizes.threads if is_serial else 1
        self._tables = chain.tables(sizes.is_training)
        kept = chain.kept_size(sizes.batch, sizes.width, sizes.depth, sizes.is_training)
        self._kept_bytes = kept * ITEM_SIZES[sizes.dtype]

    def linked(self) -> Linked:
        if self._chain.centre:
            weights = self._like_weights(0, self._parameters[0][0])
            centred = self._linked.reserve(self._sizes.fan_in * self._row)
            self._linked.add(self._linked.plan(CENTRED, weights.layout), weights.at, centred)
            self._parameters = [[centred]]
        self._add_stages()
        return self._linked

    @abc.abstractmethod
    def _add_stages(self) -> None: ...

    def _in_shards(self, add: Callable[[range], None]) -> None:
        tasks = [partial(add, rows) for rows in self._shards]
        self._linked.share(tasks, self._sizes.threads // self._threads_of_a_shard)

    def _layer(self, layer: int, threads: int) -> UnitLayer:
        factors = self._kept.after(self._kept_bytes - (self._sizes.depth - layer) * self._row)
        weights = self._like_weights(layer, self._parameters[layer][0])
        column = self._samples(factors, range(1)).T
        batch, centre = self._sizes.batch, self._chain.centre
        return UnitLayer(self._linked, weights, column, threads, batch=batch, is_centred=centre)

    def _like_weights(self, layer: int, array: Address) -> Matrix:
        order = (0, 1) if self._chain.outputs_first else (1, 0)
        shape = self._sizes.width, self._fan_in(layer)
        return Matrix(geometry.dense(self._sizes.dtype, shape, order), array)

    def _samples(self, array: Address, rows: range, columns: int = 0) -> Matrix:
        """Of an array that is as wide as a layer's output, unless told."""
        whole = self._dense(self._sizes.batch, columns or self._sizes.width)
        return Matrix(whole, array).rows(rows)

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
            self._input_of_activation(layer, rows),
            *tables[: self._chain.arrays],
            *[(NUMBER, number) for number in self._numbers],
            *tables[self._chain.arrays :],
            *[self._samples(mask, rows) for mask in masks],
            *[(whole, cotangent) for cotangent in cotangents],
        ]
        layouts, addresses = zip(*inputs, strict=True)
        self._linked.add(self._linked.plan(stage, *layouts), *addresses, *results)

    def _table(self, which: int, layer: int = 0) -> Address:
        return self._kept.after((which * self._sizes.depth + layer) * self._row)

    def _input_of_activation(self, layer: int, rows: range) -> Matrix:
        before = self._sizes.batch * layer if self._sizes.is_training else 0
        return self._samples(self._table(self._tables).after(before * self._row), rows)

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
            tasks = [self._layer(layer, 1).add_norms for layer in range(self._sizes.depth)]
            self._linked.share(tasks, self._sizes.threads)
        self._in_shards(self._add_layers)

    def _add_layers(self, rows: range) -> None:
        x, y = self._samples(self._x, rows, self._sizes.fan_in), self._samples(self._y, rows)
        for layer in range(self._sizes.depth):
            product = self._input_of_activation(layer, rows) if self._tables else y
            unit = self._layer(layer, self._threads_of_a_shard)
            unit.add_forward(x, product, finds_norms=len(self._shards) == 1)
            if self._tables:
                stage = self._chain.stages(self._sizes.is_training).forward
                self._add_activation(stage, layer, rows, [], [y.at])
            x = y


class WholeForward(Gather, Forward):
    """Both, and between them the per-channel values."""

    def _add_stages(self) -> None:
        if self._tables:
            Gather._add_stages(self)
            tables, arrays = list(map(self._table, range(self._tables))), self._chain.arrays
            plan = self._linked.plan(*per_channel(self._chain, self._sizes))
            self._linked.add(plan, self._kept, *tables[:arrays], *self._numbers, *tables[arrays:])
        Forward._add_stages(self)


def per_channel(chain: Chain, sizes: Sizes) -> tuple[Program, *tuple[Layout, ...]]:
    """The program that fills the other tables from those of the arrays, and its inputs."""
    table = Layout(sizes.dtype, (sizes.depth * sizes.width,), (1,))
    inputs = [table] * (1 + chain.arrays) + [NUMBER] * len(chain.numbers)
    return chain.stages(sizes.is_training).per_channel, *inputs


def long_parts(sizes: Sizes) -> list[range]:
    """Some if the samples so outnumber the weights that a part can have a gradient of its own."""
    count = min(sizes.batch // max(_SHORTEST_LONG_PART, 2 * sizes.width), _MOST_LONG_PARTS)
    return cut(sizes.batch, 1 << count.bit_length() - 1) if count > 1 else []


def _short_parts(sizes: Sizes) -> list[range]:
    _, batch, _, width, depth, *_ = sizes
    # Each shard copies all the weights again, while a wide layer's threads would share that.
    fewest = 16 if width <= _NARROW else width // 2
    gains = depth > 1 and fewest <= batch <= _MOST_PRODUCTS_TO_SHARD // width**2
    return cut(batch, 1 if not gains else 2 if batch < 256 else 4)
