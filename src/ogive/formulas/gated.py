"""Gated units: f(gate) · value in one pass, on two arrays or on the halves of one."""

from __future__ import annotations

from typing import Any

from ogive import frameworks
from ogive.formulas import parameters
from ogive.formulas.formula import Formula, Real
from ogive.formulas.parameters import Variant
from ogive.formulas.rows import axes_behind
from ogive.formulas.saving import KerasConfig
from ogive.frameworks import labelled
from ogive.frameworks.views import ONE_MORE_AXIS, View
from ogive.graph import ops
from ogive.graph.node import select, var
from ogive.graph.program import ROW, Family, Program, program


class GatedUnit(KerasConfig):
    """f(gate) · value. Make one with `ogive.gated`."""

    def __init__(self, formula: Formula[...], name: str | None = None) -> None:
        self.formula = formula
        self.name = self.__name__ = name or f"gated_{formula.name}"
        self.__doc__ = f"{formula.name}(gate) · value, as (gate, value) or as one packed array."
        self._separate = Family(f"gated:{formula.key}", self._separate_program)
        self._packed = Family(f"packed:{formula.key}", self._packed_program)

    def __call__(
        self,
        x: Real,
        value: Real = None,
        /,
        *,
        axis: int = -1,
        gate_first: bool = False,
        **params: Real,
    ) -> Real:
        """f(x) · value, or with one array, the same on its two halves along `axis`.

        The value is the first half, as in `torch.nn.functional.glu`, unless `gate_first`.
        `params` are f's own, and broadcast against the result.
        """
        variant, values = parameters.flatten(self.formula.defaults, params)
        if type(value) is int and getattr(x, "shape", None):
            axis, value = value, None
        if value is None:
            return self._call_packed(x, axis, (variant, gate_first), values)
        if hasattr(x, "dtype") and getattr(value, "dtype", x.dtype) is not x.dtype:
            x = frameworks.adapter_for((x,)).promote(x, value)
        return frameworks.call(self._separate, variant, (x, value, *values))[0]

    def __repr__(self) -> str:
        return f"<gated unit {self.name}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GatedUnit) and self.formula == other.formula

    def __hash__(self) -> int:
        return hash(self.formula)

    def __reduce__(self) -> tuple[Any, ...]:
        return GatedUnit, (self.formula, self.name)

    def _call_packed(
        self, x: Real, axis: int, variant: tuple[Variant, bool], values: list[Any]
    ) -> Real:
        adapter = frameworks.adapter_for((x,))
        given, x = x, adapter.asarray(x)
        after = axes_behind(axis, x.ndim)
        axis, length = axis % x.ndim, x.shape[axis]
        half = length // 2
        if length % 2:
            raise ValueError(
                f"{self.name} splits axis {axis} in two, but its length is {length}. Choose "
                "an axis of even length, or pass the gate and the value as two arrays."
            )
        if adapter.needs_halves(x):
            before = (slice(None),) * axis
            first = labelled.like(given, x[(*before, slice(half))], (axis,))
            second = labelled.like(given, x[(*before, slice(half, None))], (axis,))
            pair = (first, second) if variant[1] else (second, first)
            return frameworks.call(self._separate, variant[0], (*pair, *values))[0]
        # Rows of two, so that the gradient is written straight into one packed array.
        views = (View((length,), (2, half), after, after + 1), *[ONE_MORE_AXIS] * (len(values) + 1))
        values = [v if isinstance(v, int | float) else frameworks.asarray(v) for v in values]
        return frameworks.call_on_views(self._packed, (*variant, after + 1), (x, *values), views)[0]

    def _separate_program(self, variant: Variant) -> Program:
        symbols, count = parameters.symbols(self.name, self.formula.defaults, variant, first=2)
        return program(count, [self.formula(var(0), **symbols) * var(1)])

    def _packed_program(self, variant: tuple[Variant, bool, int]) -> Program:
        symbols, count = parameters.symbols(self.name, self.formula.defaults, variant[0], first=1)
        first, second = (ops.row_sum(select(j == ops.POSITION, var(0), 0)) for j in range(2))
        gate, value = (first, second) if variant[1] else (second, first)
        result = self.formula(gate, **symbols) * value
        return program(count, [select(ops.POSITION == 0, result, 0)], [ROW], variant[2])
