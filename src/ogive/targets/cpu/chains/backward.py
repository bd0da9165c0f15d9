"""The stages of a chain's backward pass, in two orders: for few samples and for many."""

from __future__ import annotations

import abc
import operator
from collections.abc import Hashable
from functools import cache, partial, reduce

from ogive.graph.chain import Chain
from ogive.graph.node import var
from ogive.graph.program import Program, program
from ogive.targets.cpu.chains.linked import Address, Task
from ogive.targets.cpu.chains.matrices import Matrix
from ogive.targets.cpu.chains.passes import Operands, Pass, Sizes, long_parts

_ENTRIES_OF_A_ROUND = 1 << 18  # of its layers' outputs, which then stay in the cache


def backward(chain: Chain, sizes: Sizes, operands: Operands) -> Pass:
    return (_InLongParts if long_parts(sizes) else _InRounds)(chain, sizes, operands)


class _Backward(Pass):
    """Going back through a layer leaves its output, and its *slope*: the cotangent of its product.
    So its weights' gradient has to wait for the layer below, whose output is its input."""

    def __init__(self, chain: Chain, sizes: Sizes, operands: Operands) -> None:
        super().__init__(chain, sizes, operands)
        self._to_x, self._gradients = operands.to_x, operands.gradients
        self._reserved: dict[Hashable, Address] = {}

    @abc.abstractmethod
    def _left(self, name: str, layer: int, rows: range) -> Matrix:
        """The place for what these samples leave of a layer."""

    @abc.abstractmethod
    def _term(self, part: range, layer: int, parameter: int) -> Address:
        """The place for a part's share of a gradient."""

    def _go_back(self, layer: int, rows: range) -> None:
        if self._tables and (stage := self._chain.stages(is_training=True).backward):
            for part in (part for part in self._parts if part.start in rows):
                given = self._left("cotangent", 0, part)
                if layer + 1 == self._sizes.depth:
                    given = self._samples(self._y, part)
                sums = [self._term(part, layer, 1 + i) for i in range(self._chain.arrays)]
                results = self._slope(layer, part).at, *sums, self._left("output", layer, part).at
                self._add_activation(stage, layer, part, [given.at], results)
        unit, slope = self._layer(layer, self._threads_of_a_shard), self._slope(layer, rows)
        if layer:
            unit.add_to_input(slope, self._left("cotangent", 0, rows))
        elif self._to_x:
            unit.add_to_input(slope, self._samples(self._to_x, rows, self._sizes.fan_in))

    def _tasks_to_weights(
        self, layer: int, rows: range, result: Address, threads: int
    ) -> list[Task]:
        x = self._samples(self._x, rows, self._sizes.fan_in)
        return self._layer(layer, threads).tasks_to_weights(
            self._left("output", layer - 1, rows) if layer else x,
            self._input_of_activation(layer, rows) if self._tables else None,
            self._slope(layer, rows),
            self._like_weights(layer, result),
        )

    def _add_total(self, layer: int, parameter: int) -> None:
        terms = [self._term(part, layer, parameter) for part in self._parts]
        layout = self._dense(self._sizes.width * self._columns(layer, parameter))
        plan = self._linked.plan(_sum(len(terms)), *[layout] * len(terms))
        self._linked.add(plan, *terms, self._gradients[layer][parameter])

    def _slope(self, layer: int, rows: range) -> Matrix:
        return self._left("slope", layer, rows) if self._tables else self._samples(self._y, rows)

    def _columns(self, layer: int, parameter: int) -> int:
        return 1 if parameter else self._fan_in(layer)

    def _scratch(self, key: Hashable, rows: int) -> Address:
        if key not in self._reserved:
            self._reserved[key] = self._linked.reserve(rows * self._row)
        return self._reserved[key]


class _InRounds(_Backward):
    """First the shards go back through a *round* of some layers. Then the threads share out those
    layers' weights, and sum each gradient over the whole batch."""

    def _add_stages(self) -> None:
        depth, threads, batch = self._sizes.depth, self._sizes.threads, range(self._sizes.batch)
        for top in range(depth - 1, -1, -self._round):
            layers = range(top, max(top - self._round, -1), -1)
            self._in_shards(partial(self._go_through, layers))
            for layer in layers if len(self._parts) > 1 else ():
                for array in range(self._chain.arrays):
                    self._add_total(layer, 1 + array)
            tasks = []
            for layer in range(min(top + 1, depth - 1), layers[-1] or -1, -1):
                tasks += self._tasks_to_weights(layer, batch, self._gradients[layer][0], threads)
            self._linked.share(tasks, threads)

    def _go_through(self, layers: range, rows: range) -> None:
        for layer in layers:
            self._go_back(layer, rows)

    @property
    def _round(self) -> int:
        return max(1, _ENTRIES_OF_A_ROUND // (self._sizes.batch * self._sizes.width))

    def _left(self, name: str, layer: int, rows: range) -> Matrix:
        key = name, layer % (self._round + 1)  # it lasts for a round, and one layer more
        return self._samples(self._scratch(key, self._sizes.batch), rows)

    def _term(self, part: range, layer: int, parameter: int) -> Address:
        if len(self._parts) == 1:
            return self._gradients[layer][parameter]
        return self._scratch((part, layer % self._round, parameter), 1)


class _InLongParts(_Backward):
    """Each part finds its own share of all gradients, so no thread reads another's samples."""

    def _add_stages(self) -> None:
        self._in_shards(self._go_through)
        for layer in range(self._sizes.depth):
            for parameter in range(1 + self._chain.arrays):
                self._add_total(layer, parameter)

    def _go_through(self, part: range) -> None:
        depth, threads = self._sizes.depth, self._threads_of_a_shard
        self._go_back(depth - 1, part)
        for layer in reversed(range(depth)):
            if layer:
                self._go_back(layer - 1, part)
            tasks = self._tasks_to_weights(layer, part, self._term(part, layer, 0), threads)
            self._linked.share(tasks, threads)

    def _left(self, name: str, layer: int, rows: range) -> Matrix:
        room = self._linked.room((name, layer % 2), max(map(len, self._parts)) * self._row)
        return self._samples(room, range(len(rows)))

    def _term(self, part: range, layer: int, parameter: int) -> Address:
        return self._scratch((part, layer, parameter), self._columns(layer, parameter))


@cache
def _sum(count: int) -> Program:
    return program(count, [reduce(operator.add, map(var, range(count)))])
