"""One case: build the rivals, check that they agree, and time them."""

import importlib
from dataclasses import asdict
from math import prod

import numpy as np

from benchmarks.speed import timing

# How far an entry may be off, and the share that may be off further. Rounded inputs land on kinks.
TOLERANCES = {"float64": (1e-4, 0.001), "float32": (1e-3, 0.002), "bfloat16": (0.06, 0.03)}


class DisagreementError(Exception):
    pass


def build(case):
    return importlib.import_module(f"benchmarks.speed.{case.library}_rivals").contest(case)


def agree(got, expected, dtype):
    tolerance, share = TOLERANCES[dtype]
    if got.shape != expected.shape:
        return False
    allowed = tolerance * (np.abs(expected) + np.nanmedian(np.abs(expected)) + 1e-3)
    return np.mean(~(np.abs(got - expected) <= allowed)) <= share


def check(case, contest):
    """Compare values and the inputs' gradients. Returns the size of a result, in elements."""
    count = case.arrays[1] + case.backward * case.arrays[0]
    results = {}
    for name, call in (contest.ours | contest.peers).items():
        arrays = call()[:count]
        results[name], size = [contest.to_numpy(a) for a in arrays], prod(arrays[0].shape)
    first = next(iter(contest.ours))
    for name, got in results.items():
        expected = results[first]
        if case.kind == "normalized" and name in contest.peers:
            # BatchNorm passes a standardized input on, so only our shift and scale differ.
            got, expected = ([(y - y.mean()) / y.std()] for y in (got[0], expected[0]))
        if not all(agree(a, b, case.dtype) for a, b in zip(got, expected, strict=True)):
            raise DisagreementError(f"{name} does not agree with ogive ({first}) in {case}")
    return size


def measure(case, seconds):
    """A row for each of the case's interfaces and clocks."""
    timing.settle_allocator()
    contest = build(case)
    outputs = case.arrays[1] * check(case, contest)
    contest.copy()
    one = prod(case.shape)
    inputs = case.arrays[0] * one
    # Backward reads the inputs and the cotangent, and writes the gradients. A copy moves 2 arrays.
    moved = inputs + outputs + case.backward * (2 * inputs + outputs)
    calls = contest.ours | contest.peers
    memory = {name: contest.peak_memory(f) for name, f in calls.items() if contest.peak_memory}
    rows = []
    for clock_name, clock in contest.clocks.items():
        if case.device == "cpu":
            timing.settle_pages(4 * one)
            timing.settle_threads()
        times = timing.interleave(calls | {"copy": contest.copy}, clock, seconds)
        peers = {name: times[name] for name in contest.peers}
        best = min(peers, key=peers.get)
        rows += [
            asdict(case)
            | {"interface": interface, "clock": clock_name, "seconds": times[interface]}
            | {"peers": peers, "fastest_peer": best, "speedup": peers[best] / times[interface]}
            | {"floor": times["copy"] * moved / (2 * one), "peak_bytes": memory}
            for interface in contest.ours
        ]
    return rows


def warm(case):
    """Fill the compilers' caches on disk."""
    check(case, build(case))
