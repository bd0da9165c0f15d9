"""What a graph's nodes do besides giving a result: which memory they share and change."""

from __future__ import annotations

import bisect
import collections
import functools
import inspect
import math
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, fx

from ogive.torch.backend import nested, private
from ogive.torch.backend.examples import constant, example, name_of

_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_ASSIGNMENTS = frozenset(
    {"setitem", *(f"i{name}" for name in (*_OPERATORS, "lshift", "rshift", "matmul"))}
)
_writes_to_arguments = functools.cache(private.writes_to_arguments)


def plain_name(node: fx.Node) -> str:
    """The operation's name, without underscores around it, an overload or the i of `iadd`."""
    name = name_of(node).partition(".")[0].strip("_")
    return name[1:] if name in _ASSIGNMENTS - {"setitem"} else name


def is_known(node: fx.Node) -> bool:
    """Whether it is one of torch's or Python's own operations, or a formula."""
    if node.target is nested.formula:
        return True
    if node.op == "call_method":
        return example(node.args[0]) is not None
    owner = getattr(node.target, "__objclass__", node.target)
    module = getattr(owner, "__module__", None)
    return node.op == "call_function" and (module in private.OWN_MODULES or owner in Tensor.__mro__)


def is_in_place(node: fx.Node) -> bool:
    """Whether a known operation overwrites its first argument."""
    name = name_of(node).partition(".")[0]
    is_marked = name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_")
    return is_marked or name.strip("_") in _ASSIGNMENTS or bool(_argument(node, "inplace"))


def _argument(node: fx.Node, name: str) -> Any:
    if name in node.kwargs or not inspect.isfunction(node.target):
        return node.kwargs.get(name)
    return dict(zip(_parameters(node.target), node.args, strict=False)).get(name)


@functools.cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _nodes(arguments: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(arguments, found.append)
    return found


def _changed_by(node: fx.Node) -> list[fx.Node]:
    name, inputs = name_of(node).partition(".")[0], node.all_input_nodes
    if not is_known(node) or _argument(node, "max_norm") is not None:
        return inputs
    if is_in_place(node):
        is_private = name.startswith("_") and not name.startswith("__")  # such as an optimizer's
        return inputs if is_private or not node.args else _nodes(node.args[0])
    if "batch_norm" in name or "instance_norm" in name:  # their running statistics
        vectors = [each for each in inputs if getattr(example(each), "ndim", 0) == 1]
        is_frozen = name == "batch_norm" and _argument(node, "training") is False
        return [] if is_frozen else [each for each in vectors if not example(each).requires_grad]
    if getattr(node.target, "__module__", None) != "_operator" and _writes_to_arguments(name):
        return inputs
    return _nodes(node.kwargs.get("out"))


def _is_idle_dropout(node: fx.Node) -> bool:
    """It returns its input itself, although Dynamo's example is a copy."""
    if "dropout" not in name_of(node) or not is_known(node) or is_in_place(node):
        return False
    given = dict(zip(("input", "p", "training"), node.args, strict=False)) | node.kwargs
    is_training = given.get("training", given.get("train", "alpha" not in name_of(node)))
    return is_training is False or constant(given.get("p")) == 0


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, tuple | list):
        for each in value:
            yield from _tensors(each)
    elif private.is_plain_example(value):
        yield value


def name_results_of_changes(graph: fx.Graph) -> None:
    """After `x.relu_()`, let the nodes that read x read that call's result, which is x."""
    place = {node: i for i, node in enumerate(graph.nodes)}
    for node in graph.nodes:
        if node.args and isinstance(old := node.args[0], fx.Node) and is_known(node):
            is_same = isinstance(example(old), Tensor) and example(node) is example(old)
            if is_same and is_in_place(node):
                for user in [each for each in old.users if place[each] > place[node]]:
                    user.replace_input_with(old, node)


