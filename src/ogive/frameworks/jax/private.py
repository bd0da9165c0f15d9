"""Everything of JAX and Flax that ogive uses and that they do not promise to keep.

Most of it lies behind the context that a lowering rule is given. Each function says what it gains.
Where JAX lacks it, the answer is the one under which a call runs as XLA's own operations.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

PACKAGE = "jax._src"  # an error from there shows that a user's function is written for JAX


def can_call_kernels(ctx: Any) -> bool:
    """Not in an export, which must run where ogive is not installed."""
    try:
        module = ctx.module_context
        is_complete = hasattr(module, "add_host_callback") and hasattr(ctx, "replace")
        return is_complete and not module.lowering_parameters.for_export
    except AttributeError:
        return False


def keep_alive(ctx: Any, value: object) -> None:
    """Until the executable's last run has ended, which lets us free a kernel after that."""
    ctx.module_context.add_host_callback(lambda: value)


def with_types(ctx: Any, inputs: list[Any], outputs: list[Any]) -> Any:
    """The context for a call on transposed buffers, which spares a copy of each."""
    return ctx.replace(avals_in=inputs, avals_out=outputs)


def is_shared(ctx: Any) -> bool:
    """Whether the compiler may split the operation that is being lowered among devices."""
    try:
        axes = ctx.module_context.axis_context
        if hasattr(axes, "mesh"):  # inside shard_map, where each device has whole arrays of its own
            return set(axes.manual_axes) != set(axes.mesh.axis_names)
        return axes.num_devices > 1
    except AttributeError:
        return True


def register_jet_rule(primitive: Any, rule: Callable[..., Any]) -> None:
    """Taylor mode has no public way in. Without this one, `jet` raises its own error."""
    with contextlib.suppress(ImportError):
        from jax.experimental.jet import jet_rules

        jet_rules[primitive] = rule


def may_intercept(linen_module: Any) -> bool:
    """Whether Linen's `intercept_methods` is at work. Otherwise an MLP may skip its submodules'
    calls, which about doubles the speed of a narrow one's gradient."""
    return bool(getattr(linen_module, "_global_interceptor_stack", True))
