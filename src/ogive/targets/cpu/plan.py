"""A call's stages as the record that the driver runs."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from itertools import groupby
from math import inf, prod

from ogive.graph.node import var
from ogive.graph.program import Program
from ogive.targets import geometry, planner
from ogive.targets.cpu import jit, kernel, processors, runtime
from ogive.targets.cpu.kernel import Mode
from ogive.targets.cpu.lanes import DIALECT
from ogive.targets.cpu.operands import CACHE_LINE, LARGEST_STEP, STRIDED, Operand
from ogive.targets.cpu.records import HUGE_BYTES, Header, Slot, Stage
from ogive.targets.cpu.tiling import Tiling, element_cost, tile_elementwise, tile_rows
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Dimension, Layout
from ogive.targets.planner import Buffer, Place, Planner, Work

# An ordinary store first reads its cache line from memory. That is wasted where the line will have
# left the cache before anything needs it.
_MOST_CACHED = 2 * processors.last_cache_bytes() // 3 or inf


class Plan(Planner):
    """Call it as `run(plan.code, plan.pack(*arguments), team)`. The outputs have no gaps, unless
    their layouts are given."""

    EXTRA_ARGUMENTS = 0

    def __init__(
        self, program: Program, inputs: Sequence[Layout], outputs: Sequence[Layout] = ()
    ) -> None:
        super().__init__(program, inputs)
        self.outputs = list(outputs) or self.outputs
        kinds = "".join("d" if layout is NUMBER else "Q" for layout in (*inputs, *self.outputs))
        self.pack = struct.Struct(kinds + "Q" * self.EXTRA_ARGUMENTS).pack
        self.cost = self.precise_cost = 0
        sizes = (out.size * ITEM_SIZES[out.dtype] for out in self.outputs)
        self._fresh = {i: size for i, size in enumerate(sizes, len(inputs)) if size >= HUGE_BYTES}
        self.stages: list[list[int]] = []
        self.kernels: list[jit.Code] = []  # `code` has their addresses
        self.schedule(DIALECT)
        self.code = self.record(self.stages)

    def record(self, stages: Sequence[Sequence[int]]) -> bytes:
        return record(stages, len(self.inputs), len(self.outputs), self.scratch_bytes)

    def add_precise(self, work: Work) -> None:
        self.add_elementwise(work)
        self.precise_cost = self.cost

    def add_elementwise(self, work: Work) -> None:
        self._add_with_totals(work, tile_elementwise)

    def add_rows(self, work: Work) -> None:
        self._add_with_totals(work, tile_rows)

    def _add_with_totals(self, work: Work, tile: Callable[[Work, int], Tiling]) -> None:
        """A stage whose sums go to float64 totals, of which each part has its own."""
        start = self.scratch_bytes
        totals = {
            i: self.reserve(geometry.dense("float64", write.layout.shape, work.order))
            for i, write in enumerate(work.writes)
            if write.summed
        }
        size = self.scratch_bytes - start
        writes = [
            totals[i]._replace(summed=True) if w.summed else w for i, w in enumerate(work.writes)
        ]
        summing = work._replace(writes=writes)
        tiling = tile(summing, size)
        self.scratch_bytes += (tiling.parts - 1) * size
        self._add_stage(summing, tiling, totals=(start, size))
        for i, total in totals.items():  # round each total to its output's dtype
            result, shape = work.writes[i], total.layout.shape
            self.add_elementwise(planner.work((var(0),), 64, [total], [result], shape, work.order))

    def _add_stage(self, work: Work, tiling: Tiling, totals: tuple[int, int]) -> None:
        *outer, rows, columns = tiling.loops
        words = [loop.size for loop in reversed(outer)]
        operands = []
        buffers = (*work.reads, *work.writes)
        interleaved = _interleaved(buffers, columns.strides)
        row = {Mode.ALONG: columns, Mode.ACROSS: rows}.get(tiling.mode)
        for k, (layout, place, position, summed) in enumerate(buffers):
            item = ITEM_SIZES[layout.dtype]
            step = columns.strides[k] if 0 <= columns.strides[k] <= LARGEST_STEP else STRIDED
            per_row = row is not None and not row.strides[k]
            if k in interleaved:
                step = columns.strides[k]
            elif columns.size == 1 and place is not Place.VALUE and not (summed or per_row):
                step = 1  # it makes no difference, and that kernel is likely to exist
            counts = tiling.mode is Mode.ALONG or (tiling.mode is Mode.ELEMENTWISE and step != 0)
            shared = counts and rows.size > 1 and not rows.strides[k]
            operands.append(
                Operand(layout.dtype, step, summed, per_row, shared, interleaved.get(k))
            )
            fresh = self._fresh.pop(position, 0) if place is Place.POINTER else 0
            strides = [loop.strides[k] * item for loop in (rows, columns, *reversed(outer))]
            slot = Slot(
                place, position, layout.offset * item, fresh, totals[1] * summed, *strides[:2]
            )
            words += [*slot, *strides[2:]]
        cost = prod(work.shape) * element_cost(work.nodes) * work.bits // 512
        self.cost += cost
        compiled = kernel.Kernel(
            work.nodes,
            tuple(operands),
            work.bits,
            tiling.mode,
            tiling.long_rows,
            tiling.block,
            tiling.summed_columns,
        )
        self.kernels.append(kernel.load(compiled))
        stage = Stage(
            length=len(Stage._fields) + len(words),
            kernel=self.kernels[-1].address,
            cost=cost,
            operands=len(operands),
            outer_loops=len(outer),
            rows=rows.size,
            columns=columns.size,
            tile_rows=tiling.rows,
            tile_columns=tiling.columns,
            tiles=tiling.tiles // tiling.groups,
            parts=tiling.parts,
            groups=tiling.groups,
            totals_offset=totals[0],
            totals_size=totals[1] // 8,
            streams=_should_stream(buffers, rows),
        )
        self.stages.append([*stage, *words])


def record(stages: Sequence[Sequence[int]], inputs: int, outputs: int, scratch_bytes: int) -> bytes:
    functions = runtime.MALLOC, runtime.FREE, runtime.MADVISE
    work = runtime.native_function("driver", "work")
    header = Header(len(stages), inputs, outputs, scratch_bytes, work, *functions)
    return runtime.pack(*header, *(word for stage in stages for word in stage))


def _should_stream(buffers: Sequence[Buffer], rows: Dimension) -> bool:
    sizes = [(each.layout.size, ITEM_SIZES[each.layout.dtype]) for each in buffers]
    step = rows.strides[0] * sizes[0][1]
    return sum(map(prod, sizes)) > _MOST_CACHED and step % CACHE_LINE == 0


def _interleaved(buffers: Sequence[Buffer], steps: Sequence[int]) -> dict[int, int]:
    """The operands that are the positions of one array's gapless short rows, and which each is."""
    found: dict[int, int] = {}
    for _, group in groupby(range(len(buffers)), lambda k: (buffers[k].place, buffers[k].position)):
        members = list(group)
        places = [buffers[k].layout.offset - buffers[members[0]].layout.offset for k in members]
        if 1 < len(members) == steps[members[0]] and places == list(range(len(members))):
            found.update(zip(members, places, strict=True))
    return found
