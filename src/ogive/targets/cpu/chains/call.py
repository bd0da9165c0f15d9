"""Running a chain's passes from Python."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence

from ogive.graph.chain import Chain
from ogive.targets.cpu import call
from ogive.targets.cpu.call import Call
from ogive.targets.cpu.chains.passes import Backward, Forward, Gather, Pass, Sizes
from ogive.targets.geometry import ITEM_SIZES, NUMBER, Layout

Run = Callable[[Sequence[int], bytes], None]  # on the addresses that a `Pass` describes, and a team


class ChainCall:
    def __init__(self, chain: Chain, sizes: Sizes) -> None:
        self._chain, self._sizes, self._forward = chain, sizes, _runner(Forward(chain, sizes))
        self.backward = functools.cache(self._backward)
        if chain.activation:
            self._gather, channels = _runner(Gather(chain, sizes)), sizes.depth * sizes.width
            layouts = [Layout(sizes.dtype, (channels,), (1,))] * (1 + chain.arrays)
            stage = chain.stages(sizes.is_training).per_channel
            own = Call(stage, layouts + [NUMBER] * len(chain.numbers))
            may_remember = own.can_remember and not sizes.is_training
            self._per_channel = own.run_remembering if may_remember else own.run
            table = channels * ITEM_SIZES[sizes.dtype]
            self._offsets = range(0, chain.tables(sizes.is_training) * table, table)

    def forward(self, addresses: Sequence[int], team: bytes) -> None:
        if self._chain.activation:
            self._gather(addresses, team)
            kept, arrays = addresses[1], self._chain.arrays
            tables = [kept + offset for offset in self._offsets]
            self._per_channel(
                [kept, *tables[:arrays], *self._chain.numbers, *tables[arrays:]], team
            )
        self._forward(addresses, team)

    def _backward(self, is_x_wanted: bool) -> Run:
        return _runner(Backward(self._chain, self._sizes, is_x_wanted))


def _runner(linked: Pass) -> Run:
    code, numbers = linked.code(), linked.chain.numbers
    pack = struct.Struct(f"{len(numbers)}d{linked.addresses}Q").pack

    def run(addresses: Sequence[int], team: bytes, _owner_of_kernels: Pass = linked) -> None:
        call.run(code, pack(*numbers, *addresses), team)

    return run
