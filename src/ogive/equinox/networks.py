"""The layers around a normalized activation, which keep its input standard normal."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ogive import _jax_layers as common
from ogive._jax_stack import Dropout, OpenedActivation, OpenedLinear, run_stack
from ogive.equinox.layers import Normalized
from ogive.formulas.rows import unit_weights
from ogive.layers import recipe
from ogive.layers.arguments import Function
from ogive.statistics.tailor import DEFAULT_ZETA


def _start(layer: Any, init_norm: float, centre: bool, key: Array) -> None:
    """Orthogonal weights and a zero bias, in place of Equinox's own start."""
    (outputs, *inputs), dtype = layer.weight.shape, layer.weight.dtype
    draw = common.orthogonal_groups(init_norm, getattr(layer, "groups", 1))
    layer.weight = jnp.moveaxis(draw(key, (*inputs, outputs), dtype), -1, 0)
    layer.bias = jax.tree.map(jnp.zeros_like, layer.bias)
    layer.centre = recipe.checked_centre(centre, layer.weight.size // outputs)


def _with_unit_weights(layer: Any) -> Any:
    unit = unit_weights(layer.weight, outputs_first=True, centre=layer.centre)
    return eqx.tree_at(lambda each: each.weight, layer, unit)


class UnitLinear(eqx.nn.Linear):
    """`eqx.nn.Linear` that divides each output's weights by their norm at every call.

    See `ogive.torch.UnitLinear` for `init_norm` and `centre`.
    """

    centre: bool = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        use_bias: bool = False,
        dtype: DTypeLike | None = None,
        *,
        init_norm: float = 1.0,
        centre: bool = False,
        key: Array,
    ) -> None:
        super().__init__(in_features, out_features, use_bias, dtype, key=key)
        _start(self, init_norm, centre, key)

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return eqx.nn.Linear.__call__(_with_unit_weights(self), x)


class _UnitConv(eqx.nn.Conv):
    rank: ClassVar[int]
    centre: bool = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int] = 1,
        padding: Any = 0,
        dilation: int | Sequence[int] = 1,
        groups: int = 1,
        use_bias: bool = False,
        padding_mode: str = "ZEROS",
        dtype: DTypeLike | None = None,
        *,
        init_norm: float = 1.0,
        centre: bool = False,
        key: Array,
    ) -> None:
        common.check_groups("groups", groups, in_channels, out_channels)
        window = common.window(self, kernel_size), stride, padding, dilation
        others = groups, use_bias, padding_mode, dtype
        super().__init__(self.rank, in_channels, out_channels, *window, *others, key=key)
        _start(self, init_norm, centre, key)

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return eqx.nn.Conv.__call__(_with_unit_weights(self), x)


class UnitConv1d(_UnitConv):
    """Like `eqx.nn.Conv1d`, but each output channel's filter has norm 1. See `UnitLinear`."""

    rank = 1


class UnitConv2d(_UnitConv):
    """Like `eqx.nn.Conv2d`, but each output channel's filter has norm 1. See `UnitLinear`."""

    rank = 2


class UnitConv3d(_UnitConv):
    """Like `eqx.nn.Conv3d`, but each output channel's filter has norm 1. See `UnitLinear`."""

    rank = 3


class Residual(eqx.Module):
    """√(1 − share) · x + √share · branch(x), with `shortcut(x)` in the place of x if it is given.

    Further arguments of a call go to the branch, and so does a `key` that is not None.
    """

    branch: Callable[..., Array]
    shortcut: Callable[[Array], Array] | None
    share: float = eqx.field(static=True)

    def __init__(
        self,
        branch: Callable[..., Array],
        share: float = recipe.DEFAULT_SHARE,
        *,
        shortcut: Callable[[Array], Array] | None = None,
    ) -> None:
        self.branch, self.shortcut, self.share = branch, shortcut, recipe.checked_share(share)

    def __call__(self, x: Array, *args: Any, key: Array | None = None, **kwargs: Any) -> Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        kwargs |= {} if key is None else {"key": key}
        return recipe.residual(skipped, self.branch(x, *args, **kwargs), self.share)


class _Layer(eqx.Module):
    linear: UnitLinear
    activation: Normalized


class MLP(eqx.Module):
    """`ogive.flax.MLP` for one sample. With `dropout`, a call in training takes a `key`."""

    first: _Layer
    rest: _Layer | None
    head: eqx.nn.Linear
    dropout: eqx.nn.Dropout | None
    rate: float = eqx.field(static=True)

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
        key: Array,
        **params: Any,
    ) -> None:
        stack = recipe.stack(in_features, out_features, width, depth, f, zeta, params)

        def layer(key: Array, inputs: int = width, norm: float = stack.other_norm) -> _Layer:
            return _Layer(
                UnitLinear(inputs, width, dtype=dtype, init_norm=norm, key=key),
                Normalized(f, width, dtype=dtype, **stack.activation),
            )

        keys = jax.random.split(key, depth)
        self.first = layer(keys[0], in_features, stack.first_norm)
        self.rest = jax.vmap(layer)(keys[1:]) if depth > 1 else None
        head = eqx.nn.Linear(width, out_features, dtype=dtype, key=key)
        self.head = jax.tree.map(jnp.zeros_like, head)
        self.rate = recipe.checked_dropout(dropout)
        self.dropout = eqx.nn.Dropout(self.rate) if self.rate else None

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        dropout = None
        if self.dropout is not None and not self.dropout.inference:
            dropout = Dropout(partial(self.dropout, key=key), self.rate)
        return self.head(run_stack(self.first, self.rest, x, dropout, _opened))


def _opened(layer: Any) -> OpenedActivation | OpenedLinear | None:
    if type(layer) is Normalized:
        return OpenedActivation(layer.spec, layer._arrays(), None)
    is_plain = type(layer) is UnitLinear and layer.bias is None and eqx.is_array(layer.weight)
    return OpenedLinear(layer.weight, True, None) if is_plain and not layer.centre else None
