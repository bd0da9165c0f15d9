"""Formulas on rows of scores, such as softmax, in which an entry of −inf counts as left out."""

from __future__ import annotations

import inspect
from collections.abc import Callable

from ogive import frameworks
from ogive.formulas import masks, parameters
from ogive.formulas.axes import Axis
from ogive.formulas.formula import Formula, Real
from ogive.frameworks import labelled


class OnScores(Formula[...]):
    """It has its own rule for NaN, as an entry that is left out may hold anything."""

    _reads_scores = True
    __signature__ = None  # type: ignore[assignment]  # so that `inspect` reads `__call__`

    def __init__(self, function: Callable[..., Real]) -> None:
        inputs, defaults = parameters.declared_by(inspect.signature(function), function.__name__)
        super().__init__(function.__name__, function, defaults, inputs=inputs, doc=function.__doc__)
        self.__module__ = function.__module__


class Masked(OnScores):
    """For a function with the parameter `where`."""

    def __call__(self, x: Real, axis: Axis = -1, where: Real = None) -> Real:
        if where is None:
            return self.apply(x, {}, axis)
        if not frameworks.are_symbols((x, where)):
            where = masks.checked(labelled.aligned(where, x), frameworks.asarray(x))
        return self.apply(x, {"where": where}, axis)
