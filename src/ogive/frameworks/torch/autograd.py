"""Our derivatives under torch's autograd and torch.func. Every rule runs another program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._C._functorch import TransformType, get_interpreter_stack, is_legacy_batchedtensor
from torch.autograd import forward_ad

from ogive.frameworks import batching
from ogive.frameworks.torch import export, kernels, namespace, operator, sharded
from ogive.frameworks.views import Views, inward, outward
from ogive.graph.program import Program


def is_eager() -> bool:
    """Whether nothing is watching or transforming torch's operations."""
    return not (
        _are_functorch_transforms_active()
        or _len_torch_dispatch_stack()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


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


def apply(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    """The general way, for floating-point tensors on one device."""
    if sharded.has_dtensor(values):
        return sharded.apply(apply, program, values)
    if torch.compiler.is_exporting() or _is_tracing() or _is_functionalizing():
        return export.apply(program, values)
    if any(isinstance(value, Tensor) and is_legacy_batchedtensor(value) for value in values):
        # grad(is_grads_batched=True) has a vmap of its own, which knows only built-in operators.
        return namespace.evaluate(program, values)
    return _General.apply(program, not torch.is_grad_enabled(), *values)


def _is_functionalizing() -> bool:
    """torch.func.functionalize takes no custom autograd functions."""
    return any(each.key() == TransformType.Functionalize for each in get_interpreter_stack() or ())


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
    return call, tuple(map(numbers.get, range(len(values)), values)) if numbers else values


def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    (program, views), values = _saved(ctx)
    wanted = ctx.needs_input_grad[2:]
    if len(cotangents) == 1 and cotangents[0] is not None:  # nearly always, so kept short
        program, values = program.vjp(wanted), values + cotangents
    elif given := [cotangent for cotangent in cotangents if cotangent is not None]:
        program = program.vjp(wanted, tuple(cotangent is not None for cotangent in cotangents))
        values = (*values, *cotangents)
        views = tuple(view for view, v in zip(views, values, strict=False) if v is not None)
        values = (*values[: len(wanted)], *given)
    else:
        return (None,) * (2 + len(wanted))
    ready: Any = (
        is_eager() and not torch.is_grad_enabled() and kernels.prepare(program, values, views)
    )
    if not ready:
        results = _apply_recording(program, values, views)
    elif kept := getattr(ctx, "kept", None):
        results = ready[0].run_on_kept(ready[1], kept)
    else:
        results = ready[0].run(ready[1], True)
    if len(results) == len(wanted):
        return None, None, *results
    remaining = iter(results)
    return None, None, *[next(remaining) if want else None for want in wanted]


def _apply_recording(vjp: Program, values: Sequence[Any], views: Views) -> Sequence[Tensor]:
    """A backward pass that may itself be differentiated or traced, so its views are torch's."""
    if not views:
        return apply_directly(vjp, values) or apply(vjp, values)
    results = _apply_recording(vjp, inward(values, views, torch.movedim), ())
    return [outward(r, views[i], torch.movedim) for r, i in zip(results, vjp.like, strict=True)]


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Views], ready: Any, *values: Any) -> Any:
        _save(ctx, call, values)
        launch, arguments = ready
        if not launch.can_keep:
            return launch.run(arguments, False)
        outputs, ctx.kept = launch.run_keeping(arguments, call[0].vjp(ctx.needs_input_grad[2:]))
        return outputs

    backward = staticmethod(_backward)


# torch wraps both directions in Python, for torch.func and for rules that are not used here.
_apply_direct = super(torch.autograd.Function, _Direct).apply
_Direct._backward_cls.apply = _backward


class _General(torch.autograd.Function):
    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        program, inferring, *values = inputs
        return tuple(operator.run(program, values, inferring))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_forward(*_save(ctx, (inputs[0], ()), inputs[2:]))

    backward = staticmethod(_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        (program, _), values = _saved(ctx)
        program = program.jvp(tuple(tangent is not None for tangent in tangents[2:]))
        return tuple(apply(program, [*values, *(t for t in tangents if t is not None)]))

    @staticmethod
    def vmap(
        info: Any, in_dims: Sequence[int | None], program: Program, _: bool, *values: Any
    ) -> Any:
        outputs = batching.batched(apply, torch, program, values, in_dims[2:], info.batch_size)
        return tuple(outputs), (0,) * len(outputs)
