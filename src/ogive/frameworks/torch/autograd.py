"""Our derivatives under torch's autograd and torch.func. Every rule runs another program."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_dynamo_compiling

import ogive.frameworks.torch as adapter
from ogive.frameworks.torch import kept, kernels, private
from ogive.frameworks.torch.kept import Dropped
from ogive.frameworks.torch.private import is_eager
from ogive.frameworks.torch.repeating import PLAIN, Passes, Ready, Run, Site, Way, spread
from ogive.frameworks.views import Views, inward, outward
from ogive.graph.program import Program
from ogive.graph.split import Split, on_arrays


def apply_directly(
    program: Program, values: Sequence[Any], views: Views = ()
) -> Sequence[Tensor] | None:
    """The short way for plain tensors, or else None. Call it only if `is_eager()`."""
    if type(first := values[0]) not in PLAIN or first.is_nested:
        return None
    calls = program.memo[site](views, torch.is_grad_enabled(), first.shape, len(values))
    ready = calls.prepare(values)
    return ready and ready[0](ready[1], *values)


def site(program: Program, views: Views, is_recording: bool, *_key: Any) -> Site[Way]:
    """For `apply_directly`. A caller that keeps one spares the search for it."""

    def find(values: Sequence[Any]) -> Ready[Way]:
        if not (ready := kernels.look_up(program, views, values)):
            return None
        wanted = [None if type(v) is float else is_recording and v.requires_grad for v in values]
        return program.memo[_way](views, ready[0], *wanted), ready[1]

    return Site(find)


def _way(program: Program, views: Views, launch: kernels.Launch, *wants: bool | None) -> Way:
    """`wants` has None for a number, and otherwise says whether a gradient is wanted."""
    if not any(wanted := tuple(map(bool, wants))):
        return lambda arguments, *_: launch.run(arguments, True)
    training, call, count = launch.training(wanted), (program, views), len(program.outputs)
    if count > 1 or None in wants or (training and training.dropped):
        how = training or launch.run
        return lambda arguments, *values: _apply_direct(call, (how, arguments), *values)[:count]

    def find(tensors: Sequence[Tensor]) -> Ready[Run]:
        vjp = training.split.backward if training else program.vjp(wanted)
        ready = kernels.look_up(vjp, views, tensors)
        return ready and (ready[0].run, ready[1])

    def recorded(cotangent: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        return _gradients(call, None, wanted, inputs, (cotangent,))

    return Passes(training.forward if training else launch.run, Site(find), recorded, wanted).way


def record_split(program: Program, training: kernels.Training, values: Sequence[Any]) -> Any:
    """The outputs of `program`, from a forward half that takes `values` as they are."""
    ready = training, list(values)
    return _apply_direct((program, ()), ready, *values)[: len(program.outputs)]


def record(
    program: Program, compute: Callable[[], Sequence[Tensor]], values: Sequence[Any]
) -> Sequence[Tensor]:
    """`compute()`, with the derivatives of `program` at one level of torch.func or of autograd."""
    modes = torch.is_grad_enabled(), private.is_forward_grad_enabled()

    def for_outer_levels() -> Sequence[Tensor]:  # a Function turns both off while it computes
        with torch.set_grad_enabled(modes[0]), private.set_forward_grad_enabled(modes[1]):
            return compute()

    apply = _OneLevel.apply if private.are_transforms_active() else _apply_recorded
    with private.allowing_one_level():
        return apply((program, ()), for_outer_levels, *values)


def _save(
    ctx: Any,
    call: tuple[Program, Views],
    values: Sequence[Any],
    split: Split | None = None,
    dropped: dict[int, Dropped] | None = None,
) -> Sequence[Tensor | None]:
    others: dict[int, Any] | None = dropped  # what is no tensor
    if float in map(type, values):
        others = {i: v for i, v in enumerate(values) if type(v) is float} | (dropped or {})
    if others:
        values = list(values)
        for i in others:
            values[i] = None
    ctx.call = call, split, others
    ctx.save_for_backward(*values)
    ctx.set_materialize_grads(False)
    return values


def _saved(ctx: Any) -> tuple[tuple[Program, Views], Split | None, tuple[Any, ...]]:
    (call, split, others), values = ctx.call, ctx.saved_tensors
    return call, split, tuple(map(others.get, range(len(values)), values) if others else values)


def _backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
    (program, views), split, values = _saved(ctx)
    wanted = ctx.needs_input_grad[2:]
    vjp, inputs = None, values + cotangents
    if split:
        inputs = _for_backward_half(split, values, cotangents)
        vjp = split.backward if inputs else None
    elif len(cotangents) == 1 and cotangents[0] is not None:  # the usual case, kept short
        vjp = program.memo[Program.vjp](wanted)
    else:
        given, inputs, views = _given(values, cotangents, views)
        vjp = program.vjp(wanted, given) if any(given) else None
    if vjp and not torch.is_grad_enabled():
        if is_eager() and (ready := kernels.prepare(vjp, inputs, views)):
            return spread(ready[0].run(ready[1], True), wanted)
        if split and torch.compiler.is_compiling() and not views:
            inputs = kept.as_tensors(inputs, inputs[program.inputs].new_zeros(0))
            return spread(adapter.operator.run(vjp, inputs), wanted)
    return _recorded_backward(ctx, *cotangents, saved=values)


def _for_backward_half(
    split: Split, saved: tuple[Any, ...], cotangents: tuple[Tensor | None, ...]
) -> tuple[Any, ...]:
    """Its arguments, or none if it does not fit."""
    if split.dropped:
        if split.order and kept.order_of(saved[-1], split.order) != split.order:
            return ()
        saved, cotangents = saved[:-1], cotangents[:-1]
    for cotangent in cotangents:
        if cotangent is None:
            return ()
    return saved[: split.forward.inputs] + cotangents + saved[split.forward.inputs :]


def _recorded_backward(
    ctx: Any, *cotangents: Tensor | None, saved: tuple[Any, ...] = ()
) -> tuple[Tensor | None, ...]:
    """A backward pass that may itself be differentiated or traced, so its views are torch's."""
    (call, split, _), wanted = ctx.call, tuple(ctx.needs_input_grad[2:])
    if all(cotangent is None for cotangent in cotangents):
        return (None,) * (2 + len(wanted))
    results = _gradients(call, split, wanted, saved or _saved(ctx)[2], cotangents)
    return spread(results, wanted)


