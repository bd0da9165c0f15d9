"""Linear and convolutional layers whose weights have unit norm."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ogive.formulas.rows import unit_weights
from ogive.frameworks.torch import chain
from ogive.frameworks.torch.private import own_parameters
from ogive.graph.chain import Chain
from ogive.layers import recipe
from ogive.torch import per_sample, recomputing, shortcuts
from ogive.torch.base import Device, copy_into

torch.fx.wrap("unit_weights")  # which looks at shapes that torch.fx does not know
_ALONE = Chain(), Chain(centre=True)


class _UnitWeights(nn.Module):
    """A layer with the attributes of a plain one of torch's, but not of its class.

    Adapters, quantizers and fusers take `.weight` of any `nn.Linear` for the weights in use.
    """

    _plain: ClassVar[Any]
    weight: Tensor
    bias: Any

    def __init__(
        self, *args: Any, device: Device, dtype: Any, init_norm: float, centre: bool
    ) -> None:
        super().__init__()
        plain = self._plain(*args, device="meta", dtype=dtype)
        vars(self).update(vars(plain))
        for name, blank in plain.named_parameters():
            empty = torch.empty(blank.shape, device=device, dtype=dtype)
            self.register_parameter(name, nn.Parameter(empty))
        self.init_norm = recipe.checked_init_norm(init_norm)
        self.centre = recipe.checked_centre(centre, self.weight.shape[1:].numel())
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        arrays = own_parameters(self)
        if len(arrays) != 2 or "weight" not in arrays or "bias" not in arrays:
            arrays = {"weight": self.weight, "bias": self.bias}
        if per_sample.is_asked_of(arrays):
            return per_sample.call(self._compute, arrays, input)
        return self._compute(input, arrays)

    def unit_weight(self) -> Tensor:
        """The weights in use. `.weight` holds the raw ones."""
        return self._in_use(self.weight)

    def extra_repr(self) -> str:
        return self._plain.extra_repr(self) + (", centre=True" if self.centre else "")

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new orthogonal weights, for each group of a convolution on its own."""
        copy_into(self.weight, orthogonal_rows(self, self.weight.device))
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's own fusers check no class. They work in evaluation mode, and assign the result.
        if name == "weight" and not self.training and _rescales(getattr(self, name, None), value):
            raise ValueError(
                f"The new weights only rescale each output, as fusing a BatchNorm does, and "
                f"{type(self).__name__} would divide that factor out again. Use "
                "`ogive.torch.fold(model)`, which copies `unit_weight()` into a plain layer, first."
            )
        super().__setattr__(name, value)

    def _compute(self, x: Tensor, arrays: dict[str, Any]) -> Tensor:
        weight = self._in_use(arrays["weight"])
        return recomputing.without_keeping(x, self._product, weight, arrays["bias"])

    def _in_use(self, weight: Tensor) -> Tensor:
        unit = shortcuts.unit_weights(weight, self.centre)
        return (
            unit_weights(weight, outputs_first=True, centre=self.centre) if unit is None else unit
        )

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        raise NotImplementedError


def orthogonal_rows(layer: _UnitWeights, device: Device) -> Tensor:
    """New raw weights for a unit layer."""
    dtype = torch.promote_types(layer.weight.dtype, torch.float32)  # QR has no half precision
    start = torch.empty(layer.weight.shape, dtype=dtype, device=device)
    for group in start.chunk(getattr(layer, "groups", 1)):
        nn.init.orthogonal_(group, layer.init_norm)
    return start


@torch.no_grad()
def _rescales(old: Any, new: Any) -> bool:
    """Whether each row of `new` is a multiple of that of `old`, and not all the same as it."""
    if not (type(old) is type(new) is nn.Parameter) or old is new or old.is_meta:
        return False
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return False
    rounding = 4 * max(torch.finfo(old.dtype).eps, 1e-5)
    old, new = old.flatten(1).float(), new.flatten(1).float()
    factor = ((old * new).sum(1, True) / (old * old).sum(1, True)).nan_to_num(1)
    is_multiple = (new - factor * old).norm(dim=1) <= rounding * new.norm(dim=1)
    return bool(is_multiple.all() and ((factor - 1).abs() > 1e-5).any())


