"""The driver's functions as addresses, and the teams of threads that they can run on."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ogive.targets.cpu import jit
from ogive.targets.cpu.records import Team

_LIBC = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


MALLOC, FREE = address_of(_LIBC.malloc), address_of(_LIBC.free)
MADVISE = address_of(_LIBC.madvise) if sys.platform == "linux" else 0


@functools.cache
def driver_function(name: str) -> int:
    def source() -> tuple[str, str]:
        from ogive.targets.cpu import driver  # loads Numba

        return driver.llvm_source(getattr(driver, name))

    files = (Path(__file__).with_name(file) for file in ("driver.py", "records.py"))
    return jit.load(name + "".join(file.read_text(encoding="utf-8") for file in files), source)


@functools.cache
def runner() -> Callable[[bytes, bytes, bytes], int]:
    """The driver's `run`, which releases the GIL."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_char_p] * 3)
    return signature(driver_function("run"))


def pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def thread_limit() -> int:
    """The processors that this process may use, or fewer if OMP_NUM_THREADS says so."""
    available = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return max(1, min(available, int(wanted))) if wanted.isdecimal() else available


SERIAL = pack(*Team(start=0, threads=1, grain=1, chunks=1))
OWN_GRAIN = 600_000  # starting a thread takes tens of microseconds


def team_for(cost: int) -> bytes:
    """The team for a plan of this cost, where the caller has none to lend."""
    return own_team(thread_limit() if cost >= 2 * OWN_GRAIN else 1)


def own_team(threads: int) -> bytes:
    if threads == 1 or os.name != "posix":
        return SERIAL
    create, join = address_of(_LIBC.pthread_create), address_of(_LIBC.pthread_join)
    return pack(*Team(driver_function("own_team"), threads, OWN_GRAIN, 8, create, join))


def openmp_team(parallel: int, threads: int) -> bytes:
    """The OpenMP threads of a framework, which are awake between its operations."""
    return pack(*Team(parallel, threads, grain=40_000, chunks=1))
