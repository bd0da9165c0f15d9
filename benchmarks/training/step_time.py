"""Times a whole training step of our networks and of BatchNorm's, interleaved in one run."""

import argparse
import statistics
import time
from typing import Any

import torch

from benchmarks.training.models import ARCHITECTURES, CLASSES
from benchmarks.training.run import train_step

SETTINGS: list[tuple[str, str, dict[str, int], int]] = [
    ("ResNet", "resnet", {}, 256),
    ("ResNet", "resnet", {}, 64),
    ("ResNet", "resnet", {}, 2),
    ("MLP, 16 × 512", "mlp", {"depth": 16, "width": 512}, 1024),
    ("MLP, 100 × 128", "mlp", {"depth": 100, "width": 128}, 128),
    ("MLP, 64 × 64", "mlp", {"depth": 64, "width": 64}, 2),
]
RIVAL_ACTIVATION = {"resnet": "relu", "mlp": "selu"}  # those of BatchNorm's best starts
OUR_ACTIVATIONS = ("relu", "silu")  # moments in closed form, and by quadrature
STEPS_PER_TURN = 5


def step_times(architecture: str, sizes: dict[str, int], batch: int, turns: int) -> list[float]:
    """BatchNorm's and then our median milliseconds for forward, backward and Adam."""
    torch.manual_seed(0)
    images, labels = torch.randn(batch, 1, 28, 28), torch.randint(CLASSES, (batch,))
    build: Any = ARCHITECTURES[architecture]
    models = [build("BatchNorm", f=RIVAL_ACTIVATION[architecture], **sizes)]
    models += [build("ogive", f=f, **sizes) for f in OUR_ACTIVATIONS]
    optimizers = [torch.optim.Adam(model.parameters(), 1e-5, fused=True) for model in models]
    seconds: list[list[float]] = [[] for _ in models]
    for _ in range(1 + turns):
        for model, optimizer, times in zip(models, optimizers, seconds, strict=True):
            started = time.perf_counter()
            for _ in range(STEPS_PER_TURN):
                train_step(model, optimizer, images, labels)
            times.append((time.perf_counter() - started) / STEPS_PER_TURN)
    return [1000 * statistics.median(times[1:]) for times in seconds]  # the first turn compiles


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=11)
    turns = parser.parse_args().turns
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    columns = " | ".join(f"ogive {f}, ms (speed-up)" for f in OUR_ACTIVATIONS)
    print(f"| network | batch | BatchNorm, ms | {columns} |")
    print("| --- |" + " --: |" * (2 + len(OUR_ACTIVATIONS)))
    for title, architecture, sizes, batch in SETTINGS:
        theirs, *ours = step_times(architecture, sizes, batch, turns)
        cells = " | ".join(f"{ms:.2f} ({theirs / ms:.2f}×)" for ms in ours)
        print(f"| {title} | {batch} | {theirs:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
