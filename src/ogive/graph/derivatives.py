"""Derivatives of graphs, as graphs. None stands for a derivative that is 0 by construction."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from ogive.graph import ops
from ogive.graph.node import (
    CONDITIONS,
    NAN,
    ONE,
    ZERO,
    Node,
    flag,
    hole,
    is_const,
    make,
    select,
    var,
)
from ogive.graph.walk import Definition, ordered, rewrite, substitute, varying_nodes

Z = hole("z")  # the standard normal variable of an `expect` node
_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

# f′ from x and y = f(x). No rule takes a difference of rounded outputs, as σ(1 − σ) would.
SLOPES: dict[str, Callable[[Node, Node], Node]] = {
    "exp": lambda x, y: y,
    "expm1": lambda x, y: ops.exp(x),
    "log": lambda x, y: select(x < 0, NAN, 1 / abs(x)),
    "log1p": lambda x, y: select(x < -1, NAN, 1 / (1 + x)),
    "sin": lambda x, y: ops.cos(x),
    "cos": lambda x, y: -ops.sin(x),
    "tanh": lambda x, y: 4 * ops.bell(2 * x),
    "atan": lambda x, y: 1 / (1 + x * x),
    "erf": lambda x, y: _TWO_OVER_ROOT_PI * ops.exp(-(x * x)),
    "erfc": lambda x, y: -_TWO_OVER_ROOT_PI * ops.exp(-(x * x)),
    "ndtr": lambda x, y: ops.normal_density(x),
    "sigmoid": lambda x, y: ops.bell(x),
    "softplus": lambda x, y: ops.sigmoid(x),
    "bell": lambda x, y: -y * ops.tanh(0.5 * x),
    "scaled_tail": lambda x, y: x * y - ops.NORMAL_PEAK,
}

_OPAQUE = frozenset({"stop", "item", "row_max", "measure", "lt", "le", "eq", "top"})


def derivative(node: Node, wrt: Node, held: Iterable[Node] = ()) -> Node:
    """∂node/∂wrt, with the nodes in `held` and the sums along a row held fixed."""
    return _or_zero(push_forward([node], {**dict.fromkeys(held), wrt: ONE}, through_rows=False)[0])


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
            tangents[node] = _expectation(node, seeds)
        elif any(t is not None for t in given):
            tangents[node] = _tangent(node, given)
        else:
            tangents[node] = None
    return [tangents[root] for root in roots]


def pull_back(pairs: Sequence[tuple[Node, Node]], inputs: Sequence[Node]) -> list[Node | None]:
    """The cotangents of `inputs`, from (output, cotangent) pairs.

    Reverse mode goes only through what a whole row shares. Within an element it is partial
    derivatives times a cotangent, so a branch that is not taken never adds a NaN.
    """
    pairs = list(pairs)
    nodes = ordered(root for root, _ in pairs)
    varying = varying_nodes(nodes, {"var", "position"})
    users = [arg for n in nodes if n in varying or n.op == "row_sum" for arg in n.args]
    users += [root for root, _ in pairs]
    shared = {n for n in users if n not in varying and n.free and n.op not in CONDITIONS}
    row_pairs: list[tuple[Node, Node]] = []

    def pull(wrt: Node, sources: Sequence[tuple[Node, Node]], held: Iterable[Node]) -> Node | None:
        return total(times(derivative(root, wrt, held), cotangent) for root, cotangent in sources)

    for node in reversed(nodes):
        if node in shared and (cotangent := pull(node, pairs, shared)) is not None:
            row_pairs.append((node, ops.row_sum(cotangent)))
        if node.op == "row_sum" and (cotangent := pull(node, row_pairs, ())) is not None:
            pairs.append((node.args[0], cotangent))
    return [pull(wrt, pairs, shared) for wrt in inputs]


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
    if not _has_flat_branch(tangent):
        return scale(tangent)
    first, *branches = tangent.args
    return make(
        tangent.op, first, *(_or_zero(_scaled(t, scale)) for t in branches), payload=tangent.payload
    )


def _has_flat_branch(node: Node) -> bool:
    if node.op in ("select", "strict"):
        return any(is_const(arg, 0) or _has_flat_branch(arg) for arg in node.args[1:])
    return False


def _chain(tangent: Node | None, slope: Node) -> Node | None:
    """The chain rule. In a tail the inner slope may overflow while the outer one vanishes."""
    if is_const(slope, 0):
        return None
    return _scaled(tangent, lambda t: ops.damp(t, slope) if 0 in t.free else t * slope)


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
            return total([_chain(da, b), _scaled(db, lambda t: ops.damp(a, t))])
        case "div":
            return _scaled(total([da, _negated(_chain(db, node))]), lambda t: t / b)
        case "sqrt":
            return _scaled(da, lambda t: t / (2 * node))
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
        case "vanish":
            return da
        case "strict":
            return ops.strict(a, _or_zero(db))
        case "precise" | "row_sum":
            return make(node.op, _or_zero(da))
        case "series":
            coefficients, low, high = node.payload
            slopes = [n * c for n, c in enumerate(coefficients)][1:]
            return times(da, ops.series(a, slopes, low, high)) if slopes else None
        case "call":
            return total(_chain(t, _partial(node, i)) for i, t in enumerate(given) if t is not None)
    return _chain(da, SLOPES[node.op](a, node))


def _partial(call: Node, index: int) -> Node:
    declared = call.payload.partials[index]
    if declared is not None:
        return substitute(declared, [*call.args, call])
    derived = _derived_partial(call.payload, index)
    if call.payload.smooth and derived.value.op != "const":
        return make("call", *call.args, payload=derived)
    return substitute(derived.value, call.args)


@functools.lru_cache(maxsize=1024)
def _derived_partial(definition: Definition, index: int) -> Definition:
    value = derivative(definition.value, var(index))
    return Definition(value, (None,) * len(definition.partials), definition.smooth)


def _expectation(node: Node, seeds: Mapping[Node, Node | None]) -> Node | None:
    """Leibniz's rule: differentiate under the integral, and add a term for each moving kink.

    See `ogive.graph.expectation` for what the node holds.
    """
    if not any(seed.free <= node.free for seed in seeds):
        return None
    measure, integrand, *at_kinks = node.args
    switches = measure.args[3 : 3 + len(at_kinks)]
    inside, *rest = push_forward([integrand, *switches, *at_kinks], seeds, through_rows=False)
    terms = []
    for j, (switch, term) in enumerate(zip(switches, at_kinks, strict=True)):
        moved, changed = rest[j], rest[len(switches) + j]
        side = hole(node.payload.holes[1 + j]) > 0
        above, below = (rewrite([integrand], replace={side: flag(s)})[0] for s in (True, False))
        rate = derivative(switch, Z)
        jump = None if above is below else times(moved, (above - below) / abs(rate))
        drift = None if is_const(term, 0) else times(moved, (Z * term - derivative(term, Z)) / rate)
        terms.append(_or_zero(total([jump, changed, drift])))
    if inside is None and all(is_const(term, 0) for term in terms):
        return None
    return make("expect", measure, _or_zero(inside), *terms, payload=node.payload)
