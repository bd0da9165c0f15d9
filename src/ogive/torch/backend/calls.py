"""The calls that take the place of a graph's nodes. Each gets the tape, or None, first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ogive.frameworks.torch.kept import Dropped
from ogive.frameworks.views import SAME, View, inward, outward
from ogive.graph.calls import without_steering
from ogive.graph.node import CONDITIONS, Node, number, var
from ogive.graph.program import Shape
from ogive.graph.walk import rewrite
from ogive.targets import geometry
from ogive.torch.backend import examples, masks, passes
from ogive.torch.backend.effects import Effects
from ogive.torch.backend.examples import example, sizes
from ogive.torch.backend.passes import Plan, Sums
from ogive.torch.backend.probing import Arguments
from ogive.torch.backend.regions import Region
from ogive.torch.backend.steps import NOISE, Operand, Step, sums_of_batch_norm
from ogive.torch.backend.tape import Tape

_LEAST_SHARE = 1 / 4  # of its storage that a view shows, if it is to be kept as it is


class _Input(NamedTuple):
    """How one of a region's arguments becomes an input of its program."""

    place: int
    dtype: torch.dtype | None  # None for a number
    views: tuple[View, ...]
    is_constant: bool  # no gradient reaches it
    is_outside: bool
    needs_copy: bool  # if it is kept: it may change before the backward pass, as torch allows


class _Noise(NamedTuple):
    keep: float
    order: Shape


class _Update(NamedTuple):
    """Of a BatchNorm's running mean and variance."""

    places: tuple[int, int]
    sums: Sequence[Node]
    momentum: float


