"""Our CPU kernels inside XLA programs, behind its typed foreign function interface."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from math import prod
from typing import Any

import jax

from ogive.frameworks.jax import sharded
from ogive.graph.program import Program
from ogive.graph.walk import digest
from ogive.targets import geometry

_SMALL = 1 << 16  # below it, fusing a cheap function into its neighbours saves more than a kernel


def is_suitable(ctx: Any, program: Program) -> bool:
    """Whether a kernel can stand in for XLA's own code."""
    # An export must run where ogive is not installed.
    if ctx.module_context.lowering_parameters.for_export:
        return False
    if program.is_cheap and max(prod(aval.shape) for aval in ctx.avals_in) < _SMALL:
        return False
    # XLA cannot split a foreign call among devices.
    return not sharded.is_shared(ctx) and all(prod(aval.shape) for aval in ctx.avals_in)


def lower(ctx: Any, program: Program, operands: Sequence[Any]) -> Any:
    layouts = tuple(
        geometry.dense(aval.dtype.name, aval.shape, range(aval.ndim)) for aval in ctx.avals_in
    )
    return jax.ffi.ffi_lowering(_target(program, layouts)[0])(ctx, *operands)


@functools.cache
def _target(program: Program, layouts: tuple[geometry.Layout, ...]) -> tuple[str, object]:
    """A registered handler's name, and the memory that must outlive it.

    The name is the same in every process, as JAX's persistent compilation cache needs.
    """
    from ogive.targets.cpu import plan, xla

    handler = xla.Handler(plan.Plan(program, layouts))
    name = f"ogive_{digest((program.key, layouts))}"
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(handler.address)), "cpu")
    return name, handler
