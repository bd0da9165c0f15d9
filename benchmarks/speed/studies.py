"""The suites that are more than a contest. Each yields the records of one table."""

import itertools
import math
import re
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

import ogive as og
from benchmarks.speed import cases, report, timing
from benchmarks.speed.measure import build, measure

# glibc then keeps every freed block, so that after the first call nobody takes page faults.
NO_PAGE_FAULTS = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 40),
    "MALLOC_ARENA_MAX": "1",
}


def _libraries(options):
    possible = ["torch"] if options.device == "cuda" else ["numpy", "torch", "jax"]
    return [name for name in possible if options.interface is None or name in options.interface]


def _with_cache(folder, function, *arguments):
    with timing.fresh_processes(OGIVE_CACHE_DIR=folder, TRITON_CACHE_DIR=folder) as pool:
        return pool.submit(function, *arguments).result()


def _converter(library, device):
    """A function from NumPy to the library's arrays, with the library itself up and running."""
    if library == "torch":
        import torch

        convert = partial(torch.tensor, device=device)
    elif library == "jax":
        import jax.numpy as jnp

        convert = jnp.array
    else:
        convert = np.array
    float((convert(np.ones(2, np.float32)) * 2)[0])
    return convert


def _seconds(f, x, **params):
    started = time.perf_counter()
    f(x, **params).sum().item()  # waits for the device
    return time.perf_counter() - started


def _first_calls(library, device):
    x = _converter(library, device)(cases.noise((2048, 256), 0))
    x.sum().item()
    normalized = og.normalized("mish")
    return [_seconds(og.gelu, x), _seconds(og.mish, x), _seconds(normalized, x, bias=x[0])]


def first_call(options):
    """The first kernel of a process also pays for what all kernels share."""
    for library in _libraries(options):
        with tempfile.TemporaryDirectory() as folder:
            for cache, target in (("empty", 2), ("filled", 0.3)):
                times = _with_cache(folder, _first_calls, library, options.device)
                names = ("first kernel (gelu), s", "next (mish), s", "next (normalized mish), s")
                yield (
                    {"interface": library, "cache on disk": cache}
                    | {name: round(each, 3) for name, each in zip(names, times, strict=True)}
                    | {"target, s": report.verdict(max(times) < target, target)}
                )


def _peak_resident_bytes(call):
    """How far the call raises the process's memory. It needs Linux."""

    def peak():
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    Path("/proc/self/clear_refs").write_text("5")  # forgets the earlier peak
    before = peak()
    call()
    return peak() - before


def _growth(case, seconds):
    contest = build(case)
    call, clock = contest.ours[case.library], next(iter(contest.clocks.values()))
    clock(call, 12)
    elapsed = timing.interleave({"ours": call}, clock, seconds)["ours"]
    if contest.peak_memory:
        return elapsed, contest.peak_memory(call)
    return elapsed, _peak_resident_bytes(call)


def scaling(options):
    """Normalized gelu in torch, forward and backward, up to ten times the largest size."""
    size = "67M" if options.device == "cuda" else "13M"
    settings = {"device": options.device, "libraries": ["torch"], "compiled": False}
    (case,) = cases.grid("scaling", "normalized", ["gelu"], [size], passes=[True], **settings)
    for factor in (1, 3, 10) if options.full else (1, 10):
        shape = (factor * case.shape[0], case.shape[1])
        with timing.fresh_processes() as pool:
            elapsed, peak = pool.submit(_growth, replace(case, shape=shape), 0.2).result()
        count = math.prod(shape)
        yield {
            "elements": count,
            "ns an element": round(1e9 * elapsed / count, 4),
            "peak MiB": round(peak / 2**20),
            "peak bytes an element": round(peak / count, 1),
        }


def _stream(library, device, folder):
    convert, rng = _converter(library, device), np.random.default_rng(0)

    def calls(count):
        for shape in rng.integers(17, 300, (count, 2)):
            x = convert(rng.standard_normal(shape, np.float32))
            yield _seconds(og.swish, x, beta=float(rng.uniform(0.5, 2)))

    _, files = list(calls(3)), len(list(Path(folder).rglob("*")))
    times = list(calls(20 if library == "jax" else 200))
    return len(times), len(list(Path(folder).rglob("*"))) - files, np.median(times), max(times)


def new_shapes(options):
    """Calls that each bring a new shape and parameter value. XLA compiles for every shape."""
    for library in _libraries(options):
        with tempfile.TemporaryDirectory() as folder:
            count, files, median, most = _with_cache(
                folder, _stream, library, options.device, folder
            )
        yield {"interface": library, "calls": count, "new kernels": files} | {
            "median, ms": round(1e3 * median, 2),
            "slowest, ms": round(1e3 * most, 2),
        }


def allocator(options):
    """The gain on large arrays, and what is left of it once no rival takes page faults."""
    few = None if options.full else 1
    large = itertools.chain(
        cases.grid("allocator", "function", ["gelu", "relu", "silu"][:few], ["13M"], device="cpu"),
        cases.grid("allocator", "normalized", ["selu"], ["13M"], device="cpu", passes=[True]),
    )
    chosen = [
        replace(case, interfaces=(case.library,), compiled_peers=options.compiled_peers)
        for case in large
        if case.library in _libraries(options) and (case.backward or case.library == "numpy")
    ]
    usual = [measure(case, options.seconds)[0] for case in chosen]
    with timing.fresh_processes(**NO_PAGE_FAULTS) as pool:
        kept = [pool.submit(measure, case, options.seconds).result()[0] for case in chosen]
    for before, after in zip(usual, kept, strict=True):
        yield dict(itertools.islice(report.details(before).items(), 4)) | {
            "speed-up": round(before["speedup"], 2),
            "without page faults": round(after["speedup"], 2),
        }


STUDIES = {
    "first-call": first_call,
    "scaling": scaling,
    "new-shapes": new_shapes,
    "allocator": allocator,
}
