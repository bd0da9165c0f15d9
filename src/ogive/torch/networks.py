"""The layers around a normalized activation, which keep its input standard normal."""

from typing import Any

import torch
from torch import Tensor, nn

from ogive.formulas import Formula, unit_weights
from ogive.layers import recipe
from ogive.layers.recipe import residual
from ogive.statistics.tailor import DEFAULT_ZETA
from ogive.torch.activations import Normalized
from ogive.torch.base import Device, copy_into

# Both look at shapes, which torch.fx does not know, so it records their calls whole.
torch.fx.wrap("residual")
torch.fx.wrap("unit_weights")


class _UnitWeights(nn.Module):
    """Goes before a torch layer with a `weight`, in a class's bases."""

    weight: Tensor
    bias: Any
    init_norm: float
    centre: bool

    def unit_weight(self) -> Tensor:
        """The weights in use. `.weight` holds the raw ones."""
        return unit_weights(self.weight, outputs_first=True, centre=self.centre)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", centre=True" if self.centre else "")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new orthogonal weights, for each group of a convolution on its own."""
        weight = self.weight
        dtype = torch.promote_types(weight.dtype, torch.float32)  # QR has no half precision
        start = torch.empty(weight.shape, dtype=dtype, device=weight.device)
        for group in start.chunk(getattr(self, "groups", 1)):
            nn.init.orthogonal_(group, self.init_norm)
        copy_into(weight, start)
        if self.bias is not None:
            nn.init.zeros_(self.bias)


class UnitLinear(_UnitWeights, nn.Linear):
    """`nn.Linear` that divides each output's weights by their norm at every call.

    The weights start orthogonal. There is no bias unless asked for: the activation holds it.
    `init_norm` scales the raw weights' start. That leaves the output as it is, and divides the
    rate at which Adam turns the weights by `init_norm` (SGD's by its square).
    `centre` subtracts the mean of each output's weights first, which can help convolutions.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        init_norm: float = 1.0,
        centre: bool = False,
    ) -> None:
        self.init_norm = recipe.checked_init_norm(init_norm)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.centre = recipe.checked_centre(centre, in_features)

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.linear(input, self.unit_weight(), self.bias)


class _UnitConv(_UnitWeights):
    _conv_forward: Any

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, ...],
        stride: int | tuple[int, ...] = 1,
        padding: str | int | tuple[int, ...] = 0,
        dilation: int | tuple[int, ...] = 1,
        groups: int = 1,
        bias: bool = False,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        init_norm: float = 1.0,
        centre: bool = False,
    ) -> None:
        self.init_norm = recipe.checked_init_norm(init_norm)
        window = (kernel_size, stride, padding, dilation)
        super().__init__(
            in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype
        )
        self.centre = recipe.checked_centre(centre, self.weight.shape[1:].numel())

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.unit_weight(), self.bias)


class UnitConv1d(_UnitConv, nn.Conv1d):
    """`nn.Conv1d` in which each output channel's filter has norm 1. See `UnitLinear`."""


class UnitConv2d(_UnitConv, nn.Conv2d):
    """`nn.Conv2d` in which each output channel's filter has norm 1. See `UnitLinear`."""


class UnitConv3d(_UnitConv, nn.Conv3d):
    """`nn.Conv3d` in which each output channel's filter has norm 1. See `UnitLinear`."""


class Residual(nn.Module):
    """√(1 − share) · x + √share · branch(x): a skip connection that keeps the variance at 1.

    Use `share=0.5` for a few blocks, and 1 / blocks for many. Further arguments of a call go to
    the branch.
    """

    def __init__(self, branch: nn.Module, share: float = recipe.DEFAULT_SHARE) -> None:
        super().__init__()
        self.branch, self.share = branch, recipe.checked_share(share)

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return residual(x, self.branch(x, *args, **kwargs), self.share)

    def extra_repr(self) -> str:
        return f"share={self.share:g}"


class MLP(nn.Module):
    """A plain network that trains at any depth and batch size, on standardized inputs.

    `.hidden` is `depth` pairs of `UnitLinear` and `Normalized`, tailored to that depth, and
    `.head` a linear layer that starts at zero. Train it with Adam, at a rate of 0.003 to 0.01.

    Args:
        in_features, out_features: The lengths of the input's and the output's last axis.
        width, depth: The size and the number of the hidden layers.
        f: A formula or its name.
        zeta: How much the gradients' variance grows through the stack (`ogive.tailor`).
        device, dtype: Those of the parameters.
        **params: Values of `f`'s parameters.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        depth: int,
        *,
        f: Formula[...] | str = recipe.DEFAULT_ACTIVATION,
        zeta: float = DEFAULT_ZETA,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        super().__init__()
        stack = recipe.stack(in_features, out_features, width, depth, f, zeta, params)
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        self.hidden = nn.Sequential()
        layers = [(in_features, stack.first_norm)] + [(width, stack.other_norm)] * (depth - 1)
        for inputs, norm in layers:
            self.hidden.append(UnitLinear(inputs, width, init_norm=norm, **where))
            self.hidden.append(Normalized(f, width, axis=-1, **stack.activation, **where))
        self.head = ZeroLinear(width, out_features, **where)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.hidden(x))


class ZeroLinear(nn.Linear):
    """A class of its own, so that `reset_parameters` restores the start."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
