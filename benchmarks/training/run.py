"""One training run, and the store that lets an interrupted benchmark resume."""

import dataclasses
import functools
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

from benchmarks.training import data, zoo
from benchmarks.training.models import ARCHITECTURES

WARM_UP_SHARE = 0.1
CALIBRATION_BATCH = 64
EPSILON, DELTA = 3.0, 1e-5
OPTIMIZERS = {
    "Adam": functools.partial(torch.optim.Adam, fused=True),
    "AdamW": functools.partial(torch.optim.AdamW, fused=True),
    "SGD": functools.partial(torch.optim.SGD, momentum=0.9, fused=True),
    "private Adam": torch.optim.Adam,
}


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
    data: str = "Fashion-MNIST"
    optimizer: str = "Adam"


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
            result = train(run, data.named(run.data, self.data_folder))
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
    """With a linear warm-up and a cosine decay. A run that diverges stops there."""
    started = time.process_time()
    torch.manual_seed(run.seed)
    model, batches = _model(run, splits.train), _batches(splits.train, run)
    optimizer = OPTIMIZERS[run.optimizer](model.parameters(), run.rate)
    if run.optimizer == "private Adam":
        model, optimizer, batches = _private(model, optimizer, splits.train, run)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: _pace(step / run.steps))
    for images, labels in batches:
        if not train_step(model, optimizer, images, labels).isfinite():
            break
        schedule.step()
    validation_accuracy, _ = _evaluate(model, splits.validation)
    test_scores = _evaluate(model, splits.test)
    return Result(validation_accuracy, *test_scores, time.process_time() - started)


def _model(run: Run, split: data.Split) -> nn.Module:
    if run.architecture != "zoo":
        return ARCHITECTURES[run.architecture](run.method, **run.options)
    batch = split.images[torch.randint(len(split.images), (CALIBRATION_BATCH,))]
    if run.optimizer == "private Adam":  # blurred noise, since statistics of the data would leak
        batch = functional.interpolate(torch.randn(len(batch), 1, 7, 7), 28, mode="bicubic")
    return zoo.build(run.method, batch, **run.options)


def _private(
    model: nn.Module, optimizer: torch.optim.Optimizer, split: data.Split, run: Run
) -> tuple[nn.Module, torch.optim.Optimizer, Iterator[data.Split]]:
    """Clipped gradients of each sample, Poisson sampling, and the noise that spends `EPSILON`."""
    from opacus import GradSampleModule
    from opacus.accountants.utils import get_noise_multiplier
    from opacus.optimizers import DPOptimizer

    share = run.batch / len(split.labels)
    noise = get_noise_multiplier(
        target_epsilon=EPSILON, target_delta=DELTA, sample_rate=share, steps=run.steps
    )
    generator = torch.Generator().manual_seed(run.seed)
    draws = (torch.rand(len(split.labels), generator=generator) < share for _ in range(run.steps))
    return (
        GradSampleModule(model),
        DPOptimizer(
            optimizer, noise_multiplier=noise, max_grad_norm=1.0, expected_batch_size=run.batch
        ),
        (data.Split(split.images[rows], split.labels[rows]) for rows in draws),
    )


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
