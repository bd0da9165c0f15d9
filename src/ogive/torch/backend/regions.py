"""Which steps run together. A region has one result, its root's, and runs where the root stood."""

from __future__ import annotations

import functools
import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import fx

from ogive.graph.derivatives import derivative
from ogive.graph.node import Node, number, var
from ogive.graph.program import program
from ogive.torch.backend import examples
from ogive.torch.backend.effects import Effects, is_in_place
from ogive.torch.backend.examples import example, sizes
from ogive.torch.backend.passes import without_guards
from ogive.torch.backend.steps import Step

LARGE = 1 << 14  # entries. With fewer, the time of an operation is mostly that of calling it.
_SMALLEST = 1 << 8
_LEAST_COST_IF_SMALL = 5
_LEAST_TO_BEAT_RESULT = 1 << 17  # entries, where torch has the slope from the result, as for tanh
_MOST_STEPS = 32  # which keeps higher derivatives quick to compile


@dataclass(frozen=True)
class Region:
    members: tuple[fx.Node, ...]  # in the graph's order, so the root is last
    frame: fx.Node  # a node with the shape that all values broadcast to

    @property
    def root(self) -> fx.Node:
        return self.members[-1]


class Partition:
    """The regions that are worth a kernel, and the reason for each step that is left."""

    def __init__(self, steps: Mapping[fx.Node, Step], effects: Effects) -> None:
        self._steps, self._effects = steps, effects
        self._cuts: set[fx.Node] = set()  # which no region may have inside it
        self._in_order = list(effects.place)
        self.regions: list[Region] = []
        self.left: dict[fx.Node, str] = {}
        taken: set[fx.Node] = set()
        for root in reversed(list(steps)):
            if root in taken:
                continue
            if why := self._why_no_root(root):
                self.left[root] = why
                continue
            region = self._region(root)
            if why := self._why_no_gain(region):
                self.left.update(dict.fromkeys(region.members, why))
            else:
                self.regions.append(region)
            taken.update(region.members)

    def _why_no_root(self, node: fx.Node) -> str | None:
        step, effects = self._steps[node], self._effects
        if is_in_place(node) and node not in effects.unobserved:
            return "it overwrites a tensor that is read elsewhere"
        if not effects.is_new(node):
            return "it computes nothing"
        if not example(node).is_floating_point() or examples.order(node) is None:
            return "its result is no dense floating-point tensor"
        if step.saves_result and example(node).requires_grad and effects.is_outside(node):
            return "it keeps its result, which leaves the graph anyway"
        if step.axes and all(sizes(step.operands[0].node)[axis] == 1 for axis in step.axes):
            return "its rows have one entry"
        return None

    def _why_no_gain(self, region: Region) -> str | None:
        steps = [self._steps[node] for node in region.members if self._effects.is_new(node)]
        cost, entries = sum(step.cost for step in steps), examples.entries(region.frame)
        if entries < LARGE and (entries < _SMALLEST or cost < _LEAST_COST_IF_SMALL):
            return "its tensors are small"
        if cost == 1 and _is_as_fast_in_torch(steps[0], entries):
            return "it stands alone, and torch is as fast"
        return None

    def _region(self, root: fx.Node) -> Region:
        first = self._steps[root].operands[0].node
        is_statistic = self._steps[root].axes and sizes(first) != sizes(root)
        frame = first if is_statistic and self._is_reduction(root) else root
        while True:
            region = Region(self._grown(root, frame), frame)
            if (cut := next(self._faults(region), None)) is None:
                return region
            self._cuts.add(cut)

    def _is_reduction(self, node: fx.Node) -> bool:
        return bool(self._steps[node].axes) and len(self._steps[node].operands) == 1

    def _grown(self, root: fx.Node, frame: fx.Node) -> tuple[fx.Node, ...]:
        """The root, and all steps before it that nothing else reads."""
        members: dict[fx.Node, Step] = {}
        waiting = [-self._effects.place[root]]
        while waiting and len(members) < _MOST_STEPS:
            node = self._in_order[-heapq.heappop(waiting)]
            if node not in members and (node is root or self._may_join(node, members, root, frame)):
                members[node] = self._steps[node]
                for operand in members[node].operands:
                    heapq.heappush(waiting, -self._effects.place[operand.node])
        return tuple(reversed(members))

    def _may_join(
        self, node: fx.Node, members: Mapping[fx.Node, Step], root: fx.Node, frame: fx.Node
    ) -> bool:
        step, effects = self._steps.get(node), self._effects
        if step is None or node in self._cuts or not members.keys() >= node.users.keys():
            return False
        for user in node.users:
            if {each.trailing for each in members[user].operands if each.node is node} != {0}:
                return False
        if is_in_place(node) and node not in effects.unobserved:
            return False
        if _rounds(node, step) or _is_double(node, step) != _is_double(root, members[root]):
            return False
        if effects.has_barrier_between(node, root) or any(
            effects.may_change_between(operand.node, node, root)
            for operand in step.operands
            if not operand.trailing or effects.is_changed_after(operand.node, node)
        ):
            return False
        if step.running and any(effects.is_read_between(b, node, root) for b in step.running[:2]):
            return False
        if step.keep and not (sizes(node) == sizes(frame) and self._draws_next(node, members)):
            return False
        return not step.axes or _fits_rows(node, step, members, frame)

    def _draws_next(self, node: fx.Node, members: Mapping[fx.Node, Step]) -> bool:
        """Whether dropout gets the same random numbers where the region runs."""
        place = self._effects.place
        between = self._in_order[place[node] + 1 : place[next(iter(members))]]
        return all(
            each in members
            or (each in self._steps and not self._steps[each].keep)
            or not (self._effects.is_new(each) or is_in_place(each))
            or isinstance(example(each), int | torch.SymInt | torch.SymFloat | torch.Size)
            for each in between
        )

    def _faults(self, region: Region) -> Iterator[fx.Node]:
        """Steps that are better computed before the region."""
        full = sizes(region.frame)
        statistics: set[fx.Node] = set()
        sources: dict[fx.Node, set[fx.Node]] = {}  # the inputs of full size that a value needs
        kept: set[fx.Node] = set()
        for node in region.members:
            step = self._steps[node]
            operands = [each.node for each in step.operands]
            if step.axes or statistics.intersection(operands):
                statistics.add(node)
            elif sizes(node) != full and node is not region.root:
                yield node  # or it would be computed again for each entry
            own = [sources.get(each, {each} if sizes(each) == full else set()) for each in operands]
            moving = frozenset(
                i for i in step.differentiable if getattr(example(operands[i]), "requires_grad", 0)
            )
            for i in _read_by_slopes(step.value, moving, bool(step.axes)):
                if len(own[i] - kept) > 1:  # as for the norm of a sum, where one tensor will do
                    yield operands[i]
                kept |= own[i]
            sources[node] = set().union(*own)


