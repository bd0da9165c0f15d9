"""A whole `Chain` in a native call each way. No unit weights or activations are stored: a layer
computes them where it needs them, in the cache.

Small layers are too short to share among threads one by one. So the batch is cut into *shards*, and
a thread takes a shard through all the layers. The threads share each wide layer instead.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence

from ogive.graph.chain import Chain, stages
from ogive.graph.node import var
from ogive.graph.program import Program, Shape, program
from ogive.targets import geometry
from ogive.targets.cpu import call
from ogive.targets.cpu.call import Call
from ogive.targets.cpu.linked import Address, Linked
from ogive.targets.cpu.unit_layer import UnitLayer, add_sum, cut
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout
from ogive.targets.planner import Place

_MOST_PRODUCTS_TO_SHARD = 1 << 22  # in a layer
_MOST_TO_ADD_UP = 1 << 22  # entries of the shards' own gradients


class ChainCall:
    """For an x of `shape`, in C order, and layers that are all `width` wide.

    What the forward pass keeps has `kept_size` entries: the arrays of all layers, their per-channel
    values, and each activation's input.

    A pass takes the addresses of y or its cotangent, of what is kept if there is an activation, of
    x, and of the parameters: layer by layer, the weights and then each array. In a backward pass,
    those of their gradients follow, beginning with that of x if it is wanted.
    """

    def __init__(
        self,
        chain: Chain,
        dtype: str,
        shape: Shape,
        width: int,
        depth: int,
        is_training: bool,
        threads: int,
    ) -> None:
        self._chain, self._dtype, self._depth, self._is_training = chain, dtype, depth, is_training
        self._batch, self._width, self._item = shape[0], width, ITEM_SIZES[dtype]
        self._fan_ins = [shape[1], *[width] * (depth - 1)]
        self._shards = _shards(self._batch, width, self._fan_ins)
        self._threads = threads if len(self._shards) == 1 else 1  # for each shard
        self._numbers = [Address(Place.VALUE, i) for i in range(len(chain.numbers))]
        self._y, self._kept = self._argument(0), self._argument(1)
        self._first_input = 2 if chain.activation else 1
        self._x, self._count = self._argument(self._first_input), depth * (1 + chain.arrays)
        self._linked: list[Linked] = []
        self.backward = functools.cache(self._backward)
        self._tables = self.kept_size = 0
        if chain.activation:
            wanted = (is_training,) * (1 + chain.arrays) + (False,) * len(chain.numbers)
            self._stages = stages(chain.activation, wanted)
            self._tables = chain.arrays + len(self._stages.per_channel.outputs)
            inputs = self._batch * (depth if is_training else 1)
            self.kept_size = (self._tables * depth + inputs) * width
            layouts = [self._dense(depth * width)] * (1 + chain.arrays)
            self._per_channel = Call(
                self._stages.per_channel, layouts + [NUMBER] * len(chain.numbers)
            )
            self._gather = self._link_gather()
        self._forward = self._link_forward()
        self._pack = self._packing(self._first_input + 1 + self._count)

    def forward(self, addresses: Sequence[int], team: bytes) -> None:
        arguments = self._pack(*addresses)
        if self._tables:
            call.run(self._gather, arguments, team)
            kept, own, arrays = addresses[1], self._per_channel, self._chain.arrays
            tables = range(kept, kept + self._table(self._tables).offset, self._table(1).offset)
            run = own.run_remembering if own.can_remember and not self._is_training else own.run
            run([kept, *tables[:arrays], *self._chain.numbers, *tables[arrays:]], team)
        call.run(self._forward, arguments, team)

    def _backward(self, is_x_wanted: bool) -> Callable[[Sequence[int], bytes], None]:
        first = self._first_input + 1 + self._count
        gradients = list(map(self._argument, range(first, first + is_x_wanted + self._count)))
        code = self._link_backward(gradients.pop(0) if is_x_wanted else None, gradients)
        pack = self._packing(first + is_x_wanted + self._count)
        return lambda addresses, team: call.run(code, pack(*addresses), team)

    def _packing(self, addresses: int) -> Callable[..., bytes]:
        numbers = self._chain.numbers
        return functools.partial(struct.Struct(f"{len(numbers)}d{addresses}Q").pack, *numbers)

    def _link_gather(self) -> bytes:
        linked = self._new()
        copy = linked.plan(program(1, [var(0)]), self._dense(self._width))
        for layer in range(self._depth):
            for i in range(self._chain.arrays):
                linked.add(copy, self._parameter(layer, 1 + i), self._table(i, layer))
        return linked.code()

    def _link_forward(self) -> bytes:
        linked = self._new()
        linked.fork([functools.partial(self._add_forward, linked, rows) for rows in self._shards])
        return linked.code()

    def _add_forward(self, linked: Linked, rows: range) -> None:
        x, y = self._at(self._x, rows, self._fan_ins[0]), self._at(self._y, rows, self._width)
        for layer in range(self._depth):
            h = self._input_of_activation(layer, rows) if self._tables else y
            self._layer(linked, layer, rows).add_forward(self._parameter(layer, 0), x, h)
            if self._tables:
                self._add_activation(linked, self._stages.forward, layer, rows, [], [y])
            x = y

    def _link_backward(self, to_x: Address | None, to_parameters: Sequence[Address]) -> bytes:
        linked = self._new()
        gradients = [to_parameters[n.start : n.stop] for n in cut(self._count, self._depth)]
        if len(self._shards) == 1:
            self._add_backward(linked, self._shards[0], to_x, gradients)
            return linked.code()

        def reserve(layer: int) -> list[Address]:
            return [linked.reserve(each.size * self._item) for each in self._layouts(layer)]

        def add_up(layers: range) -> None:
            for layer in layers:
                layouts, (to_weight, *others) = self._layouts(layer), gradients[layer]
                to_unit = linked.room("total", layouts[0].size * self._item)
                terms = zip(*(own[layer] for own in shares), strict=True)
                for each in zip(layouts, terms, (to_unit, *others), strict=True):
                    add_sum(linked, *each)
                self._layer(linked, layer, self._shards[0]).add_through_unit(
                    self._parameter(layer, 0), to_unit, to_weight, range(self._width)
                )

        shares = [list(map(reserve, range(self._depth))) for _ in self._shards]
        linked.fork(
            [
                functools.partial(self._add_backward, linked, rows, to_x, own)
                for rows, own in zip(self._shards, shares, strict=True)
            ]
        )
        linked.fork([functools.partial(add_up, each) for each in cut(self._depth, len(shares))])
        return linked.code()

    def _add_backward(
        self, linked: Linked, rows: range, to_x: Address | None, places: Sequence[Sequence[Address]]
    ) -> None:
        """For each layer, the gradients of its parameters go to its `places`. One of several shards
        stops at the unit weights, as the rest is done once for their sum."""
        depth, cotangent = self._depth, self._at(self._y, rows, self._width)
        size = len(rows) * self._width * self._item
        y, passed_on, *slopes = (linked.reserve(size) for _ in range(4))

        def add_to_weight(layer: int, slope: Address, x: Address) -> None:
            own, result = self._layer(linked, layer, rows), places[layer][0]
            if len(self._shards) == 1:
                own.add_to_weight(self._parameter(layer, 0), x, slope, result)
            else:
                own.add_to_unit(x, slope, result, range(self._width))

        for layer in reversed(range(depth)):
            slope, fan_in = slopes[layer % 2] if self._tables else cotangent, self._fan_ins[layer]
            if self._tables and (stage := self._stages.backward):
                results = [slope, *places[layer][1:], y]
                self._add_activation(linked, stage, layer, rows, [cotangent], results)
            if layer + 1 < depth:  # only now is the next layer's input known again
                add_to_weight(layer + 1, slopes[1 - layer % 2], y)
            if result := passed_on if layer else to_x and self._at(to_x, rows, fan_in):
                own = self._layer(linked, layer, rows)
                own.add_to_input(self._parameter(layer, 0), slope, result)
                cotangent = result
        add_to_weight(0, slope, self._at(self._x, rows, self._fan_ins[0]))

    def _add_activation(
        self,
        linked: Linked,
        stage: Program,
        layer: int,
        rows: range,
        cotangents: Sequence[Address],
        results: Sequence[Address],
    ) -> None:
        whole, row = self._dense(len(rows), self._width), self._dense(self._width)
        tables = [(row, self._table(i, layer)) for i in range(self._tables)]
        inputs = [
            (whole, self._input_of_activation(layer, rows)),
            *tables[: self._chain.arrays],
            *[(NUMBER, number) for number in self._numbers],
            *tables[self._chain.arrays :],
            *[(whole, cotangent) for cotangent in cotangents],
        ]
        layouts, addresses = zip(*inputs, strict=True)
        linked.add(linked.plan(stage, *layouts), *addresses, *results)

    def _new(self) -> Linked:
        self._linked.append(Linked())
        return self._linked[-1]

    def _layer(self, linked: Linked, layer: int, rows: range) -> UnitLayer:
        weight = self._layouts(layer)[0]
        return UnitLayer(linked, self._chain.unit, weight, len(rows), self._threads)

    def _dense(self, *shape: int) -> Layout:
        return geometry.dense(self._dtype, shape, range(len(shape)))

    def _layouts(self, layer: int) -> list[Layout]:
        """Those of a layer's parameters."""
        arrays = [self._dense(self._width)] * self._chain.arrays
        return [self._dense(self._width, self._fan_ins[layer]), *arrays]

    def _argument(self, number: int) -> Address:
        return Address(Place.POINTER, len(self._chain.numbers) + number)

    def _parameter(self, layer: int, which: int) -> Address:
        return self._argument(self._first_input + 1 + layer * (1 + self._chain.arrays) + which)

    def _table(self, which: int, layer: int = 0) -> Address:
        return self._kept.after((which * self._depth + layer) * self._width * self._item)

    def _input_of_activation(self, layer: int, rows: range) -> Address:
        before = self._batch * layer * self._width * self._item if self._is_training else 0
        return self._at(self._table(self._tables).after(before), rows, self._width)

    def _at(self, array: Address, rows: range, columns: int) -> Address:
        return array.after(rows.start * columns * self._item)


def _shards(batch: int, width: int, fan_ins: Sequence[int]) -> list[range]:
    """They depend on the sizes alone, so that sums do not depend on the number of threads."""
    count = 2 if batch < 256 else 4
    # Each shard normalizes all the weights again, which only enough samples pay for.
    gains = len(fan_ins) > 1 and max(32, width // 2) <= batch <= _MOST_PRODUCTS_TO_SHARD // width**2
    return cut(batch, count if gains and count * width * sum(fan_ins) <= _MOST_TO_ADD_UP else 1)
