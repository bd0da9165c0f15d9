"""The layers around a normalized activation, which keep its input standard normal."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict
from flax.traverse_util import flatten_dict
from jax import Array
from jax.typing import DTypeLike

from ogive import _jax_layers as common
from ogive._jax_stack import Dropout, OpenedActivation, OpenedLinear, run_chain, stacked
from ogive.frameworks.jax.private import may_intercept
from ogive.frameworks.jax.scanned import masked
from ogive.layers import recipe
from ogive.layers.arguments import Function
from ogive.linen.layers import Normalized, gathering_params
from ogive.statistics.tailor import DEFAULT_ZETA


def _use_unit_kernel(layer: Any, product: str, groups: int) -> None:
    """Fill in a layer's fields. Linen passes them on to a clone, which must come out the same."""
    own = getattr(layer, product) or getattr(jax.lax, product)
    own = own.product if isinstance(own, common.OnUnitKernel) else own
    object.__setattr__(layer, product, common.OnUnitKernel(own, layer.centre))
    if layer.kernel_init is None or isinstance(layer.kernel_init, _Orthogonal):
        start = _Orthogonal(recipe.checked_init_norm(layer.init_norm), groups)
        object.__setattr__(layer, "kernel_init", start)


@dataclass(frozen=True)  # equal between equal layers, so that they share compiled code
class _Orthogonal:
    norm: float
    groups: int

    def __call__(self, key: Array, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        return common.orthogonal_groups(self.norm, self.groups)(key, shape, dtype)


class UnitLinear(nn.Dense):
    """`nn.Dense` that divides each output's weights by their norm at every call.

    See `ogive.flax.UnitLinear` for `init_norm` and `centre`.
    """

    use_bias: bool = False
    kernel_init: Any = None
    _: KW_ONLY
    init_norm: float = 1.0
    centre: bool = False

    def __post_init__(self) -> None:
        _use_unit_kernel(self, "dot_general", 1)
        super().__post_init__()


class _UnitConv(nn.Conv):
    rank: ClassVar[int]

    use_bias: bool = False
    kernel_init: Any = None
    _: KW_ONLY
    init_norm: float = 1.0
    centre: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "kernel_size", common.window(self, self.kernel_size))
        _use_unit_kernel(self, "conv_general_dilated", self.feature_group_count)
        super().__post_init__()


class UnitConv1d(_UnitConv):
    """`nn.Conv` over one axis, in which each output's filter has norm 1. See `UnitLinear`."""

    rank = 1


class UnitConv2d(_UnitConv):
    """`nn.Conv` over two axes, in which each output's filter has norm 1. See `UnitLinear`."""

    rank = 2


class UnitConv3d(_UnitConv):
    """`nn.Conv` over three axes, in which each output's filter has norm 1. See `UnitLinear`."""

    rank = 3


class Residual(nn.Module):
    """√(1 − share) · x + √share · branch(x), with `shortcut(x)` in the place of x if it is given.

    Further arguments of a call go to the branch.
    """

    branch: Callable[..., Array]
    share: float = recipe.DEFAULT_SHARE
    _: KW_ONLY
    shortcut: Callable[[Array], Array] | None = None

    def __call__(self, x: Array, *args: Any, **kwargs: Any) -> Array:
        skipped = x if self.shortcut is None else self.shortcut(x)
        share = recipe.checked_share(self.share)
        return recipe.residual(skipped, self.branch(x, *args, **kwargs), share)


class _Layer(nn.Module):
    width: int
    init_norm: float
    activation_options: Mapping[str, Any]
    dtypes: Mapping[str, Any]

    @nn.compact
    def __call__(self, x: Array, mask: Array | None = None) -> tuple[Array, None]:
        x = UnitLinear(self.width, init_norm=self.init_norm, name="linear", **self.dtypes)(x)
        x = Normalized(name="activation", **self.activation_options, **self.dtypes)(x)
        return masked(x, mask), None


@gathering_params
class MLP(nn.Module):
    """`ogive.flax.MLP`, with the same names and shapes of parameters. It infers `in_features`.

    With `dropout`, `deterministic` works as for `nn.Dropout`.
    """

    out_features: int
    width: int
    depth: int
    _: KW_ONLY
    f: Function = recipe.DEFAULT_ACTIVATION
    zeta: float = DEFAULT_ZETA
    dropout: float = 0.0
    deterministic: bool | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    params: Mapping[str, Any] = FrozenDict()

    @nn.compact
    def __call__(self, x: Array, deterministic: bool | None = None) -> Array:
        sizes = x.shape[-1], self.out_features, self.width, self.depth
        stack = recipe.stack(*sizes, self.f, self.zeta, dict(self.params))
        dropout, rate = None, recipe.checked_dropout(self.dropout)
        if rate and not nn.merge_param("deterministic", self.deterministic, deterministic):
            dropout = Dropout(nn.Dropout(rate, deterministic=False), rate)
        dtypes: dict[str, Any] = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        options = {"f": self.f, **stack.activation}
        if (y := self._together(x, dropout, options)) is None:
            y, _ = _Layer(self.width, stack.first_norm, options, dtypes, name="first")(x)
            masks = None
            if dropout:
                masks = dropout.masks(self.depth, y.shape, y.dtype)
                y, masks = y * masks[0], masks[1:]
            if self.depth > 1:
                axes: Any = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
                scanned = nn.scan(_Layer, length=self.depth - 1, **axes)
                y, _ = scanned(self.width, stack.other_norm, options, dtypes, name="rest")(y, masks)
        zeros = nn.initializers.zeros_init()
        return nn.Dense(self.out_features, kernel_init=zeros, name="head", **dtypes)(y)

    @nn.nowrap
    def _together(self, x: Array, dropout: Dropout | None, options: dict[str, Any]) -> Array | None:
        """The hidden layers as a chain, unless something could see their calls."""
        is_watched = self.is_mutable_collection("intermediates") or may_intercept(nn.module)
        if is_watched or self.is_initializing() or self.depth == 1:
            return None
        spec, _ = Normalized(**options, parent=None)._built(self.width)
        found = flatten_dict(self.variables.get("params", {}))
        shapes: dict[tuple[str, str], Any] = {("linear", "kernel"): (self.width, self.width)}
        shapes |= {("activation", name): shape for name, shape in spec.learned}
        expected = {("first", *path): shape for path, shape in shapes.items()}
        expected |= {("rest", *path): (self.depth - 1, *shape) for path, shape in shapes.items()}
        expected["first", "linear", "kernel"] = x.shape[-1], self.width
        if any(getattr(found.get(path), "shape", None) != n for path, n in expected.items()):
            return None  # the layers unbox a parameter, or say what is wrong with it
        first, rest = (
            OpenedLinear(found[part, "linear", "kernel"], False, self.dtype)
            for part in ("first", "rest")
        )
        arrays = {
            name: stacked(found["first", "activation", name], found["rest", "activation", name])
            for name, _ in spec.learned
        }
        return run_chain(x, dropout, first, rest, OpenedActivation(spec, arrays, self.dtype))
