"""The primitive. Its derivative, transpose and batching rules each bind it to another program."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ogive.frameworks.batching import batched
from ogive.frameworks.jax import jet, kernels, namespace, private, sharded, stand_ins
from ogive.graph.program import ROW, Program

_primitive = Primitive("ogive")
_primitive.multiple_results = True


def apply(program: Program, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    return _primitive.bind(*sharded.varying_alike(values), program=program)


@_primitive.def_abstract_eval
def _output_types(*avals: Any, program: Program) -> list[Any]:
    shape = namespace.Namespace().broadcast_shapes(*(aval.shape for aval in avals))

    def like_outputs(*values: jax.Array) -> list[jax.Array]:
        # JAX's own rules say how a broadcast result is sharded.
        full: Any = sum(
            jax.lax.expand_dims(v, range(len(shape) - v.ndim)).astype(values[0].dtype)
            for v in values
        )
        return [
            values[shaped_as]
            if shaped_as >= 0
            else full.sum(-1, keepdims=True)
            if shaped_as == ROW
            else full
            for shaped_as in program.shaped_as
        ]

    return [aval.update(weak_type=False) for aval in jax.make_jaxpr(like_outputs)(*avals).out_avals]


def _jvp(values: Sequence[Any], tangents: Sequence[Any], *, program: Program) -> Any:
    given, moving = stand_ins.without_zeros(tangents)
    return apply(program, values), apply(program.jvp(given), [*values, *moving])


def _transpose(cotangents: Sequence[Any], *values: Any, program: Program) -> list[Any]:
    wanted = tuple(map(ad.is_undefined_primal, values))
    given = [cotangent for cotangent in cotangents if type(cotangent) is not ad.Zero]
    if not given:
        return [None] * len(values)
    known = [value for value in values if not ad.is_undefined_primal(value)]

    def stand_in(aval: Any) -> jax.Array:
        """The program is linear in this input, so its derivative reads only the input's type."""
        same = [value for value in known if jax.typeof(value) == aval]
        return same[0] if same else ad.instantiate_zeros(ad.Zero(aval))

    inputs = [stand_in(v.aval) if want else v for v, want in zip(values, wanted, strict=True)]
    transposed = program.vjp(wanted, tuple(type(c) is not ad.Zero for c in cotangents))
    results = iter(apply(transposed, inputs + given))
    return [next(results) if want else None for want in wanted]


def _batch(values: Sequence[Any], axes: Sequence[int | None], *, program: Program) -> Any:
    size = next(v.shape[axis] for v, axis in zip(values, axes, strict=True) if axis is not None)
    outputs = batched(apply, jnp, program, values, axes, size)
    return outputs, [0] * len(outputs)


def _lower(ctx: Any, *operands: Any, program: Program) -> Any:
    if sharded.is_explicit(ctx):
        run = sharded.on_each_shard(
            functools.partial(_primitive.bind, program=program), program, ctx
        )
    else:
        run = functools.partial(namespace.evaluate, program, shared=private.is_shared(ctx))
    return mlir.lower_fun(run)(ctx, *operands)


def _lower_on_cpu(ctx: Any, *operands: Any, program: Program) -> Any:
    if sharded.is_explicit(ctx) or not kernels.is_suitable(ctx, program):
        return _lower(ctx, *operands, program=program)
    return kernels.lower(ctx, program, operands)


_primitive.def_impl(functools.partial(stand_ins.run_compiled, _primitive))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _batch
private.register_jet_rule(_primitive, jet.rule(apply))
mlir.register_lowering(_primitive, _lower)
mlir.register_lowering(_primitive, _lower_on_cpu, platform="cpu")
