"""The node: one operation on other nodes, and the symbol that a formula is called on.

Equal expressions are one object, so common subexpressions are shared by construction. Building
a node folds constants and drops identities, but never reorders arithmetic.
"""

from __future__ import annotations

import math
import numbers
import operator
import sys
import weakref
from collections.abc import Callable, Container
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np

from ogive.graph.limits import TraceError as TraceError
from ogive.graph.limits import count_step
from ogive.memo import fork_safe_lock

type Operand = "Node | float"

ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg"})  # each passes NaN on
CONDITIONS = frozenset({"flag", "lt", "le", "eq", "and", "or", "not"})
FORKS = frozenset({"select", "passing_nan"})  # the value is that of an argument after the first
NEVER_NEGATIVE = {"abs"}  # and the primitives whose records say so
REDUCTIONS = frozenset({"row_sum", "row_max"})

# The tracer's answer to `if symbol:`.
decide: ContextVar[Callable[[Node], bool]] = ContextVar("decide")
# What the formula that is being traced has been refused, in case it catches the error.
refusals: ContextVar[list[TraceError]] = ContextVar("refusals")
# Called at each use of a symbol, to see whether a library would have treated a tensor otherwise.
observer: ContextVar[Callable[[], None] | None] = ContextVar("observer", default=None)


def refuse(message: str) -> NoReturn:
    error = TraceError(message)
    refusals.get([]).append(error)
    raise error


def is_asked_by_formula(through: Container[str] = sys.stdlib_module_names) -> bool:
    """Whether the caller's caller, past the modules `through`, is a user's code being traced."""
    if decide.get(None) is None:
        return False
    frame = sys._getframe(2)
    while (package := frame.f_globals.get("__name__", "").partition(".")[0]) in through:
        if frame.f_back is None:
            return False
        frame = frame.f_back
    return package not in ("ogive", "numpy") and package not in sys.stdlib_module_names


def _binary(op: str, *, swap: bool = False) -> Callable[[Node, Operand], Node]:
    def method(self: Node, other: Operand) -> Node:
        return apply(op, other, self) if swap else apply(op, self, other)

    return method


