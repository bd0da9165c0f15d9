"""A training step of a physics-informed network, in eager mode and with ogive's backend:

    python -m benchmarks.physics_informed

The loss is the residual of Poisson's equation in two dimensions. So a step takes first and second
derivatives in the input, and then a backward pass through them. Inductor cannot do that.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.speed.timing import settle_allocator


def wavelet(x: Tensor) -> Tensor:
    """A formula of a user's own."""
    return torch.exp(-0.5 * x**2) * torch.cos(1.75 * x)


ACTIVATIONS = {"tanh": torch.tanh, "sin": torch.sin, "gelu": functional.gelu, "wavelet": wavelet}


class Network(nn.Module):
    def __init__(self, f: Callable[[Tensor], Tensor], width: int, depth: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(width if i else 2, width) for i in range(depth))
        self.f, self.last = f, nn.Linear(width, 1)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.hidden:
            x = self.f(layer(x))
        return self.last(x)


def gradients(model: Callable[[Tensor], Tensor], points: Tensor, network: Network) -> Tensor:
    x = points.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    laplacian = sum(
        torch.autograd.grad(slope[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2)
    )
    network.zero_grad()
    (laplacian - points.sin().prod(1)).square().mean().backward()
    return network.hidden[0].weight.grad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--points", type=int, default=4096)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--depth", type=int, default=4)
    parser.add_argument("--steps", type=int, default=21)
    given = parser.parse_args()
    settle_allocator()
    print(
        "| activation | eager, ms | faster by | difference in a gradient |\n" + "| --- " * 4 + "|"
    )
    for name, f in ACTIVATIONS.items():
        torch.manual_seed(0)
        network, points = Network(f, given.width, given.depth), torch.rand(given.points, 2)
        models = network, torch.compile(network, backend="ogive")
        expected, got = (gradients(model, points, network) for model in models)
        seconds: tuple[list[float], ...] = [], []
        for _ in range(given.steps):
            for model, times in zip(models, seconds, strict=True):
                start = time.perf_counter()
                gradients(model, points, network)
                times.append(time.perf_counter() - start)
        eager, ours = map(statistics.median, seconds)
        error = (got - expected).norm() / expected.norm()
        print(f"| {name} | {1e3 * eager:.0f} | {eager / ours:.2f}× | {error:.0e} |")


if __name__ == "__main__":
    main()
