"""Several plans as one, so that a single native call runs them in turn."""

from __future__ import annotations

from typing import Any, NamedTuple

from ogive.targets.cpu import plan
from ogive.targets.cpu.records import Slot, Stage
from ogive.targets.planner import Place

_TOTALS, _OUTER_LOOPS = map(Stage._fields.index, ("totals_offset", "outer_loops"))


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
        self._parts: dict[int, tuple[Any, int]] = {}  # each with the start of its own scratch
        self._scratch_bytes = 0

    def reserve(self, size: int) -> Address:
        start = self._scratch_bytes
        self._scratch_bytes += (size + 63) // 64 * 64
        return Address(Place.SCRATCH, start)

    def add(self, part: Any, *arguments: Address) -> None:
        """Append the stages of a plan that packs no bits, with its inputs and outputs here."""
        if id(part) not in self._parts:
            self._parts[id(part)] = part, self.reserve(part.scratch_bytes).position
        _, scratch = self._parts[id(part)]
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

    def code(self) -> bytes:
        stages, self._stages = self._stages, []
        return plan.record(stages, 0, 0, self._scratch_bytes)
