"""The driver's functions as addresses, and the teams of threads that they can run on."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

from ogive.targets.cpu import jit
from ogive.targets.cpu.records import Pool, Team

_LIBC = ctypes.CDLL(None if os.name == "posix" else "ucrtbase")


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


MALLOC, FREE = address_of(_LIBC.malloc), address_of(_LIBC.free)
MADVISE = address_of(_LIBC.madvise) if sys.platform == "linux" else 0


def native_function(module: str, name: str) -> int:
    return _native_code(module, name).address


@functools.cache  # for good: threads and XLA keep these addresses
def _native_code(module: str, name: str) -> jit.Code:
    def source() -> tuple[str, str]:
        from ogive.targets.cpu.native import machine  # loads Numba

        return machine.llvm_source(getattr(import_module(f"{machine.__package__}.{module}"), name))

    files = ("records.py", "native/machine.py", f"native/{module}.py")
    texts = (Path(__file__).parent.joinpath(file).read_text(encoding="utf-8") for file in files)
    return jit.load(name + "".join(texts), source)


@functools.cache
def runner() -> Callable[[bytes, bytes, bytes], int]:
    """The driver's `run`, which releases the GIL."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_char_p] * 3)
    return signature(native_function("driver", "run"))


def pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def thread_limit() -> int:
    """The processors that this process may use, or fewer if OMP_NUM_THREADS says so."""
    available = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return max(1, min(available, int(wanted))) if wanted.isdecimal() else available


SERIAL = pack(*Team(start=0, threads=1, grain=1, chunks=1))
OWN_GRAIN = 250_000  # waking a thread takes some microseconds


def team_for(cost: int) -> bytes:
    """The team for a plan of this cost, where the caller has none to lend."""
    return own_team(thread_limit() if cost >= 2 * OWN_GRAIN else 1)


def own_team(threads: int) -> bytes:
    if threads == 1 or os.name != "posix":
        return SERIAL
    return pack(*Team(native_function("pool", "share"), threads, OWN_GRAIN, 8, _pool()))


@functools.cache
def _pool() -> int:
    """The address of the process's pool. It is never freed, as its threads never end."""
    names = [
        f"pthread_{n}"
        for n in ("create", "mutex_lock", "mutex_unlock", "cond_wait", "cond_broadcast")
    ]
    functions = [
        address_of(getattr(_LIBC, n)) for n in (*names, "sched_yield", "fegetenv", "fesetenv")
    ]
    address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(MALLOC)(1024)
    objects = [address + 256, address + 512, address + 768]
    pool = Pool(native_function("pool", "helper"), *functions, *objects)

    def reset() -> None:
        ctypes.memmove(address, pack(*pool), 8 * len(pool))
        _LIBC.pthread_mutex_init(ctypes.c_void_p(pool.mutex), None)
        _LIBC.pthread_cond_init(ctypes.c_void_p(pool.condition), None)

    reset()
    os.register_at_fork(after_in_child=reset)  # a child has none of the threads
    return address


def openmp_team(parallel: int, rank: int, threads: int) -> bytes:
    """The OpenMP threads of a framework, which are awake between its operations."""
    return pack(*Team(parallel, threads, grain=40_000, chunks=1, rank=rank))
