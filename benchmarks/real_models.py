"""Training steps of real models: eager, with ogive's backend and with Inductor. It needs
`transformers`.

    python -m benchmarks.real_models first   # first steps from cold caches, and memory
    python -m benchmarks.real_models steps   # later steps, side by side
    python -m benchmarks.real_models curve   # the losses of 100 steps of training
    python -m benchmarks.real_models table

Each figure is added to a file of results as it comes, and is not measured again.
"""

import argparse
import contextlib
import copy
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.models import TASKS, Task

# "lean" is Inductor with its partitioner told to keep no more than ogive does.
RIVALS = ("eager", "ogive", "inductor", "lean")


class Results(dict[str, Any]):
    def __init__(self, folder: Path) -> None:
        self.path = folder / "results.json"
        super().__init__(json.loads(self.path.read_text()) if self.path.exists() else {})

    def add(self, key: str, value: Any) -> None:
        self.update(Results(self.path.parent), **{key: value})
        self.path.write_text(json.dumps(self, indent=1))
        print(key, value, flush=True)


def build(name: str) -> Task:
    torch.manual_seed(0)
    task = TASKS[name]()
    task.model.train()
    return task


def stepper(task: Task, rival: str, budget: float = 1.0) -> Callable[..., float]:
    """A step of SGD, which calls `between` after the forward pass and returns the loss."""
    backend = "ogive" if rival == "ogive" else "inductor"
    # Options make it another backend to Dynamo, so that the two do not share their code.
    options = {"comment_origin": False} if rival == "lean" else None
    model = task.model
    if rival != "eager":
        model = torch.compile(model, backend=backend, options=options)
    optimizer = torch.optim.SGD(task.model.parameters(), lr=1e-5)

    def step(between: Callable[[], None] = lambda: None) -> float:
        with memory_budget(budget if rival == "lean" else 1.0):
            loss = task.loss(model)
        between()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


@contextlib.contextmanager
def memory_budget(share: float) -> Iterator[None]:
    from torch._functorch import config

    with config.patch(activation_memory_budget=share):
        yield


def budget_for(name: str, results: Results) -> float:
    """The budget is a share of what Inductor keeps by default."""
    ours, theirs = (results[f"first {name} {rival}"]["kept"] for rival in ("ogive", "inductor"))
    return min(1.0, round(ours / theirs, 2))


def megabytes(step: Callable[..., float]) -> dict[str, float]:
    """What the allocator holds between the passes and at most, beyond what it held before."""

    def mark() -> None:
        with torch.profiler.record_function("between"):
            pass

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step(mark)
    held = peak = kept = 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak, kept = max(peak, held), held if event.name() == "between" else kept
    return {"kept": kept / 1e6, "peak": peak / 1e6}


def first_step(name: str, rival: str, results: Results) -> None:
    task = build(name)
    budget = budget_for(name, results) if rival == "lean" else 1.0
    start, used = time.perf_counter(), processor_seconds()
    step = stepper(task, rival, budget)
    step()
    seconds = {"seconds": time.perf_counter() - start, "processor": processor_seconds() - used}
    results.add(f"first {name} {rival}", seconds | megabytes(step))


def processor_seconds() -> float:
    """With those of the C++ compilers that have finished."""
    return sum(os.times()[:4])


