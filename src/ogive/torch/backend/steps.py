"""A node of Dynamo's graph as a step of a formula."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from ogive.frameworks.torch.kernels import DTYPES
from ogive.graph import ops, rows
from ogive.graph.calls import inline_calls
from ogive.graph.node import Node, make, number, var
from ogive.graph.program import FULL, ProgramFamily
from ogive.graph.walk import Definition, ordered, rewrite, size, substitute
from ogive.spellings import aten
from ogive.torch.backend import effects, nested
from ogive.torch.backend.examples import constant, example, is_dense, name_of, ranking_of, sizes
from ogive.torch.backend.probing import Arguments, Tiny, probe

# Calls that take no sizes, and so do the same on tiny tensors. The first are ATen's own names.
ELEMENTWISE = frozenset(aten.POINTWISE).difference(
    aten.VIEWS, ("copy", "empty_like", "new_empty", "new_zeros", "new_ones", "new_full")
) | {
    *("truediv", "true_divide", "divide", "multiply", "subtract", "negative", "absolute", "mod"),
    *("radd", "rmul", "rtruediv", "rpow", "floordiv", "invert", "and", "or", "xor", "clip", "pos"),
    *("float", "half", "bfloat16", "double", "bool", "to", "type", "type_as", "arctan"),
    *("logsigmoid", "special_expit", "special_erf", "special_erfc", "special_ndtr"),
}
_PROBED = ELEMENTWISE | {*aten.ALONG_ROW, "norm", "normalize"}
# With torch's slope, all its derivatives are polynomials in its value.
_TANH = Definition(ops.tanh(var(0)), (1 - var(1) * var(1),), smooth=True)
_NO_FORMULA = frozenset({"row_max", "position", "top", "loop", "expect"})
_JUMPS = frozenset({"floor", "round", "fmod"})
_LARGEST_FORMULA = 200  # operations
_HALVES = (torch.float16, torch.bfloat16)
NOISE = var(-1)  # 1 where dropout keeps an entry, else 0


class Operand(NamedTuple):
    node: fx.Node
    trailing: int = 0  # the axes of length 1 that go behind a per-channel vector


class Running(NamedTuple):
    """The running statistics that a BatchNorm updates."""

    mean: fx.Node
    variance: fx.Node
    momentum: float


@dataclass(frozen=True, eq=False)
class Step:
    """Variable i of `value` stands for operand i, which is a tensor or a number that varies."""

    value: Node
    operands: tuple[Operand, ...]
    differentiable: frozenset[int]
    saved: frozenset[int]  # the operands that torch keeps for the backward pass
    saves_result: bool = False
    axes: tuple[int, ...] = ()  # of its row, counted from the last
    groups: int = 0  # if not 0, the row is one of so many groups of channels
    running: Running | None = None
    keep: float | None = None  # the share of entries that dropout keeps
    cost: int = 1  # roughly, the passes that torch makes


def step_for(node: fx.Node) -> Step | None:
    """None if the node is no elementwise operation or norm on tensors that our kernels take."""
    if not (effects.is_known(node) and is_dense(node)) or "out" in node.kwargs:
        return None
    result = example(node)
    tensors = [each for each in node.all_input_nodes if isinstance(example(each), Tensor)]
    if not tensors or not all(map(is_dense, tensors)) or 0 in sizes(node):
        return None
    values = [result, *map(example, tensors)]
    if any(v.device != result.device or v.dtype not in (*DTYPES, torch.bool) for v in values):
        return None
    if len({v.dtype == torch.float64 for v in values if v.is_floating_point() and v.ndim}) > 1:
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), constant)
    try:
        rule = _BY_HAND.get(node.target)
        step = rule(*args, **kwargs) if rule else _probed(node, args, kwargs)
    except TypeError:  # an argument that the rule does not know, or a setting that varies
        return None
    if step is None or (node.target is functional.batch_norm and not _has_usual_layout(node)):
        return None
    if step.axes and len(sizes(step.operands[0].node)) < -step.axes[0]:
        return None
    found = {each.op for each in ordered(inline_calls([step.value]))}
    # In half precision a test or a jump would see other numbers than torch's, which are rounded.
    is_abrupt = result.dtype == torch.bool or found & _JUMPS
    if found & _NO_FORMULA or (is_abrupt and any(v.dtype in _HALVES for v in values)):
        return None
    return step


def _has_usual_layout(node: fx.Node) -> bool:
    """Contiguous or with channels last. For any other, Dynamo's example may be wrong."""
    axes = [axis for axis in ranking_of(node) if axis != 1]
    return axes == sorted(axes) and 1 not in ranking_of(node)[2:-1]


