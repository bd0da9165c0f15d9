"""Dropout's masks on a CPU. torch draws one number at a time, which is a tenth of T5's step.

We take the same numbers from the same generator, and leave it as torch would.
"""

from __future__ import annotations

import ctypes
import functools
import math
import struct
from collections.abc import Callable

import torch
from torch import Tensor

from ogive.targets.cpu import runtime

_FEWEST_ENTRIES = 1 << 12
# The start of a generator's state: its seed, one more than the numbers left, a flag, and the
# numbers used. The 624 numbers follow.
_HEADER, _LENGTH = struct.Struct("QiiQ"), 624


def fill(mask: Tensor, keep: float) -> Tensor:
    """`mask.bernoulli_(keep)`, for booleans without gaps."""
    if mask.numel() < _FEWEST_ENTRIES or not _agrees_with_torch():
        return mask.bernoulli_(keep)
    return _fill(mask, keep, torch.default_generator)


def _fill(mask: Tensor, keep: float, generator: torch.Generator) -> Tensor:
    state = generator.get_state()
    seed, left, flag, _ = _HEADER.unpack_from(view := state.numpy().data)
    numbers, limit = state.data_ptr() + _HEADER.size, math.ceil(keep * 2**53)
    used = _flips()(numbers, _LENGTH + 1 - left, mask.data_ptr(), mask.numel(), limit)
    _HEADER.pack_into(view, 0, seed, _LENGTH + 1 - used, flag, used)
    generator.set_state(state)
    return mask


@functools.cache
def _flips() -> Callable[..., int]:
    signature = ctypes.PYFUNCTYPE(*[ctypes.c_int64] * 6)  # it keeps the GIL, and so the generator
    return signature(runtime.native_function("twister", "flips"))


@functools.cache
def _agrees_with_torch() -> bool:
    """Some builds of torch draw with MKL."""
    ours, theirs = (torch.Generator().manual_seed(1) for _ in range(2))
    state = ours.get_state().numpy().data
    if len(state) < _HEADER.size + 8 * _LENGTH or _HEADER.unpack_from(state) != (1, 1, 1, 0):
        return False
    got, expected = torch.empty(2, _FEWEST_ENTRIES, dtype=torch.bool, device="cpu")
    is_same = torch.equal(_fill(got, 0.9, ours), expected.bernoulli_(0.9, generator=theirs))
    return is_same and torch.equal(ours.get_state(), theirs.get_state())
