"""DTensors: each process runs the program on its own shard, so the forward pass sends nothing."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.graph.program import Program


def has_dtensor(values: Sequence[Any]) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(isinstance(value, module.DTensor) for value in values)


def apply(
    run: Callable[[Program, Sequence[Any]], Sequence[Tensor]],
    program: Program,
    values: Sequence[Any],
) -> Sequence[Tensor]:
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    lead = next(value for value in values if isinstance(value, DTensor))
    mesh = lead.device_mesh
    shapes = [getattr(value, "shape", ()) for value in values]
    full = torch.broadcast_shapes(*shapes)
    # For each axis of the mesh, the axis of the work that it splits, counted from the last.
    splits = [p.dim - lead.ndim if type(p) is Shard else None for p in lead.placements]
    splits = [
        None
        if axis is None or lead.shape[axis] != full[axis] or (program.has_rows and axis == -1)
        else axis
        for axis in splits
    ]

    def placements(shape: Sequence[int], where_broadcast: Any) -> list[Any]:
        def along(axis: int) -> Any:
            spans = -axis <= len(shape) and shape[axis] == full[axis]
            return Shard(len(shape) + axis) if spans else where_broadcast

        return [Replicate() if axis is None else along(axis) for axis in splits]

    def local(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if not isinstance(value, DTensor):
            value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
        value = value.redistribute(mesh, placements(value.shape, Replicate()))
        return value.to_local(grad_placements=placements(value.shape, Partial()))

    def joined(shard: Tensor, shape: Sequence[int]) -> Tensor:
        order = sorted(range(shard.ndim), key=lambda axis: -shard.stride()[axis])
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        where = placements(shape, Partial())
        return DTensor.from_local(shard, mesh, where, shape=torch.Size(shape), stride=strides)

    shards = run(program, [local(value) for value in values])
    return list(map(joined, shards, program.output_shapes(full, shapes)))
