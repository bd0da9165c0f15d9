"""A chain on a CPU, in one native call each way.

XLA spends more on a small layer's steps, and on copies in and out of a scan, than on arithmetic.
Three primitives take the scan's place: the forward pass, its tangent, and the transpose of that.
Whatever else a transformation asks for, it gets from the scan.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import compress
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ogive.frameworks.jax import kernels, scanned
from ogive.frameworks.jax.stand_ins import in_some, stand_in, vmapped, without_zeros
from ogive.graph.chain import Chain
from ogive.targets import availability
from ogive.targets.cpu.chains import limits
from ogive.targets.cpu.processors import thread_limit

_MOST_PRODUCTS = 1 << 31  # in a layer. It is high, as a scan copies its weights and outputs.
_FEWEST_IN_TURN = 1 << 12  # entries that are kept. Smaller networks are quicker side by side.


def run(chain: Chain, *inputs: Array) -> Array:
    """The last layer's output. The inputs are x, the first layer's weights, the other layers', each
    kind of array with a row for each layer, and any masks, which get no gradient. All have one
    dtype."""
    forward = _forward.bind if _gains(inputs) else _scanned_forward
    return forward(*inputs, chain=chain, is_training=False)[0]


def _gains(inputs: Sequence[Array]) -> bool:
    types, x, width = list(map(jax.typeof, inputs)), inputs[0], inputs[-1].shape[-1]
    is_alone = jax.default_backend() == "cpu" and jax.device_count() == 1
    if not (is_alone and availability.KERNELS_ARE_ON and x.dtype in (jnp.float32, jnp.float64)):
        return False
    is_plain = all(type(each.size) is int and each.sharding.mesh.empty for each in types)
    shapes = x.shape, (*x.shape[:-1], width)
    return is_plain and all(limits.gains(n, width, _MOST_PRODUCTS) for n in shapes)


def _scanned_forward(*inputs: Array, chain: Chain, is_training: bool) -> Sequence[Array]:
    return scanned.forward(chain, is_training)(*inputs)


def _scanned_tangent(kept: Array, *values: Array, chain: Chain, moving: Any) -> Sequence[Array]:
    """`values` are the inputs, and the tangents of those that move."""
    inputs, tangents = values[: len(moving)], values[len(moving) :]
    function = in_some(scanned.forward(chain, False), inputs, moving)
    return jax.jvp(function, [*compress(inputs, moving)], [*tangents])[1]


def _scanned_backward(*values: Array, chain: Chain, moving: Any) -> Sequence[Array]:
    """`values` are the inputs, y's cotangent, and what was kept."""
    *inputs, cotangent, _ = values
    function = in_some(scanned.forward(chain, False), inputs, moving)
    return list(jax.vjp(function, *compress(inputs, moving))[1]([cotangent]))


def _y_and_kept(chain: Chain, inputs: Sequence[Any], is_training: bool) -> list[Any]:
    (*batch, _), (depth, width) = inputs[0].shape, inputs[3].shape
    shapes = (*batch, width), (chain.kept_size(prod(batch), width, depth, is_training),)
    return [jax.core.ShapedArray(shape, inputs[0].dtype) for shape in shapes]


def _forward_types(*inputs: Any, chain: Chain, is_training: bool) -> list[Any]:
    return _y_and_kept(chain, inputs, is_training)[: 1 + is_training]


def _tangent_types(kept: Any, *values: Any, chain: Chain, moving: Any) -> list[Any]:
    return _forward_types(*values, chain=chain, is_training=False)


def _backward_types(*values: Any, chain: Chain, moving: Any) -> list[Any]:
    return [each.update(weak_type=False) for each in compress(values, moving)]


def _jvp(inputs: Any, tangents: Any, *, chain: Chain, is_training: bool) -> Any:
    y, kept = _forward.bind(*inputs, chain=chain, is_training=True)
    moving, given = without_zeros(tangents)
    (tangent,) = _tangent.bind(kept, *inputs, *given, chain=chain, moving=moving)
    # What is kept needs no tangent, as only a native call reads it.
    return ([y, kept], [tangent, ad.Zero(jax.typeof(kept))]) if is_training else ([y], [tangent])


