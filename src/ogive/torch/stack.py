"""An MLP's hidden layers as one chain, where nothing could tell the difference."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling, is_exporting

from ogive.formulas.rows import unit_program
from ogive.frameworks.torch import chain, private
from ogive.frameworks.torch.kernels import PLAIN
from ogive.graph.chain import Chain
from ogive.torch.activations import Normalized
from ogive.torch.unit import UnitLinear


def run_together(hidden: nn.Module, x: Tensor) -> Tensor:
    """`hidden(x)`, for pairs of a `UnitLinear` and a `Normalized` one."""
    layers: list[Any] = list(hidden) if _takes(x) and type(hidden) is nn.Sequential else []
    if not layers or type(layers[0]) is not UnitLinear:
        return hidden(x)
    # Their dictionaries are several times as quick to read as their attributes.
    insides: list[Any] = list(map(vars, layers))
    width = layers[0].out_features
    if is_dynamo_compiling():  # it notices a replaced method only if that was read
        _ = [each.forward for each in (hidden, *layers)]
    if not private.are_bare([vars(hidden), *insides]):
        return hidden(x)
    if not chain.gains(x.shape, width, x.device):  # the first layer may be much the largest
        x, layers, insides = _in_turn(layers[:2], x), layers[2:], insides[2:]
    parameters = _parameters(layers, insides)
    y = _run(x, layers[0].centre, layers[1].spec, width, parameters) if parameters else None
    return _in_turn(layers, x) if y is None else y


def _takes(x: Tensor) -> bool:
    if not is_dynamo_compiling():
        return chain.takes(x)
    import ogive.frameworks.torch.dynamo as dynamo

    # Where Dynamo reads this question itself, that of torch 2.11 always says yes.
    return not dynamo.constant(is_exporting) and chain.is_usual(x)


def _run(x: Tensor, centre: bool, spec: Any, width: int, parameters: list[Any]) -> Tensor | None:
    family, signature, numbers = spec.in_family
    if not is_dynamo_compiling():
        described = Chain(unit_program(centre=centre), family.program(signature), numbers)
        return chain.run(x, described, width, parameters)
    import ogive.frameworks.torch.dynamo as dynamo
    import ogive.torch.compiled_stack as compiled_stack

    gains = all(chain.gains(n, width, x.device) for n in (x.shape, (*x.shape[:-1], width)))
    if not (gains and all(type(each) in PLAIN for each in parameters)):
        return None
    values = *dynamo.fixed(numbers), x, *parameters
    return compiled_stack.run(centre, family.key, signature, len(numbers), *values)


def _in_turn(layers: list[Any], x: Tensor) -> Tensor:
    for layer in layers:
        x = layer(x)
    return x


def _parameters(layers: list[Any], insides: list[dict[str, Any]]) -> list[Any]:
    """Empty unless the layers are still pairs that differ only in their parameters' values."""
    if not layers or list(map(type, layers)) != [UnitLinear, Normalized] * (len(layers) // 2):
        return []
    spec, centre = layers[1].spec, layers[0].centre
    if spec.axis != -1 or not (spec.learned and spec.in_family) or spec.fixed_per_channel:
        return []
    parameters: list[Any] = []
    names, held = [name for name, _ in spec.learned], private.PARAMETERS
    for linear, norm in zip(insides[::2], insides[1::2], strict=True):
        own = linear[held]
        if own.get("bias", True) is not None or linear["centre"] != centre or norm.get("inplace"):
            return []
        if norm["spec"] is not spec and norm["spec"] != spec:
            return []
        parameters += own.get("weight"), *map(norm[held].get, names)
    return parameters