class UnitLinear(_UnitWeights):
    """Like `nn.Linear`, but it divides each output's weights by their norm at every call.

    The weights start orthogonal. There is no bias unless asked for: the activation holds it.
    `init_norm` scales the raw weights' start. That leaves the output as it is, and divides the
    rate at which Adam turns the weights by `init_norm` (SGD's by its square).
    `centre` subtracts the mean of each output's weights first, which can help convolutions.
    """

    _plain = nn.Linear
    in_features: int
    out_features: int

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
        sizes = (in_features, out_features, bias)
        super().__init__(*sizes, device=device, dtype=dtype, init_norm=init_norm, centre=centre)
        if bias:
            self.register_forward_pre_hook(_keep_off_fast_path)

    def _compute(self, x: Tensor, arrays: dict[str, Any]) -> Tensor:
        bias, width = arrays["bias"], self.out_features
        if chain.takes(x) and x.is_cpu and (bias is None or bias.dtype is x.dtype):
            alone, weights = _ALONE[bool(self.centre)], (arrays["weight"],)
            y = recomputing.without_keeping(x, chain.run, alone, width, weights)
            if y is not None:
                return y if bias is None else y + bias
        y = None if self.centre else shortcuts.product_in_inference(x, arrays["weight"], bias)
        return super()._compute(x, arrays) if y is None else y

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return nn.functional.linear(x, weight, bias)


def _keep_off_fast_path(layer: nn.Module, inputs: Any) -> None:
    """In inference, `nn.TransformerEncoderLayer` reads its linear layers' weights and biases
    without calling them, unless one has a hook."""


class _UnitConv(_UnitWeights):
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
        window = (kernel_size, stride, padding, dilation)
        sizes = (in_channels, out_channels, *window, groups, bias, padding_mode)
        super().__init__(*sizes, device=device, dtype=dtype, init_norm=init_norm, centre=centre)

    def _product(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not per_sample.has_no_samples(x):
            return self._convolved(x, weight, bias)
        # vmap makes a group of each sample, and torch refuses 0 groups. No value is ever read.
        blank, filters = (torch.empty(each.shape, device="meta") for each in (x, weight))
        shape = self._convolved(blank, filters, None).shape
        used = [each.flatten().sum(0, True) for each in (x, weight, bias) if each is not None]
        return sum(used[1:], used[0]).expand(shape)

    def _convolved(self: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        convolve, padding = (torch.conv1d, torch.conv2d, torch.conv3d), self.padding
        if self.padding_mode != "zeros":
            x, padding = nn.functional.pad(x, self._margins(), self.padding_mode), 0
        settings = self.stride, padding, self.dilation, self.groups
        if (y := shortcuts.small_convolution(x, weight, bias, *settings)) is not None:
            return y
        return convolve[len(self.kernel_size) - 1](x, weight, bias, *settings)

    def _margins(self: Any) -> list[int]:
        """The padding before and after each axis, from the last."""
        if isinstance(self.padding, str):
            reaches = zip(self.dilation, self.kernel_size, strict=True)
            totals = [step * (size - 1) if self.padding == "same" else 0 for step, size in reaches]
        else:
            totals = [2 * each for each in self.padding]
        return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]


class UnitConv1d(_UnitConv):
    """Like `nn.Conv1d`, but each output channel's filter has norm 1. See `UnitLinear`."""

    _plain = nn.Conv1d


class UnitConv2d(_UnitConv):
    """Like `nn.Conv2d`, but each output channel's filter has norm 1. See `UnitLinear`."""

    _plain = nn.Conv2d


class UnitConv3d(_UnitConv):
    """Like `nn.Conv3d`, but each output channel's filter has norm 1. See `UnitLinear`."""

    _plain = nn.Conv3d


UNIT_CLASSES: dict[type, type] = {
    unit._plain: unit for unit in (UnitLinear, UnitConv1d, UnitConv2d, UnitConv3d)
}


def as_unit(layer: Any, centre: bool) -> None:
    """Turn one of torch's layers into a unit layer, whose raw weights are the old ones."""
    if type(layer) not in UNIT_CLASSES:
        raise TypeError(f"a {type(layer).__name__} cannot get unit weights")
    layer.__class__, layer.init_norm, layer.centre = UNIT_CLASSES[type(layer)], 1.0, centre


def as_plain(layer: Any) -> None:
    """The reverse of `as_unit`."""
    layer.__class__ = layer._plain
    del layer.init_norm, layer.centre