def _gradients(
    call: tuple[Program, Views],
    split: Split | None,
    wanted: tuple[bool, ...],
    saved: tuple[Any, ...],
    cotangents: tuple[Tensor | None, ...],
) -> Sequence[Tensor]:
    program, views = call
    values = kept.as_tensors(saved[: len(wanted)], saved[-1])
    given, values, views = _given(values, cotangents[: len(program.shaped_as)], views)
    inputs = list(inward(values, views, torch.movedim) if views else values)
    if split is not None and split.order:
        inputs.append(kept.unpacked(saved[-2], inputs, kept.order_of(saved[-1], split.order)))
    # With all its inputs at hand, the plain vjp is the one that can be differentiated.
    source, which = (
        (split.backward, None) if split is not None and split.dropped else (program, wanted)
    )
    results = run_recorded(source, which, given, inputs)
    if views:
        own = [view for view, want in zip(views, wanted, strict=False) if want]
        results = [outward(r, view, torch.movedim) for r, view in zip(results, own, strict=True)]
    return results


def run_recorded(
    source: Program, wanted: Any, given: tuple[bool, ...], inputs: Sequence[Any]
) -> Sequence[Tensor]:
    """The results of `backward_program`, in a way that torch can differentiate and trace."""
    if is_dynamo_compiling():  # compiled autograd
        import ogive.frameworks.torch.dynamo as dynamo

        return dynamo.vjp_in_graph(source.key, wanted, given, *inputs)
    return adapter.routes.run(backward_program(source, wanted, given), inputs)


def backward_program(source: Program, wanted: Any, given: tuple[bool, ...]) -> Program:
    """The vjp of `source`. If `wanted` is None, that is a backward half already."""
    return on_arrays(source, given) if wanted is None else source.vjp(tuple(wanted), given)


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


class _Direct(torch.autograd.Function):
    """For the calls that are no `Passes`."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Views], ready: Any, *values: Any) -> Any:
        how, arguments = ready  # a `Training`, or else a launch's `run`
        if type(how) is not kernels.Training:
            _save(ctx, call, values)
            return how(arguments, False)
        split, forward, dropped, new_anchor = how
        results = forward(arguments, False)
        count = len(split.forward.outputs)
        anchor = (new_anchor(),) if dropped else ()
        _save(ctx, call, (*values, *results[count:], *anchor), split, dropped)
        return *results[:count], *anchor

    backward = staticmethod(_recorded_backward)  # which only compiled autograd calls


class _Rules:
    @staticmethod
    def forward(ctx: Any, call: tuple[Program, Views], compute: Any, *values: Any) -> Any:
        ctx.save_for_forward(*_save(ctx, call, values))
        return tuple(compute())

    backward = staticmethod(_recorded_backward)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, ...]:
        (program, _), _, values = _saved(ctx)
        program = program.jvp(tuple(tangent is not None for tangent in tangents[2:]))
        # torch has turned forward mode off here, which would hide this rule from outer levels.
        with private.set_forward_grad_enabled(True):
            inputs = [v if type(v) is float else unpack_dual(v, level=0)[0] for v in values]
            inputs += [tangent for tangent in tangents if tangent is not None]
            return tuple(adapter.routes.run(program, inputs))


class _Recorded(_Rules, torch.autograd.Function):
    """The kind that compiled autograd knows."""


class _OneLevel(_Rules, private.OneLevelFunction):
    """The kind that torch.func does not dispatch, as it has done that by now."""


_apply_direct, _apply_recorded = private.bare_apply(_Direct), private.bare_apply(_Recorded)
private.shorten_backward(_Direct, _backward)
