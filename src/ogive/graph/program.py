"""A program: graphs over shared inputs that run as one operation, and are closed under autodiff."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import compress
from typing import Any, NamedTuple

from ogive.graph.derivatives import partials, pull_back, push_forward, times, total
from ogive.graph.limits import one_job
from ogive.graph.node import CONDITIONS, REDUCTIONS, ZERO, Node, var
from ogive.graph.ops import guarded
from ogive.graph.walk import Definition, definitions, digest, flatten, ordered, unflatten
from ogive.memo import Memo, Registry, memoized

FULL = -1  # an output with the shape that the inputs broadcast to
ROW = -2  # the same, summed along the last axis, which keeps length 1

Shape = tuple[int, ...]

CHEAP = CONDITIONS | {
    "var",
    "const",
    "add",
    "sub",
    "mul",
    "neg",
    "abs",
    "select",
    "passing_nan",
    "damp",
    "derivative_only",
}

_programs: Registry[Program] = Registry(keep=128)
_families: Registry[ProgramFamily] = Registry()


class Extent(Enum):
    """What a kept value has one of for each."""

    ELEMENT = 0  # a number from 0 to 3, in two bits
    ROW = 1
    CHANNEL = 2


class Handover(NamedTuple):
    """The values that a forward pass keeps for its backward pass. They share one array of bytes."""

    extents: tuple[Extent, ...]
    channel_inputs: tuple[int, ...]  # the inputs whose shapes broadcast to that of the channels
    order: Shape  # of a packed value's axes in memory. The others are in C order.
    bits: int  # of a floating-point value


class Program:
    """Outputs of broadcasting inputs, of which the first is a floating-point array.

    `shaped_as` says what becomes of each output: `FULL` or `ROW`, in the first input's dtype, or
    the index of the input to whose shape it is summed and whose dtype it takes. Get one from
    `program`.

    `row_depth` is a hint: the last axis was moved there past this many others.

    With a `handover` it is a half of a `Split`, which only kernels run. The forward half writes the
    values `kept`, to one more result. The backward half's last variables are those values, which
    it reads from one more argument.
    """

    def __init__(
        self,
        key: str,
        inputs: int,
        outputs: Sequence[Node],
        shaped_as: Sequence[int],
        row_depth: int,
        handover: Handover | None,
        kept: Sequence[Node],
    ) -> None:
        self.key, self.row_depth = key, row_depth
        self.memo = Memo(self)
        self.inputs = inputs
        self.outputs = tuple(outputs)
        self.shaped_as = tuple(shaped_as)
        self.handover, self.kept = handover, tuple(kept)
        self.operations = frozenset(node.op for node in ordered(outputs))
        # Whether elements interact along the last axis.
        self.has_rows = ROW in self.shaped_as or bool(
            self.operations & {*REDUCTIONS, "position", "top"}
        )
        # Whether it costs so little that a compiler gains by fusing it into its neighbours.
        self.is_cheap = not (self.has_rows or handover) and self.operations <= CHEAP

    def __repr__(self) -> str:
        return f"Program({self.key})"

    def __reduce__(self) -> tuple[Any, ...]:
        content = self.inputs, flatten(self.outputs), self.shaped_as, self.row_depth
        return _restore_after, (definitions(self.outputs), *content)

    def output_shapes(self, full: Shape, shapes: Sequence[Shape]) -> list[Shape]:
        special = {FULL: full, ROW: (*full[:-1], 1)}
        return [
            special[shaped_as] if shaped_as < 0 else shapes[shaped_as]
            for shaped_as in self.shaped_as
        ]

    @memoized
    @one_job()
    def vjp(self, wanted: tuple[bool, ...], given: tuple[bool, ...] = (True,)) -> Program:
        """(inputs, cotangents of the `given` outputs) → cotangents of the `wanted` inputs."""
        pairs = list(compress(zip(self.outputs, self.shaped_as, strict=True), given))
        # A guard for NaN in an entry goes to that entry's gradients, and not through a row's sums.
        roots = [
            _peeled(y) if self.has_rows and shaped_as == FULL else (y, []) for y, shaped_as in pairs
        ]
        shaped_as = [i for i, want in enumerate(wanted) if want]
        seeds = [(root, var(i)) for i, (root, _) in enumerate(roots, self.inputs)]
        cotangents = _zeros_for_none(pull_back(seeds, [var(i) for i in shaped_as]))
        for (output, _), (_, guards) in zip(pairs, roots, strict=True):
            for k in (k for k, i in enumerate(shaped_as) if guards and i in output.free):
                cotangents[k] = guarded(guards, cotangents[k])
        return program(self.inputs + len(roots), cotangents, shaped_as, self.row_depth)

    @memoized
    @one_job()
    def jvp(self, given: tuple[bool, ...]) -> Program:
        """(inputs, tangents of the `given` inputs) → tangents of the outputs."""
        moving = [var(i) for i, has in enumerate(given) if has]
        seeds = {wrt: var(self.inputs + i) for i, wrt in enumerate(moving)}
        if self.has_rows:
            tangents = push_forward(self.outputs, seeds, through_rows=True)
        else:  # by partial derivatives, so that per-channel work stays per channel
            tangents = [
                total(map(_linear_in, seeds.values(), partials(output, moving)))
                for output in self.outputs
            ]
        return program(
            self.inputs + len(seeds), _zeros_for_none(tangents), self.shaped_as, self.row_depth
        )


def program(
    inputs: int,
    outputs: Sequence[Node],
    shaped_as: Sequence[int] | None = None,
    row_depth: int = 0,
    handover: Handover | None = None,
    kept: Sequence[Node] = (),
) -> Program:
    """The one program with this content."""
    shaped_as = (FULL,) * len(outputs) if shaped_as is None else tuple(shaped_as)
    content = inputs, flatten([*outputs, *kept]), shaped_as, row_depth
    key = digest((*content, handover) if handover else content)
    return _programs.intern(
        key, lambda: Program(key, inputs, outputs, shaped_as, row_depth, handover, kept)
    )


def find(key: str) -> Program:
    """The program with this key, for frameworks whose graphs can hold only plain values.

    Whoever hands out a key must hold its program.
    """
    return _programs[key]


class ProgramFamily:
    """The programs of one function, each built when first needed.

    A signature is plain data, such as the names of the parameters in a call. So a compiler that
    records only constants can name a program by (key, signature) before that program exists.
    """

    key: str
    program: Callable[[Any], Program]

    def __new__(cls, key: str, build: Callable[[Any], Program]) -> ProgramFamily:
        """The one family with this key."""
        family = super().__new__(cls)
        family.key, family.program = key, functools.cache(build)
        return _families.intern(key, lambda: family)

    @staticmethod
    def find(key: str) -> ProgramFamily:
        return _families[key]


def _peeled(root: Node) -> tuple[Node, list[Node]]:
    """The graph inside its outermost guards, and what those test."""
    guards = []
    while root.op == "passing_nan":
        guards.append(root.args[0])
        root = root.args[1]
    return root, guards


def _linear_in(seed: Node, slope: Node) -> Node | None:
    # A slope that is 0 or NaN must keep its seed, or transposing the product would lose the NaN.
    product = times(slope, seed)
    return product if product is None or seed.free <= product.free else slope * seed


def _zeros_for_none(nodes: Sequence[Node | None]) -> list[Node]:
    return [ZERO if node is None else node for node in nodes]


def _restore_after(_: list[Definition], *content: Any) -> Program:
    return _restore(*content)


def _restore(inputs: int, listing: Any, *rest: Any) -> Program:
    return program(inputs, unflatten(listing), *rest)
