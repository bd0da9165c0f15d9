"""PyTorch tensors. `routes.run` decides how each call is computed."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from ogive.frameworks.adapter import Adapter
from ogive.frameworks.torch import autograd, export, routes
from ogive.frameworks.torch.repeating import PLAIN
from ogive.frameworks.views import Views
from ogive.graph.program import ProgramFamily


class TorchAdapter(Adapter):
    def moveaxis(self, array: Any, source: Any, destination: Any) -> Any:
        return torch.movedim(array, source, destination)

    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]
    ) -> Sequence[Tensor]:
        if is_dynamo_compiling():
            import ogive.frameworks.torch.dynamo as dynamo

            return dynamo.in_graph(family.key, signature, *values)
        return routes.run(family.program(signature), values)

    def call_without_reshaping(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any], views: Views
    ) -> Sequence[Tensor] | None:
        if is_dynamo_compiling():
            return None
        return routes.run_on_views(family.program(signature), values, views)

    def asarray(self, value: Any) -> Tensor:
        if isinstance(value, Proxy):
            raise TypeError(
                "torch.fx.symbolic_trace knows no shapes, which a function along an axis needs. "
                "Call it from a function that is marked with torch.fx.wrap, or use torch.export."
            )
        return value

    def promote(self, x: Tensor, other: Tensor) -> Tensor:
        return x.to(torch.promote_types(x.dtype, other.dtype))

    def is_concrete(self, value: Tensor) -> bool:
        if torch.compiler.is_compiling() or not autograd.is_eager():
            return False
        return type(value) in PLAIN and value.is_cpu

    def can_pair_halves(self, packed: Tensor) -> bool:
        """The standard operators of an export do better on two arrays than on rows of two.

        For deployment, `standard.on_views` splits the array, as torch does.
        """
        return not export.is_active() or (not is_dynamo_compiling() and export.is_for_deployment())


ADAPTER = TorchAdapter()
