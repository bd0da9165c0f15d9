"""Calls that are like the last one, with as little Python as possible.

In a small network a line of Python takes about as long as a layer's arithmetic. So all decisions
are made once, and formulas and chains share one autograd node, which then stays in the cache.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import private
from ogive.frameworks.torch.private import is_eager

PLAIN = frozenset({Tensor, torch.nn.Parameter})
_KNOWN = PLAIN | {float}

type Ready[T] = tuple[T, list[Any]] | None  # with an address or a number for each value
type Run = Callable[[Any, bool], Sequence[Tensor]]  # as `kernels.Launch.run`
type Way = Callable[..., Sequence[Tensor]]  # the outputs, from the addresses and then the values


class Site[T]:
    """Remembers what `find` chose for the last values. Their number must not change."""

    __slots__ = "_find", "_last"

    def __init__(self, find: Callable[[Sequence[Any]], Ready[T]]) -> None:
        self._find = find
        # A test of the tensors, and the choice. If there were numbers, also all the values' types,
        # and which were tensors.
        self._last: tuple[Any, ...] = private.likeness_to(), None, None, None

    def prepare(self, values: Sequence[Any]) -> Ready[T]:
        are_alike, choice, types, are_tensors = self._last
        if not types:
            if are_alike(*values) and all(addresses := list(map(Tensor.data_ptr, values))):
                return choice, addresses
        elif types == list(map(type, values)) and are_alike(*compress(values, are_tensors)):
            arguments = [each if type(each) is float else each.data_ptr() for each in values]
            if all(compress(arguments, are_tensors)):
                return choice, arguments
        if (ready := self._find(values)) and _KNOWN.issuperset(types := list(map(type, values))):
            are_tensors = [each is not float for each in types]
            are_alike = private.likeness_to(list(compress(values, are_tensors)))
            self._last = are_alike, ready[0], None if all(are_tensors) else types, are_tensors
        return ready


def spread(gradients: Iterable[Any], wanted: Sequence[bool]) -> tuple[Any, ...]:
    """The result of a backward pass. Our nodes have two arguments before their inputs."""
    remaining = iter(gradients)
    return None, None, *[next(remaining) if want else None for want in wanted]


class Passes:
    """A call with one output, whose backward pass gets all its inputs.

    `forward` gives the output and then whatever it keeps. `backward` takes the inputs, the
    cotangent and what was kept, and gives the gradients that are `wanted`. `recorded` takes the
    cotangent and the inputs, and gives the same such that torch can trace it.
    """

    __slots__ = "backward", "forward", "inputs", "recorded", "spread", "wanted", "way"

    def __init__(
        self,
        forward: Run,
        backward: Site[Run],
        recorded: Callable[..., Sequence[Tensor]],
        wanted: tuple[bool, ...],
    ) -> None:
        self.forward, self.backward, self.recorded = forward, backward, recorded
        self.inputs, self.wanted = len(wanted), wanted
        # From None and then the gradients. It is quicker, but Dynamo cannot trace it.
        self.spread = operator.itemgetter(*(place or 0 for place in spread(count(1), wanted)))
        self.way: Way = functools.partial(_apply, self)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, addresses: Any, *inputs: Tensor) -> tuple[Tensor]:
        y, *kept = passes.forward(addresses, False)
        ctx.passes = passes
        ctx.save_for_backward(*inputs, *kept)
        ctx.set_materialize_grads(False)
        return (y,)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
        """Which only compiled autograd calls."""
        return _recorded(ctx.passes, cotangent, ctx.saved_tensors)


def _backward(ctx: Any, cotangent: Tensor | None) -> tuple[Tensor | None, ...]:
    passes, saved = ctx.passes, ctx.saved_tensors  # which hooks may have changed
    if cotangent is None or torch.is_grad_enabled() or not is_eager():
        return _recorded(passes, cotangent, saved)
    tensors = [*saved]
    tensors.insert(passes.inputs, cotangent)
    if not (ready := passes.backward.prepare(tensors)) and cotangent.layout is torch.strided:
        tensors[passes.inputs] = cotangent.contiguous()
        ready = passes.backward.prepare(tensors)
    if not ready:
        return _recorded(passes, cotangent, saved)
    return passes.spread((None, *ready[0](ready[1], True)))


def _recorded(passes: Passes, cotangent: Tensor | None, saved: Sequence[Tensor]) -> tuple[Any, ...]:
    if cotangent is None:
        return (None,) * (2 + passes.inputs)
    return spread(passes.recorded(cotangent, *saved[: passes.inputs]), passes.wanted)


_apply = private.bare_apply(_Node)
private.shorten_backward(_Node, _backward)
