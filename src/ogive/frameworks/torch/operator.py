"""One custom operator for all programs, so that compilers and dispatch modes can see a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import kernels, namespace
from ogive.graph.program import Program, find
from ogive.targets import geometry

_library = torch.library.Library("ogive", "DEF")
# `numbers` take the `places` among the inputs that the tensors leave open.
_library.define(
    "run(str program, Tensor[] tensors, float[] numbers, int[] places) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def run(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    places = [i for i, value in enumerate(values) if type(value) is float]
    tensors = [value for value in values if type(value) is not float]
    return torch.ops.ogive.run.default(program.key, tensors, [values[i] for i in places], places)


def _merge(tensors: list[Tensor], numbers: list[float], places: list[int]) -> list[Any]:
    values: list[Any] = list(tensors)
    for place, number in zip(places, numbers, strict=True):
        values.insert(place, float(number))
    return values


def _compute(key: str, tensors: list[Tensor], *numbers: Any) -> list[Tensor]:
    # A subclass that has come this far is an ordinary tensor underneath.
    inputs: Any = (
        [t if type(t) in kernels.PLAIN else t.as_subclass(Tensor) for t in tensors],
        *numbers,
    )
    program, values = find(key), _merge(*inputs)
    if ready := kernels.prepare(program, values):
        return list(ready[0](ready[1]))
    outputs = zip(_allocate(key, *inputs), namespace.evaluate(program, values), strict=True)
    return [output.copy_(result) for output, result in outputs]


def _allocate(key: str, *inputs: Any) -> list[Tensor]:
    values = _merge(*inputs)
    layouts = [
        geometry.NUMBER
        if type(v) is float
        else geometry.Layout(kernels.DTYPES[v.dtype], tuple(v.shape), v.stride())
        for v in values
    ]
    full = namespace.Namespace(values[0].device).broadcast_shapes(*(each.shape for each in layouts))
    return [
        values[0].new_empty_strided(out.shape, out.strides, dtype=kernels.BY_NAME[out.dtype])
        for out in geometry.output_layouts(find(key), layouts, full)
    ]


_library.impl("run", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("ogive::run", _allocate, lib=_library)