class Fused:
    """A region. Its arguments are the values of the nodes `arguments`."""

    __name__ = "fused"

    def __init__(self, region: Region, steps: dict[fx.Node, Step], effects: Effects) -> None:
        members, root = region.members, region.root
        sources = (each for node in members for each in node.all_input_nodes)
        self.arguments = [each for each in dict.fromkeys(sources) if each not in members]
        self._eager = _subgraph(members, self.arguments)
        self._traced = [
            (place, (example(each).dtype, examples.ranking_of(each)))
            for place, each in enumerate(self.arguments)
            if isinstance(example(each), Tensor)
        ]
        read = (each for node in members for each in steps[node].operands)
        operands = [each for each in dict.fromkeys(read) if each.node not in members]
        self._noises: list[_Noise] = []
        self._updates: list[_Update] = []
        graphs = self._join(members, steps, operands)

        full, is_statistic = sizes(region.frame), region.frame is not root
        rows = next((steps[node] for node in members if steps[node].axes), None)
        self._view, self._axes = _rows(rows, full, needs_sums=is_statistic or bool(self._updates))
        whole = [n for n in members[:-1] if sizes(n) == full and example(n).is_floating_point()]
        results = [graphs[Operand(node)] for node in (*whole, root)]
        count = 1 + len(operands) + len(self._noises)
        self._plan = Plan.of(count, results, self._axes, is_statistic)

        moving, saved = _as_autograd_sees(members, steps, effects)
        self._inputs = [self._input(each, moving, saved, root, effects) for each in operands]
        self._outside = {i for i, each in enumerate(self._inputs, 1) if each.is_outside}
        self._has_recipe = not is_statistic and not any(
            effects.is_changed_after(each, root) for each in (root, *(o.node for o in operands))
        )

        result = example(root)
        self._dtype, self._device = result.dtype, result.device
        self._squeezed = self._axes if result.ndim < len(full) else ()
        shown = [axis for axis in range(len(full)) if axis - len(full) not in self._squeezed]
        hidden = (axis + len(full) for axis in self._squeezed)
        self._order = (*(shown[axis] for axis in examples.order(root) or ()), *hidden)
        self._patterns = functools.lru_cache(maxsize=64)(self._pattern)

    def _join(self, members: Sequence[fx.Node], steps: Any, operands: Sequence[Operand]) -> Any:
        """Each one's graph. Variables are the pattern, the operands, and then dropout's masks."""
        nodes: dict[Operand, Node] = {each: var(i) for i, each in enumerate(operands, 1)}
        for member in members:
            step = steps[member]
            given = {var(i): number(nodes[each]) for i, each in enumerate(step.operands)}
            if step.keep:
                given[NOISE] = var(1 + len(operands) + len(self._noises))
                order = examples.order(member) or tuple(range(example(member).ndim))
                self._noises.append(_Noise(step.keep, order))
            if step.running:
                mean, variance = map(self.arguments.index, step.running[:2])
                sums = without_steering(sums_of_batch_norm(given[var(0)]))
                self._updates.append(_Update((mean, variance), sums, step.running.momentum))
            (nodes[Operand(member)],) = rewrite([step.value], _plain_test, given)
        return nodes

    def _input(self, operand: Operand, moving: Any, saved: Any, root: Any, effects: Any) -> _Input:
        node, trailing = operand
        place, value = self.arguments.index(node), example(node)
        if not isinstance(value, Tensor):
            return _Input(place, None, (), True, False, False)
        shape, view = sizes(node) + (1,) * trailing, self._view
        views = [View(inner=(1,) * trailing)] if trailing else []
        if view.outer and len(shape) > view.after:
            is_shared = shape[-1 - view.after] == 1
            views.append(view._replace(outer=(1,), inner=(1, 1)) if is_shared else view)
        elif view.depth and shape:
            views.append(view._replace(padding=max(0, view.depth + 1 - len(shape))))
        is_outside = effects.is_outside(node)
        is_unsafe = is_outside or effects.is_changed_after(node, root)
        is_wasteful = examples.share_of_storage(node) < _LEAST_SHARE
        needs_copy = value.is_floating_point() and node not in saved and (is_unsafe or is_wasteful)
        return _Input(place, value.dtype, tuple(views), node not in moving, is_outside, needs_copy)

    def __call__(self, tape: Tape | None, *arguments: Any) -> Tensor:
        if not (passes.is_plain(arguments) and self._is_as_traced(arguments)):
            return fx.Interpreter(torch.nn.Module(), graph=self._eager).run(*arguments)
        values: list[Any] = [None]
        start = tape.count if tape else 0
        for place, dtype, views, is_constant, _, _ in self._inputs:
            value = arguments[place]
            if dtype is None:
                value = float(value)
            elif dtype is torch.bool:
                value = _as_numbers(tape, value, is_outside=True)
            elif is_constant and value.requires_grad:
                value = value.detach()
            for view in views:
                (value,) = inward([value], (view,), torch.movedim)
            values.append(value)
        values[0], full = self._patterns(*[getattr(value, "shape", ()) for value in values[1:]])
        for keep, order in self._noises:
            mask = torch.empty_permuted(full, order, dtype=torch.bool, device=self._device)
            noise = _as_numbers(tape, masks.fill(mask, keep), is_outside=False)
            values += inward([noise], (self._view,), torch.movedim)

        wanted = tuple(isinstance(value, Tensor) and value.requires_grad for value in values)
        if True in wanted and torch.is_grad_enabled():
            for i, each in enumerate(self._inputs, 1):
                if each.needs_copy and i in self._plan.kept(wanted):
                    values[i] = values[i].clone()
            found: list[Sums | None] = []
            (result,), (sums,) = passes.record(self._plan, found, *values), found
        else:
            (result,), sums = self._plan.run(values)

        for update in self._updates:
            _update(update, arguments, sums, full)
        if tape and self._has_recipe:
            nodes, tensors = sums or ((), ())
            again = functools.partial(_again, self._plan, nodes)
            tape.offer(result, again, [*values, *tensors], self._outside, start)
        result = result if self._view == SAME else outward(result, self._view, torch.movedim)
        return result.squeeze(self._squeezed) if self._squeezed else result

    def _is_as_traced(self, arguments: Sequence[Any]) -> bool:
        """For a few operations, Dynamo's example has another layout or dtype than the result."""
        for place, traced in self._traced:
            value = arguments[place]
            if (value.dtype, _ranking(value.shape, value.stride())) != traced:
                return False
        return True

    def _pattern(self, *shapes: Shape) -> tuple[Dropped, Shape]:
        """The result's layout as the program sees it, and the shape that the model sees."""
        seen = geometry.broadcast(shapes)
        as_given = outward(geometry.dense("", seen, range(len(seen))), self._view, _moveaxis)
        layout = geometry.dense("", as_given.shape, self._order)
        (layout,) = inward([layout], (self._view,), _moveaxis)
        if self._plan.is_statistic:
            shape = tuple(1 if a in self._axes else n for a, n in enumerate(seen, -len(seen)))
            layout = geometry.dense("", shape, self._order)
        return Dropped(self._dtype, layout.shape, layout.strides, self._device), as_given.shape


