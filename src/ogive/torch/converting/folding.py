"""Turns a trained network into one for inference, with constants for its norms and moments."""

import collections
import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

import ogive
from ogive.formulas import Formula, per_formula
from ogive.frameworks.torch.private import have_hooks, own_parameters
from ogive.layers import channels
from ogive.torch.activations import Activation, Normalized
from ogive.torch.converting.fixed import FixedNorm, keywords
from ogive.torch.converting.folded import Folded, FoldedBeforeCall
from ogive.torch.converting.neighbours import Neighbours, neighbours
from ogive.torch.networks import MLP, ZeroLinear
from ogive.torch.unit import UNIT_CLASSES, as_plain

Affine = tuple[Tensor, Tensor]  # a gain and a shift for each channel, in float64 on the CPU

_MODULES: dict[str, Any] = {
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "selu": nn.SELU,
    "silu": nn.SiLU,
    "mish": nn.Mish,
    "hard_swish": nn.Hardswish,
    "leaky_relu": nn.LeakyReLU,
    "elu": nn.ELU,
    "celu": nn.CELU,
    "gelu": lambda inplace: nn.GELU(),
    "gelu_tanh": lambda inplace: nn.GELU("tanh"),
    "tanh": lambda inplace: nn.Tanh(),
    "sigmoid": lambda inplace: nn.Sigmoid(),
}
_CLAMPS = {"relu": (0.0,), "relu6": (0.0, 6.0)}


@dataclasses.dataclass
class _Parts:
    """A layer as after(f(before(x)))."""

    before: Affine | None
    f: Formula[...] | None = None
    params: dict[str, Any] = dataclasses.field(default_factory=dict)
    after: Affine | None = None


def fold(model: nn.Module) -> nn.Module:
    """A copy of `model` for inference, in evaluation mode, that computes the same.

    Unit layers become `nn.Linear` and `nn.Conv*`. The statistics and moments of `Normalized` layers
    and converted norms become constants, which go into the layers before and after where that is
    exact. The copy is for quantizers, adapters and exports. Train the original.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fold takes a torch.nn.Module, not {type(model).__name__}.")
    with torch.inference_mode(False), torch.no_grad():
        holder = nn.Sequential(copy.deepcopy(model)).eval()  # so that the model too has a parent
        for module in holder.modules():
            _make_plain(module)
            if not hasattr(module, "unit_weight"):  # a subclass stays, and needs its hook
                _drop_our_hooks(module)
        norms = [each for each in holder.modules() if _is_foldable(each)]
        around, weights = neighbours(holder, norms), _Weights()
        _replace(holder, {norm: _folded(norm, around[norm], weights) for norm in norms})
        weights.store()
        _replace(holder, {m: _as_sequence(m) for m in holder.modules() if _is_bare(m, MLP)})
    return holder.eval()[0]


def _is_bare(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a call is the `forward` of `kind`, and no more."""
    is_patched = "forward" in vars(module) or have_hooks([module])
    return isinstance(module, kind) and type(module).forward is kind.forward and not is_patched


def _is_foldable(module: Any) -> bool:
    return _is_bare(module, Normalized) or (_is_bare(module, FixedNorm) and not module.own_code)


def _drop_our_hooks(module: nn.Module) -> None:
    for name, table in vars(module).items():
        if name.endswith("pre_hooks"):
            for key, hook in list(table.items()):
                if getattr(getattr(hook, "hook", hook), "__module__", "").startswith("ogive."):
                    del table[key]


def _make_plain(layer: Any) -> None:
    if type(layer) is ZeroLinear:
        layer.__class__ = nn.Linear  # type: ignore[assignment]
    elif type(layer) in UNIT_CLASSES.values() and "weight" in own_parameters(layer):
        weight = nn.Parameter(layer.unit_weight().clone(), layer.weight.requires_grad)
        as_plain(layer)
        layer.weight = weight


def _as_sequence(mlp: Any) -> nn.Module:
    return nn.Sequential(collections.OrderedDict(hidden=mlp.hidden, head=mlp.head))


def _replace(holder: nn.Module, new: dict[Any, nn.Module]) -> None:
    for path, module in reversed(list(holder.named_modules(remove_duplicate=False))):
        if module in new:
            holder.set_submodule(path, new[module])


