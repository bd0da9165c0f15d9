"""An MLP's hidden layers as one chain, where nothing could tell the difference."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from ogive.frameworks.torch import chain, private
from ogive.frameworks.torch.repeating import PLAIN
from ogive.graph.chain import Chain
from ogive.torch import recomputing
from ogive.torch.activations import Normalized
from ogive.torch.unit import UnitLinear


def run_together(hidden: nn.Module, x: Tensor, dropout: float) -> Tensor:
    """`hidden(x)`, for pairs of a `UnitLinear` and a `Normalized` one, with dropout after each."""
    layers: list[Any] = list(hidden) if _takes(x) and type(hidden) is nn.Sequential else []
    if not layers or type(layers[0]) is not UnitLinear:
        return _in_turn(hidden, x, dropout) if dropout else hidden(x)
    # Their dictionaries are several times as quick to read as their attributes.
    insides: list[Any] = list(map(vars, layers))
    width = layers[0].out_features
    if is_dynamo_compiling():  # it notices a replaced method only if that was read
        _ = [each.forward for each in (hidden, *layers)]
    if not private.are_bare([vars(hidden), *insides]):
        return _in_turn(hidden, x, dropout) if dropout else hidden(x)
    if not chain.gains(x.shape, width, x.device):  # the first layer may be much the largest
        x, layers, insides = _in_turn(layers[:2], x, dropout), layers[2:], insides[2:]
    gains = chain.gains((*x.shape[:-1], width), width, x.device)
    parameters = _parameters(layers, insides) if gains else []
    y = _run(x, layers, width, parameters, dropout) if parameters else None
    return _in_turn(layers, x, dropout) if y is None else y


def _takes(x: Tensor) -> bool:
    if not is_dynamo_compiling():
        return chain.takes(x)
    import ogive.frameworks.torch.dynamo as dynamo

    # Where Dynamo reads this question itself, that of torch 2.11 always says yes.
    return not dynamo.constant(is_exporting) and chain.is_usual(x)


def _run(
    x: Tensor, layers: list[Any], width: int, parameters: list[Any], dropout: float
) -> Tensor | None:
    family, signature, numbers = layers[1].spec.in_family
    masks = []
    if dropout:
        depth = len(layers) // 2
        if not (is_dynamo_compiling() or chain.can_launch(x.dtype, x.device, depth)):
            return None
        # A draw for each layer, so that a seed gives the same masks as it does layer by layer.
        ones = x.new_full((*x.shape[:-1], width), math.sqrt(1 - dropout))
        masks = [torch.stack([nn.functional.dropout(ones, dropout) for _ in range(depth)])]
    if not is_dynamo_compiling():
        described = Chain(family.program(signature), numbers, bool(masks))
        return chain.run(x, described, width, parameters + masks)
    import ogive.frameworks.torch.dynamo as dynamo
    import ogive.torch.compiled_stack as compiled_stack

    if not all(type(each) in PLAIN for each in parameters):
        return None
    values = *dynamo.fixed(numbers), x, *parameters, *masks
    return compiled_stack.run(len(masks) > 0, family.key, signature, len(numbers), *values)


def _in_turn(layers: Any, x: Tensor, dropout: float) -> Tensor:
    for index, layer in enumerate(layers):
        x = layer(x)
        if dropout and index % 2:
            x = recomputing.dropout(x, dropout)
    return x


def _parameters(layers: list[Any], insides: list[dict[str, Any]]) -> list[Any]:
    """Empty unless the layers are still pairs that differ only in their parameters' values."""
    if not layers or list(map(type, layers)) != [UnitLinear, Normalized] * (len(layers) // 2):
        return []
    spec = layers[1].spec
    if spec.axis != -1 or not (spec.learned and spec.in_family) or spec.fixed_per_channel:
        return []
    parameters: list[Any] = []
    names, held = [name for name, _ in spec.learned], private.PARAMETERS
    for linear, norm in zip(insides[::2], insides[1::2], strict=True):
        own = linear[held]
        if own.get("bias", True) is not None or linear["centre"] or norm.get("inplace"):
            return []
        if norm["spec"] is not spec and norm["spec"] != spec:
            return []
        parameters += own.get("weight"), *map(norm[held].get, names)
    return parameters
