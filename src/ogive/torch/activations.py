"""Layers that apply a formula."""

from typing import Any

import torch
from torch import Tensor, nn

from ogive.formulas import Formula
from ogive.layers import build
from ogive.layers.arguments import Learn
from ogive.torch import per_sample
from ogive.torch.base import (
    Device,
    FormulaLayer,
    is_fx_leaf,
    mark,
    mark_all,
    overwrite,
    record_fx_leaf,
)


class _Elementwise(FormulaLayer):
    inplace = False  # also for pickles from before the keyword

    def forward(self, x: Tensor) -> Tensor:
        if is_fx_leaf(self, x):
            return record_fx_leaf(self, x)
        return overwrite(x, self._compute) if self.inplace else self._compute(x)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")

    def _compute(self, x: Tensor) -> Tensor:
        arrays = self._arrays()
        if arrays and per_sample.is_asked_of(arrays):
            return per_sample.call(self.spec.apply, arrays, x)
        return self.spec.apply(x, arrays)


class Activation(_Elementwise):
    """An activation in which any parameter is fixed, learned and shared, or learned per channel.

    Args:
        f: A formula or its name.
        features: The number of channels. With None, all channels share each parameter.
        axis: The input's channel axis.
        learn: True, False or the names to learn. By default, those that `f` declares as learned.
        inplace: Whether to write the output over the input. It costs time and saves nothing.
        device, dtype: Those of the parameters that the layer creates. The output has the input's.
        **params: Values of `f`'s parameters, as numbers or per-channel arrays. A learned one
            starts there, and may also be given an initializer such as `torch.nn.init.uniform_`.
            An `nn.Parameter` becomes the layer's own, as the same object.
    """

    def __init__(
        self,
        f: Formula | str,
        features: int | None = None,
        *,
        axis: int = 1,
        learn: Learn = None,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        built = build.activation(f, features, axis, learn, mark_all(params))
        super().__init__(built, device, dtype)
        self.inplace = inplace


class Gated(FormulaLayer):
    """f(gate) · value, called as `layer(gate, value)` or on one array packed along `axis`.

    A packed array has the value first, as for `torch.nn.GLU`, unless `gate_first` is set.
    `features` counts the output's channels. The other arguments are those of `Activation`.
    """

    def __init__(
        self,
        f: Formula | str,
        features: int | None = None,
        *,
        axis: int = 1,
        gate_first: bool = False,
        learn: Learn = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        built = build.gated(f, features, axis, gate_first, learn, mark_all(params))
        super().__init__(built, device, dtype)

    def forward(self, x: Tensor, value: Tensor | None = None) -> Tensor:
        if is_fx_leaf(self, x):
            return record_fx_leaf(self, x, value)
        arrays = self._arrays()
        if arrays and per_sample.is_asked_of(arrays):
            return per_sample.call(self.spec.apply_gated, arrays, x, value)
        if value is not None and per_sample.is_replayed(self):
            raise ValueError(
                "Opacus replays a layer on its first input alone, so it cannot train this layer's "
                "parameters on a separate gate and value. Pass one packed array, or use "
                "grad_sample_mode='ew'."
            )
        return self.spec.apply_gated(x, value, arrays)


class Normalized(_Elementwise):
    """(f(scale · x + bias) − mean) / max(std, min_std), with exact moments for standard normal x.

    It uses no batch statistics, and is the same in training and evaluation.

    Args:
        f: A formula or its name.
        features: The number of channels.
        axis: The input's channel axis.
        bias, scale: Whether each is learned, per channel. If not, it stays at its start.
        softplus: Whether the scale in use is softplus of the raw `.scale`, and so positive.
        norm_grad_block: Whether to stop gradients through the mean and std.
        bias_init, scale_init: Raw starts: a number, an array or an initializer such as
            `torch.nn.init.normal_`. By default the bias starts at 0 and the scale in use at 1.
        min_std: The floor under the standard deviation.
        depth: Start from the bias and scale that suit a plain stack this deep (`ogive.tailor`).
        learn, inplace, device, dtype, **params: As for `Activation`.
    """

    bias: nn.Parameter | None
    scale: nn.Parameter | None

    def __init__(
        self,
        f: Formula | str,
        features: int,
        *,
        axis: int = 1,
        bias: bool = True,
        scale: bool = True,
        softplus: bool = True,
        norm_grad_block: bool = False,
        bias_init: Any = None,
        scale_init: Any = None,
        min_std: float = 1e-3,
        depth: int | None = None,
        learn: Learn = None,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        built = build.normalized(
            f,
            features,
            axis,
            learn,
            mark_all(params),
            bias=bias,
            scale=scale,
            softplus=softplus,
            norm_grad_block=norm_grad_block,
            bias_init=mark(bias_init),
            scale_init=mark(scale_init),
            min_std=min_std,
            depth=depth,
        )
        super().__init__(built, device, dtype)
        self.inplace = inplace
        if not bias:
            self.register_parameter("bias", None)
        if not scale:
            self.register_parameter("scale", None)


class BiasReluNorm(Normalized):
    """`Normalized(relu)`. By default it learns no scale, which ReLU would only pass through."""

    def __init__(
        self, features: int, *, scale: bool = False, min_std: float = 0.01, **options: Any
    ) -> None:
        super().__init__("relu", features, scale=scale, min_std=min_std, **options)


class BiasSELUNorm(Normalized):
    """`Normalized(selu)`."""

    def __init__(self, features: int, **options: Any) -> None:
        super().__init__("selu", features, **options)
