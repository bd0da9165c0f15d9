"""A Triton kernel's source: the indexing, loads, stores and sums around a graph.

Every argument is a 64-bit integer: an address or a number's bits for each operand, each level's
size, each stride that is not 0 or 1, and the tiles in a part. Sizes and strides are run-time
values, so a new shape seldom needs a new kernel.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ogive.graph.node import Node, var
from ogive.graph.walk import frontier
from ogive.lowering.passes import variables
from ogive.targets.geometry import PACKED, PER_BYTE
from ogive.targets.gpu.evaluator import Lines, SourceEvaluator

GENERAL = 2  # a stride that is an argument


class Level(NamedTuple):
    """One level of the loop nest."""

    block: int  # the elements in a tile, or 0 for an outer level, which has no axis in the block
    looped: bool = False  # whether each program goes through several tiles and sums over them


class Operand(NamedTuple):
    dtype: str  # or "number"
    strides: tuple[int, ...]  # for each level 0, 1 or GENERAL
    summed: bool = False
    multiple: int = 1  # of its GENERAL strides


@dataclass(frozen=True)
class Kernel:
    """`operands` are the variables of `outputs` in order, then the outputs."""

    outputs: tuple[Node, ...]
    operands: tuple[Operand, ...]
    levels: tuple[Level, ...]
    bits: int
    warps: int
    multiple: int  # of the last level's size, which allows wide loads
    huge: bool  # whether offsets need 64 bits
    has_rows: bool = False  # whether the last level is a whole row
    stages: int = 1  # of the pipeline that loads tiles ahead in a loop
    aligned: bool = True  # whether all addresses are multiples of 16

    def arguments(self) -> list[str]:
        strides = [
            f"stride{k}_{level}"
            for k, operand in enumerate(self.operands)
            for level, kind in enumerate(operand.strides)
            if kind == GENERAL
        ]
        return [
            *(f"operand{k}" for k in range(len(self.operands))),
            *(f"size{level}" for level in range(len(self.levels))),
            *strides,
            "part_tiles",
            "part_stride",
        ]


def source(kernel: Kernel) -> str:
    writer = _Writer(kernel)
    writer.write()
    return "\n".join([f"def kernel({', '.join(kernel.arguments())}):", *writer.lines.text, ""])


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.lines = kernel, Lines()
        self.index_type = "tl.int64" if kernel.huge else "tl.int32"
        self.blocked = [i for i, level in enumerate(kernel.levels) if level.block]
        self.block = tuple(kernel.levels[i].block for i in self.blocked)
        self.inputs = {var(index): k for k, index in enumerate(variables(kernel.outputs))}
        self.outputs = list(enumerate(kernel.outputs, len(self.inputs)))

    def write(self) -> None:
        kernel, lines = self.kernel, self.lines
        self._unpack_arguments()
        looped = [i for i, level in enumerate(kernel.levels) if level.looped]
        spread = [i for i in range(len(kernel.levels)) if i not in looped]
        lines.add(f"part = tl.program_id(0).to({self.index_type})")
        self._locate("part", spread, leave_rest=bool(looped))

        evaluator = SourceEvaluator(lines, kernel.bits, self.block)
        *beside, last = self.blocked
        if kernel.has_rows:
            evaluator.position, evaluator.length = f"index{last}", f"size{last}"
            evaluator.in_row = f"mask{last}"
            evaluator.real_row = [f"mask{i}" for i in beside if i in spread]
        # What does not change from tile to tile is loaded and computed once.
        steady = {n: k for n, k in self.inputs.items() if not set(self._moves(k)) & set(looped)}
        evaluator.known.update({node: self._load(k) for node, k in steady.items()})
        fixed = frozenset(node.payload for node in steady)
        evaluator.prepare(frontier(kernel.outputs, lambda node: node.free <= fixed))
        if not looped:
            for k, node in self.outputs:
                self._store(k, evaluator.known[node])
            return

        summed = [(k, node) for k, node in self.outputs if kernel.operands[k].summed]
        # The levels that each total spans. One value for each row counts once.
        spans = {
            k: beside if kernel.has_rows and last not in self._moves(k) else self.blocked
            for k, _ in summed
        }
        totals = [
            lines.let(f"tl.full({self._shape(spans[k])}, 0, {evaluator.dtype})") for k, _ in summed
        ]
        lines.add(
            f"end = tl.minimum((part + 1) * part_tiles, {' * '.join(map(self._tiles, looped))})"
        )
        with lines.block(
            f"for step in tl.range(part * part_tiles, end, num_stages={kernel.stages})"
        ):
            lines.add(f"tile = step + tl.full((), 0, {self.index_type})")
            self._locate("tile", looped, leave_rest=False)
            inside = evaluator.scope(
                {n: self._load(k) for n, k in self.inputs.items() if n not in steady}
            )
            inside.real_row = [f"mask{i}" for i in beside if kernel.has_rows]
            inside.values(kernel.outputs)
            for k, node in self.outputs:
                if not kernel.operands[k].summed:
                    self._store(k, inside.known[node])
            for total, (k, node) in zip(totals, summed, strict=True):
                term = inside.known[node]
                term = f"tl.where({self._mask(spans[k])}, {term}, 0)" if spans[k] else term
                lines.add(f"{total} += {term}")
        for total, (k, _) in zip(totals, summed, strict=True):
            for axis, level in enumerate(self.blocked):
                if level in looped:
                    total = lines.let(f"tl.sum({total}, {axis}, keep_dims=True)")
            self._store(k, total, " + part * part_stride")

    def _unpack_arguments(self) -> None:
        kernel, add = self.kernel, self.lines.add
        # A value is passed divided by a known factor, so that the compiler sees the factor.
        factors = {f"size{len(kernel.levels) - 1}": kernel.multiple}
        for k, operand in enumerate(kernel.operands):
            factors |= {f"stride{k}_{i}": operand.multiple for i in range(len(kernel.levels))}
            word = f"operand{k}.to(tl.int64)"
            if operand.dtype == "number":
                add(f"operand{k} = {word}.to(tl.float64, bitcast=True)")
            else:
                stored = "uint8" if operand.dtype == PACKED else operand.dtype
                add(f"operand{k} = {word}.to(tl.pointer_type(tl.{stored}))")
                if kernel.aligned:
                    add(f"operand{k} = tl.multiple_of(operand{k}, 16)")
        for name in kernel.arguments()[len(kernel.operands) :]:
            add(f"{name} = {name}.to({self.index_type}) * {factors.get(name, 1)}")

    def _tiles(self, level: int) -> str:
        block = self.kernel.levels[level].block
        return f"((size{level} + {block - 1}) // {block})" if block > 1 else f"size{level}"

    def _locate(self, counter: str, levels: Sequence[int], *, leave_rest: bool) -> None:
        """Split a counter into a tile on each of these levels, and give each its indices."""
        for level in reversed(levels):
            whole_row = self.kernel.has_rows and level == self.blocked[-1]
            tile = "0" if whole_row else counter
            if not whole_row and (leave_rest or level != levels[0]):
                tile = self.lines.let(f"{counter} % {self._tiles(level)}")
                self.lines.add(f"{counter} = {counter} // {self._tiles(level)}")
            if block := self.kernel.levels[level].block:
                axes = ", ".join(":" if each == level else "None" for each in self.blocked)
                lanes = f"tl.arange(0, {block})[{axes}].to({self.index_type})"
                self.lines.add(f"index{level} = {tile} * {block} + {lanes}")
                self.lines.add(f"mask{level} = index{level} < size{level}")
            else:
                self.lines.add(f"index{level} = {tile}")

    def _moves(self, k: int) -> list[int]:
        return [level for level, kind in enumerate(self.kernel.operands[k].strides) if kind]

    def _shape(self, spans: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.kernel.levels[i].block if i in spans else 1 for i in self.blocked)

    def _mask(self, levels: Iterable[int]) -> str:
        return " & ".join(f"mask{level}" for level in levels if level in self.blocked) or "None"

    def _offset(self, k: int) -> str:
        strides = self.kernel.operands[k].strides
        return " + ".join(
            f"index{i}" + (f" * stride{k}_{i}" if strides[i] == GENERAL else "")
            for i in self._moves(k)
        )

    def _pointer(self, k: int) -> str:
        return f"operand{k} + ({self._offset(k)})" if self._moves(k) else f"operand{k}"

    def _load(self, k: int) -> str:
        value = f"operand{k}"
        if self.kernel.operands[k].dtype == PACKED:
            offset, mask = self.lines.let(self._offset(k)), self._mask(self._moves(k))
            byte = f"tl.load(operand{k} + {offset} // {PER_BYTE}, {mask}, 0).to(tl.int32)"
            value = f"(({byte} >> 2 * ({offset} % {PER_BYTE}).to(tl.int32)) & 3)"
        elif self.kernel.operands[k].dtype != "number":
            mask, pointer = self._mask(self._moves(k)), self._pointer(k)
            if self.blocked[-1] in self._moves(k) and not any(
                each.looped for each in self.kernel.levels
            ):
                # Each thread reads its own copy, or a parameter would go through shared memory.
                pointer = f"tl.broadcast_to({pointer}, {self.block})"
            value = f"tl.load({pointer}{'' if mask == 'None' else f', {mask}, 0'})"
        if not set(self._moves(k)) & set(self.blocked):  # the interpreter mistypes scalar tests
            value = f"tl.broadcast_to({value}, {(1,) * len(self.block)})"
        return self.lines.let(f"{value}.to(tl.float{self.kernel.bits})")

    def _store(self, k: int, value: str, extra: str = "") -> None:
        levels, dtype = self.kernel.levels, self.kernel.operands[k].dtype
        if dtype == PACKED:
            self._store_packed(k, value)
            return
        # A level of size 1 has stride 0, but still needs its mask.
        row = self.blocked[-1:] if self.kernel.has_rows else []
        spans = [
            i for i in self.blocked if i in self._moves(k) or not (levels[i].looped or i in row)
        ]
        rounded = f"{value}.to(tl.{'float64' if dtype == 'float64' else 'float32'}).to(tl.{dtype})"
        pointer = f"tl.broadcast_to({self._pointer(k)}{extra}, {self._shape(spans)})"
        self.lines.add(f"tl.store({pointer}, {rounded}, {self._mask(spans)})")

    def _store_packed(self, k: int, value: str) -> None:
        """Each block's rows start on a byte."""
        *beside, width = self.block

        def by_byte(function: str, each: str) -> str:
            whole = f"tl.broadcast_to({each}, {self.block})"
            grouped = f"tl.reshape({whole}, {(*beside, width // PER_BYTE, PER_BYTE)})"
            return self.lines.let(f"tl.{function}({grouped}, {len(self.block)})")

        place = f"(index{self.blocked[-1]} % {PER_BYTE}).to(tl.int32)"
        bits = by_byte("sum", f"{value}.to(tl.int32) << 2 * {place}")
        offset = by_byte("min", f"({self._offset(k)}) // {PER_BYTE}")
        mask = by_byte("max", f"({self._mask(self.blocked)}).to(tl.int32)")
        self.lines.add(f"tl.store(operand{k} + {offset}, {bits}.to(tl.uint8), {mask} > 0)")
