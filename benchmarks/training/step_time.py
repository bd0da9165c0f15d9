"""Times a whole training step of our networks and of BatchNorm's, interleaved in one run.

The prediction is BatchNorm's step, less the time that its own layers take alone, plus that of ours.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.speed import timing
from benchmarks.training.models import ARCHITECTURES, CLASSES
from benchmarks.training.run import train_step
from ogive.torch import Normalized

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


def layers_alone(model: nn.Module, images: torch.Tensor) -> Callable[[], Any]:
    """Both passes of what the networks do not share: normalizations, activations, unit weights."""
    parts = [module.unit_weight for module in model.modules() if hasattr(module, "unit_weight")]
    inputs, hooks = [], []
    for sequence in (module for module in model.modules() if isinstance(module, nn.Sequential)):
        for i, layer in enumerate(sequence):
            if isinstance(layer, Normalized | nn.BatchNorm1d | nn.BatchNorm2d):
                whole = layer if isinstance(layer, Normalized) else sequence[i : i + 2]

                def record(_: nn.Module, arguments: Any, whole: nn.Module = whole) -> None:
                    inputs.append(arguments[0].detach().requires_grad_())
                    parts.append(partial(whole, inputs[-1]))

                hooks.append(layer.register_forward_pre_hook(record))
    model(images)
    for hook in hooks:
        hook.remove()
    cotangents = [torch.randn_like(part()) for part in parts]
    wrt = [*inputs, *model.parameters()]
    return lambda: torch.autograd.grad(
        [part() for part in parts], wrt, cotangents, allow_unused=True
    )


def step_times(
    architecture: str, sizes: dict[str, int], batch: int, seconds: float
) -> list[tuple[float, float]]:
    """BatchNorm's and then our median milliseconds: for a step with Adam, and for the layers."""
    torch.manual_seed(0)
    images, labels = torch.randn(batch, 1, 28, 28), torch.randint(CLASSES, (batch,))
    build: Any = ARCHITECTURES[architecture]
    models = [build("BatchNorm", f=RIVAL_ACTIVATION[architecture], **sizes)]
    models += [build("ogive", f=f, **sizes) for f in OUR_ACTIVATIONS]
    calls: dict[tuple[int, str], Callable[[], Any]] = {}
    for i, model in enumerate(models):
        optimizer = torch.optim.Adam(model.parameters(), 1e-5, fused=True)
        calls[i, "step"] = partial(train_step, model, optimizer, images, labels)
        calls[i, "layers"] = layers_alone(model, images)
    for call in calls.values():  # the first one compiles
        call()
    timing.settle_threads()
    times = timing.interleave(calls, timing.wall_clock, seconds)
    return [(1000 * times[i, "step"], 1000 * times[i, "layers"]) for i in range(len(models))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="the least time for a network")
    seconds = parser.parse_args().seconds
    timing.settle_allocator()
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    columns = " | ".join(f"ogive {f}, ms | speed-up | predicted" for f in OUR_ACTIVATIONS)
    print(f"| network | batch | BatchNorm, ms | {columns} |")
    print("| --- |" + " --: |" * (2 + 3 * len(OUR_ACTIVATIONS)))
    for title, architecture, sizes, batch in SETTINGS:
        (theirs, their_layers), *ours = step_times(architecture, sizes, batch, seconds)
        cells = " | ".join(
            f"{step:.2f} | {theirs / step:.2f} | {theirs / (theirs - their_layers + layers):.2f}"
            for step, layers in ours
        )
        print(f"| {title} | {batch} | {theirs:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
