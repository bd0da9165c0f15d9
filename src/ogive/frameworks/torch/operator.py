"""One custom operator for all programs, so that compilers and dispatch modes can see a kernel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import kernels, namespace
from ogive.graph.program import Program, find
from ogive.targets import geometry

_LARGEST_INLINE = 8 << 20  # from 32 MiB malloc maps new memory, and our huge pages gain more

_library = torch.library.Library("ogive", "DEF")
# `numbers` take the `places` among the inputs that the tensors leave open.
_library.define(
    "run(str program, bool inferring, Tensor[] tensors, float[] numbers, int[] places) -> Tensor[]",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides),
)


def run(program: Program, values: Sequence[Any], inferring: bool) -> Sequence[Tensor]:
    if torch.compiler.is_compiling() and _is_better_inline(program, values):
        return [result.clone() for result in namespace.evaluate(program, values)]
    places = [i for i, value in enumerate(values) if type(value) is float]
    tensors = [value for value in values if type(value) is not float]
    return torch.ops.ogive.run.default(
        program.key, inferring, tensors, [values[i] for i in places], places
    )


def _is_better_inline(program: Program, values: Sequence[Any]) -> bool:
    # Given a backward pass, the compiler would save its masks, which is several times as slow.
    if not program.is_cheap or max(program.like) >= 0:
        return False
    sizes = [value.numel() for value in values if type(value) is not float]
    return all(type(size) is int and size < _LARGEST_INLINE for size in sizes)


def _merge(values: list[Any], numbers: list[float], places: list[int]) -> list[Any]:
    for place, number in zip(places, numbers, strict=True):
        values.insert(place, float(number))
    return values


def _compute(
    key: str, inferring: bool, tensors: list[Tensor], numbers: list[float], places: list[int]
) -> Sequence[Tensor]:
    program, values = find(key), _merge(list(tensors), numbers, places) if places else tensors
    if not (ready := kernels.prepare(program, values)):
        # A subclass that has come this far is an ordinary tensor underneath.
        values = [v if type(v) is float else v.as_subclass(Tensor) for v in values]
        ready = kernels.prepare(program, values)
    if ready:
        return ready[0].run(ready[1], inferring)
    outputs = zip(_allocate(program, values), namespace.evaluate(program, values), strict=True)
    return [output.copy_(result) for output, result in outputs]


def _fake(
    key: str, inferring: bool, tensors: list[Tensor], numbers: list[float], places: list[int]
) -> list[Tensor]:
    return _allocate(find(key), _merge(list(tensors), numbers, places))


def _allocate(program: Program, values: Sequence[Any]) -> list[Tensor]:
    layouts = [
        geometry.NUMBER
        if type(v) is float
        else geometry.Layout(kernels.DTYPES[v.dtype], tuple(v.shape), v.stride())
        for v in values
    ]
    full = namespace.Namespace(values[0].device).broadcast_shapes(*(each.shape for each in layouts))
    return [
        values[0].new_empty_strided(out.shape, out.strides, dtype=kernels.BY_NAME[out.dtype])
        for out in geometry.output_layouts(program, layouts, full)
    ]


_library.impl("run", _compute, "CompositeExplicitAutograd")
torch.library.register_fake("ogive::run", _fake, lib=_library)
