"""Pools of threads, for callers that have no OpenMP team. One has threads of its own, which sleep
between calls. The other borrows those of a caller such as XLA, which would otherwise compete.

The caller starts on the job at once and waits only for helpers that joined in, so a thread that is
slow to wake costs nothing. A second caller that finds the pool taken works alone.
"""

from __future__ import annotations

import os

from numba.extending import register_jitable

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

POOL, LOAN = offsets(records.Pool), offsets(records.Loan)
BUSY, ROUND, JOB = 8 * POOL.busy, 8 * POOL.round, 8 * POOL.job
SEATS, ACTIVE, SLEEPERS = 8 * POOL.seats, 8 * POOL.active, 8 * POOL.sleepers
HELPERS, NEEDED = 8 * POOL.helpers, 8 * POOL.needed
PATIENCE = 200  # times that a helper yields before it goes: some tens of microseconds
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
    _offer(function, job, threads, address)
    if atomic_read(address + SLEEPERS):
        call(pool[POOL.lock], pool[POOL.mutex], 0, 0, 0)
        call(pool[POOL.unlock], pool[POOL.mutex], 0, 0, 0)
        call(pool[POOL.broadcast], pool[POOL.condition], 0, 0, 0)
    return _finish(function, job, address)


def helper(address: int) -> int:
    pool, seen = words(address), 0
    while seen >= 0:  # always, but Numba needs a way out to find the type of the result
        seen = _serve(address, seen)
        call(pool[POOL.lock], pool[POOL.mutex], 0, 0, 0)
        atomic_add(address + SLEEPERS, 1)
        if atomic_read(address + ROUND) == seen:
            call(pool[POOL.wait], pool[POOL.condition], pool[POOL.mutex], FOREVER, 0)
        atomic_add(address + SLEEPERS, -1)
        call(pool[POOL.unlock], pool[POOL.mutex], 0, 0, 0)
    return 0


def share_with_borrowed(function: int, job: int, threads: int, loan_address: int) -> int:
    """As `share`. A borrowed thread may come at once, late or never."""
    loan = words(loan_address)
    address = loan[LOAN.pool]
    if atomic_swap(address + BUSY, 1):
        return call(function, job, 0, 0, 0)
    _offer(function, job, threads, address)
    for _ in range(threads - 1 - atomic_read(address + HELPERS)):
        atomic_add(address + HELPERS, 1)
        if call(loan[LOAN.schedule], words(address)[POOL.helper], address, loan[LOAN.lender], 0):
            atomic_add(address + HELPERS, -1)
            break
    return _finish(function, job, address)


def borrowed_helper(address: int) -> int:
    pool, own_rounding = words(address), on_stack(32)
    call(pool[POOL.save_rounding], own_rounding, 0, 0, 0)
    _serve(address, 0)
    call(pool[POOL.set_rounding], own_rounding, 0, 0, 0)
    return atomic_add(address + HELPERS, -1)


@register_jitable(error_model="numpy")
def _offer(function: int, job: int, threads: int, address: int) -> None:
    pool = words(address)
    pool[POOL.function], pool[POOL.seats] = function, threads - 1
    # XLA flushes subnormals and NumPy does not, so helpers take on their caller's settings.
    call(pool[POOL.save_rounding], pool[POOL.rounding], 0, 0, 0)
    atomic_swap(address + JOB, job)
    atomic_add(address + ROUND, 1)


@register_jitable(error_model="numpy")
def _finish(function: int, job: int, address: int) -> int:
    call(function, job, 0, 0, 0)
    atomic_swap(address + JOB, 0)
    while atomic_read(address + ACTIVE):
        call(words(address)[POOL.pause], 0, 0, 0, 0)
    return atomic_swap(address + BUSY, 0)


@register_jitable(error_model="numpy")
def _serve(address: int, seen: int) -> int:
    """Join each round after the one `seen`, for as long as they keep coming. Returns the last."""
    pool, waited = words(address), 0
    while waited < PATIENCE and atomic_read(address + NEEDED):
        current = atomic_read(address + ROUND)
        if current == seen:
            waited += 1
            call(pool[POOL.pause], 0, 0, 0, 0)
            continue
        seen, waited = current, 0
        atomic_add(address + ACTIVE, 1)  # before the job is read, so that it stays valid
        job = atomic_read(address + JOB)
        if job and atomic_add(address + SEATS, -1) > 0:
            call(pool[POOL.set_rounding], pool[POOL.rounding], 0, 0, 0)
            call(pool[POOL.function], job, 0, 0, 0)
        atomic_add(address + ACTIVE, -1)
    return seen
