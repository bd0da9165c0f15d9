"""Rows of weights, divided by their norm. Pickled fx graphs import `unit_weights` from here."""

from __future__ import annotations

from math import prod

from ogive.formulas.activation import activation
from ogive.formulas.formula import Real
from ogive.frameworks.views import SAME, View
from ogive.graph import rows
from ogive.graph.program import Program, Shape


@activation
def _unit_norm(w: Real) -> Real:
    return rows.unit(w)


@activation
def _centred_unit_norm(w: Real) -> Real:
    return _unit_norm(w - rows.mean(w))


def unit_program(*, centre: bool) -> Program:
    """`unit_weights` of a matrix with the outputs first."""
    return (_centred_unit_norm if centre else _unit_norm)._along.program(((), 0, ()))


def unit_weights(w: Real, *, outputs_first: bool, centre: bool) -> Real:
    """Each output's weights divided by their norm, less their mean first if `centre`.

    The outputs are on the first or the last axis. Zeros stay zeros.
    """
    view = weights_as_rows(w.shape, outputs_first=outputs_first)
    return (_centred_unit_norm if centre else _unit_norm).on_views(w, {}, (view, view))


def weights_as_rows(shape: Shape, *, outputs_first: bool) -> View:
    if len(shape) == 2 and outputs_first:
        return SAME
    inputs, depth = (tuple(shape[1:]), 0) if outputs_first else (tuple(shape[:-1]), 1)
    return View(inputs, (prod(inputs),), depth, depth)
