"""The layers around a normalized activation, which keep its input standard normal."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jax import Array
from jax.typing import DTypeLike

from ogive import _jax_layers as common
from ogive._jax_stack import Dropout, OpenedActivation, OpenedLinear, run_stack
from ogive.flax import recomputing
from ogive.flax.activations import Normalized
from ogive.formulas.rows import unit_weights
from ogive.layers import recipe
from ogive.layers.arguments import Function
from ogive.statistics.tailor import DEFAULT_ZETA

_OnUnitKernel = common.OnUnitKernel  # under the name that pickles have


def _unit_defaults(init_norm: float, groups: int = 1) -> dict[str, Any]:
    return {"use_bias": False, "kernel_init": common.orthogonal_groups(init_norm, groups)}


class _KeepsNoInput:
    """Goes before a Flax layer in a class's bases."""

    def __call__(self, inputs: Array, *args: Any, **kwargs: Any) -> Array:
        layer = super().__call__  # type: ignore[misc]
        return recomputing.without_keeping(inputs, lambda y: layer(y, *args, **kwargs))


class UnitLinear(_KeepsNoInput, nnx.Linear):
    """`nnx.Linear` that divides each output's weights by their norm at every call.

    The kernel starts orthogonal. There is no bias unless asked for: the activation holds it.
    `init_norm` scales the raw kernel's start. That leaves the output as it is, and divides the
    rate at which Adam turns the weights by `init_norm` (SGD's by its square).
    `centre` subtracts the mean of each output's weights first, which can help convolutions.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        init_norm: float = 1.0,
        centre: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, **(_unit_defaults(init_norm) | options))
        centre = recipe.checked_centre(centre, in_features)
        self.dot_general = _OnUnitKernel(self.dot_general, centre)


class _UnitConv(_KeepsNoInput, nnx.Conv):
    rank: ClassVar[int]

    def __init__(
        self,
        in_features: int,
        out_features: int,
        kernel_size: int | Sequence[int],
        strides: int | Sequence[int] | None = 1,
        *,
        init_norm: float = 1.0,
        centre: bool = False,
        **options: Any,
    ) -> None:
        window, groups = common.window(self, kernel_size), options.get("feature_group_count", 1)
        common.check_groups("feature_group_count", groups, in_features, out_features)
        options = _unit_defaults(init_norm, groups) | options
        super().__init__(in_features, out_features, window, strides, **options)
        centre = recipe.checked_centre(centre, math.prod(self.kernel_shape[:-1]))
        self.conv_general_dilated = _OnUnitKernel(self.conv_general_dilated, centre)


class UnitConv1d(_UnitConv):
    """`nnx.Conv` over one axis, in which each output's filter has norm 1. See `UnitLinear`."""

    rank = 1


class UnitConv2d(_UnitConv):
    """`nnx.Conv` over two axes, in which each output's filter has norm 1. See `UnitLinear`."""

    rank = 2


class UnitConv3d(_UnitConv):
    """`nnx.Conv` over three axes, in which each output's filter has norm 1. See `UnitLinear`."""

    rank = 3


