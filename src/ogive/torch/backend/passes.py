"""Running a region's program, and its derivatives of any order.

A kernel's row is one axis. A row of several axes, as BatchNorm's is, takes one elementwise pass for
each round of sums, and the backward pass and a recomputation start from those sums.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ogive.frameworks.torch import autograd, kernels, private, routes
from ogive.frameworks.torch.kept import Dropped
from ogive.frameworks.torch.repeating import PLAIN
from ogive.graph import ops
from ogive.graph.calls import inline_calls, inline_undeclared, without_steering
from ogive.graph.derivatives import pull_back, total
from ogive.graph.limits import one_job
from ogive.graph.node import CONDITIONS, ONE, ZERO, Node, TraceError, condition, make, number, var
from ogive.graph.program import FULL, ROW, Program, Shape, program
from ogive.graph.walk import frontier, ordered, rewrite
from ogive.memo import Memo, Registry, memoized
from ogive.targets import geometry

_MOST_NODES = 2000
_COUNT = ops.row_sum(ONE)
_plans: Registry[Plan] = Registry()


def without_guards(roots: Sequence[Node]) -> list[Node]:
    """With torch's slopes at NaN. A NaN that is masked later must not reach a gradient."""
    return rewrite(inline_undeclared(roots), lambda n: n.args[1] if n.op == "passing_nan" else n)


def is_plain(values: Sequence[Any]) -> bool:
    """Whether kernels may take them, with nothing that watches or transforms the call."""
    try:
        for value in values:
            if isinstance(value, Tensor) and not (type(value) in PLAIN and value.data_ptr()):
                return False
    except RuntimeError:  # it has no memory of its own, as a sparse or batched tensor
        return False
    return autograd.is_eager()