class Node:
    """An immutable expression. `free` holds the variables and holes that it depends on."""

    __slots__ = (
        "__weakref__",
        "args",
        "forks_to_zero",
        "free",
        "is_never_negative",
        "op",
        "payload",
    )
    __array_ufunc__ = None  # NumPy scalars defer to our operators

    op: str
    args: tuple[Node, ...]
    payload: Any
    free: frozenset[int | str]
    forks_to_zero: int  # the selects on the ways to a branch that is 0, on each way anew
    is_never_negative: bool  # as far as its form shows

    __add__, __radd__ = _binary("add"), _binary("add", swap=True)
    __sub__, __rsub__ = _binary("sub"), _binary("sub", swap=True)
    __mul__, __rmul__ = _binary("mul"), _binary("mul", swap=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", swap=True)
    __lt__, __gt__ = _binary("lt"), _binary("lt", swap=True)
    __le__, __ge__ = _binary("le"), _binary("le", swap=True)
    __hash__ = object.__hash__

    def __eq__(self, other: Operand) -> Node:  # type: ignore[override]
        return apply("eq", self, other)

    def __ne__(self, other: Operand) -> Node:  # type: ignore[override]
        return ~(self == other)

    def __neg__(self) -> Node:
        return apply("neg", self)

    def __pos__(self) -> Node:
        return self

    def __abs__(self) -> Node:
        return apply("abs", self)

    def __pow__(self, exponent: Operand) -> Node:
        return _power(number(self), number(exponent))

    def __rpow__(self, base: Operand) -> Node:
        return _power(number(base), number(self))

    def __floordiv__(self, other: Operand) -> Node:
        return _divmod(number(self), number(other))[0]

    def __rfloordiv__(self, other: Operand) -> Node:
        return _divmod(number(other), number(self))[0]

    def __mod__(self, other: Operand) -> Node:
        return _divmod(number(self), number(other))[1]

    def __rmod__(self, other: Operand) -> Node:
        return _divmod(number(other), number(self))[1]

    def __divmod__(self, other: Operand) -> tuple[Node, Node]:
        return _divmod(number(self), number(other))

    def __floor__(self) -> Node:
        return apply("floor", self)

    def __ceil__(self) -> Node:
        return -apply("floor", -self)

    def __round__(self, digits: int | None = None) -> Node:
        unit = 10.0 ** (digits or 0)
        return apply("round", self * unit) / unit

    def __and__(self, other: Operand) -> Node:
        return make("and", condition(self), condition(other))

    def __or__(self, other: Operand) -> Node:
        return make("or", condition(self), condition(other))

    def __invert__(self) -> Node:
        return make("not", condition(self))

    def __bool__(self) -> bool:
        answer = decide.get(None)
        if answer is None:
            raise TraceError("a symbol has no truth value outside the formula that it belongs to")
        return answer(condition(self))

    def __float__(self) -> NoReturn:
        refuse(
            "it needs the value of an argument, as math.exp(x), float(x) and range(x) do. A "
            "formula is called on symbols: use ogive.math, as in ogive.math.exp(x)"
        )

    __int__ = __index__ = __complex__ = __float__

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        refuse("it passes torch a symbol that is no tensor")

    def __array__(self, *_: Any, **__: Any) -> NoReturn:
        refuse(
            "it makes an array of an argument, as np.asarray(x) does, or mixes the functions of "
            "several libraries. Leave the conversion out, and keep to one library and ogive.math"
        )

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """To `isinstance` in a formula, a symbol is the number that it stands for."""
        if observe := observer.get():
            observe()
        if not is_asked_by_formula(through=("abc",)):
            return Node
        return bool if self.op in CONDITIONS else float

    def __repr__(self) -> str:
        return f"<symbol {self.op}>"


_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()
_nodes_lock = fork_safe_lock()


def make(op: str, *args: Node, payload: Any = None) -> Node:
    """The one node for this operation, or a simpler node with the same value."""
    count_step()
    if observe := observer.get():
        observe()
    simpler = _simplify(op, args, payload) if args else None
    if simpler is not None:
        return simpler
    key = (op, repr(payload) if op == "const" else payload, *map(id, args))
    with _nodes_lock:
        node = _nodes.get(key)
        if node is None:
            node = Node()
            node.op, node.args, node.payload = op, args, payload
            node.free = _free(op, args, payload)
            node.forks_to_zero = _forks_to_zero(args[1:]) if op in FORKS else 0
            node.is_never_negative = _is_never_negative(op, args, payload)
            _nodes[key] = node
    return node


def _free(op: str, args: tuple[Node, ...], payload: Any) -> frozenset[int | str]:
    free = frozenset([payload] if op in ("var", "hole") else [])
    for arg in args:  # nodes share their sets where they can
        if not arg.free <= free:
            free = arg.free if free <= arg.free else free | arg.free
    # Loops and integrals bind the holes that their payload names.
    return free.difference(payload.holes) if op in ("loop", "expect") else free


def _forks_to_zero(branches: tuple[Node, ...]) -> int:
    below = sum(branch.forks_to_zero for branch in branches)
    return min(below + 1, 1 << 20) if below or any(is_const(b, 0) for b in branches) else 0


def _is_never_negative(op: str, args: tuple[Node, ...], payload: Any) -> bool:
    if op == "mul" and args[0] is args[1]:
        return True
    if op in ("add", "mul", "div"):
        return all(arg.is_never_negative for arg in args)
    if op == "const":
        return bool(payload >= 0)
    return op in NEVER_NEGATIVE


def is_never_positive(x: Node) -> bool:
    """As far as its form shows."""
    if x.op == "mul" and x.args[0].op == "const" and x.args[0].payload < 0:
        return x.args[1].is_never_negative
    if x.op == "select":  # −|y|, as it is written where its slope at 0 counts
        test, yes, no = x.args
        return test is (no > 0) and yes is -no
    return x.op == "neg" and x.args[0].is_never_negative


def apply(op: str, *args: Operand, payload: Any = None) -> Node:
    """A node for an operation on numbers."""
    return make(op, *map(number, args), payload=payload)


def const(value: float) -> Node:
    return make("const", payload=float(value))


def flag(value: bool) -> Node:
    return make("flag", payload=bool(value))


def var(index: int) -> Node:
    """An input. Inputs have positions and no names, so no user's text reaches generated code."""
    return make("var", payload=index)


def hole(name: str) -> Node:
    """A value that an enclosing loop or integral supplies."""
    return make("hole", payload=name)


def number(value: Operand) -> Node:
    """`value` as a numeric node; a condition counts as 1 or 0."""
    if isinstance(value, Node):
        return make("select", value, ONE, ZERO) if value.op in CONDITIONS else value
    if isinstance(value, numbers.Real | np.bool_):
        return const(value)
    raise TraceError(
        f"it computes with a {type(value).__name__}, but a formula works on real scalars. "
        "Make arrays parameters of the formula, and pass them in the call"
    )


def condition(value: Operand) -> Node:
    """`value` as a condition; a number is true unless it is 0."""
    if isinstance(value, Node) and value.op in CONDITIONS:
        return value
    return make("not", apply("eq", value, 0.0))


def select(test: Operand, if_true: Operand, if_false: Operand) -> Node:
    return make("select", condition(test), number(if_true), number(if_false))


def is_const(node: Node, value: float) -> bool:
    return node.op == "const" and node.payload == value


def is_rare(node: Node) -> bool:
    return node.op == "select" and node.payload is not None


def is_second_form(node: Node) -> bool:
    """Whether it is a rare select between two forms of one function."""
    return node.op == "select" and node.payload == "rare"


def _power(base: Node, exponent: Node) -> Node:
    if exponent.op != "const" or not abs(exponent.payload) <= 16:
        return make("pow", base, exponent)
    n = exponent.payload
    if n == 0.5:
        return make("sqrt", base)
    if n != int(n):
        return make("pow", base, exponent)
    if n < 0:
        return (1 / base) ** -n
    if n < 2:
        return base if n else ONE
    half = base ** (n // 2)
    return half * half * base if n % 2 else half * half


def _divmod(a: Node, b: Node) -> tuple[Node, Node]:
    """As Python's. Where a / b rounds to a whole number, only the exact remainder can tell."""
    ratio, rest = a / b, make("stop", make("fmod", a, b))
    wraps = (rest != 0) & ((rest < 0) != (b < 0))
    exact = select(abs(ratio) < INF, make("round", (a - rest) / b) - wraps, make("floor", ratio))
    exact_rest = make("stop", select(wraps, rest + b, rest)) + make(
        "derivative_only", a - exact * b
    )
    usual = make("floor", ratio)
    return (
        make("select", ratio == usual, exact, usual, payload="rare"),
        make("select", ratio == usual, exact_rest, a - usual * b, payload="rare"),
    )


_FOLD: dict[str, Callable[..., Any]] = {
    name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "lt", "le", "eq")
} | {"div": np.divide, "sqrt": np.sqrt, "floor": np.floor, "round": np.rint, "fmod": np.fmod}


def _simplify(op: str, args: tuple[Node, ...], payload: Any) -> Node | None:
    a, b = args[0], args[-1]
    if op in _FOLD and all(arg.op == "const" for arg in args):
        with np.errstate(all="ignore"):
            value = _FOLD[op](*(arg.payload for arg in args))
        return flag(value) if op in CONDITIONS else const(value)
    match op:
        case "add" | "mul" if b.op == "const":
            return make(op, b, a)
        case "add" if is_const(a, 0):
            return b
        case "mul" if is_const(a, 1):
            return b
        case "mul" if is_const(a, -1):
            return -b
        case "sub" if is_const(b, 0):
            return a
        case "div" if b.op == "const" and abs(math.frexp(b.payload)[0]) == 0.5:
            return a * (1 / b.payload) if 1e-30 < abs(b.payload) < 1e30 else None
        case "neg" | "not" if a.op == op:
            return a.args[0]
        case "abs" if a.op in ("neg", "abs"):
            return abs(a.args[0])
        case "damp" if is_const(b, 0):
            return ZERO
        case "damp" if b.op == "const" or (a.op == "const" and abs(a.payload) < 1e30):
            return a * b
        case "passing_nan" if a.op == "const" and not math.isnan(a.payload):
            return b
        case "precise" | "stop" if a.op in ("const", op):
            return a
        case "not" if a.op == "flag":
            return flag(not a.payload)
        case "and" | "or" if "flag" in (a.op, b.op):
            known, other = (a, b) if a.op == "flag" else (b, a)
            return other if known.payload == (op == "and") else known
        case "select" if a.op == "flag" or args[1] is b:
            return args[1] if a.payload else b
        case "select" if a.op == "not" and payload != "unlikely":
            return make(op, a.args[0], b, args[1])
    return None


ZERO, ONE, NAN, INF = const(0), const(1), const(math.nan), const(math.inf)