def first_steps(name: str, rivals: list[str], results: Results) -> None:
    """Each in a new process, with empty caches. Inductor's stays, for the later steps."""
    folder = results.path.parent
    for rival in rivals:
        if f"first {name} {rival}" not in results:
            cache = folder / f"{name}-{'inductor' if rival == 'lean' else rival}"
            if rival != "lean":  # whose time is not reported
                shutil.rmtree(cache, ignore_errors=True)
            caches = dict.fromkeys(("OGIVE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), str(cache))
            command = ["one", "--folder", str(folder), "--models", name, "--rivals", rival]
            subprocess.run(
                [sys.executable, "-m", __spec__.name, *command], env=os.environ | caches, check=True
            )


def later_steps(name: str, rivals: list[str], results: Results, count: int) -> None:
    """Median seconds. The rivals take turns."""
    if set(rivals) <= set(results.get(f"steps {name}", ())):
        return
    task, steps = build(name), {}
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(results.path.parent / f"{name}-inductor")
    for rival in rivals:
        steps[rival] = stepper(task, rival, budget_for(name, results) if rival == "lean" else 1.0)
        steps[rival]()
    seconds: dict[str, list[float]] = {rival: [] for rival in rivals}
    for _ in range(count):
        for rival, step in steps.items():
            start = time.perf_counter()
            step()
            seconds[rival].append(time.perf_counter() - start)
    results.add(f"steps {name}", {rival: statistics.median(s) for rival, s in seconds.items()})


def curve(name: str, results: Results) -> None:
    """The losses of AdamW on four small batches in turn, from the same seed."""
    task, losses = build(name), {}
    for rival in ("eager", "ogive"):
        model = copy.deepcopy(task.model)
        run = model if rival == "eager" else torch.compile(model, backend="ogive")
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=True)
        torch.manual_seed(1)
        losses[rival] = []
        for i in range(100):
            loss = task.part(i % 4).loss(run)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses[rival].append(loss.item())
    gap = max(abs(a - b) for a, b in zip(*losses.values(), strict=True))
    eager = losses["eager"]
    results.add(f"curve {name}", {"first": eager[0], "last": eager[-1], "largest difference": gap})


def table(names: list[str], results: Results) -> None:
    def show(
        title: str, unit: str, read: Callable[[str, str], float], rivals: Any = RIVALS
    ) -> None:
        print(
            f"\n{title}\n\n| model | {' | '.join(rivals)} |\n" + "| --- " * (len(rivals) + 1) + "|"
        )
        ratios: dict[str, list[float]] = {rival: [] for rival in rivals[1:]}
        for name in names:
            cells = []
            for rival in rivals:
                try:
                    value, base = read(name, rival), read(name, rivals[0])
                except KeyError:
                    cells.append("")
                    continue
                ratios.get(rival, []).append(base / value)
                cells.append(
                    f"{value:.0f} {unit}" if rival == rivals[0] else f"{base / value:.2f}×"
                )
            print(f"| {name} | {' | '.join(cells)} |")
        means = (f"{statistics.geometric_mean(r):.2f}×" if r else "" for r in ratios.values())
        print(f"| geometric mean | | {' | '.join(means)} |")

    show("Less kept between the passes", "MB", lambda n, r: results[f"first {n} {r}"]["kept"])
    show("Less at the peak", "MB", lambda n, r: results[f"first {n} {r}"]["peak"])
    show("Faster steps", "ms", lambda n, r: 1e3 * results[f"steps {n}"][r])
    for clock in ("seconds", "processor"):
        show(
            f"Faster first step ({clock})",
            "s",
            lambda n, r, clock=clock: results[f"first {n} {r}"][clock],
            ("inductor", "ogive"),
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["first", "steps", "curve", "table", "one"])
    parser.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--rivals", nargs="+", choices=RIVALS, default=list(RIVALS))
    parser.add_argument("--steps", type=int, default=5, help="timed steps of each rival")
    parser.add_argument("--folder", type=Path, default=Path("build/real_models"))
    given = parser.parse_args()
    given.folder.mkdir(parents=True, exist_ok=True)
    if given.what == "table":
        table(given.models, Results(given.folder))
    for name in given.models:
        results = Results(given.folder.resolve())
        if given.what == "first":
            first_steps(name, given.rivals, results)
        elif given.what == "one":
            first_step(name, given.rivals[0], results)
        elif given.what == "steps":
            torch.compiler.reset()
            later_steps(name, given.rivals, results, given.steps)
        elif given.what == "curve":
            curve(name, results)


if __name__ == "__main__":
    main()