class Plan:
    """A program whose input 0 is only a pattern, for the precision and the layout of the result.

    Attributes:
        source: The program that is differentiated.
        values: The graphs that are computed for its outputs.
        axes: Those of a row that is summed in passes of its own, or none.
        joints: Values on the way, which the backward pass goes through in turn.
        always_kept: How many of the first inputs stay connected to the gradients.
    """

    def __init__(
        self,
        source: Program,
        values: Sequence[Node],
        axes: Shape,
        joints: Sequence[Node] = (),
        always_kept: int = 0,
    ) -> None:
        self.source, self.values, self.axes = source, tuple(values), axes
        self.joints, self.always_kept = joints, always_kept
        self.is_statistic = source.shaped_as == (ROW,)
        self.memo = Memo(self)
        self._whole = None if axes else program(source.inputs, values, source.shaped_as)

    @staticmethod
    def of(inputs: int, results: Sequence[Node], axes: Shape, is_statistic: bool) -> Plan:
        """The one plan for a region whose steps have these results. The last is its own."""
        *joints, smooth = without_guards(results)
        joints = joints if smooth.args else []
        if is_statistic:
            source = program(inputs, [smooth / _COUNT], [ROW])
        else:
            source = program(inputs, [smooth])
        key = program(inputs, results).key, axes, is_statistic
        return _plans.intern(key, lambda: Plan(source, results[-1:], axes, joints))

    @memoized
    def vjp(self, wanted: tuple[bool, ...], given: tuple[bool, ...]) -> Plan:
        source = _step_by_step(self, wanted) if self.joints else self.source.vjp(wanted, given)
        return Plan(source, source.outputs, self.axes, (), self.always_kept or self.source.inputs)

    @memoized
    def kept(self, wanted: tuple[bool, ...]) -> frozenset[int]:
        """The inputs that the backward pass needs."""
        slopes = self.vjp(wanted, (True,) * len(self.values)).values
        return frozenset(range(self.always_kept)).union(*(slope.free for slope in slopes))  # type: ignore[arg-type]

    @functools.cached_property
    def is_too_large(self) -> bool:
        """Whether it is a high derivative that would take long to compile."""
        return len(ordered(inline_calls(self.values))) > _MOST_NODES

    @memoized
    def passed_on(self, wanted: tuple[bool, ...]) -> list[int]:
        """The inputs whose gradient is the cotangent itself, as in a residual sum."""
        if self.source.shaped_as != (FULL,):
            return []
        vjp = self.vjp(wanted, (True,))
        pairs = zip(vjp.source.shaped_as, vjp.values, strict=True)
        return [i for i, slope in pairs if slope is var(self.source.inputs)]

    def run(self, values: Sequence[Any], known: Sums | None = None) -> tuple[Any, Sums | None]:
        """The outputs, which autograd does not record, and the sums that they took."""
        if self._whole:
            return _launch(self._whole, values), None
        return self._in_passes(_launch, values, known)

    def apply(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """The outputs, in a way that can be differentiated."""
        if self.is_too_large:
            return _node_by_node(self, values)
        if is_plain(values):
            with contextlib.suppress(TraceError):  # its own derivative is too large to trace
                return record(self, [], *values)
            return _node_by_node(self, values)
        if self._whole:
            return _dispatch(self._whole, values)
        return self._in_passes(_dispatch, values, None)[0]

    def _in_passes(self, launch: Any, values: Sequence[Any], known: Sums | None) -> Any:
        shapes = tuple(getattr(value, "shape", ()) for value in values)
        count, row, per_row = self._rows(shapes, values[0].dtype, values[0].device)
        nodes, tensors = known or ((), ())
        *summing, last, nodes = self._passes(per_row, nodes, launch is _launch)
        values = [*values, row, count, *tensors]
        for each in summing:
            values += launch(each, values)
        sums = Sums(nodes, values[len(shapes) + 2 :])
        if self.is_statistic:  # the last pass is over the rows alone
            values[: len(shapes)] = [
                v if i in per_row else 0.0 for i, v in enumerate(values[: len(shapes)])
            ]
        return launch(last, values), sums

    @memoized
    def _rows(self, shapes: Any, dtype: torch.dtype, device: torch.device) -> Any:
        """A row's length, a pattern for sums, and the inputs that have one value for each row."""
        full = geometry.broadcast(shapes)
        shape = tuple(1 if axis in self.axes else n for axis, n in enumerate(full, -len(full)))
        strides = geometry.dense("", shape, range(len(shape))).strides
        row = Dropped(torch.promote_types(dtype, torch.float32), shape, strides, device)
        per_row = frozenset(
            i
            for i, own in enumerate(shapes)
            if all(len(own) < -axis or own[axis] == 1 for axis in self.axes)
        )
        return float(math.prod(full[axis] for axis in self.axes)), row, per_row

    @memoized
    def _passes(self, per_row: frozenset[int], known: tuple[Node, ...], is_final: bool) -> Any:
        """The programs, and last the sums in the order in which they join the inputs.

        Unless `is_final`, the passes will be differentiated one by one.
        """
        row = self.source.inputs
        outputs = without_steering(self.values) if is_final else self.values
        names = {_COUNT: var(row + 1)} | {n: var(i) for i, n in enumerate(known, row + 2)}
        sums, programs = list(known), []

        def is_shared(node: Node) -> bool:
            return all(i in per_row or i >= row for i in node.free)  # type: ignore[operator]

        def one_pass(roots: Sequence[Node], shaped_as: Sequence[int]) -> Program:
            roots = rewrite(roots, replace=names)
            shared = frontier(roots, lambda n: is_shared(n) and n.op not in CONDITIONS)
            once = {node: ops.precise(node) for node in shared if node.args and node.free}
            return program(row + 2 + len(sums), rewrite(roots, replace=once), shaped_as)

        def unknown(roots: Sequence[Node]) -> list[Node]:
            return [node for node in ordered(roots, skip=names) if node.op == "row_sum"]

        while ready := [node for node in unknown(outputs) if not unknown(node.args)]:
            terms = rewrite([node.args[0] for node in ready], replace=names)
            constants = {
                n: t * names[_COUNT] for n, t in zip(ready, terms, strict=True) if is_shared(t)
            }
            if not constants:
                programs.append(one_pass(terms, [row] * len(terms)))
                constants = {node: var(i) for i, node in enumerate(ready, row + 2 + len(sums))}
                sums += ready
            names |= constants
        shaped_as = (FULL,) if self.is_statistic else self.source.shaped_as
        return *programs, one_pass(outputs, shaped_as), tuple(sums)


@one_job()
def _step_by_step(plan: Plan, wanted: tuple[bool, ...]) -> Program:
    """The vjp by a reverse sweep, as torch finds it. All inputs then share each slope."""
    source = plan.source
    places = [i for i, want in enumerate(wanted) if want]
    (root,) = source.outputs
    joints = [n for n in dict.fromkeys(plan.joints) if n.args and n.free.intersection(places)]
    names = {
        joint: var(i) for i, joint in enumerate(joints, source.inputs + 1) if joint is not root
    }
    meanings = {name: joint for joint, name in names.items()}
    terms: dict[Node, list[Node | None]] = collections.defaultdict(
        list, {root: [var(source.inputs)]}
    )
    for joint in [root, *reversed(names)]:
        if (cotangent := total(terms[joint])) is not None:
            earlier = {each: name for each, name in names.items() if each is not joint}
            (step,) = rewrite([joint], replace=earlier)
            operands = [n for n in (*map(var, places), *meanings) if n.free <= step.free]
            for operand, term in zip(
                operands, pull_back([(step, cotangent)], operands), strict=True
            ):
                terms[meanings.get(operand, operand)].append(term)
    slopes = (total(terms[var(i)]) for i in places)
    gradients = rewrite([ZERO if each is None else each for each in slopes], replace=meanings)
    return program(source.inputs + 1, gradients, places)


class Sums(NamedTuple):
    nodes: tuple[Node, ...]
    tensors: Sequence[Tensor]


@functools.lru_cache(maxsize=1024)
def _as_in_slopes(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    return tuple(without_guards(nodes))


def _launch(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    if ready := kernels.prepare(program, values):
        return ready[0].run(ready[1], False)
    results, pattern = _dispatch(program, values), values[0]
    if program.shaped_as == (FULL,) and results[0].shape == pattern.shape:  # in the model's layout
        return [results[0].new_empty_strided(pattern.shape, pattern.strides).copy_(results[0])]
    return results


def _dispatch(program: Program, values: Sequence[Any]) -> Sequence[Tensor]:
    return routes.run(program, _without_patterns(values))


def _without_patterns(values: Sequence[Any]) -> list[Any]:
    return [
        torch.zeros((), dtype=v.dtype, device=v.device).expand(v.shape) if type(v) is Dropped else v
        for v in values
    ]


def _node_by_node(plan: Plan, values: Sequence[Any]) -> list[Tensor]:
    """With one small program for each operation, so that further derivatives do not grow."""
    values = _without_patterns(values)
    full = torch.broadcast_shapes(*(value.shape for value in values if type(value) is not float))
    pattern = values[0].to(torch.promote_types(values[0].dtype, torch.float32))
    known: dict[Node, Any] = {var(i): value for i, value in enumerate(values)}
    for node in ordered(plan.values, skip=known):
        operands = [known[arg] for arg in node.args]
        if not operands:
            known[node] = pattern + node.payload
        elif node.op == "row_sum":
            known[node] = (pattern + operands[0]).expand(full).sum(plan.axes or -1, keepdim=True)
        else:
            places = enumerate(node.args, 1)
            args = [condition(var(i)) if arg.op in CONDITIONS else var(i) for i, arg in places]
            alone = program(1 + len(args), [number(make(node.op, *args, payload=node.payload))])
            (known[node],) = routes.run(alone, [pattern, *operands])
    pairs = zip(plan.values, plan.source.shaped_as, strict=True)
    return [
        known[y].expand(full).sum_to_size(values[i].shape).to(values[i].dtype) for y, i in pairs
    ]


class _Recorded(torch.autograd.Function):
    """`plan.run(values)`. The sums are appended to `found`."""

    @staticmethod
    def forward(ctx: Any, plan: Plan, found: list[Any], *values: Any) -> Any:
        outputs, sums = plan.run(values)
        found.append(sums)
        wanted = ctx.needs_input_grad[2:]
        if True in wanted:
            kept, saved = plan.kept(wanted), []
            others: list[Any] = [Dropped(values[0].dtype, (), (), values[0].device)]
            for i, value in enumerate(values[1:], 1):
                if isinstance(value, Tensor):
                    if i in kept:
                        saved.append(value)
                        value = None
                    else:
                        value = Dropped(value.dtype, value.shape, value.stride(), value.device)
                others.append(value)
            ctx.call = plan, others, sums and _as_in_slopes(sums.nodes)
            ctx.save_for_backward(*saved, *(sums.tensors if sums else ()))
            ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *cotangents: Any) -> Any:
        plan, others, sums = ctx.call
        saved = iter(ctx.saved_tensors)
        values = [next(saved) if value is None else value for value in others]
        wanted, gradients = ctx.needs_input_grad[2:], [None] * len(values)
        given = tuple(each is not None for each in cotangents)
        if True not in given:
            return None, None, *gradients
        for i in plan.passed_on(wanted):
            if (values[i].shape, values[i].dtype) == (cotangents[0].shape, cotangents[0].dtype):
                gradients[i], wanted = cotangents[0], (*wanted[:i], False, *wanted[i + 1 :])
        if True in wanted:
            vjp = plan.vjp(wanted, given)
            values += [each for each in cotangents if each is not None]
            if torch.is_grad_enabled() or vjp.is_too_large or not is_plain(values):
                results = vjp.apply(values)
            else:
                results, _ = vjp.run(values, sums and Sums(sums, list(saved)))
            for i, result in zip(vjp.source.shaped_as, results, strict=True):
                gradients[i] = result
        return None, None, *gradients


record = private.bare_apply(_Recorded)  # for values that are plain
private.shorten_backward(_Recorded, _Recorded.backward)
