"""Layers that apply a formula."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from ogive._jax_layers import apply
from ogive.flax.base import FormulaLayer, mark, mark_all
from ogive.flax.recomputing import remembered
from ogive.formulas.axes import Axis
from ogive.layers import build
from ogive.layers.arguments import Function, Names


class Activation(FormulaLayer):
    """A formula whose parameters are fixed or learned, and shared, per group or per channel.

    A call takes the formula's inputs, and returns what the formula does.

    Args:
        f: A formula, or anything else that `ogive.get` takes.
        features: The number of channels. With None, all channels share each parameter.
        axis: The first input's channel axis, which is also the row of a formula that has one.
        learn: True, False or the names to learn. By default, those that `f` declares as learned.
        shared: The same for the parameters that have one value for all channels.
        groups: The other parameters have this many values, each for a run of neighbouring channels.
        dtype: The dtype of the computation and the output. By default, the input's.
        param_dtype: The dtype of the parameters.
        rngs: The random state for initializers.
        **params: Values of `f`'s parameters, as numbers or arrays. A learned one starts there,
            and may also be given an initializer such as `nnx.initializers.uniform()`.
            An `nnx.Param` becomes the layer's own, as the same object.
    """

    def __init__(
        self,
        f: Function,
        features: int | None = None,
        *,
        axis: Axis = -1,
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(f, features, axis, learn, shared, groups, mark_all(params))
        super().__init__(build.activation(options), dtype, param_dtype, rngs)

    def __call__(self, x: ArrayLike, *others: ArrayLike) -> Any:
        return remembered(self.spec, self._arrays(), self.dtype, x, *others)


class Gated(FormulaLayer):
    """f(gate) · value, called as `layer(gate, value)` or on one array packed along `axis`.

    A packed array has the value first, as for `jax.nn.glu`, unless `gate_first` is set.
    `features` counts the output's channels. A formula of two inputs gives f(gate, value). The other
    arguments are those of `Activation`.
    """

    def __init__(
        self,
        f: Function,
        features: int | None = None,
        *,
        axis: int = -1,
        gate_first: bool = False,
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(f, features, axis, learn, shared, groups, mark_all(params))
        super().__init__(build.gated(options, gate_first), dtype, param_dtype, rngs)

    def __call__(self, x: ArrayLike, value: ArrayLike | None = None) -> Array:
        return apply(self.spec, self._arrays(), self.dtype, x, value)


class Normalized(FormulaLayer):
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
            `nnx.initializers.normal()`. By default the bias starts at 0 and the scale in use at 1.
        min_std: The floor under the standard deviation.
        depth: Start from the bias and scale that suit a plain stack this deep (`ogive.tailor`).
        shared, groups: As for `Activation`, but only for `f`'s own parameters.
        learn, dtype, param_dtype, rngs, **params: As for `Activation`.
    """

    bias: nnx.Param[Array] | None
    scale: nnx.Param[Array] | None

    def __init__(
        self,
        f: Function,
        features: int,
        *,
        axis: int = -1,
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
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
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
        super().__init__(built, dtype, param_dtype, rngs)
        if not bias:
            self.bias = nnx.data(None)
        if not scale:
            self.scale = nnx.data(None)

    def __call__(self, x: ArrayLike) -> Array:
        return remembered(self.spec, self._arrays(), self.dtype, x)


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
