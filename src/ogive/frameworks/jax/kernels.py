"""Our CPU kernels inside XLA programs, behind its typed foreign function interface."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

import jax
import numpy as np
from jax.extend.mlir.dialects import stablehlo

from ogive.frameworks.jax import private
from ogive.graph.node import var
from ogive.graph.program import Program, program
from ogive.graph.walk import digest
from ogive.memo import Registry, fork_safe_lock
from ogive.targets import availability, geometry

_SMALL = 1 << 16  # below it, fusing a cheap function into its neighbours saves more than a kernel
_MOST_PERMANENT = 512

_handlers: dict[str, Any] = {}
_vacant: list[str] = []
_permanent: list[_Target] = []
_targets: Registry[_Target] = Registry()
_lock = fork_safe_lock()


def is_suitable(ctx: Any, program: Program) -> bool:
    """Whether a kernel can stand in for XLA's own code."""
    sizes = [prod(aval.shape) for aval in ctx.avals_in]
    return (
        _is_allowed(ctx)
        and all(sizes)
        and (max(sizes) >= _SMALL or not program.is_cheap)
        and _is_accepted()
    )


def can_call(ctx: Any) -> bool:
    return _is_allowed(ctx) and _is_accepted()


def _is_allowed(ctx: Any) -> bool:
    # XLA cannot split a foreign call among devices.
    return (
        availability.KERNELS_ARE_ON and private.can_call_kernels(ctx) and not private.is_shared(ctx)
    )


@functools.cache
def _is_accepted() -> bool:
    """Whether XLA takes our handler and calls it as we expect, which a later XLA may not."""
    x = np.array([1, 2, 3], np.float32)
    try:
        device = jax.local_devices(backend="cpu")[0]  # XLA looks at a handler once it has started
        layout = geometry.dense("float32", x.shape, [0])
        trial = _planned(program(2, [var(0) - 2 * var(1)]), (layout, layout))
        call = jax.ffi.ffi_call(trial.name, jax.ShapeDtypeStruct(x.shape, x.dtype))
        # In a thread of its own, which is inside none of the user's traces and settings.
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(_run_on, device, call, x, x * x).result()
        if result != [-1, -6, -15]:
            raise RuntimeError(f"a trial gave {result}")
    except Exception as error:
        availability.warn_of_fallback("XLA rejects ogive's kernels", error, "Upgrade ogive")
        return False
    return True


def _run_on(device: Any, function: Any, *arrays: np.ndarray) -> Any:
    with jax.transfer_guard("allow"), jax.disable_jit(False):
        return jax.jit(function)(*jax.device_put(arrays, device)).tolist()


def lower(ctx: Any, program: Program, operands: Sequence[Any]) -> Any:
    # Buffers have the row's axis back where it came from, so XLA cancels the transposes.
    layouts = tuple(_stored(aval, program.row_depth) for aval in ctx.avals_in)
    planned = _planned(program, layouts)
    orders, out_orders = (list(map(_order, each)) for each in (layouts, planned.plan.outputs))
    results = planned.call(
        ctx,
        list(map(_transpose, operands, orders)),
        list(map(_transposed, ctx.avals_in, orders)),
        list(map(_transposed, ctx.avals_out, out_orders)),
    )
    return [_transpose(r, np.argsort(o).tolist()) for r, o in zip(results, out_orders, strict=True)]


def _stored(aval: Any, row_depth: int) -> geometry.Layout:
    axes = list(range(aval.ndim))
    if aval.ndim > row_depth:
        axes.insert(aval.ndim - 1 - row_depth, axes.pop())
    return geometry.dense(aval.dtype.name, aval.shape, axes)


def _order(layout: geometry.Layout) -> list[int]:
    """The axes in memory. Those of length 1 are not moved for their own sake."""
    order = geometry.memory_order([layout], layout.shape)
    long = [axis for axis in order if layout.shape[axis] > 1]
    return sorted(order) if long == sorted(long) else order


def _transposed(aval: Any, order: list[int]) -> Any:
    return jax.core.ShapedArray([aval.shape[axis] for axis in order], aval.dtype)


def _transpose(value: Any, order: list[int]) -> Any:
    return value if order == sorted(order) else stablehlo.transpose(value, order)


class _Target:
    """A plan behind a registered handler's name. XLA cannot unregister one.

    The first names are the same in every process, as JAX's persistent compilation cache needs, and
    so they keep their plans. Later ones pass to another plan once no executable holds this object.
    """

    def __init__(self, key: str, plan: Any) -> None:
        self.plan = plan
        self.is_permanent = len(_permanent) < _MOST_PERMANENT
        if self.is_permanent:
            self.name = _register(f"ogive_{key}")
            _permanent.append(self)
        else:
            self.name = _vacant.pop() if _vacant else _register(f"ogive_lent_{len(_handlers)}")
            weakref.finalize(self, _vacant.append, self.name)
        _handlers[self.name].assign(plan)

    def call(self, ctx: Any, operands: Sequence[Any], inputs: list[Any], outputs: list[Any]) -> Any:
        """Lower a call, for buffers of these types."""
        if not self.is_permanent:
            private.keep_alive(ctx, self)
        return jax.ffi.ffi_lowering(self.name)(private.with_types(ctx, inputs, outputs), *operands)


def target(description: object, plan: Callable[[], Any]) -> _Target:
    """The one for all plans of this description."""
    key = digest(description)
    with _lock:
        return _targets.intern(key, lambda: _Target(key, plan()))


def _planned(program: Program, layouts: tuple[geometry.Layout, ...]) -> _Target:
    from ogive.targets.cpu.plan import Plan

    return target((program.key, layouts), lambda: Plan(program, layouts))


def _register(name: str) -> str:
    from ogive.targets.cpu.xla import Handler

    handler = _handlers[name] = Handler()
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(handler.address)), "cpu")
    return name
