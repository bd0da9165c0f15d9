"""A paper's activation, pasted in as torch code: fused, on NumPy too, and learned.

The function is ACON-C, from Ma et al. 2021, Activate or Not: Learning Customized Activation. It is
plain torch code. Needs ogive[torch].
"""

import numpy as np
import torch

import ogive as og
from ogive.torch import Activation


def acon(x, p1=1.0, p2=0.0, beta=1.0):
    gap = (p1 - p2) * x
    return gap * torch.sigmoid(beta * gap) + p2 * x


fused = og.activation(acon, learned=["p1", "p2", "beta"])


def differences():
    """The largest differences from the torch code, in the values and in the gradients."""
    x = torch.randn(256, 8, requires_grad=True)
    ours, theirs = fused(x, p2=0.25), acon(x, p2=0.25)
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (ours, theirs)]
    return (ours - theirs).abs().max().item(), (slopes[0] - slopes[1]).abs().max().item()


def fit_betas(wanted, steps=300):
    """Learn each channel's beta from the outputs of the true ones."""
    x = 2 * torch.randn(512, len(wanted))
    target = acon(x, beta=wanted)
    layer = Activation(fused, len(wanted), learn=["beta"])
    optimizer = torch.optim.Adam(layer.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        (layer(x) - target).square().mean().backward()
        optimizer.step()
    return layer.beta.detach()


def main():
    torch.manual_seed(0)
    print("differences from torch: values {:.1e}, gradients {:.1e}".format(*differences()))
    print("on NumPy:", fused(np.array([-1.0, 0.0, 2.0])))
    print(f"gain: {og.gain(fused):.4f}")
    betas = fit_betas(torch.tensor([0.5, 1.0, 3.0]))
    print("betas learned from 0.5, 1 and 3:", ", ".join(f"{beta:.2f}" for beta in betas))


if __name__ == "__main__":
    main()