def _probed(node: fx.Node, args: Any, kwargs: Any) -> Step | None:
    if effects.plain_name(node) not in _PROBED or node.kwargs.get("requires_grad"):
        return None
    places = [each for each in node.all_input_nodes if constant(each) is each]
    tiny = []
    for each in places:
        value = example(each)
        if isinstance(value, Tensor):
            shape = tuple(1 if n == 1 else 2 for n in sizes(each))
            tiny.append(Tiny(value.dtype, shape, ranking_of(each), value.requires_grad))
        elif isinstance(value, torch.SymInt | torch.SymFloat) and example(node).is_floating_point():
            tiny.append(Tiny(torch.float64, (), (), False))
        else:
            return None
    function: Any = (
        getattr(Tensor, name_of(node), None) if node.op == "call_method" else node.target
    )
    found = probe(function, tuple(tiny), Arguments(args, kwargs, places))
    if not found or (found.ranking != ranking_of(node) and not _has_repeats(tiny)):
        return None
    name = effects.plain_name(node)
    if name in ("to", "type_as"):  # another tensor only lends its dtype, and need not broadcast
        places = places[:1]
    held = (i for i, each in enumerate(tiny) if each.dtype != torch.bool)
    (value,) = rewrite(
        [make("call", var(0), payload=_TANH) if name == "tanh" else found.value],
        replace={var(i): ops.stop_gradient(var(i)) for i in held if i not in found.differentiable},
    )
    operands = tuple(map(Operand, places))
    return Step(value, operands, found.differentiable, found.saved, found.saves_result, found.axes)


def _has_repeats(operands: Sequence[Tiny]) -> bool:
    """Whether one is expanded, so that its tiny copy has another layout."""
    return any(len(each.ranking) < each.shape.count(2) for each in operands)


def _from(formula: Callable[..., Node], *operands: Operand | float) -> Step:
    """A step for which torch keeps all operands if the first needs a gradient, as for a norm."""
    tensors = tuple(each for each in operands if isinstance(each, Operand))
    variables = map(var, range(len(tensors)))
    nodes = [next(variables) if isinstance(each, Operand) else number(each) for each in operands]
    everything = frozenset(range(len(tensors)))
    is_recorded = tensors and getattr(example(tensors[0].node), "requires_grad", False)
    return Step(formula(*nodes), tensors, everything, everything if is_recorded else frozenset())


def _optional(node: fx.Node | None, default: float, trailing: int = 0) -> Operand | float:
    return default if node is None else Operand(node, trailing)


def _last(count: int) -> tuple[int, ...]:
    return tuple(range(-count, 0))


def sums_of_batch_norm(x: Node) -> tuple[Node, Node]:
    """Of a row's entries, and of their squared distances from the mean."""
    centred = x - ops.stop_gradient(rows.mean(x))
    return ops.row_sum(x), ops.row_sum(centred * centred)


def _standardized(x: Node, weight: Node, bias: Node, eps: Node) -> Node:
    """The mean's derivative is a term of its own, so the backward pass finds its sums at once."""
    centred = x - ops.stop_gradient(rows.mean(x))
    drift = ops.derivative_only(rows.mean(centred))
    variance = rows.mean(centred * centred) - drift * drift
    return (centred - drift) * (1 / ops.sqrt(variance + eps)) * weight + bias


def _norm(x: Any, weight: Any, bias: Any, eps: Any, axes: tuple[int, ...], trailing: int) -> Step:
    affine = _optional(weight, 1, trailing), _optional(bias, 0, trailing)
    return replace(_from(_standardized, Operand(x), *affine, float(eps)), axes=axes)


