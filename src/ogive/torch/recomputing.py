"""A unit layer computes the activation before it again for its backward pass, and keeps no input.

The activation keeps its own input anyway, so that halves what a network holds between the passes.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ogive.formulas import Real, activation
from ogive.frameworks.torch import private
from ogive.frameworks.torch.saved import Saved
from ogive.layers.spec import Spec

FEWEST_ENTRIES = 1 << 16  # below it, the bookkeeping would slow a step by a tenth


class _Recipe(NamedTuple):
    spec: Spec
    x: Tensor
    arrays: dict[str, Tensor]
    versions: list[int]  # of the output, x and the arrays
    output: weakref.ref[Tensor]  # whose end removes the recipe
    masks: tuple[Tensor, ...] = ()  # one, if a dropout follows the activation
    factor: float = 1  # of the entries that it leaves


_recipes: dict[int, _Recipe] = {}  # by the id of the output


def remember(y: Any, spec: Spec, x: Tensor, arrays: dict[str, Tensor], **dropout: Any) -> None:
    """Note that y is `spec.apply(x, arrays)`, after any `dropout` (see `_Recipe`)."""
    if _is_worth_it(y) and type(x) is Tensor and spec.keeps_its_input:
        output = weakref.ref(y, functools.partial(_recipes.pop, id(y)))
        versions = _versions(y, x, *arrays.values())
        _recipes[id(y)] = _Recipe(spec, x, arrays, versions, output, **dropout)


@activation
def _masked(x: Real, mask: Real = 1.0, factor: Real = 1.0) -> Real:
    return x * mask * factor


def dropout(y: Tensor, rate: float) -> Tensor:
    """It keeps the variance, and y's recipe. torch's keeps the mean, which is 0 anyway."""
    recipe = _recipe_of(y)
    if recipe is None or recipe.masks:
        return torch.nn.functional.dropout(y, rate) * math.sqrt(1 - rate)
    # The draws of torch's dropout, in the smallest dtype that kernels read.
    if y.is_cpu:
        mask = torch.empty_like(y, dtype=torch.bfloat16).bernoulli_(1 - rate)
    else:
        mask = torch.native_dropout(y.detach(), rate, True)[1].bfloat16()
    factor = (1 - rate) ** -0.5
    result = _masked(y, mask=mask, factor=factor)
    remember(result, recipe.spec, recipe.x, recipe.arrays, masks=(mask,), factor=factor)
    return result


def without_keeping(y: Tensor, layer: Callable[..., Any], *args: Any) -> Any:
    """`layer(y, *args)`, where autograd saves what y was computed from in place of y."""
    if (recipe := _recipe_of(y)) is None:
        return layer(y, *args)
    hooks = private.saved_tensors_hooks(False)
    address, (spec, x, arrays, _, _, masks, factor) = y.data_ptr(), recipe
    inputs = [x, *masks]  # which the hooks must let go of, as they live as long as the graph
    held = list(map(Saved, arrays.values()))

    def pack_recipe(saved: Tensor) -> tuple[list[Saved], Any]:
        if saved.data_ptr() != address:
            return [Saved(saved, hooks)], None
        layout = saved.shape, saved.stride(), inputs[0].stride()
        return [Saved(each, hooks) for each in inputs], layout

    def unpack_recipe(packed: tuple[list[Saved], Any]) -> Tensor:
        (saved, *masks), layout = map(Saved.get, packed[0]), packed[1]
        if layout is None:
            return saved
        if saved.stride() != layout[2]:  # the output's layout follows the input's
            saved = saved.new_empty_strided(saved.shape, layout[2]).copy_(saved)
        for each in held:
            each.get()  # which refuses a changed one
        with torch.enable_grad():  # the same route as before gives the same bits
            y = spec.apply(saved.detach(), arrays).detach()
        for mask in masks:
            y = _masked(y, mask=mask, factor=factor)
        return y.as_strided(*layout[:2])

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack_recipe, unpack_recipe):
            return layer(y, *args)
    finally:
        inputs.clear()


def _recipe_of(y: Tensor) -> _Recipe | None:
    recipe = None if is_dynamo_compiling() else _recipes.get(id(y))
    if recipe is None or not _is_worth_it(y):
        return None
    return recipe if recipe.versions == _versions(y, recipe.x, *recipe.arrays.values()) else None


def _is_worth_it(y: Any) -> bool:
    if torch.compiler.is_compiling() or type(y) is not Tensor or not y.requires_grad:
        return False
    if torch.jit.is_tracing() or y.numel() < FEWEST_ENTRIES:  # a trace would record the count
        return False
    return private.CAN_RECOMPUTE and private.is_eager() and torch.is_grad_enabled()


def _versions(*tensors: Tensor) -> list[int]:
    return list(map(private.version, tensors))
