"""The stages of a call and the buffers between them, which are the same on a CPU and a GPU."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.node import ZERO, Node, var
from ogive.graph.program import Extent, Program, Shape
from ogive.lowering import row_constants
from ogive.lowering.passes import Dialect, lower, variables
from ogive.targets import geometry, handover, short_rows
from ogive.targets.geometry import ITEM_SIZES, NUMBER, PACKED, PER_BYTE, Layout


class Place(IntEnum):
    POINTER = 0  # the argument is the address
    VALUE = 1  # the argument is the number itself
    SCRATCH = 2
    BITS = 3  # the argument is the address of packed elements


class Buffer(NamedTuple):
    layout: Layout
    place: Place
    position: int  # among the arguments, or in bytes into scratch
    summed: bool = False  # an output that several points of the work, or several rows, add to


class Work(NamedTuple):
    """Graphs to evaluate at each point of `shape`. `reads` match their variables in order."""

    nodes: tuple[Node, ...]
    bits: int
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    shape: Shape
    order: Sequence[int]  # of the axes in memory


def work(
    nodes: tuple[Node, ...],
    bits: int,
    sources: Sequence[Buffer],
    results: Sequence[Buffer],
    shape: Shape,
    order: Sequence[int],
) -> Work:
    shape = (1,) * (len(order) - len(shape)) + shape
    writes = [result._replace(summed=result.layout.size < prod(shape)) for result in results]
    return Work(nodes, bits, [sources[i] for i in variables(nodes)], writes, shape, order)


class Planner(abc.ABC):
    """All that can be decided about a call before its data is known.

    The call's arguments are an address or a number for each input, then each output's address. The
    array of a handover is the last output of a forward pass, and the last input of a backward pass.
    """

    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        self.inputs = inputs
        self._operands = inputs[:-1] if program.handover and not program.kept else inputs
        self.full = geometry.broadcast([layout.shape for layout in self._operands])
        self.outputs = geometry.output_layouts(program, self._operands, self.full)
        self._kept: list[Buffer] = []
        if program.handover:
            layouts, array = handover.layouts(program.handover, self._operands)
            position = len(inputs) + len(self.outputs) if program.kept else len(inputs) - 1
            place = Place.BITS if layouts[0].dtype == PACKED else Place.POINTER
            self._kept = [Buffer(layout, place, position) for layout in layouts]
            self.outputs += [array] if program.kept else []
        self.scratch_bytes = 0
        self.precise_inputs: Sequence[int] = ()
        self._program = program

    @abc.abstractmethod
    def add_elementwise(self, work: Work) -> None: ...

    @abc.abstractmethod
    def add_rows(self, work: Work) -> None:
        """Work along the last axis. Where an output has length 1 on it, its graph is the same
        all along a row, and is stored or added once."""

    def add_precise(self, work: Work) -> None:
        self.add_elementwise(work)

    def reserve(self, layout: Layout) -> Buffer:
        buffer = Buffer(layout, Place.SCRATCH, self.scratch_bytes)
        self.scratch_bytes += (layout.size * ITEM_SIZES[layout.dtype] + 63) // 64 * 64
        return buffer

    def reserve_per_channel(self, layout: Layout) -> Buffer:
        return self.reserve(layout)

    def schedule(self, dialect: Dialect) -> None:
        program, inputs, full = self._program, self._operands, self.full
        order = geometry.memory_order(inputs, full)
        outputs = self.outputs[: len(program.outputs)]
        results = [Buffer(out, Place.POINTER, i) for i, out in enumerate(outputs, len(self.inputs))]
        if 0 in full:  # what is left of the outputs are sums of nothing
            for result in results:
                if result.layout.size:
                    self.add_elementwise(
                        work((ZERO,), 32, [], [result], result.layout.shape, order)
                    )
            return

        bits = geometry.working_bits(program, full, is_double=inputs[0].dtype == "float64")
        stages = lower(program, bits, dialect)
        sources = [
            Buffer(Layout("float64", (), ()), Place.VALUE, i)
            if layout is NUMBER
            else Buffer(layout, Place.POINTER, i)
            for i, layout in enumerate(inputs)
        ]
        main = stages.main[: len(results)]
        kept_channels: dict[Node, Buffer] = {}
        if program.handover and program.kept:
            values = zip(
                stages.main[len(main) :], self._kept, program.handover.extents, strict=True
            )
            for node, buffer, extent in values:
                if extent is Extent.CHANNEL:
                    kept_channels[node] = buffer
                else:
                    main, results = (*main, node), [*results, buffer]
        else:
            sources += self._kept
        if stages.precise:
            shapes = [inputs[i].shape for i in stages.precise_inputs]
            shape = geometry.broadcast(shapes + [b.layout.shape for b in kept_channels.values()])
            layout = geometry.dense(f"float{bits}", shape, order)
            self.precise_inputs = stages.precise_inputs
            per_channel = [
                kept_channels.get(var(i)) or self.reserve_per_channel(layout)
                for i in range(program.inputs, program.inputs + len(stages.precise))
            ]
            self.add_precise(work(stages.precise, 64, sources, per_channel, shape, order))
            sources += per_channel

        if not program.has_rows:
            self._add_packing(work(main, bits, sources, results, full, order))
        elif len(main) == len(outputs) and short_rows.applies(main, full):
            layouts = [source.layout for source in sources]
            nodes, reads, writes = short_rows.unroll(main, layouts, outputs, full)
            sources = [sources[i]._replace(layout=layout) for i, layout in reads]
            results = [results[i]._replace(layout=layout) for i, layout in writes]
            beside = [axis for axis in order if axis < len(full) - 1]
            self.add_elementwise(work(nodes, bits, sources, results, full[:-1], beside))
        else:
            self.add_rows(_row_work(main, bits, sources, results, full, order, len(outputs)))

    def _add_packing(self, whole: Work) -> None:
        """Elementwise work whose last result may be packed. Two tiles must not share a byte."""
        *others, last = whole.writes
        layouts = [buffer.layout for buffer in (*whole.reads, *whole.writes)]
        *outer, inner = geometry.loop_nest(layouts, whole.shape, whole.order, least=1)
        is_aligned = inner.strides[-1] == 1 and not (outer and inner.size % PER_BYTE)
        if last.place is not Place.BITS or is_aligned:
            self.add_elementwise(whole)
            return
        loose = self.reserve(last.layout._replace(dtype="bfloat16"))
        self.add_elementwise(whole._replace(writes=[*others, loose]))
        flat = (last.layout.size,)
        source, result = (
            b._replace(layout=Layout(b.layout.dtype, flat, (1,))) for b in (loose, last)
        )
        self.add_elementwise(work((var(0),), 32, [source], [result], flat, [0]))


def _row_work(
    nodes: tuple[Node, ...],
    bits: int,
    sources: Sequence[Buffer],
    results: Sequence[Buffer],
    full: Shape,
    order: Sequence[int],
    outputs: int,
) -> Work:
    """The results after the first `outputs` are kept statistics, which are not summed."""
    writes, totalled = [], []
    for i, (node, result) in enumerate(zip(nodes, results, strict=True)):
        *outer, length = (1,) * (len(full) - len(result.layout.shape)) + result.layout.shape
        writes.append(result._replace(summed=tuple(outer) != full[:-1]))
        totalled.append(ops.row_sum(node) if length == 1 and i < outputs else node)
    per_row = frozenset(i for i, each in enumerate(sources) if not each.layout.strides_in(full)[-1])
    nodes = row_constants.without_passes(tuple(totalled), per_row)
    return Work(nodes, bits, [sources[i] for i in variables(nodes)], writes, full, order)
