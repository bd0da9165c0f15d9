"""A call's stages as kernel launches: block shapes, grids, and sums in a fixed order."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, gcd, prod
from typing import NamedTuple

from ogive.graph.node import var
from ogive.graph.program import Program
from ogive.graph.walk import ordered
from ogive.lowering.quadrature import ROW_LENGTH
from ogive.targets import geometry
from ogive.targets.geometry import ITEM_SIZES, Layout, Loop
from ogive.targets.gpu.evaluator import DIALECT
from ogive.targets.gpu.source import GENERAL, Kernel, Level, Operand
from ogive.targets.planner import Buffer, Place, Planner, Work

LONGEST_ROW = 16384  # a row must fit in a block's registers

# These depend on no device, so neither does the order of a sum.
TILE_BYTES = 4096
WARPS = 4
WIDEST_TILE = 128  # where columns have parameters or sums of their own
SUMMING_WARPS = 8192
SUMMING_TILE = 1024
STRIP_LANE = 4
WIDEST_STRIP = 128
STAGES = 3
UNROLL = 1
FINISHING_TILE = 4096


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
        # There are few channels, so they are spread thinly: latency is what counts.
        loops = _nest(work, work.order)
        if any(node.op == "table" for node in ordered(work.nodes)):  # a lane for each point
            loops.append(Loop(ROW_LENGTH, (0,) * len(loops[0].strides)))
            self._add(work, loops, (_power_of_two(ROW_LENGTH),), warps=1, has_rows=True)
        else:
            self._add(work, loops, (32,), warps=1)

    def add_rows(self, work: Work) -> None:
        axis = len(work.shape) - 1
        loops = _nest(work, [each for each in work.order if each != axis])
        loops.append(geometry.row_loop([b.layout for b in (*work.reads, *work.writes)], work.shape))
        width = _power_of_two(work.shape[-1])
        elements = 1024 if work.order[-1] == axis else 8192  # else rows lie side by side
        block = (elements // width, width) if elements > width else (width,)
        self._add(work, loops, block, warps=min(16, max(4, prod(block) // 512)), has_rows=True)

    def add_elementwise(self, work: Work) -> None:
        loops = _nest(work, work.order)
        item = max(ITEM_SIZES[buffer.layout.dtype] for buffer in (*work.reads[:1], work.writes[0]))
        elements = TILE_BYTES // item
        summed = [k for k, write in enumerate(work.writes, len(work.reads)) if write.summed]
        if not summed:
            self._add(work, loops, _block(loops, elements, WIDEST_TILE), WARPS)
        elif (width := _strip(loops, summed)) is not None:
            self._add_summing(work, loops, (width,), width // (32 * STRIP_LANE), summed)
        else:
            elements = SUMMING_TILE // (2 if len(summed) > 2 else 1)  # each sum takes registers
            self._add_summing(work, loops, _block(loops, elements, WIDEST_TILE), WARPS, summed)

    def _add_summing(
        self, work: Work, loops: list[Loop], block: tuple[int, ...], warps: int, summed: list[int]
    ) -> None:
        """Programs sum their parts of the tiles, and one more launch adds the parts in order."""
        looped = [not any(loop.strides[k] for k in summed) for loop in loops]
        tiles = _tiles(loops, block)
        along = prod(n for n, each in zip(tiles, looped, strict=True) if each)
        part_tiles = max(ceil(prod(tiles) * warps / SUMMING_WARPS), min(4, along))
        parts = ceil(along / part_tiles)

        kept = [i for i, each in enumerate(looped) if not each]
        shape = (parts, *(loops[i].size for i in kept))
        layout = geometry.dense(f"float{work.bits}", shape, range(len(shape)))
        strides = [layout.strides[1 + kept.index(i)] if i in kept else 0 for i in range(len(loops))]
        partial = {k: self.reserve(layout)._replace(summed=True) for k in summed}
        writes = [partial.get(k, write) for k, write in enumerate(work.writes, len(work.reads))]
        into_parts = [
            Loop(loop.size, tuple(stride if k in summed else s for k, s in enumerate(loop.strides)))
            for loop, stride in zip(loops, strides, strict=True)
        ]
        schedule = _Parts(looped, parts, part_tiles, layout.strides[0])
        self._add(
            work._replace(writes=writes), into_parts, block, warps, parts=schedule, stages=STAGES
        )

        groups: dict[tuple[bool, ...], list[int]] = {}
        for k in summed:  # outputs of one shape are finished together
            groups.setdefault(tuple(bool(loop.strides[k]) for loop in loops), []).append(k)
        for group in groups.values():
            final = [Loop(parts, (layout.strides[0],) * len(group) + (0,) * len(group))] + [
                Loop(
                    loops[i].size,
                    (strides[i],) * len(group) + tuple(loops[i].strides[k] for k in group),
                )
                for i in kept
            ]
            reads = [partial[k]._replace(summed=False) for k in group]
            writes = [work.writes[k - len(work.reads)] for k in group]
            self._add_finish(
                Work(tuple(map(var, range(len(group)))), 64, reads, writes, (), ()), final
            )

    def _add_finish(self, work: Work, loops: list[Loop]) -> None:
        """Sum in float64, with each total in the hands of one program."""
        looped = [not loop.strides[-1] for loop in loops]
        # The parts go beside the last level, where a block can take many of them at once.
        arrangement = [*range(1, len(loops) - 1), 0, len(loops) - 1][-len(loops) :]
        loops, looped = [loops[i] for i in arrangement], [looped[i] for i in arrangement]
        block = (FINISHING_TILE // 8, 8)[-len(loops) :] if len(loops) > 1 else (FINISHING_TILE,)
        if len(loops) > 1 and loops[-2].size <= 32:
            block = (8, 128)
        along = prod(n for n, each in zip(_tiles(loops, block), looped, strict=True) if each)
        self._add(work, loops, block, 8, parts=_Parts(looped, 1, along, 0))

    def _add(
        self,
        work: Work,
        loops: Sequence[Loop],
        block: tuple[int, ...],
        warps: int,
        *,
        has_rows: bool = False,
        parts: _Parts | None = None,
        stages: int = 1,
    ) -> None:
        parts = parts or _Parts([False] * len(loops), 1, 0, 0)
        buffers = [*work.reads, *work.writes]
        multiple = _multiple([loops[-1].size])
        operands, general, reach = [], [], parts.count * parts.stride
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
        blocks = (0,) * (len(loops) - len(block)) + block
        huge = max(reach, prod(loop.size for loop in loops)) >= 2**30
        levels = tuple(map(Level, blocks, parts.looped))
        kernel = Kernel(
            work.nodes,
            tuple(operands),
            levels,
            work.bits,
            warps,
            multiple,
            huge,
            has_rows,
            stages,
            UNROLL if parts.stride else 1,
        )
        spread = prod(
            n for n, level in zip(_tiles(loops, block), levels, strict=True) if not level.looped
        )
        sizes = [*(loop.size for loop in loops[:-1]), loops[-1].size // multiple]
        self.steps.append(
            Step(
                kernel, spread * parts.count, buffers, [*sizes, *general, parts.tiles, parts.stride]
            )
        )


class _Parts(NamedTuple):
    looped: Sequence[bool]
    count: int  # type: ignore[assignment]
    tiles: int  # in each
    stride: int  # between their sums


def _nest(work: Work, axes: Sequence[int]) -> list[Loop]:
    layouts = [buffer.layout for buffer in (*work.reads, *work.writes)]
    return geometry.loop_nest(layouts, work.shape, axes, least=1)


def _block(loops: Sequence[Loop], elements: int, widest: int) -> tuple[int, ...]:
    if len(loops) == 1:
        return (elements,)
    rows, columns = loops[-2:]
    if not any(c and not r for r, c in zip(rows.strides, columns.strides, strict=True)):
        widest = elements

    def waste(width: int) -> float:
        padded = prod(_tiles([rows, columns], (elements // width, width))) * elements
        return padded / (rows.size * columns.size) + 2 / width  # narrow tiles split cache lines

    width = min(
        (2**n for n in range(elements.bit_length())), key=lambda w: waste(w) + 0.05 * (w > widest)
    )
    return (elements // width, width) if width < elements else (width,)


def _strip(loops: Sequence[Loop], summed: Sequence[int]) -> int | None:
    """The width of a one-row tile for sums down columns, where each thread keeps its own columns."""
    columns = loops[-1]
    if len(loops) == 1 or not all(columns.strides[k] for k in summed) or not WIDEST_STRIP:
        return None
    widths = (max(32 * STRIP_LANE, WIDEST_STRIP >> n) for n in range(4))
    return next((w for w in widths if ceil(columns.size / w) * w <= 1.15 * columns.size), None)


def _tiles(loops: Sequence[Loop], block: tuple[int, ...]) -> list[int]:
    blocks = (1,) * (len(loops) - len(block)) + block
    return [ceil(loop.size / size) for loop, size in zip(loops, blocks, strict=True)]


def _multiple(values: Sequence[int]) -> int:
    common = gcd(8, *values)
    return common if common >= 4 else 1


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
