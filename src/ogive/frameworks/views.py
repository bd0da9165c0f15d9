"""How a caller's arrays are rearranged for a program, and its results back.

A view is plain data, so a kernel can apply it to strides once, and autograd records nothing for it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ogive.graph.program import Shape

type MoveAxis = Callable[[Any, Any, Any], Any]  # as NumPy's


class View(NamedTuple):
    """Neighbouring axes go from lengths `outer` to `inner`, and then one axis goes to the end."""

    outer: Shape = ()
    inner: Shape = ()
    after: int = 0  # the number of axes behind those neighbours
    depth: int = 0  # the number of axes behind the one that moves
    gathered: Shape = ()  # axes, counted from the last, that first move to be those neighbours
    padding: int = 0  # the number of axes of length 1 that are put in front before all else

    @property
    def neighbours(self) -> Shape:
        return tuple(range(-self.after - len(self.outer), -self.after))


# One for each input, then one for each result. So they fit the program's vjp as well, whose last
# inputs are the results' cotangents.
type Views = tuple[View, ...]

SAME = View()
ONE_MORE_AXIS = View(inner=(1,))


def inward(values: Sequence[Any], views: Views, moveaxis: MoveAxis) -> list[Any]:
    """The inputs as the program takes them."""
    result = []
    for value, view in zip(values, views, strict=False):
        if not isinstance(value, int | float):
            outer, inner, after, depth, gathered, padding = view
            value = value.reshape((1,) * padding + tuple(value.shape)) if padding else value
            value = moveaxis(value, gathered, view.neighbours) if gathered else value
            value = _regrouped(value, len(outer), inner, after)
            value = moveaxis(value, -1 - depth, -1) if depth else value
        result.append(value)
    return result


def outward(result: Any, view: View, moveaxis: MoveAxis) -> Any:
    """A result as the caller gets it."""
    outer, inner, after, depth, gathered, padding = view
    result = moveaxis(result, -1, -1 - depth) if depth else result
    result = _regrouped(result, len(inner), outer, after)
    result = moveaxis(result, view.neighbours, gathered) if gathered else result
    return result.reshape(tuple(result.shape[padding:])) if padding else result


def _regrouped(array: Any, count: int, lengths: Shape, after: int) -> Any:
    if not count and not lengths:
        return array
    end = len(array.shape) - after
    return array.reshape((*array.shape[: end - count], *lengths, *array.shape[end:]))
