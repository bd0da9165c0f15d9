"""Derivatives of graphs, as graphs. None stands for a derivative that is 0 by construction."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ogive.graph import ops
from ogive.graph.limits import one_job
from ogive.graph.node import (
    ARITHMETIC,
    CONDITIONS,
    FORKS,
    NAN,
    ONE,
    ZERO,
    Node,
    is_const,
    is_never_positive,
    is_rare,
    make,
    select,
    var,
)
from ogive.graph.primitives import PRIMITIVES
from ogive.graph.walk import Definition, ordered, rewrite, substitute_all, varying_nodes

_FEW_VARIABLES = 16  # for more, one sweep backward replaces a sweep forward for each
_FEW_FORKS = 24

_OPAQUE = frozenset({"stop", "item", "row_max", "measure", "lt", "le", "eq", "top"})


def derivative(node: Node, wrt: Node, held: Iterable[Node] = ()) -> Node:
    """∂node/∂wrt, with the nodes in `held` and the sums along a row held fixed."""
    return _or_zero(push_forward([node], {**dict.fromkeys(held), wrt: ONE}, through_rows=False)[0])


def is_weighted_sum(root: Node, terms: Sequence[Node]) -> bool:
    """Whether it is plain arithmetic, with slopes in these variables that are free of them."""
    moving = frozenset().union(*(term.free for term in terms))
    if any(node.args and node.op not in ARITHMETIC for node in ordered([root])):
        return False
    return not any(slope.free & moving for slope in partials(root, terms))


def partials(root: Node, variables: Sequence[Node], held: Collection[Node] = ()) -> list[Node]:
    """`derivative` in each of the variables, in time that is linear in the size of the graph."""
    if len(variables) <= _FEW_VARIABLES:
        return [derivative(root, wrt, held) for wrt in variables]
    # What wraps the whole graph wraps each derivative, so that kernels still skip a rare branch.
    wrappers = []
    while (root.op == "passing_nan" or is_rare(root)) and root not in held:
        wrappers.append(root)
        root = root.args[-1]
    results = _sweep_backward(root, variables, held)
    for node in reversed(wrappers):
        if is_rare(node):
            careful = _sweep_backward(node.args[1], variables, held)
            pairs = zip(careful, results, strict=True)
            results = [make("select", node.args[0], *two, payload=node.payload) for two in pairs]
        else:
            results = [ops.passing_nan(node.args[0], result) for result in results]
    return results


def _sweep_backward(root: Node, variables: Sequence[Node], held: Collection[Node]) -> list[Node]:
    """Reverse mode. A weight of 0 stays 0 whatever the slope, so no untaken branch adds a NaN."""
    moving = frozenset().union(*(wrt.free for wrt in variables))

    def places(node: Node) -> list[int]:
        first = int(node.op in FORKS)
        return [i for i, arg in enumerate(node.args[first:], first) if moving & arg.free]

    def children(node: Node) -> Sequence[Node]:
        ends = node.op in _OPAQUE or node.op in ("row_sum", "precise", "expect") or node in held
        return [] if ends else [node.args[i] for i in places(node)]

    terms: dict[Node, list[Node | None]] = defaultdict(list, {root: [ONE]})
    for node in reversed(ordered([root], children=children)):
        weight = _or_zero(total(terms[node]))
        sources = children(node)
        if node.op in ("precise", "expect"):
            sources = [wrt for wrt in variables if wrt.free <= node.free]
            slopes: Sequence[Node | None] = [derivative(node, wrt, held) for wrt in sources]
        else:
            slopes = _slopes(node, places(node)) if sources else ()
        for source, slope in zip(sources, slopes, strict=True):
            terms[source].append(_weighted(slope, weight))
    always = ordered([root], children=lambda node: () if node.op == "select" else children(node))
    guards = dict.fromkeys(node.args[0] for node in always if node.op == "passing_nan")
    guard = ops.guarded(guards, ONE)
    return [ops.passing_nan(guard, _or_zero(total(terms[wrt]))) for wrt in variables]


def _is_bounded(slope: Node) -> bool:
    """Whether it chooses among constants and exponentials of −|t|, as softmax's slopes do."""

    def is_small(node: Node) -> bool:
        if node.op != "exp":
            return node.op == "select" or (node.op == "const" and abs(node.payload) <= 1)
        (power,) = node.args
        if power.op == "add" and power.args[1].op == "derivative_only":
            power = power.args[0]
        return is_never_positive(power)

    choices = ordered([slope], children=lambda node: node.args[1:] if node.op == "select" else ())
    return all(map(is_small, choices))


def _weighted(slope: Node | None, weight: Node) -> Node | None:
    """slope · weight, which is 0 where the weight is, and in a branch where the slope is."""
    if slope is not None and any(node.op == "passing_nan" for node in _ways_to_zero(slope)):
        return ops.damp(slope, weight)  # or the guard's NaN would get past a weight of 0
    return _scaled(slope, lambda each: ops.damp(each, weight))


