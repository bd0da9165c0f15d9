"""The two architectures, each built in the rivals' way and in ours."""

import math
from typing import Any

import torch
from torch import nn

from ogive.torch import MLP, Normalized, Residual, UnitConv2d

PIXELS, CLASSES = 28 * 28, 10
COLUMNS, TABLE_CLASSES = 44, 4
ACTIVATIONS = {"relu": nn.ReLU, "selu": nn.SELU, "silu": nn.SiLU}
NORMS = {
    "BatchNorm": {"mlp": nn.BatchNorm1d, "resnet": nn.BatchNorm2d},
    "LayerNorm": {"mlp": nn.LayerNorm},
    "GroupNorm": {"resnet": lambda channels: nn.GroupNorm(4, channels)},
    "SELU": {"mlp": nn.Identity, "resnet": nn.Identity},
}


def mlp(method: str, *, depth: int, width: int, **options: Any) -> nn.Module:
    """A plain stack of `depth` hidden layers, with no skips."""
    if method == "ogive":
        return nn.Sequential(nn.Flatten(), recipe_mlp(width, depth, **options))
    parts = RivalParts(method, "mlp", **options)
    layers: list[nn.Module] = [nn.Flatten()]
    for inputs in [PIXELS] + [width] * (depth - 1):
        linear = parts.linear(inputs, width)
        if parts.start == "large init_norm":  # the norms that our MLP starts from
            norm = width * depth / 128
            linear.weight.data *= min(norm, math.sqrt(PIXELS)) if inputs == PIXELS else norm
        layers += [linear, *parts.activation(width)]
    return nn.Sequential(*layers, zero_head(width))


def recipe_mlp(
    width: int, depth: int, long_rows: bool = True, centre: bool = False, **options: Any
) -> nn.Module:
    """`MLP`, with switches that undo its choices."""
    model = MLP(PIXELS, CLASSES, width, depth, **options)
    for linear in model.hidden[::2]:
        linear.centre = centre
        if not long_rows:
            linear.weight.data /= linear.init_norm
    return model


def table_mlp(method: str, *, depth: int, width: int, dropout: float, f: str = "silu") -> nn.Module:
    """A shallow stack, for the generated table. The rival has torch's own start."""
    if method == "ogive":
        return MLP(COLUMNS, TABLE_CLASSES, width, depth, dropout=dropout)
    layers: list[nn.Module] = []
    for inputs in [COLUMNS] + [width] * (depth - 1):
        layers += [nn.Linear(inputs, width), nn.LayerNorm(width), ACTIVATIONS[f]()]
        layers.append(nn.Dropout(dropout))
    return nn.Sequential(*layers, nn.Linear(width, TABLE_CLASSES))


def resnet(method: str, **options: Any) -> nn.Module:
    """Eight 3 × 3 convolutions: a stem, a block of 16 channels, a stride, two blocks of 32."""
    parts = RecipeParts(**options) if method == "ogive" else RivalParts(method, "resnet", **options)

    def block(channels: int) -> nn.Module:
        return parts.residual(
            nn.Sequential(
                *parts.activation(channels),
                parts.conv(channels, channels, stride=1),
                *parts.activation(channels),
                parts.conv(channels, channels, stride=1),
            )
        )

    return nn.Sequential(
        parts.conv(1, 16, stride=2),
        block(16),
        *parts.activation(16),
        parts.conv(16, 32, stride=2),
        block(32),
        block(32),
        *parts.activation(32),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        zero_head(32),
    )


def zero_head(features: int) -> nn.Linear:
    head = nn.Linear(features, CLASSES)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    return head


class RecipeParts:
    """Unit weights, normalized activations and variance-preserving skips."""

    def __init__(self, f: str = "relu", centre: bool = False, **conv_options: Any) -> None:
        self.f, self.centre, self.conv_options = f, centre, conv_options

    def conv(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        centre = self.centre and inputs > 1  # on the image it would take most of the variance
        return UnitConv2d(inputs, outputs, 3, stride, 1, centre=centre, **self.conv_options)

    def activation(self, channels: int) -> list[nn.Module]:
        return [Normalized(self.f, channels)]

    def residual(self, branch: nn.Sequential) -> nn.Module:
        return Residual(branch)


class RivalParts:
    """`start` is "orthogonal", "gaussian", "large init_norm" or "zero branch"."""

    def __init__(
        self, method: str, architecture: str, f: str = "relu", start: str = "orthogonal"
    ) -> None:
        self.norm, self.f, self.start = NORMS[method][architecture], f, start
        self.bias = method != "BatchNorm"  # it would be subtracted again

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        return self._started(nn.Linear(inputs, outputs, bias=self.bias))

    def conv(self, inputs: int, outputs: int, stride: int) -> nn.Module:
        return self._started(nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=self.bias))

    def activation(self, channels: int) -> list[nn.Module]:
        return [self.norm(channels), ACTIVATIONS[self.f]()]

    def residual(self, branch: nn.Sequential) -> nn.Module:
        if self.start == "zero branch":
            nn.init.zeros_(branch[-1].weight)
        return Skip(branch)

    def _started(self, layer: nn.Linear | nn.Conv2d) -> nn.Module:
        if self.start == "gaussian":  # He's variance for ReLU, LeCun's for SELU
            nn.init.kaiming_normal_(layer.weight, nonlinearity=self.f.replace("selu", "linear"))
        else:
            nn.init.orthogonal_(layer.weight)
        if layer.bias is not None:
            nn.init.zeros_(layer.bias)
        return layer


class Skip(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.branch(x)


ARCHITECTURES = {"mlp": mlp, "resnet": resnet, "table": table_mlp}
