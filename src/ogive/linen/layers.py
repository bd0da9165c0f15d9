"""Layers that apply a formula, and what a model of them needs for training."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, field, fields
from functools import wraps
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.core import FrozenDict, meta
from flax.traverse_util import flatten_dict
from jax import Array
from jax.typing import DTypeLike

from ogive import _jax_layers as common
from ogive import get, k_sparse, maxout
from ogive.formulas.axes import Axis
from ogive.layers import build, plain
from ogive.layers.arguments import Function, Names, integer
from ogive.layers.storage import raw_unit_scale


def gathering_params[Kind: type[nn.Module]](cls: Kind) -> Kind:
    """A dataclass takes no `**params`, so gather unknown keywords into the field `params`."""
    init, known = cls.__init__, {each.name for each in fields(cls)}

    @wraps(init)
    def gathering_init(self: Any, *args: Any, **keywords: Any) -> None:
        extra = {name: keywords.pop(name) for name in list(keywords) if name not in known}
        keywords["params"] = FrozenDict({**keywords.get("params", {}), **extra})
        init(self, *args, **keywords)

    cls.__init__ = gathering_init  # type: ignore[method-assign]
    return cls


class _FormulaLayer(nn.Module):
    f: Function
    features: int | None = None
    _: KW_ONLY
    axis: Axis = -1
    learn: Names = None
    shared: Names = None
    groups: int | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    params: Mapping[str, Any] = FrozenDict()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        gathering_params(cls)

    def __post_init__(self) -> None:
        if not isinstance(self.f, str):  # a function may change, and a module would be adopted
            object.__setattr__(self, "f", get(self.f))
        super().__post_init__()

    @nn.nowrap
    def _options(self, features: int | None) -> build.Options:
        params = common.mark_all_traced(self.params)
        return build.Options(
            self.f, features, self.axis, self.learn, self.shared, self.groups, params
        )

    @nn.nowrap
    def _compute(self, built: build.Built, *inputs: Array | None) -> Any:
        spec, starts = built
        learned = {}
        for name, shape in spec.learned:
            learned[name] = self.param(name, _initializer(starts[name]), shape, self.param_dtype)
        return common.apply(spec, common.with_constants(spec, learned), self.dtype, *inputs)


def _initializer(start: Any) -> Any:
    if callable(start):
        return start  # untouched, since it may return a box from nn.with_partitioning
    return lambda key, shape, dtype: common.first_value(key, start, shape, dtype)


class Activation(_FormulaLayer):
    """A formula whose parameters are fixed or learned, and shared, per group or per channel."""

    @nn.compact
    def __call__(self, x: Array, *others: Array) -> Any:
        return self._compute(build.activation(self._options(self.features)), x, *others)


class Gated(_FormulaLayer):
    """f(gate) · value, called as `layer(gate, value)` or on one array packed along `axis`."""

    _: KW_ONLY
    gate_first: bool = False

    @nn.compact
    def __call__(self, x: Array, value: Array | None = None) -> Array:
        return self._compute(build.gated(self._options(self.features), self.gate_first), x, value)


class Normalized(_FormulaLayer):
    """(f(scale · x + bias) − mean) / max(std, min_std), with exact moments for normal x."""

    _: KW_ONLY
    bias: bool = True
    scale: bool = True
    softplus: bool = True
    norm_grad_block: bool = False
    bias_init: Any = None
    scale_init: Any = None
    min_std: float = 1e-3
    depth: int | None = None

    @nn.compact
    def __call__(self, x: Array) -> Array:
        features = x.shape[integer("axis", self.axis)] if self.features is None else self.features
        return self._compute(self._built(features), x)

    @nn.nowrap
    def _built(self, features: int) -> build.Built:
        return build.normalized(
            self._options(features),
            bias=self.bias,
            scale=self.scale,
            softplus=self.softplus,
            norm_grad_block=self.norm_grad_block,
            bias_init=common.mark_traced(self.bias_init),
            scale_init=common.mark_traced(self.scale_init),
            min_std=self.min_std,
            depth=self.depth,
        )


class BiasReluNorm(Normalized):
    """`Normalized(relu)`. By default it learns no scale, which ReLU would only pass through."""

    _: KW_ONLY
    f: Function = field(default="relu", init=False)
    scale: bool = False
    min_std: float = 0.01


class BiasSELUNorm(Normalized):
    """`Normalized(selu)`."""

    f: Function = field(default="selu", init=False)


class RReLU(nn.Module):
    """`prelu` with a uniform random slope for each element, or if `deterministic` the mean slope.

    `deterministic` and `rng_collection` work as for `nn.Dropout`.
    """

    lower: float = 1 / 8
    upper: float = 1 / 3
    deterministic: bool | None = None
    rng_collection: str = "dropout"

    def __call__(self, x: Array, deterministic: bool | None = None) -> Array:
        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        key = None if deterministic else self.make_rng(self.rng_collection)
        return common.rrelu(x, *plain.slope_range(self.lower, self.upper), key)


class Maxout(nn.Module):
    """The maximum of each run of `pieces` channels, or with None of the axis, which is dropped."""

    pieces: int | None = None
    axis: int = -1

    def __call__(self, x: Array) -> Array:
        return maxout(x, pieces=self.pieces, axis=self.axis)


class KSparse(nn.Module):
    """Keeps the `k` largest channels and zeroes the rest. Ties go to the lowest indices."""

    k: int
    axis: int = -1

    def __call__(self, x: Array) -> Array:
        return k_sparse(x, k=self.k, axis=self.axis)


def scale_prior(
    model: nn.Module,
    params: Any,
    *inputs: Any,
    strength: float,
    train_size: int,
    kind: str = "normal",
    **call_options: Any,
) -> Array:
    """`ogive.flax.scale_prior` for a Linen model and its "params" collection.

    Linen finds a model's layers by calling it, so this takes the arguments of a call too.
    Only their shapes matter.
    """
    stored = flatten_dict(meta.unbox(params), sep="/")
    scales = []
    for path, layer in model.module_paths(jax.random.key(0), *inputs, **call_options).items():
        key = f"{path}/scale".lstrip("/")
        if isinstance(layer, Normalized) and layer.scale:
            scales.append((stored[key], raw_unit_scale(layer.softplus)))
        elif isinstance(layer, nn.BatchNorm | nn.LayerNorm | nn.GroupNorm) and layer.use_scale:
            scales.append((stored[key], 1.0))
    return common.penalty(scales, strength, train_size, kind)


def weight_decay_mask(model: nn.Module, params: Any, *inputs: Any, **call_options: Any) -> Any:
    """An Optax mask for `params` that is False on those of ogive's activation layers.

    The arguments are those of `scale_prior`.
    """
    layers = model.module_paths(jax.random.key(0), *inputs, **call_options)

    def decays(path: Any, _: Any) -> bool:
        owner = jax.tree_util.keystr(path[:-1], simple=True, separator="/")
        return not isinstance(layers.get(owner), _FormulaLayer)

    return jax.tree.map_with_path(decays, params, is_leaf=meta.is_axis_metadata)
