"""A whole `Chain` in a native call each way. No unit weights or activations are stored: a layer
computes them where it needs them, in the cache."""

from __future__ import annotations

import functools
import struct
from collections.abc import Sequence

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
        linked, x = self._new(), _X
        unit, transposed = (linked.reserve(self._matrix_bytes()) for _ in range(2))
        for layer, fan_in in enumerate(self._fan_ins):
            weight = self._dense(self._width, fan_in)
            transpose, layout = matrices.transpose(weight)
            h = self._input_of_activation(layer) if self._tables else _Y
            linked.add(self._plan(self._chain.unit, weight), self._parameter(layer, 0), unit)
            linked.add(transpose, unit, transposed)
            linked.add(matrices.product(self._dense(self._batch, fan_in), layout), x, transposed, h)
            if self._tables:
                self._add_activation(linked, self._stages.forward, layer, [], [_Y])
            x = _Y
        return linked.code()

    def _link_backward(self, is_x_wanted: bool) -> bytes:
        linked, depth, cotangent = self._new(), self._depth, _Y
        matrix = linked.reserve(self._matrix_bytes())
        whole = self._dense(self._batch, self._width)
        y, passed_on, *slopes = (linked.reserve(whole.size * self._item) for _ in range(4))

        def add_weight_gradient(layer: int, slope: Address, x: Address) -> None:
            fan_in = self._fan_ins[layer]
            weight = self._dense(self._width, fan_in)
            product = matrices.product(whole.moveaxis(0, 1), self._dense(self._batch, fan_in))
            linked.add(product, slope, x, matrix)
            vjp = self._plan(self._chain.unit.vjp((True,)), weight, weight)
            linked.add(vjp, self._parameter(layer, 0), matrix, self._parameter(depth + layer, 0))

        for layer in reversed(range(depth)):
            slope = slopes[layer % 2] if self._tables else cotangent
            if self._tables and self._stages.backward:
                sums = [self._parameter(depth + layer, 1 + i) for i in range(self._chain.arrays)]
                results = [slope, *sums, y]
                self._add_activation(linked, self._stages.backward, layer, [cotangent], results)
            if layer + 1 < depth:  # only now is the next layer's input known again
                add_weight_gradient(layer + 1, slopes[1 - layer % 2], y)
            if layer or is_x_wanted:
                weight = self._dense(self._width, self._fan_ins[layer])
                cotangent = passed_on if layer else _X_GRADIENT
                linked.add(self._plan(self._chain.unit, weight), self._parameter(layer, 0), matrix)
                linked.add(matrices.product(whole, weight), slope, matrix, cotangent)
        add_weight_gradient(0, slope, _X)
        return linked.code()

    def _add_activation(
        self,
        linked: Linked,
        stage: Program,
        layer: int,
        cotangents: Sequence[Address],
        results: Sequence[Address],
    ) -> None:
        whole, row = self._dense(self._batch, self._width), self._dense(self._width)
        tables, arrays = (
            [(row, self._table(i, layer)) for i in range(self._tables)],
            self._chain.arrays,
        )
        inputs = [
            (whole, self._input_of_activation(layer)),
            *tables[:arrays],
            *[(NUMBER, number) for number in self._numbers],
            *tables[arrays:],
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

    def _parameter(self, layer: int, which: int) -> Address:
        """The gradients follow as if they were the parameters of further layers."""
        first = _FIRST_NUMBER + len(self._numbers)
        return Address(Place.POINTER, first + layer * (1 + self._chain.arrays) + which)

    def _table(self, which: int, layer: int = 0) -> Address:
        return _KEPT.after((which * self._depth + layer) * self._width * self._item)

    def _input_of_activation(self, layer: int) -> Address:
        rows = self._batch * layer if self._is_training else 0
        return self._table(self._tables).after(rows * self._width * self._item)
