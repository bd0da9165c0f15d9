"""Times ogive beside the fastest of its peers, and prints Markdown tables.

Rivals take turns in one run, after a check that they agree, and medians count. "Copy" is the time
to copy as many bytes as the call must read and write. BatchNorm is in training mode. On a GPU,
"queued" rows leave out the host's time to launch the kernels.
"""

import argparse
import itertools
import json
import os
import platform
import sys
import time
from importlib import metadata
from pathlib import Path

import torch

import ogive as og
from benchmarks.speed import cases, report, timing
from benchmarks.speed.measure import DisagreementError, measure, warm
from benchmarks.speed.studies import STUDIES

CONTESTS = ["elementwise", "normalized", "layers", "gated", "rows", "blocks", "small", "layouts"]


def parse(arguments):
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    add = parser.add_argument
    add("--full", action="store_true", help="every case, not a selection; implied by --function")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--suite", nargs="+", choices=[*CONTESTS, *STUDIES])
    add("--function", nargs="+", choices=[*og.names(), *cases.BLOCKS], metavar="NAME")
    add("--interface", nargs="+", choices=["numpy", "torch", "compile", "jax"])
    add("--size", nargs="+", choices=list(cases.SIZES))
    add("--layout", nargs="+", choices=["rows", *cases.IMAGES, "strided"])
    add("--dtype", nargs="+", choices=["float32", "float64", "bfloat16"])
    add("--pass", nargs="+", choices=["forward", "backward"], dest="passes")
    add("--no-compiled-peers", action="store_false", dest="compiled_peers")
    add("--seconds", type=float, default=0.4, help="the least time to spend on a case")
    add(
        "--warm", type=int, metavar="PROCESSES", help="first fill the compilers' caches in parallel"
    )
    add("--json", type=Path, help="write every row here, as the run goes")
    options = parser.parse_args(arguments)
    options.full |= options.function is not None
    if options.suite is None:
        narrowed = options.function or options.size or options.device == "cuda"
        options.suite = CONTESTS if narrowed else [*CONTESTS, *STUDIES]
    return options


def machine(device):
    processor = f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("numpy", "torch", "jax"))
    hardware = torch.cuda.get_device_name() if device == "cuda" else processor
    return f"{hardware}, {torch.get_num_threads()} threads; {versions}"


def main(arguments=None):
    options, started = parse(arguments), time.perf_counter()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU
    if options.device == "cpu":
        torch.set_num_threads(timing.threads())
    chosen = list(cases.select(options))
    studies = [name for name in options.suite if name in STUDIES]
    if not chosen and not studies:
        sys.exit("No case passes these filters. Drop one, or add --full.")
    if options.warm:
        with timing.fresh_processes(options.warm, TORCHINDUCTOR_COMPILE_THREADS="1") as pool:
            for case in chosen:  # a failure comes up again below, where it is reported
                if case.library == "torch":
                    pool.submit(warm, case)
    results = {"machine": machine(options.device), "rows": [], "disagreements": []}

    def save():
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))

    print(results["machine"])
    for suite, members in itertools.groupby(chosen, lambda case: case.suite):
        heading = f"\n## {suite}\n\n"
        for case in members:
            try:
                rows = measure(case, options.seconds)
            except DisagreementError as error:
                results["disagreements"].append(str(error))
                continue
            results["rows"] += rows
            for record in map(report.details, rows):
                if heading:
                    print(heading + report.header(list(record)))
                heading = ""
                print(report.line(record.values()), flush=True)
            save()
    for name in studies:
        results[name] = list(STUDIES[name](options))
        if results[name]:
            print(f"\n## {name}\n\n{report.table(results[name])}", flush=True)
    save()
    if results["rows"]:
        print(f"\n## Geometric means\n\n{report.table(list(report.summary(results['rows'])))}")
    print(f"\nThe run took {time.perf_counter() - started:.0f} s.")
    if results["disagreements"]:
        sys.exit("Not timed:\n" + "\n".join(results["disagreements"]))


if __name__ == "__main__":
    main()