def _slopes(node: Node, places: Sequence[int]) -> Sequence[Node | None]:
    """The derivatives of one operation in some of its arguments."""
    if node.op == "call":
        return _partials_of_call(node, places)
    return [
        _tangent(node, [ONE if j == i else None for j in range(len(node.args))]) for i in places
    ]


@one_job()
def push_forward(
    roots: Sequence[Node], seeds: Mapping[Node, Node | None], *, through_rows: bool
) -> list[Node | None]:
    """The tangents of `roots`, given those of some nodes under them."""

    def children(node: Node) -> Sequence[Node]:
        held = node.op in _OPAQUE or (node.op == "row_sum" and not through_rows)
        return () if held or node.op == "expect" else node.args

    tangents: dict[Node, Node | None] = dict(seeds)
    for node in ordered(roots, skip=seeds, children=children):
        given = [tangents[arg] for arg in children(node)]
        if node.op == "expect":
            tangents[node] = node.payload.tangent(node, seeds)
        elif any(t is not None for t in given):
            tangents[node] = _tangent(node, given)
        else:
            tangents[node] = None
    return [tangents[root] for root in roots]


def pull_back(pairs: Sequence[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Node | None]:
    """The cotangents of `inputs`, from (output, cotangent) pairs.

    Reverse mode goes only through what a whole row shares. Within an element it is partial
    derivatives times a cotangent. A branch that is not taken never adds a NaN, as a shared value's
    cotangent of 0 stays 0 whatever the slope.
    """
    nodes = ordered(root for root, _ in pairs)
    varying = varying_nodes(nodes, {"var", "position"})
    users = [arg for n in nodes if n in varying or n.op == "row_sum" for arg in n.args]
    users += [root for root, _ in pairs]
    shared = {n for n in users if n not in varying and n.free and n.op not in CONDITIONS}
    row_pairs: list[tuple[Node, Node]] = []
    bodies: list[tuple[Node, Node]] = []  # of the sums, with the sums' cotangents

    def pull(wrt: Node) -> Node | None:
        direct = [times(derivative(root, wrt, shared), cotangent) for root, cotangent in pairs]
        return total([*direct, *weighted(wrt, bodies, shared)])

    def weighted(
        wrt: Node, sources: Sequence[tuple[Node, Node]], held: Iterable[Node]
    ) -> list[Node | None]:
        slopes = ((derivative(root, wrt, held), weight) for root, weight in sources)
        return [(times if _is_bounded(s) else _weighted)(s, weight) for s, weight in slopes]

    for node in reversed(nodes):
        if node in shared and (cotangent := pull(node)) is not None:
            row_pairs.append((node, ops.row_sum(cotangent)))
        if node.op == "row_sum" and (cotangent := total(weighted(node, row_pairs, ()))) is not None:
            bodies.append((node.args[0], cotangent))
    if len(inputs) <= _FEW_VARIABLES:
        return list(map(pull, inputs))
    pairs = [*pairs, *bodies]
    if len(pairs) == 1:
        return [times(slope, pairs[0][1]) for slope in partials(pairs[0][0], inputs, shared)]
    whole = total(root * ops.stop_gradient(cotangent) for root, cotangent in pairs)
    slopes = partials(_or_zero(whole), inputs, shared)
    return list(rewrite(slopes, replace={ops.stop_gradient(c): c for _, c in pairs}))


def times(tangent: Node | None, factor: Node) -> Node | None:
    """tangent · factor, where a branch with tangent 0 stays 0 whatever the factor."""
    return _scaled(tangent, lambda t: t * factor)


def total(terms: Iterable[Node | None]) -> Node | None:
    present = [term for term in terms if term is not None and not is_const(term, 0)]
    return functools.reduce(Node.__add__, present) if present else None


def _or_zero(tangent: Node | None) -> Node:
    return ZERO if tangent is None else tangent


def _scaled(tangent: Node | None, scale: Callable[[Node], Node]) -> Node | None:
    if tangent is None or is_const(tangent, 0):
        return None
    if not tangent.forks_to_zero:
        return scale(tangent)
    if tangent.forks_to_zero > _FEW_FORKS:  # scaling each branch would multiply them at each step
        counts = _with_branches(tangent, lambda branch: ZERO if is_const(branch, 0) else ONE)
        nonzero = _with_branches(tangent, lambda branch: ONE if is_const(branch, 0) else branch)
        return select(counts == 0, 0, scale(nonzero))
    return _with_branches(tangent, lambda branch: ZERO if is_const(branch, 0) else scale(branch))


def _ways_to_zero(root: Node) -> list[Node]:
    return ordered([root], children=lambda node: node.args[1:] if node.forks_to_zero else ())


def _with_branches(root: Node, change: Callable[[Node], Node]) -> Node:
    """`root` with new branches, as far down as its selects lead to a 0."""
    new: dict[Node, Node] = {}
    for node in _ways_to_zero(root):
        if node.forks_to_zero:
            branches = (new[branch] for branch in node.args[1:])
            new[node] = make(node.op, node.args[0], *branches, payload=node.payload)
        else:
            new[node] = change(node)
    return new[root]


def _chain(tangent: Node | None, slope: Node) -> Node | None:
    """The chain rule. In a tail the inner slope may overflow while the outer one vanishes."""
    if is_const(slope, 0):
        return None
    return _scaled(tangent, lambda t: ops.damp(t, slope) if _may_overflow(t) else t * slope)


def _may_overflow(slope: Node) -> bool:
    """Not a parameter as it is, nor what is inside an integral, which stays in range."""
    if slope.op == "precise" or any(isinstance(name, str) for name in slope.free):
        return False
    return 0 in slope.free or slope.op not in ("var", "const")


def _negated(tangent: Node | None) -> Node | None:
    return _scaled(tangent, Node.__neg__)


def _tangent(node: Node, given: list[Node | None]) -> Node | None:
    a, b, da, db = node.args[0], node.args[-1], given[0], given[-1]
    match node.op:
        case "add":
            return total(given)
        case "sub":
            return total([da, _negated(db)])
        case "neg":
            return _negated(da)
        case "mul":
            return total([times(da, b), times(db, a)])
        case "damp":
            return total([_weighted(da, b), _scaled(db, lambda t: ops.damp(a, t))])
        case "div":
            return _scaled(total([da, _negated(_chain(db, node))]), lambda t: t / b)
        case "abs":
            return _scaled(da, lambda t: select(a > 0, t, select(a < 0, -t, 0)))
        case "pow":
            # Rounding b − 1 would cost digits at extreme a, so that form is only for the edges.
            edge = ~ops.is_finite(node) | (abs(node) < 1e-30) | (a == 0)
            in_base = ops.damp(ops.rarely(edge, make("pow", a, b - 1), node / a), b)
            return total([_chain(da, in_base), _chain(db, ops.damp(ops.log(a), node))])
        case "select":
            # Where a function is undefined, so are its derivatives.
            pairs = zip(node.args[1:], given[1:], strict=True)
            branches = (NAN if branch is NAN else _or_zero(t) for branch, t in pairs)
            return make("select", a, *branches, payload=node.payload)
        case "derivative_only":
            return da
        case "passing_nan":
            if db is None and b.op == "passing_nan":  # x's guard, within that of the parameters
                db = ops.passing_nan(b.args[0], 0)
            return ops.passing_nan(a, _or_zero(db))
        case "precise" | "row_sum":
            return make(node.op, _or_zero(da))
        case "series":
            coefficients, low, high = node.payload
            slopes = [n * c for n, c in enumerate(coefficients)][1:]
            return times(da, ops.series(a, slopes, low, high)) if slopes else None
        case "call":
            moving = {i: t for i, t in enumerate(given) if t is not None}
            return total(map(_chain, moving.values(), _partials_of_call(node, list(moving))))
    return _chain(da, PRIMITIVES[node.op].slope(a, node))


def _partials_of_call(call: Node, places: Sequence[int]) -> list[Node]:
    definition, count = call.payload, len(call.args)
    graphs = []
    for i in places:
        graph = definition.partials[i]
        if graph is None:
            graph = _derived(definition, i)
            if definition.claims_smooth and graph.op != "const" and count <= _FEW_VARIABLES:
                smooth = Definition(graph, (None,) * count, definition.smooth, True)
                graph = make("call", *map(var, range(count)), payload=smooth)
        graphs.append(graph)
    return substitute_all(graphs, [*call.args, call])


def _derived(definition: Definition, place: int) -> Node:
    """The derivative of a definition's value. Inner ones go first, so that nothing recurses."""

    def needs(pair: tuple[Definition, int]) -> list[tuple[Definition, int]]:
        outer, i = pair
        calls = () if i in outer.derived else (n for n in ordered([outer.value]) if n.op == "call")
        return [
            (call.payload, j)
            for call in calls
            for j, arg in enumerate(call.args)
            if i in arg.free and call.payload.partials[j] is None
        ]

    if place not in definition.derived:
        for each, i in ordered([(definition, place)], children=needs):
            if i not in each.derived:
                count = len(each.partials)
                places = range(1, count) if count > _FEW_VARIABLES and i else [i]
                slopes = partials(each.value, [var(j) for j in places])
                each.derived.update(zip(places, slopes, strict=True))
    return definition.derived[place]
