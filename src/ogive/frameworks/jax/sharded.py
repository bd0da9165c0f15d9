"""Several devices. Where types say how arrays are sharded, each device runs on its own shard."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from ogive.graph.program import Program

Function = Callable[..., Sequence[jax.Array]]


def varying_alike(values: Sequence[jax.Array]) -> list[jax.Array]:
    """Under shard_map, the values typed as varying over every mesh axis that any of them does.

    The transpose of this cast sums a shared parameter's gradient over the devices.
    """
    axes = [jax.typeof(value).manual_axis_type.varying for value in values]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [
        jax.lax.pcast(v, m, to="varying") if m else v for v, m in zip(values, missing, strict=True)
    ]


def is_explicit(ctx: Any) -> bool:
    return any(aval.sharding.mesh.explicit_axes for aval in ctx.avals_in)


def on_each_shard(run: Function, program: Program, ctx: Any) -> Function:
    """`run`, which takes whole arrays, for the explicitly sharded ones that `ctx` describes."""
    mesh = next(a.sharding.mesh for a in ctx.avals_in if a.sharding.mesh.explicit_axes)
    # The mesh axes that split each axis of the work, which is counted from the last.
    splits: dict[int, Any] = {}
    for aval in ctx.avals_in:
        splits |= {
            axis - aval.ndim: s for axis, s in enumerate(aval.sharding.spec) if s is not None
        }
    if program.has_rows:
        splits.pop(-1, None)

    def spec(aval: Any) -> PartitionSpec:
        sizes = enumerate(aval.shape, -aval.ndim)
        return PartitionSpec(*(None if size == 1 else splits.get(axis) for axis, size in sizes))

    inputs, outputs = (tuple(map(spec, avals)) for avals in (ctx.avals_in, ctx.avals_out))

    def local(*shards: jax.Array) -> tuple[jax.Array, ...]:
        summed = ([n for n in _names(splits.values()) if n not in _names(out)] for out in outputs)
        return tuple(map(jax.lax.psum, run(*shards), map(tuple, summed)))

    mapped = jax.shard_map(
        local,
        mesh=mesh,
        in_specs=inputs,
        out_specs=outputs,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def whole(*values: jax.Array) -> list[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            results = mapped(*map(jax.sharding.reshard, values, inputs))
            return [*map(jax.sharding.reshard, results, (a.sharding.spec for a in ctx.avals_out))]

    return whole


def _names(splits: Any) -> list[str]:
    return jax.tree.leaves(list(splits))