def _transpose(cotangents: Any, kept: Array, *values: Any, chain: Chain, moving: Any) -> Any:
    inputs, tangents = values[: len(moving)], values[len(moving) :]
    cotangent = ad.instantiate_zeros(cotangents[0])
    gradients = _backward.bind(*inputs, cotangent, kept, chain=chain, moving=moving)
    pairs = zip(gradients, tangents, strict=True)
    return [None] * (1 + len(inputs)) + [g if ad.is_undefined_primal(t) else None for g, t in pairs]


def _batch_forward(inputs: Any, axes: Any, *, chain: Chain, is_training: bool) -> Any:
    if _are_parameters_batched(chain, axes):
        return _for_ensemble(_forward, inputs, axes, chain=chain, is_training=is_training)
    # More samples for the same parameters are just a larger batch.
    places = 0, *[None] * (2 + chain.arrays), *[1] * chain.has_masks
    y = run(chain, *jax.vmap(lambda *each: each, tuple(axes), places)(*inputs))
    kept = jax.vmap(scanned.forward(chain, True), tuple(axes))(*inputs)[1:] if is_training else []
    return [y, *kept], [0] * (1 + is_training)


def _batch_backward(values: Any, axes: Any, **options: Any) -> Any:
    if _are_parameters_batched(options["chain"], axes):
        return _for_ensemble(_backward, values, axes, **options)
    return vmapped(_scanned_backward, values, axes, **options)


def _are_parameters_batched(chain: Chain, axes: Any) -> bool:
    return any(axis is not None for axis in axes[1 : 3 + chain.arrays])


def _for_ensemble(primitive: Primitive, values: Any, axes: Any, **options: Any) -> Any:
    """Its networks have no work in common, so they take turns."""
    batched = [axis is not None for axis in axes]
    moved = [v if a is None else jnp.moveaxis(v, a, 0) for v, a in zip(values, axes, strict=True)]
    one = [jax.ShapeDtypeStruct(v.shape[n:], v.dtype) for v, n in zip(moved, batched, strict=True)]
    if _y_and_kept(options["chain"], one, True)[1].size < _FEWEST_IN_TURN:
        return vmapped(_SCANNED[primitive], values, axes, **options)
    function = in_some(partial(primitive.bind, **options), moved, batched)
    results = jax.lax.map(lambda own: function(*own), [*compress(moved, batched)])
    return results, [0] * len(results)


def _lower_on_cpu(primitive: Primitive, ctx: Any, *operands: Any, **options: Any) -> Any:
    if not kernels.can_call(ctx):
        return mlir.lower_fun(_SCANNED[primitive])(ctx, *operands, **options)
    from ogive.targets.cpu.chains import passes, stacked  # which load the compiler of kernels

    chain, inputs, is_training = options["chain"], ctx.avals_in, options.get("is_training", True)
    if is_backward := primitive is _backward:
        results, wanted = inputs[: 3 + chain.arrays], options["moving"]
    else:
        results, wanted = _y_and_kept(chain, inputs, is_training), (True, is_training)
    (*batch, fan_in), (depth, width) = inputs[0].shape, inputs[3].shape
    sizes = inputs[0].dtype.name, prod(batch), fan_in, width, depth, is_training, thread_limit()
    which = passes.Sizes(*sizes), is_backward, wanted[0]
    key = chain.activation.key, len(chain.numbers), *chain[2:], *which
    target = kernels.target(key, partial(stacked.runnable, chain, *which))
    numbers = np.array([*chain.numbers, 0.0]).view(np.uint32)  # JAX may have no 64-bit types
    types = [jax.core.ShapedArray(numbers.shape, numbers.dtype), *inputs]
    outputs = target.call(ctx, [mlir.ir_constant(numbers), *operands], types, list(results))
    return list(compress(outputs, wanted))


_forward = stand_in("ogive_chain", _scanned_forward, _forward_types)
_tangent = stand_in("ogive_chain_tangent", _scanned_tangent, _tangent_types)
_backward = stand_in("ogive_chain_backward", _scanned_backward, _backward_types)
_SCANNED: dict[Primitive, Any] = {_forward: _scanned_forward, _backward: _scanned_backward}

ad.primitive_jvps[_forward] = _jvp
ad.primitive_transposes[_tangent] = _transpose
batching.primitive_batchers[_forward] = _batch_forward
batching.primitive_batchers[_backward] = _batch_backward
mlir.register_lowering(_forward, partial(_lower_on_cpu, _forward), platform="cpu")
mlir.register_lowering(_backward, partial(_lower_on_cpu, _backward), platform="cpu")
