"""In-place weight initializers, like those of `torch.nn.init`, with any activation's exact gain.

Each keeps the pre-activations at unit variance, in a layer whose input is `f` of standard normal
values. Further keywords are `f`'s parameters.
"""

from math import prod, sqrt
from typing import Any, Literal

import torch
from torch import Generator, Tensor, nn

import ogive
from ogive.layers.arguments import Function

Mode = Literal["fan_in", "fan_out"]


@torch.no_grad()
def gain_normal_(
    tensor: Tensor,
    f: Function,
    *,
    mode: Mode = "fan_in",
    generator: Generator | None = None,
    **params: Any,
) -> Tensor:
    """Fill `tensor` from a normal distribution with standard deviation gain(f) / √fan."""
    gain = float(ogive.gain(f, **params))
    nn.init.kaiming_normal_(tensor, mode=mode, nonlinearity="linear", generator=generator)
    return tensor.mul_(gain)


@torch.no_grad()
def gain_uniform_(
    tensor: Tensor,
    f: Function,
    *,
    mode: Mode = "fan_in",
    generator: Generator | None = None,
    **params: Any,
) -> Tensor:
    """Fill `tensor` from a uniform distribution with standard deviation gain(f) / √fan."""
    gain = float(ogive.gain(f, **params))
    nn.init.kaiming_uniform_(tensor, mode=mode, nonlinearity="linear", generator=generator)
    return tensor.mul_(gain)


def gain_orthogonal_(
    tensor: Tensor, f: Function, *, generator: Generator | None = None, **params: Any
) -> Tensor:
    """Fill `tensor` with a scaled orthogonal matrix whose entries have mean square gain²/fan_in."""
    outputs, fan_in = prod(tensor.shape[:1]), prod(tensor.shape[1:])
    widening = sqrt(max(1, outputs / max(fan_in, 1)))  # a tall matrix has rows shorter than 1
    gain = float(ogive.gain(f, **params))
    return nn.init.orthogonal_(tensor, gain * widening, generator=generator)
