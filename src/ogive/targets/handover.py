"""What a call of given sizes keeps for its backward pass, and where that lies in its one array."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod

from ogive.graph.limits import TraceError
from ogive.graph.program import Extent, Handover, Program, Shape
from ogive.graph.split import Options, Split, split
from ogive.graph.walk import precise_values, size
from ogive.targets import geometry
from ogive.targets.geometry import PACKED, PER_BYTE, Layout

# Below these, to make and hold one more array takes longer than the work that it saves.
LEAST_ELEMENTS = 10_000
_LEAST_CHANNEL_WORK = 20_000  # operations
_SHORTEST_ROW = 32
_QUADRATURE_POINTS = 100  # roughly
_MOST_CHANNELS = 1 << 15  # unless they are few beside the elements
_ALIGNMENT = 64  # bytes


def choose(program: Program, wanted: tuple[bool, ...], inputs: Sequence[Layout]) -> Split | None:
    """How to run `program` if the gradients of the `wanted` inputs may be asked for."""
    full = geometry.broadcast([layout.shape for layout in inputs])
    bits = geometry.working_bits(program, full, is_double=inputs[0].dtype == "float64")
    is_large = prod(full) >= LEAST_ELEMENTS
    # In float64, a moment that is computed beside its derivatives could differ in the last bit.
    channels = bits == 32 and _are_channels_costly(program, inputs, prod(full))
    if not (is_large or channels or (program.is_cheap and prod(full) > 1)):
        return None
    options = Options(
        whole=frozenset(i for i, each in enumerate(inputs) if full and each.shape == full),
        pieces=is_large and not program.has_rows,
        rows=is_large and program.has_rows and full[-1] >= _SHORTEST_ROW,
        channels=channels,
        order=tuple(geometry.memory_order(inputs, full)),
        bits=bits,
    )
    try:
        return split(program, wanted, options)
    except TraceError:  # the vjp is too large, which only a backward pass should report
        return None


def _are_channels_costly(program: Program, inputs: Sequence[Layout], elements: int) -> bool:
    precise = precise_values(program.outputs)
    shapes = [each.shape for i, each in enumerate(inputs) if any(i in n.free for n in precise)]
    channels = prod(geometry.broadcast(shapes))
    work = channels * size(precise) * (_QUADRATURE_POINTS if "expect" in program.operations else 1)
    are_few = 0 < channels <= min(elements, max(_MOST_CHANNELS, elements // 64))
    return are_few and work >= _LEAST_CHANNEL_WORK


def shapes(handover: Handover, full: Shape, per_channel: Shape) -> list[Shape]:
    known = {Extent.ELEMENT: full, Extent.ROW: (*full[:-1], 1), Extent.CHANNEL: per_channel}
    return [known[extent] for extent in handover.extents]


def starts(handover: Handover, full: Shape, per_channel: Shape) -> list[int]:
    """The first byte of each value, and then the array's length. Sizes may be symbols."""
    result = [0]
    for extent, shape in zip(handover.extents, shapes(handover, full, per_channel), strict=True):
        if extent is Extent.ELEMENT:  # with room for a vector that is read past the end
            length = prod(shape) // PER_BYTE + _ALIGNMENT // 2
        else:
            length = prod(shape) * (handover.bits // 8)
        result.append(result[-1] + (length + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)
    return result


def layouts(handover: Handover, inputs: Sequence[Layout]) -> tuple[list[Layout], Layout]:
    """Those of the values, and that of the array. Packed values are alone in it."""
    full = geometry.broadcast([layout.shape for layout in inputs])
    per_channel = geometry.broadcast([inputs[i].shape for i in handover.channel_inputs])
    *firsts, length = starts(handover, full, per_channel)
    dtype = PACKED if Extent.ELEMENT in handover.extents else f"float{handover.bits}"
    order = handover.order or range(len(full))
    values = [
        geometry.dense(dtype, shape, order)._replace(offset=8 * first // handover.bits)
        for shape, first in zip(shapes(handover, full, per_channel), firsts, strict=True)
    ]
    return values, Layout("uint8", (length,), (1,))
