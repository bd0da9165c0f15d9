"""An MLP's hidden layers in a few calls, with all weight norms and all moments computed at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from ogive import frameworks
from ogive.formulas.rows import unit_weights
from ogive.frameworks.torch import private
from ogive.layers.stages import stages
from ogive.torch.activations import Normalized

_MOST_ENTRIES = 1 << 16  # in one layer's output or weights. Beyond that, Python's share is small.
_FEWEST_LAYERS = 4


def run_together(hidden: nn.Module, linear: type[nn.Module], x: Tensor) -> Tensor | None:
    """`hidden(x)`, or None if anything could tell the difference, or little would be gained."""
    if torch.compiler.is_compiling() or not _is_unwatched(x) or not _is_uniform(hidden, linear):
        return None
    first, *layers = cast(Any, hidden)
    linears, norms = layers[1::2], layers[::2]
    spec, width = norms[0].spec, norms[0].spec.features
    if not 0 < max(x.shape[:-1].numel(), width) * width <= _MOST_ENTRIES or not x.numel():
        return None
    weights: list[Any] = [private.own_parameters(each).get("weight") for each in linears]
    tables = list(map(private.own_parameters, norms))
    stored: dict[str, Any] = {name: [each.get(name) for each in tables] for name, _ in spec.learned}
    if not _are_plain(weights, (width, width), x) or first.out_features != width:
        return None
    if not all(_are_plain(each, (width,), x) for each in stored.values()):
        return None

    from ogive.frameworks.torch.chain import chain  # which loads the compiler of kernels

    fixed, h = dict(spec.fixed), first(x)
    parts = stages(spec.function, (*stored, *fixed))
    values: list[Any] = [*map(torch.stack, stored.values()), *fixed.values()]
    passed = [values[i] for i in parts.passed_on]
    passed = [v if type(v) is Tensor else torch.full_like(values[0], v) for v in passed]
    params = [*passed, *frameworks.call(parts.per_channel, None, values)]
    units = unit_weights(torch.cat(weights), outputs_first=True, centre=linears[0].centre)
    y = chain(parts.main, h.reshape(-1, width), units.view(-1, width, width), params)
    return y.view(h.shape)


def _is_uniform(hidden: nn.Module, linear: type[nn.Module]) -> bool:
    """Whether the layers are still pairs that differ only in their parameters' values."""
    layers: list[Any] = list(hidden) if type(hidden) is nn.Sequential else []
    linears, norms = layers[::2], layers[1::2]
    if not private.CAN_SEE_INTO_MODULES or not len(linears) == len(norms) >= _FEWEST_LAYERS:
        return False
    if {*map(type, linears)} != {linear} or {*map(type, norms)} != {Normalized}:
        return False
    spec, centre = norms[0].spec, linears[1].centre
    return (
        _are_bare([hidden, *layers])
        and (spec.axis == -1 and spec.learned and not spec.fixed_per_channel)
        and all((each.spec is spec or each.spec == spec) and not each.inplace for each in norms)
        and all(each.centre == centre for each in linears[1:])
        and all(private.own_parameters(each)["bias"] is None for each in linears[1:])
    )


def _is_unwatched(x: Tensor) -> bool:
    is_ordinary = type(x) is Tensor and x.is_cpu and x.dtype in (torch.float32, torch.float64)
    is_changed = torch.is_autocast_enabled("cpu")
    return is_ordinary and x.layout is torch.strided and not is_changed and private.is_eager()


def _are_bare(layers: Sequence[nn.Module]) -> bool:
    """Whether a call of each is a call of its class's `forward`, and no more."""
    is_patched = any("forward" in vars(layer) for layer in layers)
    return not (is_patched or private.have_hooks(layers) or private.has_global_hooks())


def _are_plain(params: Sequence[Any], shape: tuple[int, ...], x: Tensor) -> bool:
    dtype = x.dtype
    for each in params:
        if type(each) is not nn.Parameter or each.dtype is not dtype or each.shape != shape:
            return False
    return True
