"""A graph as lines of Triton source. The names in them are counters, never a user's text."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Self

import numpy as np

from ogive.graph.node import REDUCTIONS, Node
from ogive.graph.walk import ordered
from ogive.lowering.elementary import FORMATS
from ogive.lowering.passes import Dialect
from ogive.targets.evaluator import Evaluator, LoopBody

# In float32 the hardware's exp is good to 2 ulps for an input one rounding away, and its reciprocal
# to 1 ulp. That is enough for elementary functions. A formula's own divisions and square roots are
# rounded correctly.
DIALECT = Dialect(frozenset({"exp", "reciprocal"}))

_TEMPLATES = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "neg": "-1.0 * {}",  # Triton's own minus is 0 − x, which loses the sign of a zero
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "not": "{} == 0",
    "select": "tl.where({}, {}, {})",
    "sqrt": "tl.sqrt({})",
    "abs": "tl.abs({})",
    "floor": "tl.floor({})",
    "fmod": "libdevice.fmod({}, {})",  # Triton's own is a − b · trunc(a / b), which rounds
    "exp": "tl.exp({})",
    "reciprocal": "1.0 / {}",
    "libm_sin": "tl.sin({})",
    "libm_cos": "tl.cos({})",
}
# NVIDIA's single instructions, without the steps around them that keep subnormals.
_INSTRUCTIONS = {"exp": ("ex2", f"{{}} * {math.log2(math.e)}"), "reciprocal": ("rcp", "{}")}
_WORTH_A_BRANCH = 24  # operations, against the cost of a vote among a block's threads


class Lines:
    def __init__(self) -> None:
        self.text: list[str] = []
        self._depth = 1
        self._names = itertools.count()

    def add(self, line: str) -> None:
        self.text.append("    " * self._depth + line)

    def new_name(self) -> str:
        return f"v{next(self._names)}"

    def let(self, expression: str) -> str:
        name = self.new_name()
        self.add(f"{name} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.add(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1


class SourceEvaluator(Evaluator):
    """Values are names of Triton tensors, which broadcast to `block`. Rows lie on its last axis."""

    def __init__(self, lines: Lines, bits: int, block: tuple[int, ...], has_ptx: bool) -> None:
        super().__init__()
        self.lines, self.bits, self.block, self.has_ptx = lines, bits, block, has_ptx
        self.dtype = f"tl.float{bits}"
        self.position = ""  # set where there are rows, with their length and the two masks
        self.length = ""
        self.in_row = ""
        self.real_row: Sequence[str] = ()
        self.varying: Collection[Node] = ()  # the nodes that change along a row

    def operation(self, node: Node, *args: str) -> str:
        return self.lines.let(self._expression(node, *args))

    def _expression(self, node: Node, *args: str) -> str:
        fraction, bias = (
            -int(math.log2(n)) for n in (FORMATS[self.bits].eps, FORMATS[self.bits].tiny / 2)
        )
        integer = f"tl.int{self.bits}"
        match node.op:
            case "const":
                return self._constant(node.payload)
            case "flag":
                return f"tl.full((), {int(node.payload)}, tl.int1)"
            case "position":
                return f"{self.position}.to({self.dtype})"
            case "length":
                return self.filled(f"{self.length}.to({self.dtype})", (1,) * len(self.block))
            case "table":
                result = self._constant(node.payload[-1])
                for i, value in enumerate(node.payload[:-1]):
                    result = self.lines.let(
                        f"tl.where({self.position} == {i}, {self._constant(value)}, {result})"
                    )
                return result
            case "sqrt" | "div" if self.bits == 32:
                return f"tl.{node.op}_rn({', '.join(args)})"
            case "exp" | "reciprocal" if self.bits == 32 and self.has_ptx:
                name, operand = _INSTRUCTIONS[node.op]
                code = f'"{name}.approx.ftz.f32 $0, $1;", "=r,r", [{operand.format(*args)}]'
                return f"tl.inline_asm_elementwise({code}, tl.float32, True, 1)"
            case "round":  # to even, by adding a number whose last place is 1
                size, whole = self.lines.let(f"tl.abs({args[0]})"), self._constant(2.0**fraction)
                near = self.lines.let(
                    f"tl.where({size} < {whole}, ({size} + {whole}) - {whole}, {size})"
                )
                return f"tl.where({args[0]} < 0, -1.0 * {near}, {near})"
            case "exponent":
                word = self.lines.let(f"{args[0]}.to({integer}, bitcast=True)")
                return f"(({word} >> {fraction}) - {bias}).to({self.dtype})"
            case "ldexp":  # by two factors, to reach subnormals
                whole = self.lines.let(f"{args[1]}.to(tl.int32).to({integer})")
                halves = (f"({whole} >> 1)", f"{whole} - ({whole} >> 1)")
                powers = (
                    f"(({n} + {bias}) << {fraction}).to({self.dtype}, bitcast=True)" for n in halves
                )
                return " * ".join((args[0], *powers))
        return _TEMPLATES[node.op].format(*args)

    def _constant(self, value: float) -> str:
        with np.errstate(over="ignore"):
            value = float(np.float32(value)) if self.bits == 32 else value
        text = repr(value) if math.isfinite(value) else f'float("{value}")'
        return f"tl.full((), {text}, {self.dtype})"

    def filled(self, value: str, shape: tuple[int, ...]) -> str:
        return f"tl.broadcast_to({value}, {shape})"

    def reductions(self, nodes: Sequence[Node]) -> list[str]:
        return list(map(self.folded, nodes, self.values([node.args[0] for node in nodes])))

    def folded(self, node: Node, body: str) -> str:
        """The reduction of what the block holds of each row."""
        function, neutral = ("sum", 0.0) if node.op == "row_sum" else ("max", -math.inf)
        kept = f"tl.where({self.in_row}, {body}, {self._constant(neutral)})"
        padded = self.filled(kept, self.block)
        return self.lines.let(f"tl.{function}({padded}, {len(self.block) - 1}, keep_dims=True)")

    def rare_selects(self, test: str, nodes: Sequence[Node]) -> list[str]:
        careful = ordered([node.args[1] for node in nodes], skip=self.known)
        has_heavy = any(n.op.startswith("libm") or n.op in REDUCTIONS for n in careful)
        if len(careful) <= _WORTH_A_BRANCH and not has_heavy:
            return super().rare_selects(test, nodes)
        usual = [self.filled(self.known[node.args[2]], self._shape(node)) for node in nodes]
        results = list(map(self.lines.let, usual))
        with self.lines.block(f"if {self._any(test, self._shape(nodes[0].args[0]))}"):
            values = self.scope({}).values([node.args[1] for node in nodes])
            for result, value in zip(results, values, strict=True):
                self.lines.add(f"{result} = tl.where({test}, {value}, {result})")
        return results

    def loop(self, loop: LoopBody, start: list[str]) -> Sequence[str]:
        lines, shape = self.lines, (*self.block[:-1], 1)
        state = [lines.let(self.filled(value, shape)) for value in start]
        steps = lines.let("tl.full((), 0, tl.int32)")

        def any_running() -> str:
            return self._any(f"({' & '.join([loop.test(state), *self.real_row])})", shape)

        running = lines.let(any_running())
        with lines.block(f"while {running} & ({steps} < {loop.limit})"):
            after = [self.filled(value, shape) for value in loop.step(state)]
            lines.add(f"{', '.join(state)}, {steps} = {', '.join(after)}, {steps} + 1")
            lines.add(f"{running} = {any_running()}")
        return state

    def _shape(self, node: Node) -> tuple[int, ...]:
        return self.block if node in self.varying or not self.position else (*self.block[:-1], 1)

    def _any(self, test: str, shape: tuple[int, ...]) -> str:
        return f"tl.max({self.filled(test, shape)}.to(tl.int32)) > 0"


class PassEvaluator(SourceEvaluator):
    """For rows that are longer than a block. It knows what is the same all along a row, and goes
    through the row again, from cache, for each round of reductions."""

    # Opens a loop over the row, and gives the inputs that change on the way.
    along_row: Callable[[], AbstractContextManager[Mapping[Node, str]]]
    is_in_pass = False

    def is_available(self, node: Node) -> bool:
        return (self.is_in_pass or node not in self.varying) and super().is_available(node)

    @contextlib.contextmanager
    def in_pass(self) -> Iterator[Self]:
        with self.along_row() as inputs:
            inside = self.scope(inputs)
            inside.is_in_pass = True
            yield inside

    def reductions(self, nodes: Sequence[Node]) -> list[str]:
        lines, shape = self.lines, (*self.block[:-1], 1)
        starts = {"row_sum": "0, tl.float64", "row_max": f'float("-inf"), {self.dtype}'}
        totals = [lines.let(f"tl.full({shape}, {starts[node.op]})") for node in nodes]
        with self.in_pass() as inside:
            bodies = inside.values([node.args[0] for node in nodes])
            for total, node, body in zip(totals, nodes, bodies, strict=True):
                part = self.folded(node, body)
                if node.op == "row_sum":
                    lines.add(f"{total} += {part}.to(tl.float64)")
                else:
                    lines.add(f"{total} = tl.where({part} > {total}, {part}, {total})")
        return [lines.let(f"{total}.to({self.dtype})") for total in totals]
