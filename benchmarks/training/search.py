"""The search that every method goes through."""

import dataclasses
from typing import Any, NamedTuple

from benchmarks.training.run import Result, Run, Store

RATES = (1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1, 3e-1, 1.0)
SEEDS = (0, 1, 2)
NOT_LEARNING = 15.0  # percent; differences below it are noise, and must not stop a climb

Options = dict[str, Any]


class Start(NamedTuple):
    options: Options
    rate: float  # where the climb begins


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    architecture: str
    sizes: Options
    batch: int
    steps: int
    starts: dict[str, list[Start]]  # for each method, those that it may choose from
    data: str = "Fashion-MNIST"
    optimizer: str = "Adam"

    def run(self, method: str, start: Start, seed: int = 0) -> Run:
        options, how = self.sizes | start.options, (self.data, self.optimizer)
        return Run(
            self.architecture, method, options, self.batch, self.steps, start.rate, seed, *how
        )


class Outcome(NamedTuple):
    start: Start
    results: list[Result]  # one for each seed


def search(store: Store, case: Case, method: str) -> Outcome:
    """Climbs from each start to a rate that beats both its neighbours, and reruns the best.

    The choices see only the first seed's validation accuracy.
    """

    def score(start: Start) -> float:
        return max(store.result(case.run(method, start)).validation_accuracy, NOT_LEARNING)

    def climb(start: Start) -> Start:
        index = RATES.index(start.rate)
        around = [start._replace(rate=rate) for rate in RATES[max(index - 1, 0) : index + 2]]
        best = max(around, key=score)  # a tie goes to the lower rate
        return start if best == start else climb(best)

    best = max(map(climb, case.starts[method]), key=score)
    return Outcome(best, [store.result(case.run(method, best, seed)) for seed in SEEDS])
