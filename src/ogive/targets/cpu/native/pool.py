"""A pool of threads, for callers that have no team to lend.

The caller starts on the job at once and waits only for helpers that joined in, so a thread that is
slow to wake costs nothing. A second caller that finds the pool taken works alone.
"""

from __future__ import annotations

import os

from ogive.targets.cpu import records
from ogive.targets.cpu.native.machine import (
    atomic_add,
    atomic_read,
    atomic_swap,
    call,
    offsets,
    on_stack,
    words,
)

POOL = offsets(records.Pool)
BUSY, ROUND, JOB = 8 * POOL.busy, 8 * POOL.round, 8 * POOL.job
SEATS, ACTIVE, SLEEPERS = 8 * POOL.seats, 8 * POOL.active, 8 * POOL.sleepers
PATIENCE = 200  # times that a helper yields before it sleeps: some tens of microseconds
IS_WINDOWS = os.name == "nt"
FOREVER = 0xFFFFFFFF  # a wait's time limit on Windows. POSIX's function takes none.


def share(function: int, job: int, threads: int, address: int) -> int:
    """Run `function(job)` here and on up to `threads − 1` helpers."""
    pool = words(address)
    if atomic_swap(address + BUSY, 1):
        return call(function, job, 0, 0, 0)
    handle = on_stack(1)
    while pool[POOL.helpers] < threads - 1:
        if IS_WINDOWS:
            failed = call(pool[POOL.create], pool[POOL.helper], 0, address, 0) == -1
        else:
            failed = call(pool[POOL.create], handle, 0, pool[POOL.helper], address) & 0xFFFFFFFF
        if failed:
            break
        pool[POOL.helpers] += 1
    pool[POOL.function], pool[POOL.seats] = function, threads - 1
    # XLA flushes subnormals and NumPy does not, so helpers take on their caller's settings.
    call(pool[POOL.save_rounding], pool[POOL.rounding], 0, 0, 0)
    atomic_swap(address + JOB, job)
    atomic_add(address + ROUND, 1)
    if atomic_read(address + SLEEPERS):
        call(pool[POOL.lock], pool[POOL.mutex], 0, 0, 0)
        call(pool[POOL.unlock], pool[POOL.mutex], 0, 0, 0)
        call(pool[POOL.broadcast], pool[POOL.condition], 0, 0, 0)
    call(function, job, 0, 0, 0)
    atomic_swap(address + JOB, 0)
    while atomic_read(address + ACTIVE):
        call(pool[POOL.pause], 0, 0, 0, 0)
    return atomic_swap(address + BUSY, 0)


def helper(address: int) -> int:
    pool = words(address)
    seen = waited = 0
    while True:
        current = atomic_read(address + ROUND)
        if current != seen:
            seen, waited = current, 0
            atomic_add(address + ACTIVE, 1)  # before the job is read, so that it stays valid
            job = atomic_read(address + JOB)
            if job and atomic_add(address + SEATS, -1) > 0:
                call(pool[POOL.set_rounding], pool[POOL.rounding], 0, 0, 0)
                call(pool[POOL.function], job, 0, 0, 0)
            atomic_add(address + ACTIVE, -1)
        elif waited < PATIENCE:
            waited += 1
            call(pool[POOL.pause], 0, 0, 0, 0)
        else:
            call(pool[POOL.lock], pool[POOL.mutex], 0, 0, 0)
            atomic_add(address + SLEEPERS, 1)
            if atomic_read(address + ROUND) == seen:
                call(pool[POOL.wait], pool[POOL.condition], pool[POOL.mutex], FOREVER, 0)
            atomic_add(address + SLEEPERS, -1)
            call(pool[POOL.unlock], pool[POOL.mutex], 0, 0, 0)
        if seen < 0:  # never, but Numba needs a way out to find the type of the result
            return 0
