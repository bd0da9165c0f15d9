"""Several plans as one, so that a single native call runs them in turn."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from ogive.graph.program import Program
from ogive.targets.cpu.plan import Plan, record
from ogive.targets.cpu.records import HUGE_BYTES, Branch, Slot, Stage
from ogive.targets.geometry import Layout
from ogive.targets.planner import Place

_COST, _TOTALS, _OUTER_LOOPS = map(Stage._fields.index, ("cost", "totals_offset", "outer_loops"))

Task = Callable[[], None]  # which adds stages that no other task beside it needs


class Address(NamedTuple):
    """An argument of the linked plan, or a place in its scratch."""

    place: Place
    position: int
    offset: int = 0  # in bytes

    def after(self, size: int) -> Address:
        return Address(self.place, self.position, self.offset + size)


class Linked:
    """`code()` is run like a plan's, and is valid for as long as this object lives."""

    def __init__(self) -> None:
        self._stages: list[list[int]] = []
        self._plans = functools.cache(Plan)  # which own the kernels
        self._rooms: dict[Hashable, Address] = {}
        self._branch: tuple[int, ...] = ()  # its number in each fork that is open
        self._scratch_bytes = 0

    def plan(self, source: Program, *inputs: Layout, outputs: tuple[Layout, ...] = ()) -> Plan:
        return self._plans(source, inputs, outputs)

    def reserve(self, size: int) -> Address:
        start = self._scratch_bytes
        self._scratch_bytes += (size + 63) // 64 * 64
        return Address(Place.SCRATCH, start)

    def room(self, name: Hashable, size: int) -> Address:
        """Scratch that later stages of this thread get again, so that it stays in the cache."""
        key = self._branch, name, size
        return self._rooms.get(key) or self._rooms.setdefault(key, self.reserve(size))

    def add(self, part: Any, *arguments: Address) -> None:
        """Append the stages of a plan that packs no bits, with its inputs and outputs here."""
        scratch = self.room("of a part", part.scratch_bytes).position
        for words in map(list, part.stages):
            words[_TOTALS] += scratch
            outer = words[_OUTER_LOOPS]
            for at in range(len(Stage._fields) + outer, len(words), len(Slot._fields) + outer):
                place, position, offset = words[at : at + 3]
                if place == Place.SCRATCH:
                    words[at + 1] += scratch
                else:  # and an output is no longer a whole new array
                    words[at : at + 4] = *arguments[position].after(offset), 0
            self._stages.append(words)

    def add_new(self, array: Address, size: int) -> None:
        """Say that an argument is new memory, so that a large one gets huge pages."""
        if size >= HUGE_BYTES and not array.offset:
            slot = Slot(*array, size, 0, 0, 0)
            stage = Stage(len(Stage._fields) + len(slot), kernel=0, cost=0, operands=1, parts=0)
            self._stages.append([*stage, *slot])

    def share(self, tasks: Sequence[Task], threads: int) -> None:
        """Append what these tasks add, in as many branches of a fork as there are threads."""
        branches = [tasks[n.start : n.stop] for n in cut(len(tasks), min(threads, len(tasks)) or 1)]
        if len(branches) == 1:  # whose stages may then share the threads
            for task in tasks:
                task()
            return
        before, table, body, cost = self._stages, list[int](), list[int](), 0
        start = len(Stage._fields) + len(branches) * len(Branch._fields)
        for number, branch in enumerate(branches):
            self._stages, self._branch = [], (*self._branch, number)
            self.share(branch, 1)
            self._branch = self._branch[:-1]
            table += Branch(start + len(body), len(self._stages))
            body += (word for stage in self._stages for word in stage)
            cost += self.cost
        fork = Stage(length=start + len(body), kernel=0, cost=cost, parts=len(branches))
        before.append([*fork, *table, *body])
        self._stages = before

    @property
    def cost(self) -> int:
        return sum(stage[_COST] for stage in self._stages)

    def code(self, inputs: int = 0, outputs: int = 0) -> bytes:
        """Only XLA's handler reads the numbers of arguments."""
        stages, self._stages = self._stages, []
        return record(stages, inputs, outputs, self._scratch_bytes)


def cut(length: int, count: int) -> list[range]:
    ends = [length * i // count for i in range(count + 1)]
    return list(itertools.starmap(range, itertools.pairwise(ends)))
