"""From a program to its two stages, each in the operations that a target has."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ogive.graph import guards
from ogive.graph.calls import without_steering
from ogive.graph.limits import MAX_LOWERED, one_job, too_large
from ogive.graph.node import ZERO, Node, var
from ogive.graph.ops import rarely
from ogive.graph.program import Program
from ogive.graph.walk import ordered, precise_values, rewrite, rewrite_into
from ogive.lowering import quadrature, selection, signs
from ogive.lowering.elementary import FORMATS, Expansions
from ogive.memo import memoized

_LONG_BRANCH = 40  # nodes
_MOST_SKIPS = 4  # tests. Each branch computes for itself what it shares with another.


@dataclass(frozen=True)
class Dialect:
    """What a target can do beyond arithmetic, comparisons, selects, loops and row reductions."""

    native: frozenset[str]
    adaptive: bool = True  # whether the number of steps may depend on the data


@dataclass(frozen=True, eq=False)
class Stages:
    """`precise` runs first, in float64, on the inputs `precise_inputs` alone. Its results follow
    the program's inputs as further variables of `main`."""

    precise: tuple[Node, ...]
    precise_inputs: tuple[int, ...]
    main: tuple[Node, ...]


@memoized
def lower(program: Program, bits: int, dialect: Dialect) -> Stages:
    """`main` has a graph for each output, and then for each value that the program keeps."""
    outputs = without_steering([*program.outputs, *program.kept])
    precise = precise_values(outputs)
    main = guards.spelled_out(outputs, {n: var(i) for i, n in enumerate(precise, program.inputs)})
    rules = quadrature.ADAPTIVE if dialect.adaptive else quadrature.FIXED
    precise = quadrature.expand_expectations(_without_marks(precise), rules[bits])
    wide = FORMATS[64]
    if bits == 32 and "expect" in program.operations:  # shorter polynomials are plenty
        wide = replace(wide, eps=2.0**-32)
    precise = _expand(precise, Expansions(wide, dialect.native))
    main = main if "exp" in dialect.native else signs.marked(main)
    main = _expand(main, Expansions(FORMATS[bits], dialect.native))
    main = main if program.has_rows else _with_skippable_branches(main)
    return Stages(tuple(precise), variables(precise), tuple(main))


def variables(roots: Sequence[Node]) -> tuple[int, ...]:
    return tuple(sorted({i for root in roots for i in root.free if isinstance(i, int)}))


def _without_marks(roots: Sequence[Node]) -> list[Node]:
    """Remove the nodes that matter only to derivatives and staging."""

    def rule(node: Node) -> Node:
        if node.op in ("stop", "precise"):
            return node.args[0]
        return ZERO if node.op == "derivative_only" else node

    return guards.spelled_out(rewrite(roots, rule))


def _with_skippable_branches(roots: Sequence[Node]) -> list[Node]:
    """Let kernels skip a long branch that the parameters alone choose, as they tend to agree."""
    effort = guards.Effort(roots)
    tests: set[Node] = set()

    def rule(node: Node) -> Node:
        if node.op != "select" or 0 in node.args[0].free or 0 not in node.args[1].free:
            return node
        test, yes, no = node.args
        if test not in tests and len(tests) == _MOST_SKIPS:
            return node
        if len(effort.ordered(yes, skip=set(effort.ordered(no)))) <= _LONG_BRANCH:
            return node
        tests.add(test)
        return rarely(test, yes, no)

    return rewrite(roots, rule)


@one_job()
def _expand(roots: Sequence[Node], expansions: Expansions) -> list[Node]:
    done: dict[Node, Node] = {}
    operations = itertools.count(1)
    expansions = replace(expansions, beside=frozenset(node.op for node in ordered(roots)))

    def rule(node: Node) -> Node:
        if node not in done:
            expansion = selection.top if node.op == "top" else getattr(expansions, node.op, None)
            result = node
            if expansion is not None and node.op not in expansions.native:
                (result,) = rewrite_into(done, [expansion(*node.args, *(node.payload or ()))], rule)
            elif node.args and next(operations) > MAX_LOWERED:
                raise too_large(f"it compiles to more than {MAX_LOWERED:,} operations")
            done[node] = done[result] = result
        return done[node]

    return rewrite(roots, rule)