class Residual(nnx.Module):
    """√(1 − share) · x + √share · branch(x): a skip connection that keeps the variance at 1.

    Use `share=0.5` for a few blocks, and 1 / blocks for many. If the branch changes the shape,
    `shortcut(x)` takes the place of x. Further arguments of a call go to the branch. It has no
    parameters of its own, and so no use for `rngs`.
    """

    shortcut: Callable[[Array], Array] | None = None

    def __init__(
        self,
        branch: Callable[..., Array],
        share: float = recipe.DEFAULT_SHARE,
        *,
        shortcut: Callable[[Array], Array] | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.branch, self.share = branch, recipe.checked_share(share)
        if shortcut is not None:
            self.shortcut = shortcut

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        return recipe.residual(skipped, self.branch(x, *args, **kwargs), self.share)


class _Layer(nnx.Module):
    def __init__(self, linear: UnitLinear, activation: Normalized) -> None:
        self.linear, self.activation = linear, activation

    def __call__(self, x: Array) -> Array:
        return self.activation(self.linear(x))


class MLP(nnx.Module):
    """A plain network that trains at any depth and batch size, on standardized inputs.

    It has `depth` pairs of `UnitLinear` and `Normalized`, tailored to that depth: `.first`, and
    the others stacked along a leading axis in `.rest`, so that compiling takes no longer for a
    deeper network. `.head` is a linear layer that starts at zero. It trains as `ogive.torch.MLP`
    does.

    Args:
        in_features, out_features: The lengths of the input's and the output's last axis.
        width, depth: The size and the number of the hidden layers.
        f: An elementwise formula, or anything that `ogive.get` makes one of.
        zeta: How much the gradients' variance grows through the stack (`ogive.tailor`).
        dropout: The share of each hidden layer's outputs that training sets to zero. The others
            are divided by √(1 − dropout), so the variance stays 1. `model.eval()` turns it off.
        dtype, param_dtype: Those of the computation and of the parameters.
        rngs: The random state for the weights, and for dropout.
        **params: Values of `f`'s parameters.
    """

    dropout: nnx.Dropout | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        depth: int,
        *,
        f: Function = recipe.DEFAULT_ACTIVATION,
        zeta: float = DEFAULT_ZETA,
        dropout: float = 0.0,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
        **params: Any,
    ) -> None:
        stack = recipe.stack(in_features, out_features, width, depth, f, zeta, params)
        dtypes: dict[str, Any] = {"dtype": dtype, "param_dtype": param_dtype}

        def layer(key: Array, inputs: int = width, norm: float = stack.other_norm) -> _Layer:
            return _Layer(
                UnitLinear(inputs, width, init_norm=norm, rngs=nnx.Rngs(key), **dtypes),
                Normalized(f, width, **stack.activation, **dtypes),
            )

        keys = jax.random.split(rngs.params(), depth)
        self.first = layer(keys[0], in_features, stack.first_norm)
        self.rest = nnx.data(jax.vmap(layer)(keys[1:]) if depth > 1 else None)
        zeros = nnx.initializers.zeros_init()
        self.head = nnx.Linear(width, out_features, kernel_init=zeros, rngs=rngs, **dtypes)
        if recipe.checked_dropout(dropout):
            self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: Array) -> Array:
        dropout = None
        if self.dropout is not None and not self.dropout.deterministic:
            dropout = Dropout(self.dropout, self.dropout.rate)
        return self.head(run_stack(self.first, self.rest, x, dropout, _opened, _all_at_once))


def _is_unit_linear(layer: Any) -> bool:
    return type(layer) is UnitLinear and isinstance(layer.dot_general, _OnUnitKernel)


def _opened(layer: Any) -> OpenedActivation | OpenedLinear | None:
    if type(layer) is Normalized:
        return OpenedActivation(layer.spec, layer._arrays(), layer.dtype)
    if not _is_unit_linear(layer) or layer.dot_general.centre:
        return None
    own = (
        layer.dot_general.product,
        layer.promote_dtype,
        layer.precision,
        layer.preferred_element_type,
    )
    if layer.bias is not None or own != (jax.lax.dot_general, promote_dtype, None, None):
        return None
    return OpenedLinear(layer.kernel[...], False, layer.dtype)


def _all_at_once(stacked: Any) -> Any:
    """Stacked unit layers as plain ones, so that one call normalizes all their kernels."""
    if not _is_unit_linear(stacked):
        return stacked
    plain, product, centre = (
        nnx.clone(stacked),
        stacked.dot_general.product,
        stacked.dot_general.centre,
    )
    normalize = functools.partial(unit_weights, outputs_first=False, centre=centre)
    plain.kernel, plain.dot_general = nnx.Param(jax.vmap(normalize)(stacked.kernel[...])), product
    return plain
