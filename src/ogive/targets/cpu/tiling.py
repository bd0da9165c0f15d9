"""How a stage is cut into tiles, and the tiles into tasks for threads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, isqrt, prod

from ogive.graph.node import Node
from ogive.graph.walk import ordered
from ogive.memo import recent
from ogive.targets import geometry
from ogive.targets.cpu import jit
from ogive.targets.cpu.evaluator import MAX_SERIAL_TERMS
from ogive.targets.cpu.kernel import MAX_SUMMED_COLUMNS, Mode
from ogive.targets.geometry import Dimension
from ogive.targets.planner import Work

_TILE_ELEMENTS = 8192
_MAX_SUMMED_ROWS = 64  # added in working precision before they join a float64 total
_MAX_SUMMING_PARTS = 64
_SUMMING_STACK = 64 << 10  # bytes
_MAX_PARTS = 4096
_LONG_ROW = 128
_SHORT_ROW = 4  # up to here, a row would leave most of a vector's lanes idle


@dataclass(frozen=True)
class Tiling:
    mode: Mode
    loops: Sequence[Dimension]  # any outer ones, then rows and columns
    rows: int
    columns: int
    groups: int = 1
    most_parts: int = _MAX_PARTS
    long_rows: bool = False
    block: int = 0
    summed_columns: int = 0

    @property
    def tiles(self) -> int:
        *outer, rows, columns = (loop.size for loop in self.loops)
        return prod(outer) * ceil(rows / self.rows) * ceil(columns / self.columns)

    @property
    def parts(self) -> int:
        return min(self.most_parts, self.tiles // self.groups)


@recent
def element_cost(nodes: tuple[Node, ...]) -> int:
    """A rough count of the operations for one element, with memory traffic counted as several."""
    operations = [node.op for node in ordered(nodes) if node.op != "const"]
    passes = 40 if "table" in operations else 4 if "loop" in operations else 1
    return passes * len(operations) + 16


def tile_elementwise(work: Work, totals_bytes: int) -> Tiling:
    buffers, full, order = [*work.reads, *work.writes], work.shape, work.order
    loops = geometry.loop_nest([buffer.layout for buffer in buffers], full, order, least=2)
    rows, columns = loops[-2:]
    summed = [k for k, buffer in enumerate(buffers) if buffer.summed]
    by_column = [k for k in summed if columns.strides[k]]
    reread = any(c and not r for r, c in zip(rows.strides, columns.strides, strict=True))

    elements = 32 if element_cost(work.nodes) > 2000 else _TILE_ELEMENTS
    # What every row reads again must stay in the first cache.
    widest = MAX_SUMMED_COLUMNS if by_column or (reread and rows.size > 1) else elements
    width = min(columns.size, widest, elements)
    tiling = Tiling(Mode.ELEMENTWISE, loops, elements // width, width)
    if not summed:
        return tiling
    if by_column:
        shared = not any(rows.strides[k] for k in by_column)
        tiling = replace(tiling, rows=_MAX_SUMMED_ROWS if shared else 1)
    if by_column == summed:  # then tiles side by side add to different totals
        tiling = replace(tiling, groups=ceil(columns.size / width))
    return replace(tiling, most_parts=_summing_parts(work, totals_bytes))


def _summing_parts(work: Work, totals_bytes: int) -> int:
    """More parts feed more threads, but one thread clears and adds up all their totals. The square
    root balances the two, and a power of two shares out evenly."""
    balanced = max(1, isqrt(4 * prod(work.shape) // totals_bytes))
    return min(_MAX_SUMMING_PARTS, 1 << balanced.bit_length() - 1)


def tile_rows(work: Work, totals_bytes: int) -> Tiling:
    tiling = _tile_whole_rows(work)
    if not totals_bytes:
        return tiling
    tiling = replace(tiling, most_parts=_summing_parts(work, totals_bytes))
    *outer, rows, columns = tiling.loops
    by_column = [
        k
        for k, write in enumerate(work.writes, len(work.reads))
        if write.summed and columns.strides[k]
    ]
    if tiling.mode is Mode.ACROSS or not by_column or any(rows.strides[k] for k in by_column):
        return tiling
    room = _SUMMING_STACK // (len(by_column) * work.bits // 8) // 16 * 16
    if columns.size > room:
        return tiling
    # A tile's rows are added up on the stack, which is quicker than to add each to the totals.
    share = ceil(rows.size * prod(loop.size for loop in outer) / tiling.most_parts)
    return replace(tiling, rows=ceil(share / ceil(share / _MAX_SUMMED_ROWS)), summed_columns=room)


def _tile_whole_rows(work: Work) -> Tiling:
    layouts = [buffer.layout for buffer in (*work.reads, *work.writes)]
    full, order = work.shape, work.order
    axis = len(full) - 1
    row = geometry.row_loop(layouts, full)
    *outer, beside = geometry.loop_nest(layouts, full, [a for a in order if a != axis], least=1)
    count = max(1, _TILE_ELEMENTS // row.size)
    lanes = jit.VECTOR_BITS // work.bits
    is_fastest = all(full[a] == 1 for a in order[order.index(axis) + 1 :])
    if beside.size <= _SHORT_ROW or (is_fastest and row.size > _SHORT_ROW):
        # The steps of an exponential wait for each other, so two vectors take turns.
        is_serial = any(node.op == "ldexp" for node in ordered(work.nodes))
        return Tiling(
            Mode.ALONG,
            [*outer, beside, row],
            count,
            row.size,
            long_rows=row.size > MAX_SERIAL_TERMS * lanes,
            block=2 * lanes if is_serial and lanes <= 8 and row.size >= _LONG_ROW else 0,
        )
    block = _block(work, beside.size, lanes)
    step = max(block, 16)
    width = ceil(count / step) * step
    while 0 < beside.size % width < block:  # the last tile must hold a block too
        width += step
    return Tiling(
        Mode.ACROSS,
        [*outer, row, beside],
        row.size,
        width,
        long_rows=row.size > MAX_SERIAL_TERMS,
        block=block,
    )


def _block(work: Work, available: int, lanes: int) -> int:
    """How many rows go side by side: enough for whole cache lines, if the code stays small."""
    cost = element_cost(work.nodes)
    registers = 4 if cost <= 100 else 2 if cost <= 400 else 1
    return next((n * lanes for n in (4, 2, 1) if n <= registers and n * lanes <= available), 0)
