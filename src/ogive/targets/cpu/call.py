"""Running a plan from Python, without computing the same moments twice."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any

from ogive.graph.program import Program
from ogive.targets.cpu import runtime
from ogive.targets.cpu.plan import Plan
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout
from ogive.targets.planner import Buffer, Place

_WORTH_REMEMBERING = 30_000  # in the units of a plan's cost: about two microseconds
_LARGEST_ENTRY = 1 << 20
_MEMORY_BYTES = 64 << 20


type Run = Callable[[Sequence[Any], bytes], None]  # on addresses and numbers, and a team


def runner(code: bytes, pack: Callable[..., bytes], owner: object) -> Run:
    """Runs a plan's `code`, whose kernels `owner` keeps alive."""
    driver = runtime.runner()

    def run(arguments: Sequence[Any], team: bytes, _owner: object = owner) -> None:
        if driver(code, pack(*arguments), team):
            raise MemoryError("no memory is left for a kernel's per-channel values")

    return run


class Call:
    """Runs a program on inputs of fixed layouts.

    `arguments` holds an address or a number for each input, then each output's address.
    """

    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        self._program = program
        self.plan = Plan(program, inputs)
        self.run = runner(self.plan.code, self.plan.pack, self.plan.kernels)
        used = [inputs[i] for i in self.plan.precise_inputs]
        self._spans = [(i, _span(inputs[i])) for i in self.plan.precise_inputs]
        self.can_remember = (
            self.plan.precise_cost >= _WORTH_REMEMBERING
            and max(program.shaped_as) < 0  # not a backward pass, after which parameters change
            and not program.handover
            and self.plan.scratch_bytes <= _LARGEST_ENTRY
            and all(min(layout.strides, default=0) >= 0 for layout in used)
            and sum(span for _, span in self._spans) <= _LARGEST_ENTRY
        )

    def run_remembering(self, arguments: list[Any], team: bytes) -> None:
        """`run`, skipping the per-channel stage if it has seen these parameter values before.

        Entries are found by the parameters' bytes, so none can be stale.
        """
        plan = self._remembering_plan
        contents = [
            ctypes.string_at(arguments[i], span) if span else float.hex(arguments[i])
            for i, span in self._spans
        ]
        key = (plan.stage_key, *contents)
        if (block := _memory.get(key)) is not None:
            plan.run_after_precise([*arguments, ctypes.addressof(block)], team)
            return
        block = plan.new_block()
        for (i, span), content in zip(self._spans, contents, strict=True):
            if span:  # read the copy, in case another thread is changing the original
                arguments[i] = runtime.address_of(content)
        plan.run([*arguments, ctypes.addressof(block)], team)
        _memory.add(key, block, plan.block_bytes + sum(span for _, span in self._spans))

    @functools.cached_property
    def _remembering_plan(self) -> _RememberingPlan:
        return _RememberingPlan(self._program, self.plan.inputs)


class _RememberingPlan(Plan):
    """Keeps the per-channel values in a block whose address is one more argument."""

    EXTRA_ARGUMENTS = 1

    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        self.block_bytes = 0
        self.block_layout = NUMBER
        super().__init__(program, inputs)
        self.new_block = ctypes.c_char * self.block_bytes
        self.run = runner(self.code, self.pack, self.kernels)
        self.run_after_precise = runner(self.record(self.stages[1:]), self.pack, self.kernels)
        # Calls that differ only in the size of the batch share their entries.
        layouts = [inputs[i] for i in self.precise_inputs]
        self.stage_key = repr((program.key, self.block_layout, layouts))

    def reserve_per_channel(self, layout: Layout) -> Buffer:
        item, self.block_layout = ITEM_SIZES[layout.dtype], layout
        placed = layout._replace(offset=self.block_bytes // item)
        self.block_bytes += layout.size * item
        return Buffer(placed, Place.POINTER, len(self.inputs) + len(self.outputs))


class _Memory(dict[Any, Any]):
    """Forgets everything when it is full. A model in use is back after one pass."""

    size = 0

    def add(self, key: Any, value: Any, size: int) -> None:
        if self.size + size > _MEMORY_BYTES:
            self.clear()
            self.size = 0
        self[key] = value
        self.size += size + 512  # the objects around the bytes


_memory = _Memory()


def _span(layout: Layout) -> int:
    """The bytes from an array's first element to the end of its last; 0 for a number."""
    last = sum(
        (size - 1) * stride for size, stride in zip(layout.shape, layout.strides, strict=True)
    )
    return 0 if layout is NUMBER else (last + 1) * ITEM_SIZES[layout.dtype]
