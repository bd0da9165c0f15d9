"""A graph as lines of Triton source. The names in them are counters, never a user's text."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ogive.graph.node import Node
from ogive.graph.walk import ordered
from ogive.lowering.elementary import FORMATS
from ogive.lowering.passes import Dialect
from ogive.targets.evaluator import Evaluator, LoopBody

# In float32 the hardware's exp is good to 2 ulps for an input one rounding away, which is enough.
# Its division could take tanh above 1 and its square root flushes subnormals, so both are rounded
# correctly.
DIALECT = Dialect(frozenset({"exp"}))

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
    "fmod": "{} % {}",
    "exp": "tl.exp({})",
    "libm_sin": "tl.sin({})",
    "libm_cos": "tl.cos({})",
}
_WORTH_A_BRANCH = 24  # operations, against the cost of a vote among a block's threads


class Lines:
    def __init__(self) -> None:
        self.text: list[str] = []
        self._depth = 1
        self._names = itertools.count()

    def add(self, line: str) -> None:
        self.text.append("    " * self._depth + line)

    def let(self, expression: str) -> str:
        name = f"v{next(self._names)}"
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

    def __init__(self, lines: Lines, bits: int, block: tuple[int, ...]) -> None:
        super().__init__()
        self.lines, self.bits, self.block = lines, bits, block
        self.dtype = f"tl.float{bits}"
        self.position = ""  # set where there are rows, with their length and the two masks
        self.length = ""
        self.in_row = ""
        self.real_row: Sequence[str] = ()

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
        results = []
        for node, body in zip(nodes, self.values([node.args[0] for node in nodes]), strict=True):
            function, neutral = ("sum", 0.0) if node.op == "row_sum" else ("max", -math.inf)
            padded = self.filled(
                f"tl.where({self.in_row}, {body}, {self._constant(neutral)})", self.block
            )
            results.append(
                self.lines.let(f"tl.{function}({padded}, {len(self.block) - 1}, keep_dims=True)")
            )
        return results

    def rare_selects(self, test: str, nodes: Sequence[Node]) -> list[str]:
        careful = ordered([node.args[1] for node in nodes], skip=self.known)
        heavy = len(careful) > _WORTH_A_BRANCH or any(n.op.startswith("libm") for n in careful)
        if self.position or not heavy:
            return super().rare_selects(test, nodes)
        results = [self.lines.let(self.filled(self.known[n.args[2]], self.block)) for n in nodes]
        with self.lines.block(f"if {self._any(test, self.block)}"):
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

    def _any(self, test: str, shape: tuple[int, ...]) -> str:
        return f"tl.max({self.filled(test, shape)}.to(tl.int32)) > 0"
