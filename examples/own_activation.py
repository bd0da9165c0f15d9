"""Write an activation once, and use it on NumPy, in a torch layer and with its exact moments.

Needs ogive[torch,plot]. Give a file name to save a picture: python own_activation.py root.png
"""

import sys

import numpy as np
import torch

import ogive as og
from ogive.torch import Activation, Normalized


@og.activation(learned=["knee"], domains={"knee": (0.01, og.math.inf)})
def root(x, knee=1.0):
    """x up to the knee, and a square root that meets it there."""
    return og.math.sqrt(knee * x) if x > knee else x


def fit_knees(wanted, steps=150):
    """Learn each channel's knee from the outputs of the true ones."""
    x = 3 * torch.randn(512, len(wanted))
    target = root(x, knee=wanted)
    layer = Activation(root, len(wanted))
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.05)
    for _ in range(steps):
        optimizer.zero_grad()
        (layer(x) - target).square().mean().backward()
        optimizer.step()
    return layer.values_in_use()["knee"].detach()


def main(picture=None):
    torch.manual_seed(0)
    x = np.array([-1.0, 0.5, 4.0, 9.0])
    print("values:", root(x))
    print("slopes:", root.derivative()(x))
    print("slopes in the knee:", root.derivative("knee")(x))
    print("kinks at knee=2:", root.kinks(knee=2.0))
    print("mean and std on standard normal input: {:.6f} {:.6f}".format(*og.moments(root)))

    y = Normalized(root, 4)(torch.randn(100_000, 4)).detach()
    print(f"the normalized layer's: {y.mean():.2f} {y.std():.2f}")
    knees = fit_knees(torch.tensor([0.25, 0.5, 2.0]))
    print("knees learned from 0.25, 0.5 and 2:", ", ".join(f"{knee:.2f}" for knee in knees))
    if picture:
        og.plot(root).figure.savefig(picture)


if __name__ == "__main__":
    main(*sys.argv[1:2])
