"""NumPy's spelling, and that of scipy.special, through NumPy's two protocols for other arrays."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ogive import math
from ogive.graph.node import CONDITIONS, ONE, ZERO, Node, number, select
from ogive.spellings import operations
from ogive.spellings.operations import ELEMENTWISE, Rule, lacking
from ogive.spellings.probe import Length, Probe, ProbeArray, Shape, refuse_truncation

_RENAMED = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "negative": "neg", "rint": "round"},
    **{"power": "pow", "float_power": "pow", "absolute": "abs", "fabs": "abs", "equal": "eq"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{f"arc{name}": f"a{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"expit": "sigmoid", "log_expit": "log_sigmoid", "clip": "clamp"},
}
_ON_BOOLEANS = {f"bitwise_{name}": f"logical_{name}" for name in ("and", "or", "xor")}
_ON_BOOLEANS["invert"] = "logical_not"
_UFUNCS: dict[str, Rule] = {
    **ELEMENTWISE,
    **{name: ELEMENTWISE[usual] for name, usual in _RENAMED.items()},
    "positive": lambda x: x,
    "exprel": math.exprel,
}


def _select(tests: Any, choices: Any, default: Any = 0) -> Node:
    pairs = reversed(list(zip(tests, choices, strict=True)))
    return functools.reduce(
        lambda rest, pair: select(pair[0], pair[1], rest), pairs, number(default)
    )


def _clip(x: Node, a_min: Any = None, a_max: Any = None, **named: Any) -> Node:
    bounds = {"min": a_min, "max": a_max} | named
    return operations.clamp(x, **{k: None if b is None else number(b) for k, b in bounds.items()})


def _norm(x: Node, ord: float | None = None) -> Node:
    return operations.norm(x, 2 if ord is None else ord)


_FUNCTIONS: dict[str, Rule] = {
    "where": select,
    "select": _select,
    "clip": _clip,
    "sinc": ELEMENTWISE["sinc"],
    "nan_to_num": lambda x, **named: ELEMENTWISE["nan_to_num"](x, **named),
    "copy": lambda x: x,
    "astype": lambda x, dtype, copy=True: x,
    "zeros_like": lambda x, dtype=None: ZERO,
    "ones_like": lambda x, dtype=None: ONE,
    "full_like": lambda x, fill_value, dtype=None: fill_value,
    "round": lambda x, decimals=0: round(x, decimals),
    "around": lambda x, decimals=0: round(x, decimals),
}
_ALONG_ROW: dict[str, Rule] = {
    "sum": math.sum,
    "mean": math.mean,
    "max": math.amax,
    "amax": math.amax,
    "min": operations.amin,
    "amin": operations.amin,
    "var": operations.variance,
    "std": lambda x, **named: operations.root(operations.variance(x, **named)),
    "norm": _norm,
}


class _Array(NDArrayOperatorsMixin):
    example: Any  # a real array of the same shape and dtype

    @property
    def dtype(self) -> Any:
        return self.example.dtype


class Symbol(ProbeArray, _Array):
    """An array without data."""

    def __init__(self, probe: Probe, node: Node, example: Any) -> None:
        self.probe, self.node, self.example = probe, node, example
        self.shape, self.ndim = tuple(map(Length, example.shape)), Length(example.ndim)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **kwargs: Any) -> Any:
        name = ufunc.__name__
        (target,) = kwargs.pop("out", (None,))[:1]
        if all(getattr(each, "dtype", type(each)) == np.bool_ for each in inputs):
            name = _ON_BOOLEANS.get(name, name)
        if method != "__call__" or name not in _UFUNCS or kwargs:
            lacking(" with ".join([name + f".{method}" * (method != "__call__"), *kwargs]))
        nodes, shapes = zip(*map(self.probe.read, inputs), strict=True)
        self.probe.require_axes_kept(shapes)
        node = _UFUNCS[name](*nodes)
        result = self._result(name, node, ufunc, inputs, {})
        if target is None:
            return result
        target[...] = result
        return target

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = func.__name__
        if name in ("shape", "ndim", "size", "result_type"):
            return func(*_each(args, _example), **kwargs)
        if name == "astype" and kwargs.get("copy") is False and args[1] == self.dtype:
            return self
        if name in _ALONG_ROW:
            named = dict(inspect.signature(func).bind(*args, **kwargs).arguments)
            x = named.pop(next(iter(named)))
            self.probe.require_row(name, x.example.shape, named.pop("axis", None))
            named.pop("keepdims", None)
            node = _ALONG_ROW[name](number(x.node), **named)
        elif name in _FUNCTIONS:
            node = _FUNCTIONS[name](*_each(args, self._operand), **_each(kwargs, self._operand))
        else:
            lacking(f"{func.__module__}.{name}")
        return self._result(name, node, func, args, kwargs)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """A method, as the function of the same name."""
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name}")
        if not callable(getattr(np.ndarray, name)) or not hasattr(np, name):
            lacking(f"an array's {name}")
        return functools.partial(getattr(np, name), self)

    def __getitem__(self, mask: Any) -> Symbol:
        if type(mask) is not Symbol:
            lacking("an index")
        return Symbol(self.probe, self.node, np.ones(self.probe.selection(mask, self), self.dtype))

    def __setitem__(self, mask: Any, value: Any) -> None:
        if mask is ...:
            np.broadcast_to(_example(value), self.example.shape)  # raises if it does not fit
            node = self.probe.read(value)[0]
        elif type(mask) is Symbol:
            node = self.probe.assigned(self, mask, value)
        else:
            lacking("assignment to an index")
        self.node = self._result("assignment", node, np.copy, (self,), {}, value).node

    def _operand(self, value: Any) -> Any:
        return self.probe.read(value)[0] if isinstance(value, Symbol | np.ndarray) else value

    def _result(
        self, name: str, node: Node, func: Any, args: Any, kwargs: Any, source: Any = None
    ) -> Symbol:
        with np.errstate(all="ignore"):
            example = np.asarray(func(*_each(args, _example), **_each(kwargs, _example)))
        source = args[0] if name == "astype" else source
        if example.dtype.kind in "iu" and np.asarray(_example(source)).dtype.kind == "f":
            refuse_truncation(name)
        node = self.probe.checked(name, node, example.shape, example.dtype.name)
        return Symbol(self.probe, node, np.ones_like(example))


class NumpyProbe(Probe):
    halves = ("float16",)

    def stand_in(self, node: Node, shape: Shape) -> Symbol:
        return Symbol(self, node, np.ones(shape, bool if node.op in CONDITIONS else self.dtype))

    def read(self, value: Any) -> tuple[Node, Shape]:
        if type(value) is Symbol:
            return value.node, value.example.shape
        if not isinstance(value, np.ndarray | np.generic | int | float):
            raise TypeError(f"NumPy's functions are mixed with a {type(value).__name__}")
        return self.constant(value), np.shape(value)


def _example(value: Any) -> Any:
    return value.example if type(value) is Symbol else value


def _each(values: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(values, dict):
        return {key: _each(value, change) for key, value in values.items()}
    if isinstance(values, list | tuple):
        return [_each(value, change) for value in values]
    return change(values)
