"""PyTorch tensors. `routes.run` decides how each call is computed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ogive.frameworks.torch import autograd, export, kernels, routes
from ogive.frameworks.views import Views
from ogive.graph.program import Family

moveaxis = torch.movedim


def asarray(value: Any) -> Tensor:
    if isinstance(value, Proxy):
        raise TypeError(
            "torch.fx.symbolic_trace knows no shapes, which a function along an axis needs. Call "
            "it from a function that is marked with torch.fx.wrap, or use torch.export."
        )
    return value


def promote(x: Tensor, other: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, other.dtype))


def is_concrete(value: Tensor) -> bool:
    """Whether reading the value neither breaks a trace nor waits for a device."""
    if torch.compiler.is_compiling() or not autograd.is_eager():
        return False
    return type(value) in kernels.PLAIN and value.is_cpu


def needs_halves(packed: Tensor) -> bool:
    """The standard operators of an export do better on two arrays than on rows of two.

    For deployment, `standard.on_views` splits the array, as torch does.
    """
    return export.is_active() and (is_dynamo_compiling() or not export.is_for_deployment())


def call(family: Family, variant: Hashable, values: Sequence[Any]) -> Sequence[Tensor]:
    if is_dynamo_compiling():
        import ogive.frameworks.torch.dynamo as dynamo

        return dynamo.in_graph(family.key, variant, *values)
    return routes.run(family.program(variant), values)


def call_directly(
    family: Family, variant: Hashable, values: Sequence[Any], views: Views
) -> Sequence[Tensor] | None:
    if is_dynamo_compiling():
        return None
    return routes.run_on_views(family.program(variant), values, views)
