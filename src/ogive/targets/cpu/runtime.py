"""The driver's functions as addresses, and the teams of threads that they can run on."""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ogive.targets import cache
from ogive.targets.cpu import jit
from ogive.targets.cpu.processors import thread_limit
from ogive.targets.cpu.records import Pool, Team
from ogive.targets.geometry import PER_BYTE
from ogive.targets.planner import Place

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

    return jit.load(identity(module, name), source)


def identity(module: str, name: str) -> str:
    """All that a native function's code depends on."""
    modules = ("records", "native.machine", f"native.{module}")
    code = [cache.fingerprint(f"{__package__}.{each}") for each in modules]
    return repr((name, code, list(Place), PER_BYTE))


@functools.cache
def runner() -> Callable[[bytes, bytes, bytes], int]:
    """The driver's `run`, which releases the GIL."""
    signature = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_char_p] * 3)
    return signature(native_function("driver", "run"))


def pack(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


SERIAL = pack(*Team(start=0, threads=1, grain=1, chunks=1))
_OWN_GRAIN = 250_000  # waking a thread takes some microseconds
_AWAKE_GRAIN = 40_000


def team_for(cost: int, *, borrows: bool = False) -> bytes:
    """The team for a plan of this cost, where the caller has no OpenMP threads. Those that the
    whole plan is worth stay awake for its small stages too."""
    threads = max(1, min(thread_limit(), cost // _OWN_GRAIN))
    return own_team(threads, _AWAKE_GRAIN, borrows=borrows)


def own_team(threads: int, grain: int = _OWN_GRAIN, *, borrows: bool = False) -> bytes:
    if threads == 1:
        return SERIAL
    share = native_function("pool", "share_with_borrowed" if borrows else "share")
    return pack(*Team(share, threads, grain, 8, pool=_pool(borrows)))


@functools.cache
def _pool(borrows: bool) -> int:
    """The address of one of the process's pools. It is never freed, as threads may still come."""
    functions = map(address_of, (*_thread_functions(), _LIBC.fegetenv, _LIBC.fesetenv))
    address = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(MALLOC)(1024)
    objects = address + 256, address + 512, address + 768
    helper = native_function("pool", "borrowed_helper" if borrows else "helper")
    fields: list[int] = [helper, *functions, *objects, not borrows]
    pool = Pool(*fields)

    def reset() -> None:
        ctypes.memmove(address, pack(*pool), 8 * len(pool))
        ctypes.memset(pool.mutex, 0, 512)  # which is all that Windows's locks need
        if os.name == "posix":
            _LIBC.pthread_mutex_init(ctypes.c_void_p(pool.mutex), None)
            _LIBC.pthread_cond_init(ctypes.c_void_p(pool.condition), None)

    reset()
    if os.name == "posix":
        os.register_at_fork(after_in_child=reset)  # a child has none of the threads
    return address


def _thread_functions() -> list[Any]:
    """Those of `Pool`, from `create` to `pause`."""
    if os.name == "posix":
        names = ["create", "mutex_lock", "mutex_unlock", "cond_wait", "cond_broadcast"]
        return [*(_LIBC[f"pthread_{name}"] for name in names), _LIBC.sched_yield]
    names = ["AcquireSRWLockExclusive", "ReleaseSRWLockExclusive", "SleepConditionVariableSRW"]
    names += ["WakeAllConditionVariable", "SwitchToThread"]
    system = ctypes.CDLL("kernel32")
    return [_LIBC["_beginthread"], *(system[name] for name in names)]


def openmp_team(parallel: int, rank: int, threads: int) -> bytes:
    """The OpenMP threads of a framework, which are awake between its operations."""
    return pack(*Team(parallel, threads, _AWAKE_GRAIN, chunks=4, least_chunk=200_000, rank=rank))
