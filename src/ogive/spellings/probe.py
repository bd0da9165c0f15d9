"""One run of a function on a library's stand-ins: arrays that hold a node in place of data."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from ogive.frameworks.symbols import StandIn
from ogive.graph import ops
from ogive.graph.node import (
    CONDITIONS,
    REDUCTIONS,
    Node,
    condition,
    flag,
    number,
    observer,
    refuse,
    select,
)
from ogive.graph.walk import ordered, varying_nodes

Shape = tuple[Any, ...]
_HALVES = frozenset({"half", "float16", "bfloat16"})


class Length(int):
    """A length or a rank, on which a formula may not branch."""

    def _refuse(self, _: object) -> NoReturn:
        refuse("it tests the shape of an argument, but a formula is the same for every shape")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = None  # type: ignore[assignment]


class Probe(abc.ABC):
    """The shape and the dtype that a function's arrays seem to have. No two axes are as long.

    A stand-in has that shape, or one value for each row, or none of the axes, as a parameter.
    """

    halves: tuple[str, ...] = ("float16", "bfloat16")
    may_test_for_half = False  # whether code that names such a dtype has asked for an array's
    follows_autograd = False  # whether it sees what torch's autograd is told to do

    def __init__(self, rank: int, dtype: str) -> None:
        self.shape: Shape = self.lengths(rank)
        self.dtype = dtype
        self.row_shape = (*self.shape[:-1], 1)
        self._selections: dict[int, tuple[Node, Shape]] = {}

    def lengths(self, rank: int) -> Shape:
        return tuple(range(rank, 2 * rank))

    @abc.abstractmethod
    def stand_in(self, node: Node, shape: Shape) -> Any:
        """An array that holds `node`: of booleans for a condition, else of the probe's dtype."""

    @abc.abstractmethod
    def read(self, value: Any) -> tuple[Node, Shape]:
        """The node and the shape of a stand-in, of one of the library's arrays, or of a number."""

    def running(self) -> contextlib.AbstractContextManager[Any]:
        """The library's settings for the run."""
        return contextlib.nullcontext()

    def through(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        """Call one of ogive's functions, which takes and returns nodes, on stand-ins."""
        nodes, shapes = zip(*map(self._aligned, values), strict=True)
        shape = next(each for each in (self.shape, self.row_shape, ()) if each in shapes)

        def result(node: Node) -> Any:
            is_statistic = shape == self.shape and _is_statistic(node)
            return self.stand_in(node, self.row_shape if is_statistic else shape)

        results = function(*nodes)
        return result(results) if type(results) is Node else [result(each) for each in results]

    def result(self, value: Any, x: Node) -> Any:
        """What the function returned, as nodes. Anything but an array is left for the tracer."""
        if isinstance(value, tuple | list):
            return tuple(self.result(each, x) for each in value)
        if not hasattr(value, "dtype"):
            return value
        node, shape = self._aligned(value)
        # A statistic that was expanded along its row has to stay so.
        return ops.passing_nan(x, node) if shape == self.shape and _is_statistic(node) else node

    def finished(self, result: Any) -> Any:
        """A `result`, with our own functions in place of the library's that it still has."""
        return result

    def selection(self, mask: Any, of: Any) -> Shape:
        """The shape of `of[mask]`. Each mask has its own, so that selections cannot be mixed."""
        node, shape = self.read(mask)
        if node.op not in CONDITIONS or not shape == self.read(of)[1] == self.shape:
            refuse("it uses an index that is no mask of the input's shape. Choose with `where`")
        return self._selections.setdefault(id(node), (node, (100 + len(self._selections),)))[1]

    def assigned(self, target: Any, mask: Any, value: Any) -> Node:
        """`target`, after `target[mask] = value`."""
        node, shape = self.read(value)
        if shape not in (self.selection(mask, target), (), (1,)):
            refuse("it assigns to a mask what was not selected by that mask. Choose with `where`")
        return select(self.read(mask)[0], node, self.read(target)[0])

    def constant(self, value: Any) -> Node:
        """An array from outside, which must be a single number."""
        array = np.asarray(value)
        fits = array.size == 1 or array.shape in (self.shape, self.row_shape)
        if not fits or array.dtype.kind not in "biuf" or len(np.unique(array)) > 1:
            refuse(
                f"it computes with an array of shape {array.shape} and dtype {array.dtype}, but a "
                "formula works on real scalars. Make arrays parameters of the formula, and pass "
                "them in the call"
            )
        return flag(array.flat[0]) if array.dtype.kind == "b" else number(array.flat[0])

    def checked(self, name: str, node: Node, shape: Shape, dtype: str) -> Node:
        """The result of the operation `name`, if an array of this shape and dtype can hold it."""
        known: tuple[Shape, ...] = (self.shape, self.row_shape, self.shape[:-1], ())
        known += tuple(each for _, each in self._selections.values())
        if shape not in known and (node.free or any(length != 1 for length in shape)):
            refuse(
                f"{name} changes the layout of an array. A formula leaves the axes as they are, "
                "and its parameters broadcast as they are passed. Reshape them outside"
            )
        if dtype == "bool":
            return condition(node)
        if dtype not in ("float32", "float64", "int32", "int64", self.dtype):
            refuse(
                f"{name} gives {dtype}, but a formula works on real scalars in its input's "
                "precision. Leave the cast out, or use round and clip"
            )
        return number(node)

    def require_row(self, name: str, shape: Shape, axes: Any) -> None:
        """Raise unless `axes` of an array of this shape are the rows of the formula."""
        axes = list(axes) if isinstance(axes, Sequence) else [axes]
        if shape != self.shape or axes not in ([-1], [len(shape) - 1]):
            refuse(
                f"{name} does not run along the last axis of the input alone. Write it for the "
                "axis -1, and choose the axes when you call the formula, with axis="
            )

    def require_axes_kept(self, shapes: Sequence[Shape]) -> None:
        """Raise if a reduction that dropped its axis meets an array that has it."""
        if self.shape[:-1] in shapes and (self.shape in shapes or self.row_shape in shapes):
            refuse(
                "a reduction has dropped its axis, so that its result does not broadcast along "
                "the row. Pass keepdim=True in torch, and keepdims=True elsewhere"
            )

    def _aligned(self, value: Any) -> tuple[Node, Shape]:
        node, shape = self.read(value)
        if any(shape == each for _, each in self._selections.values()):
            refuse("the entries of x[mask] must go back by y[mask] = ..., or be chosen by `where`")
        self.require_axes_kept([shape, self.shape])
        return node, shape if shape in (self.shape, self.row_shape) else ()


class ProbeArray(StandIn):
    """What the stand-ins of all libraries do alike."""

    __slots__ = ()
    probe: Probe

    def through(self, function: Callable[..., Any], values: Sequence[Any]) -> Any:
        return self.probe.through(function, values)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if observe := observer.get():
            observe()
        return type(self)

    @property
    def dtype(self) -> Any:
        frame = sys._getframe(1)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("jax", "torch", "ogive"):
            names = *frame.f_code.co_names, *frame.f_code.co_consts
            self.probe.may_test_for_half |= any(each in _HALVES for each in names)
        return super().dtype  # type: ignore[misc]

    def __bool__(self) -> bool:
        return bool(self.probe.read(self)[0])

    def __float__(self) -> Any:
        node = self.probe.read(self)[0]
        return node.payload if node.op == "const" else float(node)

    def __int__(self) -> int:
        return int(float(self))

    __index__ = __int__

    def item(self) -> float:
        return float(self)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a symbol has no data to make a NumPy array of")

    __hash__ = None  # type: ignore[assignment]


def _is_statistic(node: Node) -> bool:
    nodes = ordered([node])
    varies = node in varying_nodes(nodes, {"var", "hole", "position"})
    return not varies and any(each.op in REDUCTIONS for each in nodes)


def refuse_truncation(name: str) -> NoReturn:
    refuse(
        f"{name} casts real numbers to integers, whose range a formula does not reproduce. Use "
        "trunc, floor or round, and keep the dtype"
    )