def _layer_norm(
    input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Step:
    return _norm(input, weight, bias, eps, _last(len(example(normalized_shape))), 0)


def _rms_norm(
    input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Step | None:
    dtype = example(input).dtype
    if eps is None and dtype in _HALVES:  # its default differs among torch's versions
        return None
    step = _from(
        lambda x, w, eps: x * (1 / ops.sqrt(rows.mean(x * x) + eps)) * w,
        Operand(input),
        _optional(weight, 1),
        torch.finfo(dtype).eps if eps is None else float(eps),
    )
    return replace(step, axes=_last(len(example(normalized_shape))), cost=4)


def _group_norm(
    input: Any, num_groups: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Step | None:
    ndim = example(input).ndim
    if type(num_groups) is not int or type(sizes(input)[1]) is not int:
        return None
    return replace(_norm(input, weight, bias, eps, _last(ndim - 1), ndim - 2), groups=num_groups)


def _instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: Any = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step | None:
    behind = example(input).ndim - 2
    if running_mean or running_var or use_input_stats is not True:
        return None
    return _norm(input, weight, bias, eps, _last(behind), behind)


def _batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: Any = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Step | None:
    ndim = example(input).ndim
    if type(training) is not bool or (running_mean is None) != (running_var is None):
        return None
    if training:
        step = _norm(input, weight, bias, eps, (-ndim, *_last(ndim - 2)), ndim - 2)
        running = running_mean and Running(running_mean, running_var, float(momentum))
        return replace(step, running=running)
    step = _from(
        lambda x, mean, variance, w, b, eps: (
            (x - mean) * ops.precise(w / ops.sqrt(variance + eps)) + b
        ),
        Operand(input),
        Operand(running_mean, ndim - 2),
        Operand(running_var, ndim - 2),
        _optional(weight, 1, ndim - 2),
        _optional(bias, 0, ndim - 2),
        float(eps),
    )
    # A later call in training changes the statistics, and autograd does not notice.
    return replace(step, saved=step.saved - {1, 2})


def _prelu(input: Any, weight: Any) -> Step | None:
    if example(input).ndim < 2 or example(weight).ndim != 1:
        return None
    return _from(aten.POINTWISE["prelu"], Operand(input), Operand(weight, example(input).ndim - 2))


def _dropout(input: Any, p: Any = 0.5, training: Any = True, inplace: Any = False) -> Step | None:
    step = Step(var(0), (Operand(input),), frozenset([0]), frozenset())
    if training is False or (keep := 1 - float(p)) == 1:
        return step
    # Elsewhere one kernel of torch's draws the numbers and applies them.
    if training is not True or keep == 0 or not example(input).is_cpu:
        return None
    return replace(step, value=var(0) * (NOISE * (1 / keep)), keep=keep, cost=2)


def _formula(key: str, signature: Any, *values: Any) -> Step | None:
    program = ProgramFamily.find(key).program(signature)
    is_large = size(program.outputs) > _LARGEST_FORMULA
    if is_large or program.shaped_as != (FULL,) or "precise" in program.operations:
        return None
    operands = [Operand(each) if isinstance(each, fx.Node) else float(each) for each in values]
    step = _from(lambda *nodes: substitute(program.outputs[0], nodes), *operands)
    return replace(step, axes=(-1,) if program.has_rows else (), saved=frozenset(), cost=4)


_BY_HAND: dict[Any, Callable[..., Step | None]] = {
    **dict.fromkeys((functional.layer_norm, torch.layer_norm), _layer_norm),
    **dict.fromkeys((functional.rms_norm, torch.rms_norm), _rms_norm),
    **dict.fromkeys((functional.group_norm, torch.group_norm), _group_norm),
    **dict.fromkeys((functional.dropout, torch.dropout), _dropout),
    functional.instance_norm: _instance_norm,
    functional.batch_norm: _batch_norm,
    torch.prelu: _prelu,
    nested.formula: _formula,
}
