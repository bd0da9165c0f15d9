"""The choice among the ways to run a program on torch's values."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Proxy

from ogive.frameworks.torch import (
    autograd,
    conversions,
    export,
    fx,
    kernels,
    namespace,
    operator,
    private,
    sharded,
    standard,
)
from ogive.frameworks.views import Views
from ogive.graph.node import CONDITIONS
from ogive.graph.program import CHEAP, Program
from ogive.graph.split import Split
from ogive.targets import handover
from ogive.targets.geometry import NUMBER, Layout

_SMALL = 1 << 16
_ARITHMETIC = CHEAP | {"div", "sqrt", "row_sum", "stop"}
_LARGEST_INLINE = 8 << 20  # from 32 MiB malloc maps new memory, and our huge pages gain more


def run(program: Program, values: Sequence[Any]) -> Sequence[Any]:
    """The outputs of `program`, by the first route that fits."""
    if private.is_eager() and (results := autograd.apply_directly(program, values)):
        return results
    if any(isinstance(value, Proxy) for value in values):
        return fx.record(program, values)
    values, dtype = conversions.convert(values)
    if sharded.has_dtensor(values):
        results = sharded.apply(run, program, values)
    elif export.is_active():
        results = export.apply(program, values)
    elif not private.HAS_OPERATOR_RULES:
        results = by_public_names(program, values)
    elif not private.is_autograd_reached() and is_better_inline(program, values):
        results = namespace.evaluate(program, values)  # elsewhere the operator's rule does this
    else:
        results = operator.run(program, values)
    return results if dtype is None else [result.to(dtype) for result in results]


def run_on_views(program: Program, values: Sequence[Any], views: Views) -> Sequence[Tensor] | None:
    """The same by a route that applies the views itself, if one fits."""
    if private.is_eager() and (results := autograd.apply_directly(program, values, views)):
        return results
    if export.is_active() and export.is_for_deployment():
        return standard.on_views(run, program, values, views)
    return None


def by_public_names(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    """The outputs as standard operators, in a torch that lacks what our operator's rules need."""
    _warn_of_missing_names()
    return export.with_derivatives(program, values)


@functools.cache
def _warn_of_missing_names() -> None:
    warnings.warn(
        f"torch {torch.__version__} lacks {', '.join(private.MISSING)}. Under transforms and "
        "compilers, ogive then runs as torch's own operations, which is slower. Upgrade ogive.",
        RuntimeWarning,
        stacklevel=2,
    )


def split_for_compiler(program: Program, values: Sequence[Any]) -> Split | None:
    """The halves that a compiler should get, chosen for the sizes that it was first given."""
    wanted = tuple(type(value) is not float and value.requires_grad for value in values)
    if not (torch.compiler.is_compiling() and torch.is_grad_enabled() and any(wanted)):
        return None
    if private.are_transforms_active() or private.is_in_forward_mode():
        return None
    layouts = [NUMBER if type(value) is float else _first_layout(value) for value in values]
    if any(None in layout.shape + layout.strides for layout in layouts):
        return None
    if not kernels.has_kernels(values[0].device):
        return None
    split = handover.choose(program, wanted, layouts)
    # A compiled graph cannot notice that a checkpoint has packed values again in another order.
    return split if split and list(split.order) == sorted(split.order) else None


def _first_layout(tensor: Tensor) -> Layout:
    """With None for a size that depends on data."""
    shape, strides = (tuple(map(private.first_size, n)) for n in (tensor.shape, tensor.stride()))
    return Layout(kernels.DTYPES[tensor.dtype], cast(Any, shape), cast(Any, strides))


def is_better_inline(program: Program, values: Sequence[Any]) -> bool:
    """Whether a compiler should get the value as operators, once autograd has our rules."""
    if not torch.compiler.is_compiling() or private.are_transforms_active():
        return False
    tensors = [value for value in values if type(value) is not float]
    if all(tensor.ndim == 0 for tensor in tensors):  # as in a kernel's template: flex attention
        return "expect" not in program.operations
    if not program.is_cheap:
        return _is_small_arithmetic(program, tensors)
    # Given a backward pass, the compiler would save its masks, which is several times as slow.
    if max(program.shaped_as) >= 0 and program.operations & CONDITIONS:
        return False
    if not tensors[0].is_cpu:  # where memory is no faster for being ours
        return True
    return all(type(size := tensor.numel()) is int and size < _LARGEST_INLINE for tensor in tensors)


def _is_small_arithmetic(program: Program, tensors: Sequence[Tensor]) -> bool:
    """As small unit weights are. A call of ours would take longer than the work."""
    if program.handover or not program.operations <= _ARITHMETIC or not tensors[0].is_cpu:
        return False
    return all(type(size := tensor.numel()) is int and size <= _SMALL for tensor in tensors)
