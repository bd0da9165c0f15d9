"""The shapes of tiles. They depend on no device, so neither does the order of a sum."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

from ogive.targets.geometry import Dimension

_LONGEST_ROW = 16384  # that fits in a block's registers
_LONGEST_SIDE_BY_SIDE = 1024  # that leaves room for enough neighbours to fill a 32-byte load
_TILE_BYTES = 4096  # two 16-byte loads for each thread of four warps
_SUMMING_TILE = 1024
_STRIP = 128  # four columns for each thread of a warp
_SUMMING_WARPS = 8192  # about what a large GPU holds; more would only add partial sums
_STAGES = 3


class Tile(NamedTuple):
    block: tuple[int, ...]  # its size on the last levels of the loop nest
    warps: int = 4
    stages: int = 1  # of the pipeline that loads tiles ahead in a loop
    has_passes: bool = False  # whether a program goes through a whole row, block by block

    def counts(self, loops: Sequence[Dimension]) -> list[int]:
        """How many tiles there are on each level."""
        sizes = (1,) * (len(loops) - len(self.block)) + self.block
        counts = [ceil(loop.size / size) for loop, size in zip(loops, sizes, strict=True)]
        return [*counts[:-1], 1] if self.has_passes else counts


def for_elements(loops: Sequence[Dimension], item_bytes: int) -> Tile:
    return Tile(_block(loops, _TILE_BYTES // item_bytes))


def for_channels(points: int | None) -> Tile:
    """Channels are few and latency is what counts, so each quadrature point gets a lane."""
    return Tile((32 if points is None else _power_of_two(points),), warps=1)


def for_rows(length: int, *, side_by_side: bool) -> Tile:
    if length > (_LONGEST_SIDE_BY_SIDE if side_by_side else _LONGEST_ROW):
        return Tile((16, 512) if side_by_side else (8192,), warps=16, has_passes=True)
    width, elements = _power_of_two(length), 8192 if side_by_side else 1024
    block = (elements // width, width) if elements > width else (width,)
    return Tile(block, warps=min(16, max(4, prod(block) // 512)))


def for_sums(loops: Sequence[Dimension], summed: Sequence[int]) -> Tile:
    columns = loops[-1]
    down_columns = len(loops) > 1 and all(columns.strides[k] for k in summed)
    if down_columns and ceil(columns.size / _STRIP) * _STRIP <= 1.15 * columns.size:
        # With one row in a tile, each thread keeps its own columns' parameters and sums.
        return Tile((_STRIP,), warps=1, stages=_STAGES)
    elements = _SUMMING_TILE // (2 if len(summed) > 2 else 1)  # each sum takes registers
    return Tile(_block(loops, elements), stages=_STAGES)


def tiles_in_a_part(tile: Tile, loops: Sequence[Dimension], available: int) -> int:
    return max(ceil(prod(tile.counts(loops)) * tile.warps / _SUMMING_WARPS), min(4, available))


def for_partial_sums(loops: Sequence[Dimension]) -> Tile:
    """The parts are the second-last level, or the only one."""
    if len(loops) == 1:
        return Tile((4096,), warps=8)
    return Tile((8, 128) if loops[-2].size <= 32 else (512, 8), warps=8)


def _block(loops: Sequence[Dimension], elements: int) -> tuple[int, ...]:
    if len(loops) == 1:
        return (elements,)
    rows, columns = loops[-2:]
    per_column = any(c and not r for r, c in zip(rows.strides, columns.strides, strict=True))

    def cost(width: int) -> float:
        padded = prod(Tile((elements // width, width)).counts([rows, columns])) * elements
        # Narrow tiles split cache lines, and wide ones read many parameters for few rows.
        penalty = 2 / width + 0.05 * (per_column and width > _STRIP)
        return padded / (rows.size * columns.size) + penalty

    width = min((2**n for n in range(elements.bit_length())), key=cost)
    return (elements // width, width) if width < elements else (width,)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