def _fits_rows(node: fx.Node, step: Step, members: Mapping[fx.Node, Step], frame: fx.Node) -> bool:
    full, rows = sizes(frame), {(each.axes, each.groups) for each in members.values() if each.axes}
    return (
        rows <= {(step.axes, step.groups)}
        and sizes(step.operands[0].node) == full
        and len(sizes(node)) == len(full)
        and any(full[axis] != 1 for axis in step.axes)
    )


def _floats(node: fx.Node, step: Step) -> list[torch.Tensor]:
    """The result and the operands, as far as they are floating-point tensors."""
    values = map(example, (node, *(operand.node for operand in step.operands)))
    return [each for each in values if isinstance(each, torch.Tensor) and each.is_floating_point()]


def _rounds(node: fx.Node, step: Step) -> bool:
    """Whether it narrows a value to half precision, which only storing it does."""
    dtype, whole = example(node).dtype, (o.node for o in step.operands if not o.trailing)
    sources = (example(each) for each in whole if sizes(each) == sizes(node))
    return dtype.itemsize == 2 and any(
        isinstance(each, torch.Tensor) and each.is_floating_point() and each.dtype != dtype
        for each in sources
    )


def _is_double(node: fx.Node, step: Step) -> bool:
    floats = sorted(_floats(node, step), key=lambda each: not each.ndim)
    return bool(floats) and floats[0].dtype == torch.float64


def _is_as_fast_in_torch(step: Step, entries: float) -> bool:
    if step.saves_result and entries < _LEAST_TO_BEAT_RESULT:
        return True
    operations = program(len(step.operands), [number(step.value)]).operations
    return operations <= {
        *("var", "const", "add", "sub", "mul", "div", "neg", "abs", "select", "passing_nan"),
        *("damp", "flag", "lt", "le", "eq", "and", "or", "not", "stop", "sqrt", "floor", "round"),
    } or (operations <= {"var", "const", "div", "row_sum"})


@functools.lru_cache(maxsize=1024)
def _read_by_slopes(value: Node, moving: frozenset[int], has_rows: bool) -> list[int]:
    (plain,) = without_guards([number(value)])
    slopes = [plain if has_rows else derivative(plain, var(i)) for i in moving]
    return sorted({i for slope in slopes for i in slope.free if type(i) is int and i >= 0})
