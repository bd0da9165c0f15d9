"""A unit layer computes the activation before it again for its backward pass, and keeps no input.

The activation keeps its own input anyway, so that halves what a network holds between the passes.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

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


_recipes: dict[int, _Recipe] = {}  # by the id of the output


def remember(y: Any, spec: Spec, x: Tensor, arrays: dict[str, Tensor]) -> None:
    """Note that y is `spec.apply(x, arrays)`."""
    if _is_worth_it(y) and type(x) is Tensor and spec.keeps_its_input:
        output = weakref.ref(y, functools.partial(_recipes.pop, id(y)))
        _recipes[id(y)] = _Recipe(spec, x, arrays, _versions(y, x, *arrays.values()), output)


def without_keeping(y: Tensor, layer: Callable[..., Any], *args: Any) -> Any:
    """`layer(y, *args)`, where autograd saves what y was computed from in place of y."""
    recipe = None if is_dynamo_compiling() else _recipes.get(id(y))
    if recipe is None or not _is_worth_it(y):
        return layer(y, *args)
    if recipe.versions != _versions(y, recipe.x, *recipe.arrays.values()):
        return layer(y, *args)
    hooks = private.saved_tensors_hooks(False)
    address, (spec, x, arrays, *_) = y.data_ptr(), recipe
    inputs = [x]  # which the hooks must let go of, as they live as long as the graph
    held = list(map(Saved, arrays.values()))

    def pack_recipe(saved: Tensor) -> tuple[Saved, Any]:
        if saved.data_ptr() != address:
            return Saved(saved, hooks), None
        return Saved(inputs[0], hooks), (saved.shape, saved.stride(), inputs[0].stride())

    def unpack_recipe(packed: tuple[Saved, Any]) -> Tensor:
        saved, layout = packed[0].get(), packed[1]
        if layout is None:
            return saved
        if saved.stride() != layout[2]:  # the output's layout follows the input's
            saved = saved.new_empty_strided(saved.shape, layout[2]).copy_(saved)
        for each in held:
            each.get()  # which refuses a changed one
        with torch.enable_grad():  # the same route as before gives the same bits
            return spec.apply(saved.detach(), arrays).detach().as_strided(*layout[:2])

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack_recipe, unpack_recipe):
            return layer(y, *args)
    finally:
        inputs.clear()


def _is_worth_it(y: Any) -> bool:
    if torch.compiler.is_compiling() or type(y) is not Tensor or not y.requires_grad:
        return False
    if torch.jit.is_tracing() or y.numel() < FEWEST_ENTRIES:  # a trace would record the count
        return False
    return private.CAN_RECOMPUTE and private.is_eager() and torch.is_grad_enabled()


def _versions(*tensors: Tensor) -> list[int]:
    return list(map(private.version, tensors))