_moveaxis = geometry.Layout.moveaxis
_ranking = functools.lru_cache(maxsize=1024)(examples.ranking)


def _rows(step: Step | None, full: Any, *, needs_sums: bool) -> tuple[View, Shape]:
    """How the program sees the arrays, and the axes that it sums in passes of their own."""
    if step is None:
        return SAME, ()
    if step.groups:
        return View((full[1],), (step.groups, full[1] // step.groups), len(full) - 2), step.axes
    if len(step.axes) == 1 and not needs_sums:  # which a kernel for rows takes in one go
        return View(depth=-1 - step.axes[0]), ()
    return SAME, step.axes


def _as_autograd_sees(
    members: Sequence[fx.Node], steps: dict[fx.Node, Step], effects: Effects
) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes that a gradient reaches in eager mode, and those whose values are kept there."""
    moving, saved = {members[-1]}, set()
    for node in reversed(members):
        step = steps[node]
        if node in moving:
            moving |= {step.operands[i].node for i in step.differentiable}
            saved |= {step.operands[i].node for i in step.saved}
        if node in saved and not effects.is_new(node):  # a cast that changes nothing
            saved.add(step.operands[0].node)
    return moving, saved


def _plain_test(node: Node) -> Node:
    """A condition that was made a number and then compared with 0 is that condition again."""
    if node.op == "eq" and node.args[1] is number(0) and node.args[0].op == "select":
        test = node.args[0].args[0]
        return ~test if test.op in CONDITIONS and number(test) is node.args[0] else node
    return node


def _again(plan: Plan, sums: tuple[Node, ...], *values: Any) -> Tensor:
    count = plan.source.inputs
    return plan.run(values[:count], Sums(sums, values[count:]))[0][0]


def _as_floats(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).float()  # several times as fast as from bool


def _as_numbers(tape: Tape | None, mask: Tensor, *, is_outside: bool) -> Tensor:
    """A mask as kernels read it. It is kept as bytes."""
    result = _as_floats(mask)
    if tape:
        tape.offer(result, _as_floats, [mask], [0] if is_outside else [], tape.count)
    return result


def _update(update: _Update, arguments: Sequence[Any], sums: Any, full: Shape) -> None:
    found = dict(zip(*sums, strict=True))
    count = full[0] * torch.Size(full[2:]).numel()
    for place, node, divisor in zip(update.places, update.sums, (count, count - 1), strict=True):
        running = arguments[place].data  # as in torch, the change is hidden from autograd
        running.lerp_((found[node].view(-1) / divisor).to(running.dtype), update.momentum)


def _subgraph(members: Sequence[fx.Node], arguments: Sequence[fx.Node]) -> fx.Graph:
    graph = fx.Graph()
    new = {each: graph.placeholder(each.name) for each in arguments}
    for node in members:
        new[node] = graph.node_copy(node, new.__getitem__)
        new[node].meta = {}
    graph.output(new[members[-1]])
    return graph


class Repeatable:
    """A cheap operation that torch runs, and runs again in place of keeping its result."""

    __name__ = "repeatable"

    def __init__(self, node: fx.Node, effects: Effects) -> None:
        self.arguments = node.all_input_nodes
        self._call = Arguments(node.args, node.kwargs, self.arguments)
        target: Any = node.target
        self._function: Callable[..., Tensor] = (
            (lambda x, *args, **kwargs: getattr(x, target)(*args, **kwargs))
            if node.op == "call_method"
            else target
        )
        self._outside = {i for i, each in enumerate(self.arguments) if effects.is_outside(each)}

    def __call__(self, tape: Tape | None, *arguments: Any) -> Tensor:
        start = tape.count if tape else 0
        result = self._call.on(self._function, arguments)
        if tape:
            kind = result.device.type
            mode = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            tape.offer(
                result, functools.partial(self._again, mode), arguments, self._outside, start
            )
        return result

    def _again(self, mode: Any, *arguments: Any) -> Tensor:
        with torch.autocast(*mode):
            return self._call.on(self._function, arguments)
