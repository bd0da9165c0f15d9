"""One training run, and the store that lets an interrupted benchmark resume."""

import dataclasses
import hashlib
import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from benchmarks.training import data
from benchmarks.training.models import ARCHITECTURES

WARM_UP_SHARE = 0.1


@dataclasses.dataclass(frozen=True)
class Run:
    """Everything that decides a run's result."""

    architecture: str
    method: str
    options: dict[str, Any]
    batch: int
    steps: int
    rate: float
    seed: int


class Result(NamedTuple):
    validation_accuracy: float
    test_accuracy: float
    test_loss: float
    cpu_seconds: float


@dataclasses.dataclass(frozen=True)
class Store:
    """Gives each run's result, and trains only if it has none on disk."""

    data_folder: Path
    results_folder: Path

    @classmethod
    def for_data(cls, data_folder: Path, results_root: Path) -> "Store":
        """Checks the data, and keeps its results apart from those on any other."""
        fingerprint = hashlib.sha256()
        for images, labels in data.read(data_folder):
            fingerprint.update(images.numpy().tobytes() + labels.numpy().tobytes())
        return cls(data_folder, results_root / fingerprint.hexdigest()[:8])

    def result(self, run: Run) -> Result:
        settings = dataclasses.asdict(run)
        key = hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
        path = self.results_folder / f"{key}.json"
        if not path.exists():
            result = train(run, data.load(self.data_folder))
            print(*settings.values(), f"-> {result.validation_accuracy:.1f}%", flush=True)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            draft.write_text(json.dumps({"run": settings, "result": result._asdict()}))
            draft.replace(path)
        return Result(**json.loads(path.read_text())["result"])


def use_one_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # or vanishing gradients would slow the deep rivals' runs


def train(run: Run, splits: data.Data) -> Result:
    """Adam with a linear warm-up and a cosine decay. A run that diverges stops there."""
    started = time.process_time()
    torch.manual_seed(run.seed)
    model = ARCHITECTURES[run.architecture](run.method, **run.options)
    optimizer = torch.optim.Adam(model.parameters(), run.rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _pace(step / run.steps))
    for images, labels in _batches(splits.train, run):
        if not train_step(model, optimizer, images, labels).isfinite():
            break
        schedule.step()
    validation_accuracy, _ = _evaluate(model, splits.validation)
    test_scores = _evaluate(model, splits.test)
    return Result(validation_accuracy, *test_scores, time.process_time() - started)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, images: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    optimizer.zero_grad()
    loss = functional.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    return loss


def _pace(progress: float) -> float:
    return min(1.0, progress / WARM_UP_SHARE) * (1 + math.cos(math.pi * progress)) / 2


def _batches(split: data.Split, run: Run) -> Iterator[data.Split]:
    """Shuffled epochs, in an order that is the same for every method."""
    generator = torch.Generator().manual_seed(run.seed)
    size, needed = len(split.labels), run.steps * run.batch
    epochs = [torch.randperm(size, generator=generator) for _ in range(math.ceil(needed / size))]
    for rows in torch.cat(epochs)[:needed].split(run.batch):
        yield data.Split(split.images[rows], split.labels[rows])


@torch.no_grad()
def _evaluate(model: nn.Module, split: data.Split) -> tuple[float, float]:
    """Accuracy in percent, and cross-entropy."""
    model.eval()
    logits = torch.cat([model(images) for images in split.images.split(250)])
    accuracy = 100 * (logits.argmax(1) == split.labels).double().mean().item()
    return accuracy, functional.cross_entropy(logits, split.labels).item()
