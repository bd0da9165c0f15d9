"""What one call of a graph keeps for its backward pass.

A cheap operation leaves a *recipe* for its result, if its arguments are kept anyway, have recipes
themselves, or are small. Whenever autograd is about to keep that result or a view of it, it gets
the recipe. So no recipe adds to what is kept, and each is followed once at most.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ogive.frameworks.torch.private import saved_tensors_hooks
from ogive.frameworks.torch.repeating import PLAIN
from ogive.frameworks.torch.saved import Saved, version

_LONGEST_CHAIN = 4  # of recipes, whose results are all in memory when the last is followed


class Tape:
    """Use it in a `with`. A user's own saved-tensor hooks see all that it keeps."""

    def __init__(self) -> None:
        self._outer = saved_tensors_hooks(False)
        self.count = 0  # of the tensors that have been kept
        self._kept: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._recipes: weakref.WeakKeyDictionary[Any, _Recipe] = weakref.WeakKeyDictionary()

    def __enter__(self) -> Self:
        self._hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _unpack)
        self._hooks.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._hooks.__exit__()
        del self._hooks
        self._recipes.clear()  # the hooks live as long as autograd's graph

    def offer(
        self,
        result: Tensor,
        compute: Callable[..., Tensor],
        arguments: Sequence[Any],
        outside: Container[int],
        start: int,
    ) -> None:
        """Note that `compute(*arguments)` gives `result`, which has memory of its own.

        The caller may change the arguments whose places are `outside`. So those are copied, unless
        the operation itself has kept them, after `count` was `start`.
        """
        if not _is_dense(result) or result.storage_offset():
            return
        storage, depth, sources = result.untyped_storage(), 0, list(arguments)
        room = storage.nbytes() // 2
        for i, each in enumerate(arguments):
            if isinstance(each, Tensor):
                if not _is_dense(each) or (own := each.untyped_storage()) is storage:
                    return
                if recipe := self._recipe_for(each, own):
                    sources[i], depth = _View(recipe, each), max(depth, recipe.depth)
                    continue
                is_new = self._kept.get(own, 0) <= (start if i in outside else 0)
                sources[i] = _Pending(each, is_new and i in outside)
                room -= (each.nbytes if i in outside else own.nbytes()) if is_new else 0
        if room >= 0 and depth < _LONGEST_CHAIN and storage not in self._kept:
            self._recipes[storage] = _Recipe(result, compute, sources, depth + 1)

    def _recipe_for(self, tensor: Tensor, storage: Any) -> _Recipe | None:
        recipe = self._recipes.get(storage)
        is_same = recipe and (recipe.version, recipe.dtype) == (
            version(tensor),
            tensor.dtype,
        )
        return recipe if is_same and not (tensor.is_neg() or tensor.is_conj()) else None

    def _pack(self, tensor: Tensor) -> _View | Saved:
        if _is_dense(tensor):
            storage = tensor.untyped_storage()
            if (recipe := self._recipe_for(tensor, storage)) and recipe.is_valid():
                recipe.keep_sources(self._keep)
                return _View(recipe, tensor)
            return self._keep(tensor)
        return Saved(tensor, self._outer)

    def _keep(self, tensor: Tensor) -> Saved:
        self._kept[tensor.untyped_storage()] = self.count = self.count + 1
        return Saved(tensor, self._outer)


@torch.compiler.disable
def _unpack(packed: _View | Saved) -> Tensor:
    return packed.get()


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) in PLAIN and tensor.layout is torch.strided and not tensor.is_nested


class _Pending:
    """An argument of a recipe that nothing has asked for yet."""

    def __init__(self, tensor: Tensor, needs_copy: bool) -> None:
        self.tensor, self.needs_copy, self.version = tensor, needs_copy, version(tensor)


class _View:
    def __init__(self, recipe: _Recipe, tensor: Tensor) -> None:
        self.recipe, self._geometry = (
            recipe,
            (tensor.shape, tensor.stride(), tensor.storage_offset()),
        )

    def get(self) -> Tensor:
        return self.recipe.get().as_strided(*self._geometry)


class _Recipe:
    """It holds its result from the first use until the last node that needs it has run."""

    def __init__(
        self, result: Tensor, compute: Callable[..., Tensor], sources: list[Any], depth: int
    ) -> None:
        self.version, self.dtype, self.depth = version(result), result.dtype, depth
        self._layout, self._compute, self._sources = (
            (result.shape, result.stride()),
            compute,
            sources,
        )
        self._result: Tensor | None = None

    def is_valid(self) -> bool:
        return all(
            version(each.tensor) == each.version
            if type(each) is _Pending
            else type(each) is not _View or each.recipe.is_valid()
            for each in self._sources
        )

    def keep_sources(self, keep: Callable[[Tensor], Saved]) -> None:
        for i, each in enumerate(self._sources):
            if type(each) is _Pending:
                tensor = each.tensor
                self._sources[i] = keep(tensor.detach().clone() if each.needs_copy else tensor)
            elif type(each) is _View:
                each.recipe.keep_sources(keep)

    def get(self) -> Tensor:
        sources = self._sources
        if self._result is None:
            arguments = [each.get() if type(each) in (_View, Saved) else each for each in sources]
            with torch.no_grad():
                result = self._compute(*arguments)
                if result.stride() != self._layout[1] or result.storage_offset():
                    result = result.new_empty_strided(*self._layout).copy_(result)
            self._result, self._sources = result.detach(), []
        return self._result
