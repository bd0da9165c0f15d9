"""JAX's spelling. The stand-ins are tracers, so JAX itself takes each call apart into primitives.

A jaxpr of the whole function would not do, as Python's `if` cannot be answered while one is made.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import jaxpr_as_fun, set_current_trace

from ogive import math
from ogive.catalogue import algebraic, exponential, piecewise, sigmoidal, simplex
from ogive.graph import ops
from ogive.graph.node import (
    CONDITIONS,
    ONE,
    Node,
    TraceError,
    hole,
    number,
    refusals,
    refuse,
    select,
)
from ogive.graph.program import FULL
from ogive.graph.walk import rewrite, substitute_all
from ogive.spellings import custom, operations
from ogive.spellings.matching import match
from ogive.spellings.operations import ELEMENTWISE, Rule, lacking
from ogive.spellings.probe import Probe, ProbeArray, Shape, refuse_truncation

_MAX_NESTING = 8  # of custom derivatives whose rules call further ones


def _round(x: Node, rounding_method: Any) -> Node:
    if rounding_method == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return math.round(x)
    whole = operations.trunc(x)
    return select(abs(x - whole) == 0.5, whole + math.sign(x), math.round(x))


def _select_n(which: Node, *cases: Node) -> Node:
    if which.op not in CONDITIONS:
        lacking("select_n with an index")
    return select(which, cases[-1], cases[0])


def _extreme(rule: Rule, neutral: float) -> Rule:
    """`rule`, without the infinite bound that JAX starts a reduction from."""
    bound = number(neutral)
    return lambda a, b: b if a is bound else a if b is bound else rule(a, b)


def _polynomial(x: Node, *coefficients: Node) -> Node:
    """The constant term comes first."""
    return functools.reduce(lambda total, each: total * x + each, reversed(coefficients))


def _polar(a: Node, b: Node) -> list[Node]:
    radius = ELEMENTWISE["hypot"](a, b)
    return [radius, a / radius, b / radius]


_RENAMED = {"logistic": "sigmoid", "rem": "fmod", "is_finite": "isfinite", "add_any": "add"}
_ON_BOOLEANS = {name: f"logical_{name}" for name in ("and", "or", "not", "xor")}
_SAME_ENTRIES = ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "copy", "name")
_RULES: dict[str, Rule] = {
    **ELEMENTWISE,
    **{name: ELEMENTWISE[usual] for name, usual in (_RENAMED | _ON_BOOLEANS).items()},
    **dict.fromkeys(_SAME_ENTRIES, lambda x: x),
    "abs": lambda x: select(x == 0, ops.derivative_only(x), abs(x)),  # the slope at 0 is 1
    "max": _extreme(operations.maximum, -math.inf),
    "min": _extreme(operations.minimum, math.inf),
    "clamp": lambda low, x, high: ops.guarded([low, high], ops.clip(x, low, high)),
    "fmuladd": lambda a, b, c: a * b + c,
    "polynomial": _polynomial,
    "select_n": _select_n,
    "stop_gradient": lambda x: x if x.op in CONDITIONS else ops.stop_gradient(x),
}
_ALONG_ROW: dict[str, Rule] = {
    "reduce_sum": math.sum,
    "reduce_max": math.amax,
    "reduce_min": operations.amin,
}
# JAX's own functions with a custom derivative, from 0.12. The first work on a number's bits.
_OURS_FOR_CUSTOM: dict[str, Rule] = {
    "hypot": _polar,
    "_ndtr": lambda x: [math.ndtr(x)],
    "_log_ndtr": lambda x: [ELEMENTWISE["log_ndtr"](x)],
}
_CUSTOM_ON_ROWS = ("_softmax", "_logsumexp_impl")  # whose rule is the derivative of their code


class Symbol(ProbeArray, jax.core.Tracer):  # type: ignore[misc]
    def __init__(self, probe: JaxProbe, node: Node, aval: Any) -> None:
        super().__init__(probe.trace, aval)
        self.probe, self.node = probe, node


class _Trace(jax.core.Trace):
    def __init__(self, probe: JaxProbe) -> None:
        super().__init__()
        self._probe = probe

    def stage_value(self, value: Any) -> Any:
        return Symbol(self._probe, self._probe.read(value)[0], jax.typeof(value))

    def process_primitive(self, primitive: Any, args: Any, params: Any, /) -> Any:
        with set_current_trace(self):
            return self._probe.apply(primitive, args, params)

    def process_custom_jvp_call(self, primitive: Any, *rest: Any, **params: Any) -> Any:
        with set_current_trace(self):
            return self._probe.apply_custom(primitive, rest[:-1], rest[-1], params)

    process_custom_vjp_call = process_custom_jvp_call


class JaxProbe(Probe):
    def __init__(self, rank: int, dtype: str) -> None:
        super().__init__(rank, dtype)
        self.trace = _Trace(self)
        self._differentiating: dict[tuple[int, ...], list[Node]] = {}

    def lengths(self, rank: int) -> Shape:
        return _symbolic_shape(rank)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        promotion = jax.numpy_dtype_promotion("standard")
        with jax.enable_x64(self.dtype == "float64"), promotion, set_current_trace(self.trace):
            yield

    def stand_in(self, node: Node, shape: Shape) -> Symbol:
        is_real = node.op not in CONDITIONS
        dtype = jnp.dtype(self.dtype if is_real else bool)
        return Symbol(self, node, jax.core.ShapedArray(shape, dtype, is_real and not shape))

    def read(self, value: Any) -> tuple[Node, Shape]:
        node = value.node if type(value) is Symbol else self.constant(value)
        return node, tuple(jnp.shape(value))

    def finished(self, result: Any) -> Any:
        if isinstance(result, tuple):
            return tuple(map(self.finished, result))
        if type(result) is not Node or self.dtype in self.halves:  # not all take half precision
            return result
        return _recognized(result, _built_ins(self.dtype))

    def apply(self, primitive: Any, args: Sequence[Any], params: dict[str, Any]) -> Any:
        name = primitive.name
        if name == "jit":
            return jaxpr_as_fun(params["jaxpr"])(*args)
        if name == "remat2":
            return jax.core.eval_jaxpr(params["jaxpr"], (), *args)
        node = self._node(name, args, params)
        aval = primitive.abstract_eval(*map(jax.typeof, args), **params)[0]
        if primitive.multiple_results:
            return [self._result(name, *pair) for pair in zip(node, aval, strict=True)]
        if jnp.issubdtype(aval.dtype, jnp.integer) and args:
            if jnp.issubdtype(jax.typeof(args[-1]).dtype, jnp.floating):
                refuse_truncation(f"the cast to {aval.dtype}")
            if name == "div" or name in _ON_BOOLEANS:
                lacking(f"{name} on integers")
        return self._result(name, node, aval)

    def _node(self, name: str, args: Sequence[Any], params: dict[str, Any]) -> Any:
        if name == "dim_as_value":
            if params["dim"] != self.shape[-1]:
                refuse("it computes with the length of another axis than the last")
            return ops.row_sum(ONE)
        is_transposed = name == "reshape" and params["dimensions"] is not None
        if is_transposed or name not in (*_RULES, *_ALONG_ROW, "integer_pow", "ogive"):
            lacking(f"the primitive {name}")
        nodes = [self.read(each)[0] for each in args]
        if name in _ALONG_ROW:
            if not params["axes"]:
                return nodes[0]
            self.require_row(name, jnp.shape(args[0]), params["axes"])
            return _ALONG_ROW[name](number(nodes[0]))
        if name == "integer_pow":
            return nodes[0] ** params["y"]
        if name == "round":
            return _round(nodes[0], params["rounding_method"])
        if name == "ogive":  # a formula that was called under a jit or a custom derivative
            if set(params["program"].shaped_as) != {FULL}:
                refuse("it takes a statistic with ogive under jit. Leave the jit out")
            return substitute_all(params["program"].outputs, list(map(number, nodes)))
        return _RULES[name](*nodes)

    def _result(self, name: str, node: Node, aval: Any) -> Symbol:
        # JAX gives a scalar axes of length 1 before it broadcasts.
        is_scalar = name != "reshape" and all(length == 1 for length in aval.shape)
        shape = () if is_scalar and aval.ndim == len(self.shape) else aval.shape
        return Symbol(self, self.checked(name, node, shape, aval.dtype.name), aval)

    def apply_custom(self, primitive: Any, parts: Any, args: Any, params: Any) -> list[Any]:
        """A `custom_jvp` or a `custom_vjp`, whose `parts` are the function and its rules."""
        name, file = parts[0].debug_info.func_name, parts[0].debug_info.func_filename
        is_jaxs = Path(file or "").is_relative_to(jax.__path__[0])
        if is_jaxs and name in _OURS_FOR_CUSTOM:
            nodes = _OURS_FOR_CUSTOM[name](*(self.read(each)[0] for each in args))
            return [Symbol(self, node, jax.typeof(args[0])) for node in nodes]
        results = parts[0].call_wrapped(*args)
        if is_jaxs and name in _CUSTOM_ON_ROWS:
            return results
        values = [self.read(each)[0] for each in results]

        def holding(nodes: Sequence[Node]) -> list[Any]:
            return [Symbol(self, n, jax.typeof(r)) for n, r in zip(nodes, results, strict=True)]

        moving = [i for i, each in enumerate(args) if _is_real(each) and self.read(each)[0].free]
        if not moving or not all(map(_is_real, results)):
            if moving and any(map(_is_real, results)):
                refuse(f"{name} has a custom derivative, and outputs that are not real numbers")
            return results
        key = tuple(map(id, values))
        if key in self._differentiating:  # its rule calls it
            return holding(self._differentiating[key])
        if len(self._differentiating) >= _MAX_NESTING:
            refuse(f"the custom derivative of {name} calls others without end")

        def call(*moved: Any) -> Any:
            given = dict(enumerate(args)) | dict(zip(moving, moved, strict=True))
            return primitive.bind(*given.values(), subfuns=tuple(parts), **params)

        for store in filter(None, parts[0].stores):  # JAX expects the function or its rule to run
            store.reset()
        outputs = self._differentiating[key] = [custom.placeholder() for _ in values]
        cotangents = [custom.placeholder() for _ in values]
        returned = jax.vjp(call, *(args[i] for i in moving))[1](holding(cotangents))
        del self._differentiating[key]
        gradients = [
            (self.read(args[i])[0], self.read(each)[0])
            for i, each in zip(moving, returned, strict=True)
        ]
        return holding(custom.with_backward(name, values, outputs, cotangents, gradients))


@functools.cache
def _symbolic_shape(rank: int) -> Shape:
    return tuple(jax.export.symbolic_shape(",".join(f"n{axis}" for axis in range(rank))))


def _is_real(value: Any) -> bool:
    return bool(jnp.issubdtype(jax.typeof(value).dtype, jnp.floating))


_X, _PARAMETER = hole("x"), hole("parameter")
Patterns = list[tuple[Node, Rule]]


@functools.cache
def _built_ins(dtype: str) -> Patterns:
    """The graphs that JAX's own functions give, and ours for each. Inner functions come first.

    Those whose slope at a kink is not ours stay as JAX writes them, which is exact.
    """
    nn = jax.nn
    pairs: list[tuple[Rule, Rule]] = [
        (nn.relu, piecewise.relu),
        (nn.relu6, piecewise.relu6),
        (nn.hard_sigmoid, piecewise.hard_sigmoid),
        (nn.hard_swish, piecewise.hard_swish),
        (nn.sparse_plus, piecewise.sparse_plus),
        (nn.elu, exponential.elu),
        (nn.selu, exponential.selu),
        (nn.celu, exponential.celu),
        (nn.softplus, exponential.softplus),
        (lambda x: nn.softplus(-x), lambda x: exponential.softplus(-x)),
        (nn.log_sigmoid, exponential.log_sigmoid),
        (nn.mish, sigmoidal.mish),
        (nn.silu, sigmoidal.silu),
        (nn.gelu, sigmoidal.gelu_tanh),
        (functools.partial(nn.gelu, approximate=False), sigmoidal.gelu),
        (nn.soft_sign, algebraic.softsign),
        (nn.squareplus, algebraic.squareplus),
        (jnp.sinc, ELEMENTWISE["sinc"]),
        (jax.scipy.special.ndtr, math.ndtr),
        (jax.scipy.special.log_ndtr, ELEMENTWISE["log_ndtr"]),
        (nn.softmax, simplex.softmax),
        (nn.log_softmax, simplex.log_softmax),
    ]
    probe = JaxProbe(2, dtype)
    x, parameter = probe.stand_in(_X, probe.shape), probe.stand_in(_PARAMETER, ())
    patterns: Patterns = []

    def learn(theirs: Rule, ours: Rule) -> None:
        refusals.set([])  # one that a later JAX spells in another way matters only where it is used
        with probe.running(), contextlib.suppress(TraceError):
            patterns.append((_recognized(theirs(x).node, patterns), ours))
            if theirs in (nn.elu, nn.celu, nn.squareplus):
                patterns.append((_recognized(theirs(x, parameter).node, patterns), ours))

    for pair in pairs:
        contextvars.copy_context().run(learn, *pair)
    return patterns


def _recognized(root: Node, patterns: Patterns) -> Node:
    def rule(node: Node) -> Node:
        for pattern, ours in patterns:
            if pattern.op == node.op and (bound := match(pattern, node)):
                return ours(*(bound[each] for each in (_X, _PARAMETER) if each in bound))
        return node

    return rewrite([root], rule)[0]