class Effects:
    """A *buffer* is the memory that some nodes' values share.

    An operation in place is *unobserved* if nothing else ever reads what it overwrites. Its result
    then counts as a new buffer, and it may as well be computed into one.
    """

    def __init__(self, graph: fx.Graph) -> None:
        self.place = {node: i for i, node in enumerate(graph.nodes)}
        self.unobserved: set[fx.Node] = set()
        self._buffers: dict[fx.Node, set[Hashable]] = {}
        self._holders: dict[Hashable, list[fx.Node]] = collections.defaultdict(list)
        self._changes: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._outside: set[Hashable] = set()  # what code beyond the graph can reach
        self._barriers: list[int] = []  # nodes that may change a mode, such as no_grad
        self._latest: dict[Hashable, Hashable] = {}  # the buffer that a storage now stands for
        for node in graph.nodes:
            self._add(node)

    def _add(self, node: fx.Node) -> None:
        is_call = node.op.startswith("call_")
        storages = [tensor.untyped_storage() for tensor in _tensors(example(node))]
        changed = _changed_by(node) if is_call else []
        if is_call and _is_idle_dropout(node):
            self._latest.update(zip(storages, self._buffers[node.all_input_nodes[0]], strict=False))
        if len(storages) == 1 and changed and self._is_unobserved(node, changed):
            self.unobserved.add(node)
            self._latest[storages[0]], changed = node, []
        self._buffers[node] = {self._latest.get(storage, storage) for storage in storages}
        for buffer in self._buffers[node]:
            self._holders[buffer].append(node)
        for each in changed:
            for buffer in self._buffers[each] | self._possible_aliases(each):
                self._changes[buffer].append(self.place[node])
        if not is_known(node):
            self._outside.update(*(self._buffers[each] for each in (node, *node.all_input_nodes)))
        if is_call and (not is_known(node) or example(node) is None):
            self._barriers.append(self.place[node])

    def _is_unobserved(self, node: fx.Node, changed: list[fx.Node]) -> bool:
        if len(changed) != 1 or not is_known(node) or example(node) is not example(changed[0]):
            return False
        (buffer,) = self._buffers[changed[0]]
        holders = self._holders[buffer]
        is_chain = all(
            list(each.users) == [user]
            for each, user in zip(holders, [*holders[1:], node], strict=True)
        )
        is_own = buffer not in self._outside
        return is_own and is_chain and not self.has_barrier_between(holders[0], node)

    def _possible_aliases(self, node: fx.Node) -> set[Hashable]:
        """Dynamo does not check that inputs which were apart when it traced stay apart."""
        firsts = (self._holders[buffer][0] for buffer in self._buffers[node])
        return {example(first).dtype for first in firsts if first.op == "placeholder"}

    def has_barrier_between(self, first: fx.Node, last: fx.Node) -> bool:
        return _has_between(self._barriers, self.place[first], self.place[last])

    def may_change_between(self, value: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        buffers = self._buffers[value] | self._possible_aliases(value)
        start, stop = self.place[first], self.place[last]
        return any(_has_between(self._changes[buffer], start, stop) for buffer in buffers)

    def is_changed_after(self, value: fx.Node, node: fx.Node) -> bool:
        places = (self._changes[buffer] for buffer in self._buffers[value])
        return any(_has_between(each, self.place[node], math.inf) for each in places)

    def is_read_between(self, value: fx.Node, first: fx.Node, last: fx.Node) -> bool:
        holders = (holder for buffer in self._buffers[value] for holder in self._holders[buffer])
        start, stop = self.place[first], self.place[last]
        return any(start < self.place[user] < stop for each in holders for user in each.users)

    def is_outside(self, value: fx.Node) -> bool:
        """Whether the caller holds it, and so may change it before the backward pass."""
        return not self._buffers[value].isdisjoint(self._outside)

    def is_new(self, node: fx.Node) -> bool:
        """Whether its value shares no memory with an earlier one."""
        return all(self._holders[buffer][0] is node for buffer in self._buffers[node])


def _has_between(places: list[int], start: float, stop: float) -> bool:
    return bisect.bisect_right(places, start) < bisect.bisect_left(places, stop)
