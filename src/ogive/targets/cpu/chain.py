"""A whole `Chain` in a native call each way. No unit weights or activations are stored: a layer
computes them where it needs them, in the cache.

Small layers are too short to share among threads one by one. So the batch is cut into *shards*, and
a thread takes a shard through all the layers.
"""

from __future__ import annotations

import functools
import itertools
import operator
import struct
from collections.abc import Callable, Sequence

from ogive.graph.chain import Chain, stages
from ogive.graph.node import var
from ogive.graph.program import Program, Shape, program
from ogive.targets import geometry
from ogive.targets.cpu import call, matrices
from ogive.targets.cpu.call import Call
from ogive.targets.cpu.linked import Address, Linked
from ogive.targets.cpu.plan import Plan
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout
from ogive.targets.planner import Place

# The arguments. The parameters follow them, layer by layer: the weights, then each array.
_X, _KEPT, _Y, _X_GRADIENT = (Address(Place.POINTER, i) for i in range(4))
_FIRST_NUMBER = 4
_MOST_PRODUCTS_TO_SHARD = 1 << 22  # in a layer
_MOST_TO_ADD_UP = 1 << 22  # entries of the shards' own gradients


class ChainCall:
    """For an x of `shape`, in C order, and layers that are all `width` wide.

    What the forward pass keeps has `kept_size` entries: the arrays of all layers, their per-channel
    values, and each activation's input.
    """

    def __init__(
        self, chain: Chain, dtype: str, shape: Shape, width: int, depth: int, is_training: bool
    ) -> None:
        self._chain, self._dtype, self._depth, self._is_training = chain, dtype, depth, is_training
        self._batch, self._width, self._item = shape[0], width, ITEM_SIZES[dtype]
        self._fan_ins = [shape[1], *[width] * (depth - 1)]
        self._shards = _shards(self._batch, width, depth)
        self._numbers = [Address(Place.VALUE, _FIRST_NUMBER + i) for i in range(len(chain.numbers))]
        self._plans = functools.cache(Plan)
        self._linked: list[Linked] = []
        self._backward = functools.cache(self._link_backward)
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
        start, count = "4Q" + "d" * len(chain.numbers), depth * (1 + chain.arrays)
        self._pack, self._pack_more = (struct.Struct(f"{start}{n * count}Q").pack for n in (1, 2))

    def forward(self, x: int, kept: int, y: int, parameters: Sequence[int], team: bytes) -> None:
        numbers = self._chain.numbers
        arguments = self._pack(x, kept, y, 0, *numbers, *parameters)
        if self._tables:
            call.run(self._gather, arguments, team)
            tables = [kept + self._table(i).offset for i in range(self._tables)]
            own, arrays = self._per_channel, self._chain.arrays
            run = own.run_remembering if own.can_remember and not self._is_training else own.run
            run([kept, *tables[:arrays], *numbers, *tables[arrays:]], team)
        call.run(self._forward, arguments, team)

    def backward(
        self,
        x: int,
        kept: int,
        cotangent: int,
        parameters: Sequence[int],
        gradients: Sequence[int],
        team: bytes,
    ) -> None:
        """`gradients` are those of x, which is 0 if it is not wanted, and of the parameters."""
        first, *others = gradients
        arguments = x, kept, cotangent, first, *self._chain.numbers, *parameters, *others
        call.run(self._backward(bool(first)), self._pack_more(*arguments), team)

    def _link_gather(self) -> bytes:
        linked, copy = self._new(), self._plan(program(1, [var(0)]), self._dense(self._width))
        for layer in range(self._depth):
            for i in range(self._chain.arrays):
                linked.add(copy, self._parameter(layer, 1 + i), self._table(i, layer))
        return linked.code()

    def _link_forward(self) -> bytes:
        linked = self._new()
        linked.fork([functools.partial(self._add_forward, linked, rows) for rows in self._shards])
        return linked.code()

    def _add_forward(self, linked: Linked, rows: range) -> None:
        x, y = self._at(_X, rows, self._fan_ins[0]), self._at(_Y, rows, self._width)
        unit, transposed = (linked.reserve(self._matrix_bytes()) for _ in range(2))
        for layer, fan_in in enumerate(self._fan_ins):
            weight = self._dense(self._width, fan_in)
            transpose, layout = matrices.transpose(weight)
            h = self._input_of_activation(layer, rows) if self._tables else y
            linked.add(self._plan(self._chain.unit, weight), self._parameter(layer, 0), unit)
            linked.add(transpose, unit, transposed)
            linked.add(matrices.product(self._dense(len(rows), fan_in), layout), x, transposed, h)
            if self._tables:
                self._add_activation(linked, self._stages.forward, layer, rows, [], [y])
            x = y

    def _link_backward(self, is_x_wanted: bool) -> bytes:
        linked = self._new()
        if len(self._shards) == 1:
            matrix = linked.reserve(self._matrix_bytes())
            places = [[matrix, *self._gradients(layer)[1:]] for layer in range(self._depth)]
            finish = functools.partial(self._add_weight_gradient, linked, matrix)
            self._add_backward(linked, self._shards[0], is_x_wanted, places, finish)
            return linked.code()

        def reserve(layer: int) -> list[Address]:
            return [linked.reserve(each.size * self._item) for each in self._layouts(layer)]

        def add_up(layers: range) -> None:
            matrix = linked.reserve(self._matrix_bytes())
            for layer in layers:
                results = matrix, *self._gradients(layer)[1:]
                terms = zip(*(own[layer] for own in shares), strict=True)
                for layout, each, result in zip(self._layouts(layer), terms, results, strict=True):
                    plan = self._plan(_sum(len(each)), *[self._dense(layout.size)] * len(each))
                    linked.add(plan, *each, result)
                self._add_weight_gradient(linked, matrix, layer)

        shares = [list(map(reserve, range(self._depth))) for _ in self._shards]
        linked.fork(
            [
                functools.partial(self._add_backward, linked, rows, is_x_wanted, own, None)
                for rows, own in zip(self._shards, shares, strict=True)
            ]
        )
        linked.fork([functools.partial(add_up, each) for each in _cut(self._depth, len(shares))])
        return linked.code()

    def _add_backward(
        self,
        linked: Linked,
        rows: range,
        is_x_wanted: bool,
        places: Sequence[Sequence[Address]],
        finish: Callable[[int], None] | None,
    ) -> None:
        """For each layer, the gradients of its unit weights and its arrays go to its `places`.
        `finish` then gets its number."""
        depth, cotangent = self._depth, self._at(_Y, rows, self._width)
        unit, whole = linked.reserve(self._matrix_bytes()), self._dense(len(rows), self._width)
        y, passed_on, *slopes = (linked.reserve(whole.size * self._item) for _ in range(4))

        def add_to_unit(layer: int, slope: Address, x: Address) -> None:
            inputs = self._dense(len(rows), self._fan_ins[layer])
            linked.add(matrices.product(whole.moveaxis(0, 1), inputs), slope, x, places[layer][0])
            if finish:
                finish(layer)

        for layer in reversed(range(depth)):
            slope, fan_in = slopes[layer % 2] if self._tables else cotangent, self._fan_ins[layer]
            if self._tables and (stage := self._stages.backward):
                results = [slope, *places[layer][1:], y]
                self._add_activation(linked, stage, layer, rows, [cotangent], results)
            if layer + 1 < depth:  # only now is the next layer's input known again
                add_to_unit(layer + 1, slopes[1 - layer % 2], y)
            if layer or is_x_wanted:
                weight = self._dense(self._width, fan_in)
                cotangent = passed_on if layer else self._at(_X_GRADIENT, rows, fan_in)
                linked.add(self._plan(self._chain.unit, weight), self._parameter(layer, 0), unit)
                linked.add(matrices.product(whole, weight), slope, unit, cotangent)
        add_to_unit(0, slope, self._at(_X, rows, self._fan_ins[0]))

    def _add_weight_gradient(self, linked: Linked, to_unit: Address, layer: int) -> None:
        weight = self._layouts(layer)[0]
        vjp = self._plan(self._chain.unit.vjp((True,)), weight, weight)
        linked.add(vjp, self._parameter(layer, 0), to_unit, self._gradients(layer)[0])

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
        linked.add(self._plan(stage, *layouts), *addresses, *results)

    def _new(self) -> Linked:
        self._linked.append(Linked())
        return self._linked[-1]

    def _plan(self, source: Program, *inputs: Layout) -> Plan:
        return self._plans(source, inputs)

    def _dense(self, *shape: int) -> Layout:
        return geometry.dense(self._dtype, shape, range(len(shape)))

    def _matrix_bytes(self) -> int:
        return matrices.padded_bytes(self._dense(self._width, max(self._fan_ins)))

    def _layouts(self, layer: int) -> list[Layout]:
        """Those of a layer's parameters."""
        arrays = [self._dense(self._width)] * self._chain.arrays
        return [self._dense(self._width, self._fan_ins[layer]), *arrays]

    def _parameter(self, layer: int, which: int) -> Address:
        first = _FIRST_NUMBER + len(self._numbers)
        return Address(Place.POINTER, first + layer * (1 + self._chain.arrays) + which)

    def _gradients(self, layer: int) -> list[Address]:
        """They follow the parameters, as if they were those of further layers."""
        return [self._parameter(self._depth + layer, i) for i in range(1 + self._chain.arrays)]

    def _table(self, which: int, layer: int = 0) -> Address:
        return _KEPT.after((which * self._depth + layer) * self._width * self._item)

    def _input_of_activation(self, layer: int, rows: range) -> Address:
        before = self._batch * layer * self._width * self._item if self._is_training else 0
        return self._at(self._table(self._tables).after(before), rows, self._width)

    def _at(self, array: Address, rows: range, columns: int) -> Address:
        return array.after(rows.start * columns * self._item)


def _shards(batch: int, width: int, depth: int) -> list[range]:
    """They depend on the sizes alone, so that sums do not depend on the number of threads."""
    count = 2 if batch < 256 else 4
    # Each shard normalizes all the weights again, which only enough samples pay for.
    gains = depth > 1 and max(32, width // 2) <= batch <= _MOST_PRODUCTS_TO_SHARD // width**2
    return _cut(batch, count if gains and count * depth * width**2 <= _MOST_TO_ADD_UP else 1)


def _cut(length: int, count: int) -> list[range]:
    ends = [length * i // count for i in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))


@functools.cache
def _sum(count: int) -> Program:
    return program(count, [functools.reduce(operator.add, map(var, range(count)))])
