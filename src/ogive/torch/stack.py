"""An MLP's hidden layers as one chain, where nothing could tell the difference."""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch import Tensor, nn

from ogive.formulas.rows import unit_program
from ogive.frameworks.torch import chain, private
from ogive.graph.chain import Chain
from ogive.torch.activations import Normalized
from ogive.torch.unit import UnitLinear


def run_together(hidden: nn.Module, x: Tensor) -> Tensor:
    """`hidden(x)`, for pairs of a `UnitLinear` and a `Normalized` one."""
    layers: list[Any] = list(hidden) if type(hidden) is nn.Sequential else []
    if not layers or type(layers[0]) is not UnitLinear:
        return hidden(x)
    fan_in, width = _sizes(layers[0])
    is_wide = fan_in * width > chain.MOST_WEIGHTS  # then the first pair runs on its own
    if not chain.takes(x, fan_in, 1 if is_wide else width) or not _are_bare([hidden, *layers]):
        return hidden(x)
    if is_wide:
        x, layers = _in_turn(layers[:2], x), layers[2:]
    parameters = _parameters(layers[::2], layers[1::2])
    if parameters and (not is_wide or chain.takes(x, width, width)):
        described = Chain(unit_program(centre=layers[0].centre), *layers[1].spec.as_program)
        if (y := chain.run(x, described, width, parameters)) is not None:
            return y
    return _in_turn(layers, x)


_sizes = operator.attrgetter("in_features", "out_features")


def _in_turn(layers: list[Any], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _parameters(linears: list[Any], norms: list[Any]) -> list[Any]:
    """Empty unless the layers are still pairs that differ only in their parameters' values."""
    if len(linears) != len(norms) or {*map(type, linears)} != {UnitLinear}:
        return []
    if {*map(type, norms)} != {Normalized}:
        return []
    spec, centre = norms[0].spec, linears[0].centre
    parameters: list[Any] = []
    if spec.axis != -1 or not (spec.learned and spec.as_program) or spec.fixed_per_channel:
        return []
    names = [name for name, _ in spec.learned]
    for first, norm in zip(linears, norms, strict=True):
        own = private.own_parameters(first)
        if own.get("bias", True) is not None or first.centre != centre or norm.inplace:
            return []
        if norm.spec is not spec:
            if norm.spec != spec:
                return []
            norm.spec = spec  # so that the next call need not compare them
        parameters += own.get("weight"), *map(private.own_parameters(norm).get, names)
    return parameters


def _are_bare(layers: list[Any]) -> bool:
    """Whether a call of each is a call of its class's `forward`, and no more."""
    is_patched = any(map(operator.contains, map(vars, layers), itertools.repeat("forward")))
    return not (is_patched or private.have_hooks(layers) or private.has_global_hooks())
