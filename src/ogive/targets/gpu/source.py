"""A Triton kernel's source: the indexing, loads, stores and sums around a graph.

Every argument is a 64-bit integer: an address or a number's bits for each operand, each level's
size, each stride that is not 0 or 1, and the tiles in a part. Sizes and strides are run-time
values, so a new shape seldom needs a new kernel.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ogive.graph.node import Node, var
from ogive.graph.walk import frontier, ordered, varying_nodes
from ogive.lowering.passes import variables
from ogive.targets.geometry import PACKED, PER_BYTE
from ogive.targets.gpu.evaluator import Lines, PassEvaluator, SourceEvaluator

GENERAL = 2  # a stride that is an argument
_OWN_PART = " + part * part_stride"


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
    has_passes: bool = False  # whether a row is longer than its block
    # Whether the last outputs are copies of the inputs. Where they still are, nothing is done.
    skips_unchanged: bool = False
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


def source(kernel: Kernel, *, has_ptx: bool) -> str:
    """`has_ptx` says that it is for one of NVIDIA's GPUs."""
    writer = _Writer(kernel)
    writer.write(has_ptx)
    return "\n".join([f"def kernel({', '.join(kernel.arguments())}):", *writer.lines.text, ""])


class _Writer:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.lines = kernel, Lines()
        self.index_type = "tl.int64" if kernel.huge else "tl.int32"
        self.blocked = [i for i, level in enumerate(kernel.levels) if level.block]
        self.block = tuple(kernel.levels[i].block for i in self.blocked)
        self.inputs = {var(index): k for k, index in enumerate(variables(kernel.outputs))}
        self.outputs = list(enumerate(kernel.outputs, len(self.inputs)))
        self.looped = [i for i, level in enumerate(kernel.levels) if level.looped]
        along = range(len(kernel.operands)) if kernel.has_rows else ()
        self.along_row = {k for k in along if self.blocked[-1] in self._moves(k)}
        self.streamed = self.along_row if kernel.has_passes else set()  # only passes touch them

    def write(self, has_ptx: bool) -> None:
        kernel, lines = self.kernel, self.lines
        self._unpack_arguments()
        spread = [i for i in range(len(kernel.levels)) if i not in self.looped]
        lines.add(f"part = tl.program_id(0).to({self.index_type})")
        self._locate("part", spread, leave_rest=bool(self.looped))

        # What does not change from tile to tile is loaded and computed once.
        evaluator = self._evaluator(spread, has_ptx)
        steady = [k for k in self.inputs.values() if set(self._moves(k)).isdisjoint(self.looped)]
        evaluator.known.update(self._loaded(set(steady) - self.streamed))
        fixed = frozenset(node.payload for node in evaluator.known)
        with self._if_changed(evaluator) if kernel.skips_unchanged else contextlib.nullcontext():
            evaluator.prepare(frontier(kernel.outputs, lambda node: node.free <= fixed))
            if self.looped:
                self._write_part(evaluator, set(self.inputs.values()).difference(steady))
            else:
                self._write_tile(evaluator, {})

    def _evaluator(self, spread: Sequence[int], has_ptx: bool) -> SourceEvaluator:
        kernel, (*beside, last) = self.kernel, self.blocked
        kind = PassEvaluator if kernel.has_passes else SourceEvaluator
        evaluator = kind(self.lines, kernel.bits, self.block, has_ptx)
        if kernel.has_rows:
            evaluator.position, evaluator.length = f"index{last}", f"size{last}"
            evaluator.in_row = f"mask{last}"
            evaluator.real_row = [f"mask{i}" for i in beside if i in spread]
            per_row = {node for node, k in self.inputs.items() if k not in self.along_row}
            nodes = ordered(kernel.outputs, skip=per_row)
            evaluator.varying = varying_nodes(nodes, ("var", "position", "table"))
        if isinstance(evaluator, PassEvaluator):
            evaluator.along_row = self._along_row
        return evaluator

    @contextlib.contextmanager
    def _if_changed(self, evaluator: SourceEvaluator) -> Iterator[None]:
        tests = []
        for k, node in self.outputs[len(self.outputs) - len(self.inputs) :]:
            old, new = self._load(k), evaluator.known[node]
            test = f"({old}.to(tl.int64, bitcast=True) != {new}.to(tl.int64, bitcast=True))"
            mask = self._mask(self._moves(k))
            tests.append(test if mask == "None" else f"({test} & {mask})")
        changed = self.lines.let(f"tl.max(({' | '.join(tests)}).to(tl.int32)) > 0")
        self.lines.add("tl.debug_barrier()")  # all threads have read a copy before one writes it
        with self.lines.block(f"if {changed}"):
            yield

    def _write_part(self, evaluator: SourceEvaluator, moving: set[int]) -> None:
        """Go through several tiles, and sum over them."""
        kernel, lines, beside = self.kernel, self.lines, self.blocked[:-1]
        totals = {
            k: lines.let(f"tl.full({self._shape(self._spans(k))}, 0, {evaluator.dtype})")
            for k, _ in self.outputs
            if kernel.operands[k].summed and k not in self.streamed
        }
        tiles = " * ".join(map(self._tiles, self.looped))
        lines.add(f"first, end = part * part_tiles, tl.minimum((part + 1) * part_tiles, {tiles})")
        with lines.block(f"for step in tl.range(first, end, num_stages={kernel.stages})"):
            lines.add(f"tile = step + tl.full((), 0, {self.index_type})")
            self._locate("tile", self.looped, leave_rest=False)
            inside = evaluator.scope(self._loaded(moving - self.streamed))
            inside.real_row = [f"mask{i}" for i in beside if kernel.has_rows]
            self._write_tile(inside, totals)
        for k, total in totals.items():
            self._store(k, self._over_block(total), _OWN_PART)

    def _write_tile(self, evaluator: SourceEvaluator, totals: Mapping[int, str]) -> None:
        evaluator.prepare(self.kernel.outputs)
        for k, node in self.outputs:
            if k in totals:
                self.lines.add(f"{totals[k]} += {self._term(k, evaluator.known[node])}")
            elif k not in self.streamed:
                self._store(k, evaluator.known[node])
        streamed = {k: node for k, node in self.outputs if k in self.streamed}
        if not (streamed and isinstance(evaluator, PassEvaluator)):
            return
        summed = [k for k in streamed if self.looped and self.kernel.operands[k].summed]
        with evaluator.in_pass() as inside:
            for k, value in zip(streamed, inside.values([*streamed.values()]), strict=True):
                if k not in summed:
                    self._store(k, value)
                    continue
                # No registers hold a long row's totals, so each tile adds to them in memory.
                term = self._over_block(inside.filled(self._term(k, value), self.block))
                is_later = f"(0 * {inside.position} + step > first)"
                mask = f"{self._mask(self._moves(k))} & {is_later}"
                before = f"tl.load({self._pointer(k)}{_OWN_PART}, {mask}, 0)"
                self._store(k, self.lines.let(f"{before} + {term}"), _OWN_PART)
        if summed:  # another thread may read them next
            self.lines.add("tl.debug_barrier()")

    @contextlib.contextmanager
    def _along_row(self) -> Iterator[dict[Node, str]]:
        level, start = self.blocked[-1], self.lines.new_name()
        with self.lines.block(f"for {start} in tl.range(0, size{level}, {self.block[-1]})"):
            self._index(level, start)
            yield self._loaded(self.streamed)

    def _spans(self, k: int) -> Sequence[int]:
        """The levels that a total spans. One value for each row counts once."""
        is_per_row = self.kernel.has_rows and k not in self.along_row
        return self.blocked[:-1] if is_per_row else self.blocked

    def _term(self, k: int, value: str) -> str:
        return f"tl.where({self._mask(spans)}, {value}, 0)" if (spans := self._spans(k)) else value

    def _over_block(self, total: str) -> str:
        for axis, level in enumerate(self.blocked):
            if level in self.looped:
                total = self.lines.let(f"tl.sum({total}, {axis}, keep_dims=True)")
        return total

    def _loaded(self, operands: set[int]) -> dict[Node, str]:
        return {node: self._load(k) for node, k in self.inputs.items() if k in operands}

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
            if not (block := self.kernel.levels[level].block):
                self.lines.add(f"index{level} = {tile}")
            elif not (whole_row and self.kernel.has_passes):
                self._index(level, f"{tile} * {block}")

    def _index(self, level: int, start: str) -> None:
        axes = ", ".join(":" if each == level else "None" for each in self.blocked)
        lanes = f"tl.arange(0, {self.kernel.levels[level].block})[{axes}].to({self.index_type})"
        self.lines.add(f"index{level} = {start} + {lanes}")
        self.lines.add(f"mask{level} = index{level} < size{level}")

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
            if self.blocked[-1] in self._moves(k) and not self.looped:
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
