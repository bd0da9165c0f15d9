"""Layers that apply a formula, and what a model of them needs for training."""

from functools import partial
from itertools import count
from typing import Any

import equinox as eqx
import jax
from jax import Array
from jax.typing import DTypeLike

from ogive import _jax_layers as common
from ogive import k_sparse, maxout
from ogive.formulas.axes import Axis
from ogive.layers import arguments, build, plain
from ogive.layers.arguments import Function, Names
from ogive.layers.prior import scale_centre
from ogive.layers.spec import Spec

# Equinox stores weights as (outputs, inputs, *kernel).
gain_normal = partial(common.gain_normal, in_axis=1, out_axis=0)
gain_uniform = partial(common.gain_uniform, in_axis=1, out_axis=0)
gain_orthogonal = partial(common.gain_orthogonal, out_axis=0)


class _FormulaLayer(eqx.Module):
    """The learned values are in `params`, and are also attributes under their own names."""

    params: dict[str, Array]
    spec: Spec = eqx.field(static=True)

    def __init__(self, built: build.Built, dtype: DTypeLike | None, key: Array | None) -> None:
        self.spec, starts = built
        draws = count()

        def next_key() -> Array:
            if key is None:
                raise ValueError("An initializer needs a random key. Pass `key=jax.random.key(0)`.")
            return jax.random.fold_in(key, next(draws))

        self.params = {}
        for name, shape in self.spec.learned:
            drawn = next_key() if callable(starts[name]) else None
            self.params[name] = common.first_value(drawn, starts[name], shape, dtype or float)

    def __getattr__(self, name: str) -> Array:
        if name in vars(self).get("params", ()):
            return self.params[name]
        raise AttributeError(f"{type(self).__name__} has no attribute or parameter {name!r}.")

    def values_in_use(self) -> dict[str, Any]:
        """Each parameter as the activation sees it: after softplus, and inside its domain."""
        return self.spec.in_use(self._arrays())

    def _arrays(self) -> dict[str, Array]:
        return common.with_constants(self.spec, self.params)


class Activation(_FormulaLayer):
    """A formula whose parameters are fixed or learned, and shared, per group or per channel."""

    def __init__(
        self,
        f: Function,
        features: int | None = None,
        *,
        axis: Axis = 0,
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        dtype: DTypeLike | None = None,
        key: Array | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(
            f, features, axis, learn, shared, groups, common.mark_all_traced(params)
        )
        super().__init__(build.activation(options), dtype, key)

    def __call__(self, x: Array, *others: Array, key: Array | None = None) -> Any:
        return self.spec.apply(x, self._arrays(), others)


class Gated(_FormulaLayer):
    """f(gate) · value, called as `layer(gate, value)` or on one array packed along `axis`."""

    def __init__(
        self,
        f: Function,
        features: int | None = None,
        *,
        axis: int = 0,
        gate_first: bool = False,
        learn: Names = None,
        shared: Names = None,
        groups: int | None = None,
        dtype: DTypeLike | None = None,
        key: Array | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(
            f, features, axis, learn, shared, groups, common.mark_all_traced(params)
        )
        super().__init__(build.gated(options, gate_first), dtype, key)

    def __call__(self, x: Array, value: Array | None = None, *, key: Array | None = None) -> Array:
        return self.spec.apply(x, self._arrays(), () if value is None else (value,))


class Normalized(_FormulaLayer):
    """(f(scale · x + bias) − mean) / max(std, min_std), with exact moments for normal x."""

    def __init__(
        self,
        f: Function,
        features: int,
        *,
        axis: int = 0,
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
        key: Array | None = None,
        **params: Any,
    ) -> None:
        options = build.Options(
            f, features, axis, learn, shared, groups, common.mark_all_traced(params)
        )
        built = build.normalized(
            options,
            bias=bias,
            scale=scale,
            softplus=softplus,
            norm_grad_block=norm_grad_block,
            bias_init=common.mark_traced(bias_init),
            scale_init=common.mark_traced(scale_init),
            min_std=min_std,
            depth=depth,
        )
        super().__init__(built, dtype, key)

    @property
    def bias(self) -> Array | None:
        """The learned bias, if there is one."""
        return self.params.get("bias")

    @property
    def scale(self) -> Array | None:
        """The learned raw scale, if there is one."""
        return self.params.get("scale")

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return self.spec.apply(x, self._arrays())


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


class RReLU(eqx.Module):
    """`prelu` with a uniform random slope for each element, or in `inference` the mean slope."""

    lower: float = eqx.field(static=True)
    upper: float = eqx.field(static=True)
    inference: bool

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inference: bool = False) -> None:
        self.lower, self.upper = plain.slope_range(lower, upper)
        self.inference = inference

    def __call__(
        self, x: Array, *, key: Array | None = None, inference: bool | None = None
    ) -> Array:
        if self.inference if inference is None else inference:
            return common.rrelu(x, self.lower, self.upper, key=None)
        if key is None:
            raise ValueError(
                "RReLU draws its slopes at random in training. Pass a `key`, or switch the model "
                "with `eqx.nn.inference_mode`."
            )
        return common.rrelu(x, self.lower, self.upper, key)


class Maxout(eqx.Module):
    """The maximum of each run of `pieces` channels, or with None of the axis, which is dropped."""

    pieces: int | None = eqx.field(static=True)
    axis: int = eqx.field(static=True)

    def __init__(self, pieces: int | None = None, *, axis: int = 0) -> None:
        self.pieces, self.axis = plain.maxout_pieces(pieces), arguments.integer("axis", axis)

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return maxout(x, pieces=self.pieces, axis=self.axis)


class KSparse(eqx.Module):
    """Keeps the `k` largest channels and zeroes the rest. Ties go to the lowest indices."""

    k: int = eqx.field(static=True)
    axis: int = eqx.field(static=True)

    def __init__(self, k: int, *, axis: int = 0) -> None:
        self.k, self.axis = plain.kept_count(k), arguments.integer("axis", axis)

    def __call__(self, x: Array, *, key: Array | None = None) -> Array:
        return k_sparse(x, k=self.k, axis=self.axis)


def scale_prior(model: Any, *, strength: float, train_size: int, kind: str = "normal") -> Array:
    """`ogive.torch.scale_prior` for an Equinox model."""
    kinds = (Normalized, eqx.nn.BatchNorm, eqx.nn.LayerNorm, eqx.nn.GroupNorm)
    scales = []
    for layer in jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, kinds)):
        if isinstance(layer, Normalized):
            scales.append((layer.scale, scale_centre(layer.spec)))
        elif isinstance(layer, kinds):
            scales.append((layer.weight, 1.0))
    learned = [(raw, centre) for raw, centre in scales if raw is not None]
    return common.penalty(learned, strength, train_size, kind)


def weight_decay_mask(params: Any) -> Any:
    """An Optax mask that is False on the parameters of ogive's activation layers.

    Example:
        `optax.adamw(1e-3, mask=weight_decay_mask)`
    """

    def is_layer(node: Any) -> bool:
        return isinstance(node, _FormulaLayer)

    def mask(node: Any) -> Any:
        return jax.tree.map(lambda _: not is_layer(node), node)

    return jax.tree.map(mask, params, is_leaf=is_layer)
