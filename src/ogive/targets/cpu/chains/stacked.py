"""A chain's passes for XLA, whose buffers each hold a parameter of many layers.

The *inputs* are x, the first layer's weights, the other layers', each kind of array, and any masks.
A pass's buffers are the chain's numbers, the inputs, y or its cotangent, and what is kept. Those of
a backward pass end with a gradient for each input but the masks.
"""

from __future__ import annotations

from collections.abc import Sequence

from ogive.graph.chain import Chain
from ogive.targets.cpu.chains import passes
from ogive.targets.cpu.chains.backward import backward
from ogive.targets.cpu.chains.linked import Address
from ogive.targets.cpu.xla import Runnable
from ogive.targets.geometry import ITEM_SIZES
from ogive.targets.planner import Place


def runnable(chain: Chain, sizes: passes.Sizes, is_backward: bool, is_x_wanted: bool) -> Runnable:
    slopes = 3 + chain.arrays
    count = slopes + chain.has_masks
    numbers, *buffers = (Address(Place.POINTER, i) for i in range(3 + count + slopes))
    (x, *parameters), (y, kept, to_x, *gradients) = buffers[:slopes], buffers[count:]
    operands = passes.Operands(
        [numbers.after(8 * i) for i in range(len(chain.numbers))],
        y,
        kept,
        x,
        _by_layer(parameters, sizes),
        buffers[slopes] if chain.has_masks else None,
        to_x if is_x_wanted else None,
        _by_layer(gradients, sizes),
    )
    kind = backward if is_backward else passes.WholeForward
    linked = kind(chain, sizes, operands).linked()
    cost, counts = linked.cost, (3 + count, slopes) if is_backward else (1 + count, 2)
    return Runnable(linked.code(*counts), cost, linked)


def _by_layer(stacks: Sequence[Address], sizes: passes.Sizes) -> list[list[Address]]:
    (first, others, *arrays), row = stacks, sizes.width * ITEM_SIZES[sizes.dtype]
    weights = [first, *(others.after(i * sizes.width * row) for i in range(sizes.depth - 1))]
    return [[own, *(each.after(i * row) for each in arrays)] for i, own in enumerate(weights)]
