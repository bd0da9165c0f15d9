"""Trains a plain 64-layer MLP on 8 × 8 digits, with normalized activations and with BatchNorm."""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import psutil
import torch
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn
from tqdm import tqdm

from ogive.torch import MLP, BiasSELUNorm, UnitLinear

PIXELS, WIDTH, DEPTH, CLASSES = 64, 64, 64, 10
STEPS = {64: 300, 2: 1200}  # for each batch size


def ogive_mlp() -> nn.Module:
    """The whole recipe in one line."""
    return MLP(PIXELS, CLASSES, WIDTH, DEPTH)


def ogive_selu() -> nn.Module:
    """The same recipe by hand. The weights start orthogonal, and the activation has the bias."""
    layers = []
    for inputs in [PIXELS] + [WIDTH] * (DEPTH - 1):
        layers += [UnitLinear(inputs, WIDTH, init_norm=32), BiasSELUNorm(WIDTH, depth=DEPTH)]
    return nn.Sequential(*layers, zero_head())


def batch_norm(activation: type[nn.Module]) -> nn.Module:
    layers = []
    for inputs in [PIXELS] + [WIDTH] * (DEPTH - 1):
        linear = nn.Linear(inputs, WIDTH, bias=False)
        nn.init.orthogonal_(linear.weight)
        layers += [linear, nn.BatchNorm1d(WIDTH), activation()]
    return nn.Sequential(*layers, zero_head())


def zero_head() -> nn.Module:
    head = nn.Linear(WIDTH, CLASSES)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


# Each with the best of three learning rates, for each batch size.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], dict[int, float]]] = {
    "ogive MLP": (ogive_mlp, {64: 1e-2, 2: 1e-3}),
    "ogive BiasSELUNorm": (ogive_selu, {64: 1e-2, 2: 3e-3}),
    "BatchNorm + SELU": (lambda: batch_norm(nn.SELU), {64: 3e-3, 2: 1e-3}),
    "BatchNorm + ReLU": (lambda: batch_norm(nn.ReLU), {64: 3e-4, 2: 3e-4}),
}


class History(NamedTuple):
    accuracies: dict[int, float]  # on the test images, in percent, by step
    milliseconds_per_step: float


def standardized_digits() -> list[Tensor]:
    """Training images, test images, training labels and test labels."""
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images, labels, stratify=labels, random_state=0)
    mean, std = x.mean(axis=0), (x - x.mean(axis=0)).std()
    inputs = [torch.tensor((part - mean) / std, dtype=torch.float32) for part in (x, x_test)]
    return [*inputs, torch.tensor(y), torch.tensor(y_test)]


def pauses(steps: int) -> list[int]:
    """The steps after which a network is tested: about twenty, and always the last."""
    interval = math.ceil(steps / 20)
    return [*range(interval, steps, interval), steps]


def train(name: str, batch: int, steps: int, digits: list[Tensor]) -> Iterator[History]:
    """At each pause, it gives its history so far."""
    x, x_test, y, y_test = digits
    torch.manual_seed(0)
    batches = torch.randint(len(y), (steps, batch))
    build, rates = NETWORKS[name]
    model = build()
    optimizer = torch.optim.Adam(model.parameters(), rates[batch], fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(  # warm-up, then cosine decay
        optimizer,
        lambda step: min(1, 10 * step / steps) * math.cos(math.pi / 2 * step / steps) ** 2,
    )
    accuracies, seconds, tested = {}, [], pauses(steps)
    for step, rows in enumerate(batches, 1):
        started = time.perf_counter()
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
        optimizer.step()
        seconds.append(time.perf_counter() - started)
        schedule.step()
        if step in tested:
            accuracies[step] = accuracy(model, x_test, y_test)
            yield History(accuracies, 1000 * statistics.median(seconds))


def train_all(batch: int, steps: int, digits: list[Tensor]) -> dict[str, History]:
    """The networks take turns, so that a change in the machine's speed hits all alike."""
    rounds = zip(*(train(name, batch, steps, digits) for name in NETWORKS), strict=True)
    *_, last = tqdm(rounds, f"Training at batch {batch:2}", len(pauses(steps)), ncols=80)
    return dict(zip(NETWORKS, last, strict=True))


def megabytes_kept(x: Tensor) -> dict[tuple[str, int], float]:
    """How much the process grows for each forward pass that waits for its backward pass."""
    process, waiting, kept = psutil.Process(), [], {}

    def growth_per_pass(model: nn.Module, batch: int) -> float:
        before = process.memory_info().rss
        for passes in range(1, 2000):
            waiting.append(model(x[:batch]))
            if (growth := (process.memory_info().rss - before) / 1e6) > 12:
                return growth / passes
        return math.nan

    for name, (build, _) in NETWORKS.items():
        model = build()
        for batch in STEPS:
            for _ in range(2):  # the first round uses up memory that was free
                kept[name, batch] = growth_per_pass(model, batch)
    return kept


@torch.no_grad()
def accuracy(model: nn.Module, x: Tensor, y: Tensor) -> float:
    correct = model.eval()(x).argmax(1) == y
    model.train()
    return 100 * correct.float().mean().item()


def plot(histories: dict[int, dict[str, History]], path: str) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    figure.suptitle(f"A plain MLP of {DEPTH} layers on scikit-learn's digits")
    axes = figure.subplots(1, len(histories), sharey=True)
    for ax, (batch, by_name) in zip(axes, histories.items(), strict=True):
        for name, (accuracies, _) in by_name.items():
            style = "-" if name.startswith("ogive") else "--"
            ax.plot(list(accuracies), list(accuracies.values()), style, label=name)
        ax.set(title=f"batch size {batch}", xlabel="step", ylim=(0, 100))
        ax.grid(alpha=0.3)
    axes[0].set_ylabel("test accuracy (%)")
    axes[0].legend(loc="center right")
    figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="train every network for this many steps")
    parser.add_argument("--plot", default="demo.png", help="where to save the plot")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")

    torch.set_num_threads(1)  # layers this small have too little work to share
    digits = standardized_digits()
    kept = megabytes_kept(digits[0])
    histories = {
        batch: train_all(batch, options.steps or steps, digits) for batch, steps in STEPS.items()
    }
    print(f"\n{'network':20}{'batch':>6}{'test accuracy':>15}{'time per step':>15}{'memory':>11}")
    for batch, by_name in histories.items():
        for name, (accuracies, milliseconds) in by_name.items():
            final, memory = accuracies[max(accuracies)], kept[name, batch]
            print(f"{name:20}{batch:6}{final:14.1f}%{milliseconds:12.1f} ms{memory:8.2f} MB")
    plot(histories, options.plot)
    print(f"\nSaved the plot to {options.plot}")


if __name__ == "__main__":
    main()
