"""Medians of calls that take turns, so that a change in the machine's speed hits all alike."""

import gc
import multiprocessing
import os
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch

TURN = 0.003  # seconds; a quick call is repeated to fill a turn
MIN_TURNS = 5


def threads():
    """The number of threads that every library is given."""
    from ogive.targets.cpu.processors import thread_limit

    return thread_limit()


def settle_allocator():
    """glibc recycles blocks up to the largest yet freed, 32 MiB at most. Start there, as any long
    run does, so that a case's time does not hang on the cases before it."""
    np.empty(31 << 20, np.uint8)


def settle_pages(nbytes):
    """A virtual machine may have handed its free memory to the host, and the first second of large
    allocations then runs ten times slower. Go through that memory before anyone is timed."""
    if nbytes >= 32 << 20:
        for _ in range(16):
            np.ones(3 * nbytes, np.uint8)


def settle_threads():
    """Some schedulers pack a quiet process onto one core, where OpenMP's threads, which spin, wait
    milliseconds for each other. Keep them busy until they have been spread out."""
    x, deadline, quick = torch.ones(1 << 17), time.perf_counter() + 5, 0
    while quick < 50 and time.perf_counter() < deadline:
        quick = quick + 1 if wall_clock(x.neg_, 1) < 0.001 else 0


def wall_clock(call, repeats):
    started = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - started) / repeats


def event_clock(call, repeats, *, queued=False):
    """With `queued`, the calls wait behind a busy device, which hides the time to launch them."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    if queued:
        repeats = min(repeats, 8)
        torch.cuda._sleep(repeats * 2_000_000)  # cycles: about a millisecond for each call
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def _repeats(call, clock):
    """How many calls fill a turn. A cold or disturbed call must not decide it: with fewer repeats
    than its rivals, a call would bear more of each turn's cold start."""
    times = [clock(call, 1)]
    while len(times) < TURN / min(times):
        times.append(clock(call, 1))
    return len(times)


def interleave(calls, clock, seconds):
    """The median seconds of each call, from `MIN_TURNS` turns or as many as fit in `seconds`."""
    repeats = {name: _repeats(call, clock) for name, call in calls.items()}
    times = {name: [] for name in calls}
    order, deadline, turns = list(calls), time.perf_counter() + seconds, 0
    shuffle = np.random.default_rng(0).shuffle
    gc.disable()
    try:
        while turns < MIN_TURNS or time.perf_counter() < deadline:
            shuffle(order)  # nobody always inherits the same rival's caches
            for name in order:
                times[name].append(clock(calls[name], repeats[name]))
            turns += 1
    finally:
        gc.enable()
    return {name: statistics.median(each) for name, each in times.items()}


@contextmanager
def fresh_processes(count=1, **environment):
    """A pool of new interpreters that start with these environment variables."""
    context = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(count, context) as pool:
        yield pool
