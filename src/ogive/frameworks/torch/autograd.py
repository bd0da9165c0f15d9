"""Our derivatives under torch's autograd and torch.func. Every rule runs another program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

import ogive.frameworks.torch as adapter
from ogive.frameworks.torch import kernels
from ogive.frameworks.views import Views, inward, outward
from ogive.graph.program import Program


def is_eager() -> bool:
    """Whether nothing is watching or transforming torch's operations."""
    return not (
        _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or (_is_torch_function_mode_enabled() and is_watched())
    )


def is_watched() -> bool:
    """Whether a mode sees torch's operations, before autograd or after it."""
    is_early = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return is_early or _len_torch_dispatch_stack() > 0


def is_reached() -> bool:
    """Whether operators go through their autograd rules, as they do not in inference mode."""
    key = torch._C.DispatchKey.AutogradFunctionality
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(key)


def apply_directly(
    program: Program, values: Sequence[Any], views: Views = ()
) -> Sequence[Tensor] | None:
    """The short way, for plain tensors in eager mode; else None."""
    if not is_eager() or not (ready := kernels.prepare(program, values, views)):
        return None
    launch, arguments = ready
    if torch.is_grad_enabled():
        for value in values:
            if type(value) is not float and value.requires_grad:
                return _apply_direct((program, views), ready, *values)
    return launch.run(arguments, True)


def record(
    program: Program, compute: Callable[[], Sequence[Tensor]], values: Sequence[Any]
) -> Sequence[Tensor]:
    """`compute()`, with the derivatives of `program` at one level of torch.func or of autograd."""
    modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def for_outer_levels() -> Sequence[Tensor]:  # a Function turns both off while it computes
        with torch.set_grad_enabled(modes[0]), forward_ad._set_fwd_grad_enabled(modes[1]):
            return compute()

    with enable_single_level_autograd_function():
        return _apply_one_level((program, ()), for_outer_levels, *values)


def _save(ctx: Any, call: tuple[Program, Views], values: Sequence[Any]) -> Sequence[Tensor | None]:
    numbers = None
    for value in values:
        if type(value) is float:
            numbers = {i: value for i, value in enumerate(values) if type(value) is float}
            values = [None if i in numbers else value for i, value in enumerate(values)]
            break
    ctx.call = call, numbers
    ctx.save_for_backward(*values)
    ctx.set_materialize_grads(False)
    return values


def _saved(ctx: Any) -> tuple[tuple[Program, Views], tuple[Any, ...]]:
    (call, numbers), values = ctx.call, ctx.saved_tensors
    return call, tuple(map(numbers.get, range(len(values)), values) if numbers else values)


def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    (program, views), values = _saved(ctx)
    wanted = ctx.needs_input_grad[2:]
    if len(cotangents) == 1 and cotangents[0] is not None:  # nearly always, so kept short
        vjp, inputs = program.vjp(wanted), values + cotangents
    else:
        given, inputs, views = _given(values, cotangents, views)
        if not any(given):
            return (None,) * (2 + len(wanted))
        vjp = program.vjp(wanted, given)
    ready: Any = is_eager() and not torch.is_grad_enabled() and kernels.prepare(vjp, inputs, views)
    if not ready:
        return _recorded_backward(ctx, *cotangents, saved=values)
    if kept := getattr(ctx, "kept", None):
        results = ready[0].run_on_kept(ready[1], kept)
    else:
        results = ready[0].run(ready[1], True)
    return (None, None, *results) if len(results) == len(wanted) else _spread(results, wanted)


def _recorded_backward(
    ctx: Any, *cotangents: Tensor | None, saved: tuple[Any, ...] = ()
) -> tuple[Tensor | None, ...]:
    """A backward pass that may itself be differentiated or traced, so its views are torch's."""
    (program, views), wanted = ctx.call[0], tuple(ctx.needs_input_grad[2:])
    given, values, views = _given(saved or _saved(ctx)[1], cotangents, views)
    if not any(given):
        return (None,) * (2 + len(wanted))
    inputs = inward(values, views, torch.movedim) if views else values
    if is_dynamo_compiling():  # compiled autograd
        import ogive.frameworks.torch.dynamo as dynamo

        results = dynamo.vjp_in_graph(program.key, wanted, given, *inputs)
    else:
        results = adapter.routes.run(program.vjp(wanted, given), inputs)
    if views:
        own = [view for view, want in zip(views, wanted, strict=False) if want]
        results = [outward(r, view, torch.movedim) for r, view in zip(results, own, strict=True)]
    return _spread(results, wanted)


def _given(
    values: tuple[Any, ...], cotangents: tuple[Tensor | None, ...], views: Views
) -> tuple[tuple[bool, ...], tuple[Any, ...], Views]:
    """Which outputs have a cotangent, and the vjp's inputs with their views."""
    values += cotangents
    return (
        tuple(cotangent is not None for cotangent in cotangents),
        tuple(value for value in values if value is not None),
        tuple(view for view, value in zip(views, values, strict=False) if value is not None),
    )


def _spread(results: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor | None, ...]:
    remaining = iter(results)
    return None, None, *[next(remaining) if want else None for want in wanted]


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Views], ready: Any, *values: Any) -> Any:
        _save(ctx, call, values)
        launch, arguments = ready
        if not launch.can_keep:
            return launch.run(arguments, False)
        outputs, ctx.kept = launch.run_keeping(arguments, call[0].vjp(ctx.needs_input_grad[2:]))
        return outputs

    backward = staticmethod(_recorded_backward)  # which only compiled autograd calls


class _OneLevel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Views], compute: Any, *values: Any) -> Any:
        ctx.save_for_forward(*_save(ctx, call, values))
        return tuple(compute())

    backward = staticmethod(_recorded_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        (program, _), values = _saved(ctx)
        program = program.jvp(tuple(tangent is not None for tangent in tangents[2:]))
        # torch has turned forward mode off here, which would hide this rule from outer levels.
        with forward_ad._set_fwd_grad_enabled(True):
            inputs = [v if type(v) is float else torch._unpack_dual(v, 0)[0] for v in values]
            inputs += [tangent for tangent in tangents if tangent is not None]
            return tuple(adapter.routes.run(program, inputs))


# torch wraps both directions in Python, to dispatch for torch.func, which is done by now.
_apply_direct = super(torch.autograd.Function, _Direct).apply
_apply_one_level = super(torch.autograd.Function, _OneLevel).apply
_Direct._backward_cls.apply = _backward
