"""A call's stages as kernel launches: their grids and arguments, and sums in a fixed order."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from itertools import compress
from math import ceil, gcd, prod
from typing import NamedTuple

from ogive.graph.node import var
from ogive.graph.program import Program
from ogive.graph.walk import ordered
from ogive.lowering.passes import variables
from ogive.lowering.quadrature.panels import ROW_LENGTH
from ogive.targets import geometry
from ogive.targets.geometry import ITEM_SIZES, Dimension, Layout
from ogive.targets.gpu import tiling
from ogive.targets.gpu.evaluator import DIALECT
from ogive.targets.gpu.source import GENERAL, Kernel, Level, Operand
from ogive.targets.gpu.tiling import Tile
from ogive.targets.planner import Buffer, Place, Planner, Work


class Step(NamedTuple):
    """One launch."""

    kernel: Kernel
    programs: int
    buffers: Sequence[Buffer]
    integers: Sequence[int]  # the arguments after the operands


class Plan(Planner):
    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        super().__init__(program, inputs)
        self.steps: list[Step] = []
        self.schedule(DIALECT)

    def add_precise(self, work: Work) -> None:
        loops = _nest(work, work.order)
        if any(node.op == "table" for node in ordered(work.nodes)):
            loops.append(Dimension(ROW_LENGTH, (0,) * len(loops[0].strides)))
            self._add(work, loops, tiling.for_channels(ROW_LENGTH), has_rows=True)
        else:
            self._add(work, loops, tiling.for_channels(None))

    def add_rows(self, work: Work) -> None:
        axis = len(work.shape) - 1
        loops = _nest(work, [each for each in work.order if each != axis])
        loops.append(geometry.row_loop([b.layout for b in (*work.reads, *work.writes)], work.shape))
        side_by_side = work.order[-1] != axis and loops[-2].size > 1
        tile = tiling.for_rows(work.shape[-1], side_by_side=side_by_side)
        if summed := _summed(work):
            self._add_summing(work, loops, tile, summed, has_rows=True)
        else:
            self._add(work, loops, tile, has_rows=True)

    def add_elementwise(self, work: Work) -> None:
        loops = _nest(work, work.order)
        if summed := _summed(work):
            self._add_summing(work, loops, tiling.for_sums(loops, summed), summed)
        else:
            item = max(ITEM_SIZES[b.layout.dtype] for b in (*work.reads[:1], work.writes[0]))
            self._add(work, loops, tiling.for_elements(loops, item))

    def _add_summing(
        self,
        work: Work,
        loops: list[Dimension],
        tile: Tile,
        summed: list[int],
        *,
        has_rows: bool = False,
    ) -> None:
        """Programs sum their parts of the tiles, and one more launch adds the parts in order."""
        row = len(loops) - 1 if has_rows else None
        looped = [
            i != row and not any(loop.strides[k] for k in summed) for i, loop in enumerate(loops)
        ]
        along = prod(compress(tile.counts(loops), looped))
        part_tiles = tiling.tiles_in_a_part(tile, loops, along)
        parts = ceil(along / part_tiles)

        # The levels that an output's partial sums keep. One value for each row is summed already.
        kept = {
            k: [
                i for i, each in enumerate(looped) if not each and (i != row or loops[i].strides[k])
            ]
            for k in summed
        }
        part_stride = max(prod(loops[i].size for i in levels) for levels in kept.values())
        strides = {
            k: {i: prod(loops[j].size for j in levels if j > i) for i in levels}
            for k, levels in kept.items()
        }
        layout = Layout(f"float{work.bits}", (parts * part_stride,), (1,))
        partial = {k: self.reserve(layout)._replace(summed=True) for k in summed}
        writes = [partial.get(k, write) for k, write in enumerate(work.writes, len(work.reads))]
        into_parts = [
            Dimension(
                size, tuple(strides[k].get(i, 0) if k in summed else s for k, s in enumerate(own))
            )
            for i, (size, own) in enumerate(loops)
        ]
        schedule = _Parts(looped, parts, part_tiles, part_stride)
        self._add(work._replace(writes=writes), into_parts, tile, has_rows=has_rows, parts=schedule)

        groups: dict[tuple[bool, ...], list[int]] = {}
        for k in summed:  # outputs of one shape are finished together
            groups.setdefault(tuple(bool(loop.strides[k]) for loop in loops), []).append(k)
        for group in groups.values():
            final = [Dimension(parts, (part_stride,) * len(group) + (0,) * len(group))] + [
                Dimension(
                    loops[i].size,
                    (stride,) * len(group) + tuple(loops[i].strides[k] for k in group),
                )
                for i, stride in strides[group[0]].items()
            ]
            reads = [partial[k]._replace(summed=False) for k in group]
            writes = [work.writes[k - len(work.reads)] for k in group]
            self._add_finish(
                Work(tuple(map(var, range(len(group)))), 64, reads, writes, (), ()), final
            )

    def _add_finish(self, work: Work, loops: list[Dimension]) -> None:
        """Sum in float64, with each total in the hands of one program."""
        looped = [not loop.strides[-1] for loop in loops]
        # The parts go beside the last level, where a block can take many of them at once.
        arrangement = [*range(1, len(loops) - 1), 0, len(loops) - 1][-len(loops) :]
        loops, looped = [loops[i] for i in arrangement], [looped[i] for i in arrangement]
        tile = tiling.for_partial_sums(loops)
        self._add(
            work,
            loops,
            tile,
            parts=_Parts(looped, 1, prod(compress(tile.counts(loops), looped)), 0),
        )

    def _add(
        self,
        work: Work,
        loops: Sequence[Dimension],
        tile: Tile,
        *,
        has_rows: bool = False,
        parts: _Parts | None = None,
    ) -> None:
        parts = parts or _Parts([False] * len(loops), 1, 0, 0)
        buffers = [*work.reads, *work.writes]
        multiple = _multiple([loops[-1].size])
        operands, general, reach = [], [], parts.number * parts.stride
        for k, buffer in enumerate(buffers):
            strides = [loop.strides[k] for loop in loops]
            kinds = tuple(stride if stride in (0, 1) else GENERAL for stride in strides)
            factor = _multiple([s for s in strides if s > 1]) if kinds[-1] == 1 else 1
            dtype = "number" if buffer.place is Place.VALUE else buffer.layout.dtype
            operands.append(Operand(dtype, kinds, buffer.summed, factor))
            general += [stride // factor for stride in strides if stride not in (0, 1)]
            reach = max(
                reach, sum(loop.size * stride for loop, stride in zip(loops, strides, strict=True))
            )
        blocks = (0,) * (len(loops) - len(tile.block)) + tile.block
        huge = max(reach, prod(loop.size for loop in loops)) >= 2**30
        levels = tuple(map(Level, blocks, parts.looped))
        kernel = Kernel(
            work.nodes,
            tuple(operands),
            levels,
            work.bits,
            tile.warps,
            multiple,
            huge,
            has_rows,
            tile.stages,
            tile.has_passes,
        )
        spread = prod(compress(tile.counts(loops), (not each for each in parts.looped)))
        sizes = [*(loop.size for loop in loops[:-1]), loops[-1].size // multiple]
        self.steps.append(
            Step(
                kernel,
                spread * parts.number,
                buffers,
                [*sizes, *general, parts.tiles, parts.stride],
            )
        )


class RememberingPlan(Plan):
    """Keeps the per-channel values in a block, beside the parameters that they came from. Its
    address follows those of the outputs. The first kernel compares, so the host never waits."""

    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        self.block: list[Layout] = []
        self.block_bytes = 0
        super().__init__(program, inputs)

    def reserve_per_channel(self, layout: Layout) -> Buffer:
        item = ITEM_SIZES[layout.dtype]
        self.block.append(layout._replace(offset=self.block_bytes // item))
        self.block_bytes += ceil(layout.size * item / 16) * 16
        return Buffer(self.block[-1], Place.POINTER, len(self.inputs) + len(self.outputs))

    def add_precise(self, work: Work) -> None:
        wide = work.writes[0].layout._replace(dtype="float64")
        copies = [self.reserve_per_channel(wide) for _ in work.reads]
        nodes = (*work.nodes, *map(var, variables(work.nodes)))
        super().add_precise(work._replace(nodes=nodes, writes=[*work.writes, *copies]))
        kernel = dataclasses.replace(self.steps[-1].kernel, skips_unchanged=bool(copies))
        self.steps[-1] = self.steps[-1]._replace(kernel=kernel)


class _Parts(NamedTuple):
    looped: Sequence[bool]
    number: int
    tiles: int  # in each
    stride: int  # between their sums


def _summed(work: Work) -> list[int]:
    return [k for k, write in enumerate(work.writes, len(work.reads)) if write.summed]


def _nest(work: Work, axes: Sequence[int]) -> list[Dimension]:
    layouts = [buffer.layout for buffer in (*work.reads, *work.writes)]
    return geometry.loop_nest(layouts, work.shape, axes, least=1)


def _multiple(values: Sequence[int]) -> int:
    common = gcd(8, *values)
    return common if common >= 4 else 1
