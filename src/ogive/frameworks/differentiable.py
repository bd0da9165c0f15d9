"""A program as plain operations, in which a framework's own autodiff finds our derivatives.

This is for graphs that cannot hold a derivative rule. Most operations can stay as they are. What
differs is that reverse mode also enters the branch that a select did not take, where 0 · ∞ is NaN.
So each branch gets its operands through a select, whose rule drops that NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import reduce

from ogive.frameworks import taylor
from ogive.graph import ops
from ogive.graph.node import CONDITIONS, INF, Node, make, select, var
from ogive.graph.program import Program, program
from ogive.graph.walk import Definition, ordered, precise_values, rewrite, substitute

type Path = tuple[tuple[Node, bool], ...]  # the tests of some selects, and their outcomes
type Paths = tuple[Path, ...]

_ALWAYS: Paths = ((),)
_MOST_PATHS = 32
_WITHOUT_SLOPE = frozenset({"stop", "item", "row_max", "top"})
_LINEAR = frozenset(
    {"add", "sub", "neg", "select", "derivative_only", "precise", "row_sum", "passing_nan"}
)
_UNBOUNDED = frozenset({"div", "sqrt", "log", "log1p", "pow", "exp", "expm1", "scaled_tail"})


def opened(
    roots: Sequence[Node], is_plain: Callable[[Definition], bool] = lambda definition: False
) -> list[Node]:
    """The graphs without the calls that declare no derivative, or whose definition `is_plain`."""

    def rule(node: Node) -> Node:
        if node.op != "call":
            return node
        if not is_plain(node.payload) and any(p is not None for p in node.payload.partials):
            return node
        return substitute(opened([node.payload.value], is_plain)[0], node.args)

    return rewrite(roots, rule)


def rewritten(original: Program, moving: Collection[int]) -> Program:
    """The same values, for differentiation in the inputs `moving`. Its calls must be `opened`."""
    precise = precise_values(original.outputs)
    first_stage = _Stage(precise, moving, {}, is_per_channel=True).results()
    known = dict(zip(precise, first_stage, strict=True))
    outputs = _Stage(original.outputs, moving, known, is_per_channel=False).results()
    if original.has_rows and "derivative_only" in original.operations:  # no step leads away from ∞
        is_top = var(0) == INF
        outputs = [
            y - taylor.nan_slope(is_top & (ops.row_sum(is_top) > 1), var(0)) for y in outputs
        ]
    return program(original.inputs, outputs, original.shaped_as)


class _Stage:
    """Per-channel graphs are long and see no infinite input, so they get fewer selects, and their
    tests share the operations of the values. Elsewhere tests keep the original ones."""

    def __init__(
        self,
        roots: Sequence[Node],
        moving: Collection[int],
        known: Mapping[Node, Node],
        *,
        is_per_channel: bool,
    ) -> None:
        self.roots, self.moving, self.is_per_channel = roots, frozenset(moving), is_per_channel
        self.new = dict(known)
        self.paths = dict.fromkeys(roots, _ALWAYS)  # by which each node is used
        self.enclosed: dict[Node, object] = {}  # the paths whose selects all operands came through
        for node in reversed(ordered(roots, skip=known, children=self._operands)):
            for i, operand in enumerate(self._operands(node)):
                paths = _ALWAYS if node.op == "row_sum" else self.paths[node]
                if node.op == "select" and i:
                    paths = tuple((*path, (node.args[0], i == 1)) for path in paths)
                self.paths[operand] = _either(self.paths.get(operand, ()), paths)

    def results(self) -> list[Node]:
        for node in ordered(self.roots, skip=self.new, children=self._operands):
            self.new[node] = self._rewritten(node)
        return [self.new[root] for root in self.roots]

    def _operands(self, node: Node) -> Sequence[Node]:
        is_end = node.op in _WITHOUT_SLOPE or node.op == "expect"
        if is_end or (node.op in CONDITIONS and not self.is_per_channel):
            return ()
        return node.args if node.free & self.moving else ()

    def _rewritten(self, node: Node) -> Node:
        moving = sorted(i for i in self.moving if i in node.free)
        if moving and node.op in _WITHOUT_SLOPE:
            return taylor.detach(node)
        if moving and node.op == "expect":
            return taylor.series(node, [var(i) for i in range(moving[-1] + 1)], moving)
        if not self._operands(node):
            return node
        args = self._guarded_operands(node)
        match node.op:
            case "call":
                call = make("call", *map(var, range(len(args))), payload=node.payload)
                places = [i for i, arg in enumerate(args) if arg.free & self.moving]
                return taylor.series(call, args, places)
            case "add" if not self.is_per_channel and node.args[1].op == "derivative_only":
                carrier = self.new[node.args[1].args[0]]  # which can carry an infinite sum itself
                is_infinite = (carrier == args[0]) & ~ops.is_finite(carrier)
                return select(is_infinite, carrier, args[0] + args[1])
            case "passing_nan" if not self.is_per_channel:
                nan = select(args[0] == args[0], 0, args[0])
                return args[1] - nan * nan
        return _spelled(node, args)

    def _guarded_operands(self, node: Node) -> list[Node]:
        paths, args = self.paths[node], [self.new[arg] for arg in node.args]
        varies = [bool(arg.free & self.moving) for arg in node.args]
        region = frozenset(map(frozenset, paths))
        is_open = [
            moves and self.enclosed.get(arg) != region
            for arg, moves in zip(node.args, varies, strict=True)
        ]
        if self.is_per_channel:
            is_open = varies if node.op in _UNBOUNDED or node.op == "call" else []
        elif node.op in _LINEAR or (node.op == "mul" and node.args[0].op == "const"):
            if not any(is_open):
                self.enclosed[node] = region
            return args
        else:
            self.enclosed[node] = region
        if not all(paths) or not any(is_open):
            return args
        tests = {test: self.new.get(test, test) for path in paths for test, _ in path}
        sides = [[tests[t] if outcome else ~tests[t] for t, outcome in path] for path in paths]
        is_used = reduce(Node.__or__, (reduce(Node.__and__, each) for each in sides))
        return [select(is_used, a, 1) if o else a for a, o in zip(args, is_open, strict=True)]


def _either(first: Paths, second: Paths) -> Paths:
    """A short condition that holds wherever one of two does."""
    kept: list[Path] = []
    pending = [*second, *first]
    while pending:
        path = pending.pop()
        literals = set(path)
        if any(literals.issuperset(other) for other in kept):
            continue
        kept = [other for other in kept if not literals.issubset(other)]
        differences = (literals.symmetric_difference(other) for other in kept)
        both_ways = (each for each in differences if len(each) == 2 > len({t for t, _ in each}))
        if needless := next(both_ways, None):  # either outcome of one test leads here
            pending.append(tuple(literal for literal in path if literal not in needless))
        else:
            kept.append(path)
    if len(kept) > _MOST_PATHS:
        common = set(kept[0]).intersection(*kept[1:])
        return (tuple(literal for literal in kept[0] if literal in common),)
    return tuple(kept)


def _spelled(node: Node, args: Sequence[Node]) -> Node:
    """The operation in a form whose derivatives neither cancel in a tail nor get lost."""
    x, y = args[0], args[-1]
    match node.op:
        case "derivative_only":
            return taylor.step(x)
        case "series":
            return ops.horner(x, node.payload[0])
        case "sigmoid":
            tail = ops.sigmoid(select(x > 0, -x, x))
            return select(x > 0, 1 - tail, tail)
        case "tanh":
            sign = select(x > 0, 1, -1)
            return select(abs(x) < 0.5, ops.tanh(x), sign * (1 - 2 * ops.sigmoid(-2 * sign * x)))
        case "damp":
            is_infinite = abs(x) == INF
            is_parameter = bool(node.args[1].free) and 0 not in node.args[1].free
            if 0 in y.free and not is_parameter:  # a factor at its limit has no slope left
                limit = make("floor", y)
                y = select(is_infinite & (limit == y), limit, y)
            is_lost = is_infinite & (y == 0)
            product = select(is_lost, 0, x) * y
            if not is_parameter:
                return product
            # The slope in a parameter is infinite there. The root of its square has slope NaN.
            return select(is_lost, ops.sqrt(select(is_lost, y, 1) ** 2), product)
    return make(node.op, *args, payload=node.payload)
