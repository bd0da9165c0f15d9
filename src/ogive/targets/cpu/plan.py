"""A plan: all that can be decided about a call before its data is known."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from math import prod

from ogive.graph import ops
from ogive.graph.node import ZERO, Node, var
from ogive.graph.program import Program, Shape
from ogive.lowering.passes import lower, variables
from ogive.targets import geometry, short_rows
from ogive.targets.arrays import is_long
from ogive.targets.cpu import kernel, runtime
from ogive.targets.cpu.kernel import Operand, Step
from ogive.targets.cpu.lanes import DIALECT
from ogive.targets.cpu.records import Header, Place, Slot, Stage
from ogive.targets.cpu.tiling import Buffer, Tiling, element_cost, tile_elementwise, tile_rows
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout

_HUGE_BYTES = 4 << 20


class Plan:
    """Runs `program` on inputs of these layouts. Call it as

        run(plan.code, plan.pack(*inputs, *outputs), team)

    with an address for each array and a float for each number.
    """

    def __init__(self, program: Program, inputs: Sequence[Layout]) -> None:
        full = geometry.broadcast([layout.shape for layout in inputs])
        self.outputs = geometry.output_layouts(program, inputs, full)
        kinds = "".join("d" if layout is NUMBER else "Q" for layout in (*inputs, *self.outputs))
        self.pack = struct.Struct(kinds).pack
        self.cost = 0
        sizes = (out.size * ITEM_SIZES[out.dtype] for out in self.outputs)
        self._fresh = {i: size for i, size in enumerate(sizes, len(inputs)) if size >= _HUGE_BYTES}
        self._stages: list[list[int]] = []
        self._scratch_bytes = 0
        if 0 not in full:
            self._add_program(program, inputs, full)
        else:  # what is left of the outputs are sums of nothing
            for i, out in enumerate(self.outputs, len(inputs)):
                if out.size:
                    result = Buffer(out, Place.POINTER, i)
                    self._add_elementwise(
                        (ZERO,), 32, [], [result], out.shape, range(len(out.shape))
                    )
        header = Header(
            len(self._stages),
            len(inputs),
            len(self.outputs),
            self._scratch_bytes,
            runtime.driver_function("work"),
            runtime.MALLOC,
            runtime.FREE,
            runtime.MADVISE,
        )
        self.code = runtime.pack(*header, *(word for stage in self._stages for word in stage))

    def _add_program(self, program: Program, inputs: Sequence[Layout], full: Shape) -> None:
        wide = inputs[0].dtype == "float64" or (program.has_rows and is_long(full[-1]))
        bits = 64 if wide else 32
        stages = lower(program, bits, DIALECT, DIALECT)
        sources = [
            Buffer(Layout("float64", (), ()), Place.VALUE, i)
            if layout is NUMBER
            else Buffer(layout, Place.POINTER, i)
            for i, layout in enumerate(inputs)
        ]
        results = [Buffer(o, Place.POINTER, len(inputs) + i) for i, o in enumerate(self.outputs)]
        order = geometry.memory_order(inputs, full)
        if stages.precise:
            shape = geometry.broadcast([inputs[i].shape for i in stages.precise_inputs])
            layout = geometry.dense(f"float{bits}", shape, order)
            per_channel = [self._reserve(layout) for _ in stages.precise]
            padded = _padded(shape, full)
            self._add_elementwise(stages.precise, 64, sources, per_channel, padded, order)
            sources += per_channel
        if not program.has_rows:
            self._add_elementwise(stages.main, bits, sources, results, full, order)
        elif short_rows.applies(stages.main, full):
            nodes, reads, writes = short_rows.unroll(
                stages.main, [b.layout for b in sources], self.outputs, full
            )
            sources = [sources[i]._replace(layout=layout) for i, layout in reads]
            results = [results[i]._replace(layout=layout) for i, layout in writes]
            self._add_elementwise(
                nodes, bits, sources, results, full[:-1], [a for a in order if a < len(full) - 1]
            )
        else:
            self._add_rows(stages.main, bits, sources, results, full, order)

    def _reserve(self, layout: Layout, *, summed: bool = False) -> Buffer:
        buffer = Buffer(layout, Place.SCRATCH, self._scratch_bytes, summed)
        self._scratch_bytes += (layout.size * ITEM_SIZES[layout.dtype] + 63) // 64 * 64
        return buffer

    def _add_elementwise(
        self,
        nodes: tuple[Node, ...],
        bits: int,
        sources: Sequence[Buffer],
        results: Sequence[Buffer],
        full: Shape,
        order: Sequence[int],
    ) -> None:
        start = self._scratch_bytes
        totals = {
            i: self._reserve(geometry.dense("float64", result.layout.shape, order), summed=True)
            for i, result in enumerate(results)
            if result.layout.size < prod(full)
        }
        size = self._scratch_bytes - start
        buffers = [sources[i] for i in variables(nodes)]
        buffers += [totals.get(i, result) for i, result in enumerate(results)]
        tiling = tile_elementwise(nodes, buffers, full, order, size)
        self._scratch_bytes += (tiling.parts - 1) * size
        self._add_stage(nodes, bits, buffers, tiling, totals=(start, size))
        for i, total in totals.items():  # round each total to its output's dtype
            shape = _padded(total.layout.shape, full)
            self._add_elementwise(
                (var(0),), 64, [total._replace(summed=False)], [results[i]], shape, order
            )

    def _add_rows(
        self,
        nodes: tuple[Node, ...],
        bits: int,
        sources: Sequence[Buffer],
        results: Sequence[Buffer],
        full: Shape,
        order: Sequence[int],
    ) -> None:
        results = [result._replace(summed=result.layout.size < prod(full)) for result in results]
        assert all(r.layout.size == prod(full[:-1]) for r in results if r.summed)
        nodes = tuple(
            ops.row_sum(n) if r.summed else n for n, r in zip(nodes, results, strict=True)
        )
        buffers = [*(sources[i] for i in variables(nodes)), *results]
        self._add_stage(nodes, bits, buffers, tile_rows(buffers, full, order))

    def _add_stage(
        self,
        nodes: tuple[Node, ...],
        bits: int,
        buffers: Sequence[Buffer],
        tiling: Tiling,
        totals: tuple[int, int] = (0, 0),
    ) -> None:
        *outer, rows, columns = tiling.loops
        words = [loop.size for loop in reversed(outer)]
        operands = []
        for k, (layout, place, position, summed) in enumerate(buffers):
            item = ITEM_SIZES[layout.dtype]
            step = {0: Step.STILL, 1: Step.DENSE}.get(columns.strides[k], Step.STRIDED)
            if columns.size == 1 and layout.shape and not summed:
                step = Step.DENSE  # it makes no difference, and that kernel is likely to exist
            operands.append(Operand(layout.dtype, step, summed))
            fresh = self._fresh.pop(position, 0) if place is Place.POINTER else 0
            strides = [loop.strides[k] * item for loop in (rows, columns, *reversed(outer))]
            words += [
                *Slot(
                    place, position, layout.offset * item, fresh, totals[1] * summed, *strides[:2]
                ),
                *strides[2:],
            ]
        cost = prod(loop.size for loop in tiling.loops) * element_cost(nodes) * bits // 512
        self.cost += cost
        stage = Stage(
            length=len(Stage._fields) + len(words),
            kernel=kernel.address(nodes, tuple(operands), bits, tiling.mode, tiling.long_rows),
            cost=cost,
            operands=len(buffers),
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
        )
        self._stages.append([*stage, *words])


def _padded(shape: Shape, full: Shape) -> Shape:
    return (1,) * (len(full) - len(shape)) + shape
