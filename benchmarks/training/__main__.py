"""Trains networks with and without batch statistics on Fashion-MNIST, and prints the tables.

Each finished run is stored, so an interrupted benchmark carries on where it stopped.
"""

import argparse
import multiprocessing
import os
import statistics
from collections.abc import Iterable
from concurrent.futures import Executor, ProcessPoolExecutor
from pathlib import Path

import platformdirs

from benchmarks.training import data
from benchmarks.training.cases import CASES, TABLES
from benchmarks.training.converted import CONVERTED, cost_of_a_high_rate
from benchmarks.training.run import Store, use_one_thread
from benchmarks.training.search import Case, Outcome, search
from benchmarks.training.sweeps import SWEEPS

GROUPS = {"tables": TABLES, **CONVERTED}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    names = [*CASES, *SWEEPS, "tables"]  # the others need more packages
    results = platformdirs.user_cache_path("ogive-training")
    parser.add_argument("--only", nargs="+", choices=[*names, *CONVERTED], default=names)
    parser.add_argument("--data", type=Path, default=data.DEBIAN_FOLDER, help="the data's folder")
    parser.add_argument(
        "--results",
        type=Path,
        default=results,
        help=f"where runs are stored (default: {results}); empty it after changing the code",
    )
    parser.add_argument("--workers", type=int, default=min(os.cpu_count() or 1, 8))
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        store = Store.for_data(options.data.expanduser(), options.results.expanduser())
    except (FileNotFoundError, ValueError) as error:
        parser.error(str(error))

    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(options.workers, spawn, use_one_thread) as pool:
        cases = [CASES[name] for name in options.only if name in CASES]
        tables = [_comparison(pool, store, cases)] if cases else []
        tables += [_sweep(pool, store, name) for name in options.only if name in SWEEPS]
        tables += [_side_by_side(pool, store, GROUPS[n]) for n in options.only if n in GROUPS]
        if "convert-32" in options.only:
            tables.append(_high_rates(pool, store, CONVERTED["convert-32"]))
    print("", *tables, sep="\n\n")


def _comparison(pool: Executor, store: Store, cases: list[Case]) -> str:
    pending = [
        (case.title, method, pool.submit(search, store, case, method))
        for case in cases
        for method in case.starts
    ]
    header = ["network", "method", "best start", "rate", "test accuracy, %", "test loss"]
    rows = [[title, method, *_cells(future.result())] for title, method, future in pending]
    return _table(header, rows)


def _side_by_side(pool: Executor, store: Store, cases: list[Case]) -> str:
    """Test accuracy, with a column for each method."""
    pending = [[pool.submit(search, store, case, m) for m in case.starts] for case in cases]
    rows = [
        [case.title, *(_accuracy(future.result()) for future in futures)]
        for case, futures in zip(cases, pending, strict=True)
    ]
    return _table(["test accuracy, %", *cases[0].starts], rows)


def _high_rates(pool: Executor, store: Store, cases: list[Case]) -> str:
    methods = "BatchNorm", "ogive"
    pending = [[pool.submit(cost_of_a_high_rate, store, c, m) for m in methods] for c in cases]
    rows = [
        [case.title, *(f"{future.result():.1f}" for future in futures)]
        for case, futures in zip(cases, pending, strict=True)
    ]
    return _table(["points lost at three times the best rate", *methods], rows)


def _cells(outcome: Outcome) -> list[str]:
    options, rate = outcome.start
    start = ", ".join(name if value is True else value for name, value in options.items())
    losses = [result.test_loss for result in outcome.results]
    return [start or "default", f"{rate:g}", _accuracy(outcome), _spread(losses, 3)]


def _accuracy(outcome: Outcome) -> str:
    return _spread([result.test_accuracy for result in outcome.results], 1)


def _spread(values: list[float], digits: int) -> str:
    if not all(value < 100.5 for value in values):  # NaN too
        return "diverged"
    return f"{statistics.mean(values):.{digits}f} ± {statistics.stdev(values):.{digits}f}"


def _sweep(pool: Executor, store: Store, name: str) -> str:
    sweep = SWEEPS[name]
    pending = {label: pool.submit(sweep.accuracies, store, label) for label in sweep.variants}
    rows = [[label, *(f"{a:.1f}" for a in future.result())] for label, future in pending.items()]
    return _table([sweep.case.title, *(f"{rate:g}" for rate in sweep.rates)], rows)


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    main()
