"""Running a chain's passes from Python, with an address for each of a layer's parameters."""

from __future__ import annotations

import functools
import itertools
import struct
from collections.abc import Callable, Sequence

from ogive.graph.chain import Chain
from ogive.targets.cpu.call import Call, Run, runner
from ogive.targets.cpu.chains import passes
from ogive.targets.cpu.chains.backward import backward
from ogive.targets.cpu.chains.linked import Address
from ogive.targets.geometry import ITEM_SIZES
from ogive.targets.planner import Place


class ChainCall:
    """The addresses are those of x, of the parameters, of any masks, of y or its cotangent, and
    of what is kept. A backward pass also takes those of the gradients that are wanted."""

    def __init__(self, chain: Chain, sizes: passes.Sizes) -> None:
        self._chain, self._sizes = chain, sizes
        self.backward = functools.cache(functools.partial(self._runner, backward))
        self.forward = self._remembering() or self._runner(passes.WholeForward)

    def _remembering(self) -> Run | None:
        """A forward pass that does not find the same moments twice, where that pays."""
        chain, sizes = self._chain, self._sizes
        if sizes.is_training or not chain.activation:
            return None
        stage, *layouts = passes.per_channel(chain, sizes)
        if not (per_channel := Call(stage, layouts)).can_remember:
            return None
        gather, layers, arrays = (
            self._runner(passes.Gather),
            self._runner(passes.Forward),
            chain.arrays,
        )
        table = layouts[0].size * ITEM_SIZES[sizes.dtype]
        offsets = range(0, chain.tables(is_training=False) * table, table)

        def run(addresses: Sequence[int], team: bytes) -> None:
            gather(addresses, team)
            tables = [addresses[-1] + offset for offset in offsets]
            arguments = [tables[0], *tables[:arrays], *chain.numbers, *tables[arrays:]]
            per_channel.run_remembering(arguments, team)
            layers(addresses, team)

        return run

    def _runner(self, kind: Callable[..., passes.Pass], is_x_wanted: bool = False) -> Run:
        chain, numbers = self._chain, self._chain.numbers
        pointers = (Address(Place.POINTER, i) for i in itertools.count(len(numbers)))

        def layers() -> list[list[Address]]:
            return [
                [*itertools.islice(pointers, 1 + chain.arrays)] for _ in range(self._sizes.depth)
            ]

        operands = passes.Operands(
            numbers=[Address(Place.VALUE, i) for i in range(len(numbers))],
            x=next(pointers),
            parameters=layers(),
            masks=next(pointers) if chain.has_masks else None,
            y=next(pointers),
            kept=next(pointers),
            to_x=next(pointers) if is_x_wanted else None,
            gradients=layers() if kind is backward else (),
        )
        linked = kind(chain, self._sizes, operands).linked()
        code, count = linked.code(), next(pointers).position - len(numbers)
        pack = struct.Struct(f"{len(numbers)}d{count}Q").pack
        return runner(code, functools.partial(pack, *numbers), linked)