def _folded(norm: Any, around: Neighbours, weights: "_Weights") -> nn.Module:
    is_fixed = isinstance(norm, FixedNorm)
    parts = _of_fixed(norm) if is_fixed else _of_normalized(norm)
    f, bounds = parts.f, list[Tensor]()
    assert parts.before is not None
    if parts.after and around.reader is not None and _pads_with_no_zeros(around.reader):
        weights.prepend(around.reader, parts.after)
        parts.after = None
    elif parts.after and f is not None and f.name in _CLAMPS and f == ogive.get(f.name):
        # A positive gain and a shift only move a clamp's bounds.
        gain, shift = parts.after
        bounds = [gain * bound + shift for bound in _CLAMPS[f.name]]
        parts = _Parts((gain * parts.before[0], gain * parts.before[1] + shift))
    elif parts.after and f is not None and f.name in _MODULES and f == ogive.get(f.name):
        fixed = dict(zip(("gain", "shift"), parts.after, strict=True))
        parts = _Parts(parts.before, _then_affine(f), parts.params | fixed)
    if around.feeder is not None:
        weights.append(around.feeder, parts.before)  # type: ignore[arg-type]
        parts.before = None

    like = next(norm.parameters(), None) if around.feeder is None else around.feeder.weight
    like = torch.empty(0) if like is None else like
    meets_call = is_fixed and norm.skips_next_call
    skips_call = meets_call and (parts.f is not f or parts.after is not None)
    act = None if meets_call and not skips_call else _activation(parts, norm, like)
    overwrites = getattr(norm, "inplace", False) and around.feeder is None
    modules = [act]
    if parts.before or parts.after or bounds or around.rank or overwrites or skips_call:
        kind = FoldedBeforeCall if skips_call else Folded
        settings = norm.axis, around.rank, overwrites
        modules = [kind(parts.before, act, bounds, parts.after, like, *settings)]
    if is_fixed and f is None:
        modules += norm.after()
    kept = [each for each in modules if each is not None and type(each) is not nn.Identity]
    return nn.Sequential(*kept) if len(kept) > 1 else next(iter(kept), nn.Identity())


@per_formula
def _then_affine(f: Formula[...]) -> Formula[...]:
    """One pass, where torch would take two."""

    def body(x: Any, /, gain: Any, shift: Any, **params: Any) -> Any:
        return gain * f(x, **params) + shift

    return Formula(f"scaled_{f.name}", body, {"gain": 1.0, "shift": 0.0, **f.defaults})


def _wide(value: Any) -> Any:
    return value.to("cpu", torch.float64) if isinstance(value, Tensor) else value


def _of_fixed(norm: FixedNorm) -> _Parts:
    scale, bias = _wide(norm.scale()), 0.0 if norm.bias is None else _wide(norm.bias)
    gain = scale / (_wide(norm.var) + norm.eps).sqrt()
    before = gain, bias - gain * _wide(norm.mean)
    if norm.plan.activation is None:
        return _Parts(before)
    f, params = ogive.get(norm.plan.activation[0]), keywords(norm.plan.activation)
    return _Parts(before, f, params, _standardizing(ogive.normalized(f), bias, scale, params))


def _of_normalized(norm: Normalized) -> _Parts:
    count, spec = norm.features, norm.spec
    assert count is not None
    stored = {name: _wide(array) for name, array in norm._arrays().items()}
    params = spec.in_use({name: channels.for_each_channel(a, count) for name, a in stored.items()})
    ones = torch.ones(count, dtype=torch.float64)
    bias, scale = params.pop("bias") * ones, params.pop("scale") * ones
    after = _standardizing(spec.function._recipe[0], bias, scale, params)
    return _Parts((scale, bias), spec.activation, params, after)


def _standardizing(normalized: Any, bias: Any, scale: Tensor, params: dict[str, Any]) -> Affine:
    f, min_std, _ = normalized._recipe
    mean, std = ogive.moments(f, bias, scale, **params)
    gain = 1 / std.clamp(min=min_std)
    return gain, -gain * mean


def _activation(parts: _Parts, norm: Any, like: Tensor) -> nn.Module | None:
    """torch's own module where there is one. Its input is new, so it may write over it."""
    f, params = parts.f, parts.params
    if f is None:
        return None
    has_arrays = any(isinstance(value, Tensor) for value in params.values())
    if f.name in _MODULES and f == ogive.get(f.name) and not has_arrays:
        return _MODULES[f.name](*params.values(), inplace=True)
    where: dict[str, Any] = {"device": like.device, "dtype": like.dtype}
    return Activation(f, norm.features, axis=norm.axis, learn=False, **where, **params)


def _pads_with_no_zeros(layer: Any) -> bool:
    """A shift of the input would not reach the zeros, so it cannot move into the bias."""
    if type(layer) is nn.Linear or layer.padding_mode != "zeros" or layer.padding == "valid":
        return True
    return max(layer.kernel_size) == 1 if layer.padding == "same" else not any(layer.padding)


class _Weights:
    """Layers' new weights and biases, in float64 until all are merged."""

    def __init__(self) -> None:
        self.merged: dict[Any, Affine] = {}

    def prepend(self, layer: Any, affine: Affine) -> None:
        weight, bias = self._of(layer)
        groups = getattr(layer, "groups", 1)
        blocks = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
        gain, shift = (each.reshape(groups, 1, -1, 1) for each in affine)
        added = (blocks * shift).sum((2, 3)).flatten()
        self.merged[layer] = (blocks * gain).reshape(weight.shape), bias + added

    def append(self, layer: Any, affine: Affine) -> None:
        (weight, bias), (gain, shift) = self._of(layer), affine
        self.merged[layer] = weight * gain.view(-1, *[1] * (weight.ndim - 1)), gain * bias + shift

    def store(self) -> None:
        for layer, (weight, bias) in self.merged.items():
            old = layer.weight
            layer.weight = nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad)
            layer.bias = nn.Parameter(bias.to(old), old.requires_grad)

    def _of(self, layer: Any) -> Affine:
        if layer in self.merged:
            return self.merged[layer]
        weight = _wide(layer.weight)
        return weight, weight.new_zeros(len(weight)) if layer.bias is None else _wide(layer.bias)
