"""The stages of a call and the buffers between them, which are the same on a CPU and a GPU."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.node import ZERO, Node
from ogive.graph.program import Program, Shape
from ogive.lowering import row_constants
from ogive.lowering.passes import Dialect, lower, variables
from ogive.targets import geometry, short_rows
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout


class Place(IntEnum):
    POINTER = 0  # the argument is the address
    VALUE = 1  # the argument is the number itself
    SCRATCH = 2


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

    The call's arguments are an address or a number for each input, then each output's address.
    """

    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        self.inputs = inputs
        self.full = geometry.broadcast([layout.shape for layout in inputs])
        self.outputs = geometry.output_layouts(program, inputs, self.full)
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

    def schedule(self, dialect: Dialect, vjp: Program | None = None) -> None:
        program, inputs, full = self._program, self.inputs, self.full
        order = geometry.memory_order(inputs, full)
        results = [Buffer(out, Place.POINTER, i) for i, out in enumerate(self.outputs, len(inputs))]
        if 0 in full:  # what is left of the outputs are sums of nothing
            for result in results:
                if result.layout.size:
                    self.add_elementwise(
                        work((ZERO,), 32, [], [result], result.layout.shape, order)
                    )
            return

        bits = geometry.working_bits(program, full, is_double=inputs[0].dtype == "float64")
        stages = lower(program, bits, dialect, vjp)
        sources = [
            Buffer(Layout("float64", (), ()), Place.VALUE, i)
            if layout is NUMBER
            else Buffer(layout, Place.POINTER, i)
            for i, layout in enumerate(inputs)
        ]
        if stages.precise:
            shape = geometry.broadcast([inputs[i].shape for i in stages.precise_inputs])
            layout = geometry.dense(f"float{bits}", shape, order)
            self.precise_inputs = stages.precise_inputs
            per_channel = [self.reserve_per_channel(layout) for _ in stages.precise]
            self.add_precise(work(stages.precise, 64, sources, per_channel, shape, order))
            sources += per_channel

        if not program.has_rows:
            self.add_elementwise(work(stages.main, bits, sources, results, full, order))
        elif short_rows.applies(stages.main, full):
            layouts = [source.layout for source in sources]
            nodes, reads, writes = short_rows.unroll(stages.main, layouts, self.outputs, full)
            sources = [sources[i]._replace(layout=layout) for i, layout in reads]
            results = [results[i]._replace(layout=layout) for i, layout in writes]
            beside = [axis for axis in order if axis < len(full) - 1]
            self.add_elementwise(work(nodes, bits, sources, results, full[:-1], beside))
        else:
            self.add_rows(_row_work(stages.main, bits, sources, results, full, order))


def _row_work(
    nodes: tuple[Node, ...],
    bits: int,
    sources: Sequence[Buffer],
    results: Sequence[Buffer],
    full: Shape,
    order: Sequence[int],
) -> Work:
    writes, totalled = [], []
    for node, result in zip(nodes, results, strict=True):
        *outer, length = (1,) * (len(full) - len(result.layout.shape)) + result.layout.shape
        writes.append(result._replace(summed=tuple(outer) != full[:-1]))
        totalled.append(ops.row_sum(node) if length == 1 else node)
    per_row = frozenset(i for i, each in enumerate(sources) if not each.layout.strides_in(full)[-1])
    nodes = row_constants.without_passes(tuple(totalled), per_row)
    return Work(nodes, bits, [sources[i] for i in variables(nodes)], writes, full, order)
