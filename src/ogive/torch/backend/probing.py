"""What a call of torch computes, read from the ATen operators that it runs on tiny tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ogive.graph.node import Node, condition, number, refuse, var
from ogive.spellings import aten
from ogive.torch.backend.examples import ranking
from ogive.torch.backend.private import TorchDispatchMode

_RESHAPES = aten.VIEWS - {"alias", "expand"}


class Tiny(NamedTuple):
    """Enough of an operand to make a small tensor like it."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    ranking: tuple[int, ...]
    requires_grad: bool


class Probed(NamedTuple):
    """Variable i stands for operand i."""

    value: Node
    axes: tuple[int, ...]  # those that it reduces, counted from the last
    differentiable: frozenset[int]
    saved: frozenset[int]  # the operands that torch keeps for the backward pass
    saves_result: bool
    ranking: tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def probe(
    function: Callable[..., Any], operands: tuple[Tiny, ...], call: Arguments
) -> Probed | None:
    """`function` on arguments that have `operands` in them. None if no formula can do the same."""
    with ThreadPoolExecutor(1) as pool:  # a new thread is free of the caller's modes and hooks
        try:
            return pool.submit(_probe, function, operands, call).result()
        except Exception:  # torch then runs the call, and reports what is wrong with it
            return None


class Arguments:
    """A call's arguments, with a gap for each of the nodes `operands`.

    Two are equal if they read the same, so 1 and 1.0 differ.
    """

    def __init__(self, args: Any, kwargs: Any, operands: Sequence[fx.Node]) -> None:
        gaps: dict[fx.Node, Any] = {each: _Gap(i) for i, each in enumerate(operands)}
        self._both = fx.map_arg((args, kwargs), gaps.__getitem__)
        self._text = repr(self._both)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Arguments) and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)

    def on(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        args, kwargs = fx.node.map_aggregate(
            self._both, lambda each: values[each.place] if type(each) is _Gap else each
        )
        return function(*args, **kwargs)


@dataclass
class _Gap:
    place: int


def _probe(function: Callable[..., Any], operands: Sequence[Tiny], call: Arguments) -> Probed:
    def new(operand: Tiny, requires_grad: bool) -> Tensor:
        rest = [axis for axis in range(len(operand.shape)) if axis not in operand.ranking]
        order = *rest, *operand.ranking
        ones = torch.empty_permuted(operand.shape, order, dtype=operand.dtype).fill_(1)
        return ones.requires_grad_(requires_grad and ones.is_floating_point())

    tensors = [new(each, each.requires_grad).clone() for each in operands]
    saved: set[Any] = set()
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.add(tensor.untyped_storage()), lambda _: torch.empty(0)
    )
    with hooks, _Recorder(tensors) as recorder:
        result = call.on(function, tensors)

    leaves = [new(each, True) for each in operands]
    moving = [i for i, leaf in enumerate(leaves) if leaf.requires_grad]
    again = call.on(function, [leaf.clone() for leaf in leaves])
    slopes: Sequence[Any] = [None] * len(moving)
    if again.requires_grad:
        slopes = torch.autograd.grad(again.sum(), [leaves[i] for i in moving], allow_unused=True)
    return Probed(
        recorder.nodes[result],
        recorder.axes,
        frozenset(i for i, slope in zip(moving, slopes, strict=True) if slope is not None),
        frozenset(i for i, tensor in enumerate(tensors) if tensor.untyped_storage() in saved),
        result.untyped_storage() in saved,
        ranking(result.shape, result.stride()),
    )


class _Recorder(TorchDispatchMode):
    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self.nodes = {tensor: _typed(var(i), tensor) for i, tensor in enumerate(operands)}
        self.axes: tuple[int, ...] = ()
        self._squeezed: set[Tensor] = set()  # statistics whose axes no longer line up

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, aten.name_of(op)
        if not aten.has(op) or name in _RESHAPES:
            refuse(name)

        def read(each: Any) -> Any:
            if isinstance(each, Tensor) and each in self._squeezed and name != "detach":
                refuse("it goes on from a statistic that has lost its axes")
            return self.nodes[each] if isinstance(each, Tensor) else each

        def require_row(dim: Any) -> None:
            ndim = args[0].ndim
            dims = [dim] if isinstance(dim, int) else dim or range(ndim)
            axes = tuple(sorted(each % ndim - ndim for each in dims))
            if not axes or self.axes not in ((), axes):
                refuse("it has no row, or several")
            self.axes = axes

        nodes = aten.evaluate(op, *fx.node.map_aggregate((args, kwargs), read), require_row)
        results = op(*args, **kwargs)
        pairs = (
            [(results, nodes)] if isinstance(results, Tensor) else zip(results, nodes, strict=True)
        )
        for tensor, node in pairs:
            self.nodes[tensor] = _typed(node, tensor)
            if name in aten.ALONG_ROW and tensor.ndim < args[0].ndim:
                self._squeezed.add(tensor)
        return results


def _typed(node: Any, tensor: Tensor) -> Node:
    if tensor.dtype == torch.bool:
        return condition(node)
    return number(node) if tensor.is_floating_point() else refuse("it computes with integers")
