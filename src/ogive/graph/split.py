"""A program and its vjp as a pair, of which the first keeps values for the second."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ogive.graph import program as programs
from ogive.graph.calls import inline_undeclared, without_steering
from ogive.graph.guards import spelled_out
from ogive.graph.node import (
    ARITHMETIC,
    CONDITIONS,
    NAN,
    REDUCTIONS,
    ZERO,
    Node,
    const,
    flag,
    is_rare,
    select,
    var,
)
from ogive.graph.program import Extent, Handover, Program, Shape
from ogive.graph.walk import frontier, ordered, precise_values, rewrite
from ogive.memo import memoized

MOST_PIECES = 4  # which two bits tell apart. NaN is one of them.
_MOST_TESTS = 8
_MOST_NODES = 300  # of a vjp that is searched for pieces


class Options(NamedTuple):
    """What is worth keeping, which hangs on the sizes of a call. Any choice gives right results."""

    whole: frozenset[int]  # inputs of the full shape, to be let go if that can be done
    pieces: bool
    rows: bool
    channels: bool
    order: Shape  # of the axes in memory, which packed values follow
    bits: int


@dataclass(frozen=True, eq=False)
class Split:
    """`backward` takes the inputs, each output's cotangent, and what `forward` has kept.

    Of the inputs that are `dropped` it needs only the shapes and dtypes.
    """

    forward: Program
    backward: Program
    dropped: frozenset[int]
    order: Shape  # that of its packed values, if it has some


@memoized
def split(program: Program, wanted: tuple[bool, ...], options: Options) -> Split | None:
    """The pair for the gradients of the `wanted` inputs, or None if the plain vjp is as good."""
    vjp = program.vjp(wanted, (True,) * len(program.outputs))
    values, gradients = without_steering(program.outputs), without_steering(vjp.outputs)
    kept: dict[Node, Extent] = {}
    if options.channels:
        kept |= dict.fromkeys(precise_values(gradients), Extent.CHANNEL)
    if options.rows:
        kept |= dict.fromkeys(_statistics(values, gradients), Extent.ROW)
    dropped: frozenset[int] = frozenset()
    order: Shape = ()
    if kept:  # no derivative goes through these, so a second one needs the inputs and the vjp
        gradients = spelled_out(gradients, {n: var(i) for i, n in enumerate(kept, vjp.inputs)})
    else:  # here the backward half is itself differentiated, so it keeps its declared derivatives
        gradients = inline_undeclared(vjp.outputs)
        dropped = options.whole.difference(*(gradient.free for gradient in gradients))
        tested = options.whole - dropped - _read_as_numbers(gradients)
        if options.pieces and tested and (found := _pieces(gradients, tested, program.inputs)):
            number, pieces = found
            kept, dropped, order = {number: Extent.ELEMENT}, dropped | tested, options.order
            gradients = _chosen(var(vjp.inputs), pieces)
        elif not dropped:
            return None
    precise = precise_values([*values, *kept])
    channel_inputs = tuple(i for i in range(program.inputs) if any(i in n.free for n in precise))
    handover = Handover(tuple(kept.values()), channel_inputs, order, options.bits) if kept else None
    depth = program.row_depth
    return Split(
        programs.program(
            program.inputs, program.outputs, program.shaped_as, depth, handover, [*kept]
        ),
        programs.program(vjp.inputs + len(kept), gradients, vjp.shaped_as, depth, handover),
        dropped,
        order,
    )


def _statistics(values: Sequence[Node], gradients: Sequence[Node]) -> list[Node]:
    """The results of passes over a row that both directions make.

    What follows from them is computed again. It is cheap, and a product that had one more use
    might no longer be fused with a sum, which would change the forward pass's last bit.
    """

    def surely_needs(node: Node) -> Sequence[Node]:
        return () if node.op == "loop" else node.args[::2] if is_rare(node) else node.args

    surely = ordered(values, children=surely_needs)
    found = {n for n in surely if (n.op in REDUCTIONS or n.op == "item") and n.free}
    return frontier(gradients, found.__contains__)


def _read_as_numbers(roots: Sequence[Node]) -> set[int]:
    """The variables that count for more than the outcome of a test, that for NaN included."""

    def operands(node: Node) -> Sequence[Node]:
        return () if node.op in CONDITIONS else node.args[node.op == "passing_nan" :]

    return {node.payload for node in ordered(roots, children=operands) if node.op == "var"}


def _pieces(
    roots: Sequence[Node], tested: frozenset[int], inputs: int
) -> tuple[Node, dict[int, Sequence[Node]]] | None:
    """The number of the form that `roots` take, and those few forms, which are free of `tested`.

    That number may depend only on the first `inputs` variables.
    """

    def spelled(node: Node) -> Node:
        if node.op == "passing_nan" and node.args[0].free & tested:
            return select(node.args[0] == node.args[0], node.args[1], NAN)
        return node

    def tests(graphs: Sequence[Node]) -> list[Node]:
        return frontier(graphs, lambda node: node.op in CONDITIONS and bool(node.free & tested))

    def folded(node: Node) -> Node:
        passes_nan = node.op in ARITHMETIC or node.op == "passing_nan"
        return NAN if passes_nan and any(arg is NAN for arg in node.args) else node

    def number(graphs: Sequence[Node]) -> Node:
        for test in tests(graphs)[:1]:
            sides = (rewrite(graphs, folded, {test: flag(side)}) for side in (True, False))
            return select(test, *map(number, sides))
        for known, form in pieces.items():
            if all(map(operator.is_, form, graphs)):
                return const(known)
        # NaN has both bits set, which takes a processor one step.
        is_nan = all(graph is NAN for graph in graphs)
        new = next(i for i in itertools.count(3 if is_nan else 0) if i not in pieces)
        pieces[new] = graphs
        return const(new)

    if len(ordered(roots)) > _MOST_NODES:
        return None
    roots = rewrite(roots, spelled)
    if len(found := tests(roots)) > _MOST_TESTS or any(
        isinstance(name, str) or name >= inputs for test in found for name in test.free
    ):
        return None
    pieces: dict[int, Sequence[Node]] = {}
    which = number(roots)
    return (which, pieces) if max(pieces) < MOST_PIECES else None


def _chosen(number: Node, pieces: dict[int, Sequence[Node]]) -> list[Node]:
    *others, last = pieces
    results = list(pieces[last])
    for each in reversed(others):
        results = [select(number == each, *two) for two in zip(pieces[each], results, strict=True)]
    return results


@memoized
def on_arrays(backward: Program, given: tuple[bool, ...]) -> Program:
    """A backward half for the cotangents that are `given`, with each kept value a plain input."""
    kept = len(backward.handover.extents) if backward.handover else 0
    missing = [i for i, has in enumerate(given, backward.inputs - kept - len(given)) if not has]
    left = [i for i in range(backward.inputs) if i not in missing]
    replace = {var(i): ZERO for i in missing} | {var(i): var(k) for k, i in enumerate(left)}

    def rule(node: Node) -> Node:  # a cotangent that is missing adds nothing, whatever the slope
        return ZERO if node.op == "mul" and node.args[0] is ZERO and missing else node

    outputs = rewrite(backward.outputs, rule, replace)
    return programs.program(len(left), outputs, backward.shaped_as, backward.row_depth)
