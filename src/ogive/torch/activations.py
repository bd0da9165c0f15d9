"""Layers that apply a formula."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ogive.formulas.axes import Axis
from ogive.layers import build
from ogive.layers.arguments import Function, Names
from ogive.torch.base import (
    Device,
    FormulaLayer,
    is_fx_leaf,
    mark,
    mark_all,
    overwrite,
    record_fx_leaf,
)


class _MayOverwrite(FormulaLayer):
    inplace = False  # also for pickles from before the keyword

    def forward(self, x: Tensor, *others: Any) -> Any:
        if isinstance(x, Proxy):
            if is_fx_leaf(self, x):
                return record_fx_leaf(self, x, *others)
            # torch.fx passes the model that it traces one proxy for all further inputs.
            others = tuple(others[i] for i in range(len(self.spec.inputs) - 1))
        if self.inplace:
            return overwrite(x, partial(self._compute, others=others))
        return self._compute(x, others)

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")


class Activation(_MayOverwrite):
    """A formula whose parameters are fixed or learned, and shared, per group or per channel.

    A call takes the formula's inputs, and returns what the formula does.

    Args:
        f: A formula, or anything else that `ogive.get` takes.
        features: The number of channels. With None, all channels share each parameter.
        axis: The first input's channel axis, which is also the row of a formula that has one.
        learn: True, False or the names to learn. By default, those that `f` declares as learned.
        shared: The same for the parameters that have one value for all channels.
        groups: The other parameters have this many values, each for a run of neighbouring channels.
        inplace: Whether to write the output over the input. It costs time and saves nothing.
        device, dtype: Those of the parameters that the layer creates. The output has the input's.
        **params: Values of `f`'s parameters, as numbers or arrays. A learned one starts there,
            and may also be given an initializer such as `torch.nn.init.uniform_`.
            An `nn.Parameter` becomes the layer's own, as the same object.
    """

    def __init__(
        self,
        f: Function,
        features: int | None = None,
        *,
        axis: Axis = 1,
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(f, features, axis, learn, shared, groups, mark_all(params))
        super().__init__(build.activation(options), device, dtype)
        if inplace and (len(self.spec.inputs) > 1 or self.spec.function.outputs is not None):
            raise ValueError(
                f"`inplace` writes one output over one input, but {self.spec.activation.name} has "
                "more. Leave it out."
            )
        self.inplace = inplace


class Gated(FormulaLayer):
    """f(gate) · value, called as `layer(gate, value)` or on one array packed along `axis`.

    A packed array has the value first, as for `torch.nn.GLU`, unless `gate_first` is set.
    `features` counts the output's channels. A formula of two inputs gives f(gate, value). The other
    arguments are those of `Activation`.
    """

    def __init__(
        self,
        f: Function,
        features: int | None = None,
        *,
        axis: int = 1,
        gate_first: bool = False,
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(f, features, axis, learn, shared, groups, mark_all(params))
        super().__init__(build.gated(options, gate_first), device, dtype)

    def forward(self, x: Tensor, value: Tensor | None = None) -> Tensor:
        if is_fx_leaf(self, x):
            return record_fx_leaf(self, x, value)
        return self._compute(x, () if value is None else (value,))


class Normalized(_MayOverwrite):
    """(f(scale · x + bias) − mean) / max(std, min_std), with exact moments for standard normal x.

    It uses no batch statistics, and is the same in training and evaluation.

    Args:
        f: An elementwise formula, or anything that `ogive.get` makes one of.
        features: The number of channels.
        axis: The input's channel axis.
        bias, scale: Whether each is learned, per channel. If not, it stays at its start.
        softplus: Whether the scale in use is softplus of the raw `.scale`, and so positive.
        norm_grad_block: Whether to stop gradients through the mean and std.
        bias_init, scale_init: Raw starts: a number, an array or an initializer such as
            `torch.nn.init.normal_`. By default the bias starts at 0 and the scale in use at 1.
        min_std: The floor under the standard deviation.
        depth: Start from the bias and scale that suit a plain stack this deep (`ogive.tailor`).
        shared, groups: As for `Activation`, but only for `f`'s own parameters.
        learn, inplace, device, dtype, **params: As for `Activation`.
    """

    bias: nn.Parameter | None
    scale: nn.Parameter | None

    def __init__(
        self,
        f: Function,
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
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        inplace: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(f, features, axis, learn, shared, groups, mark_all(params))
        built = build.normalized(
            options,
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
