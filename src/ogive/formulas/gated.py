"""Gated units: formulas of a gate and a value, which may also come as the halves of one array."""

from __future__ import annotations

from typing import Any

from ogive import frameworks
from ogive.formulas import parameters
from ogive.formulas.axes import axes_behind
from ogive.formulas.formula import Formula, Real
from ogive.formulas.parameters import Signature
from ogive.frameworks import labelled
from ogive.frameworks.views import ONE_MORE_AXIS, View, Views
from ogive.graph import ops
from ogive.graph.node import select, var
from ogive.graph.program import ROW, Program, ProgramFamily, Shape, program


class GatedUnit(Formula[...]):
    """f(gate) · value, which `ogive.gated` makes, or f(gate, value) if f has two inputs."""

    def __init__(self, formula: Formula[...], name: str | None = None) -> None:
        self.formula = formula
        for taken in formula.defaults.keys() & {"axis", "gate_first"}:
            raise ValueError(
                f"{formula.name} has a parameter named {taken}, which a gated unit needs for "
                "itself. Rename that parameter."
            )
        gate, value = (parameters.free_name(each, formula.defaults) for each in ("gate", "value"))

        def body(x: Real, /, **params: Real) -> Real:
            return _joined(formula, x, params.pop(value), params)

        super().__init__(
            name or f"gated_{formula.name}",
            body,
            formula.defaults,
            inputs=(gate, value),
            doc=f"{formula.name}(gate) · value, as (gate, value) or as one packed array.",
            _origin=formula.key,
            **formula.settings,
        )
        self._packed = ProgramFamily(f"packed:{formula.key}", self._packed_program)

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
        if type(value) is int and getattr(x, "shape", None):
            axis, value = value, None
        value = params.pop(self.inputs[1], None) if value is None else value
        if value is None:
            return self.on_packed(x, params, axis, gate_first)
        return self.apply(x, {self.inputs[1]: value, **params}, axis)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GatedUnit) and self.formula == other.formula

    def __hash__(self) -> int:
        return hash(self.formula)

    def __reduce__(self) -> tuple[Any, ...]:
        return GatedUnit, (self.formula, self.name)

    def on_packed(
        self, x: Real, params: dict[str, Real], axis: int, gate_first: bool, views: Views = ()
    ) -> Real:
        """A call on the halves of x. `views` are those that `on_views` would take for them."""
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
        if self.has_rows or not adapter.can_pair_halves(x):
            before = (slice(None),) * axis
            first = labelled.relabelled(given, x[(*before, slice(half))], (axis,))
            second = labelled.relabelled(given, x[(*before, slice(half, None))], (axis,))
            gate, value = (first, second) if gate_first else (second, first)
            others = {self.inputs[1]: value, **params}
            return self.on_views(gate, others, views) if views else self.apply(gate, others, axis)
        # Rows of two, so that the gradient is written straight into one packed array.
        signature, values = parameters.flatten(self.defaults, params)
        values = [v if isinstance(v, int | float) else frameworks.asarray(v) for v in values]
        own, result = [ONE_MORE_AXIS] * len(values), ONE_MORE_AXIS
        split: Shape = (half,)
        if views:
            own = [View(view.outer, (*view.inner, 1)) for view in views[2 : 2 + len(values)]]
            if views[0].inner:  # which splits the axis further
                split = views[0].inner
                result = View((half,), (1, *split), after, after + len(split))
        depth = after + len(split)
        views = (View((length,), (2, *split), after, depth), *own, *[result] * (self.outputs or 1))
        packing = signature, gate_first, depth
        results = frameworks.call_on_views(self._packed, packing, (x, *values), views)
        return results[0] if self.outputs is None else tuple(results)

    def _packed_program(self, signature: tuple[Signature, bool, int]) -> Program:
        symbols, count = parameters.symbols(self.name, self.defaults, signature[0], first=1)
        first, second = (ops.row_sum(select(j == ops.POSITION, var(0), 0)) for j in range(2))
        gate, value = (first, second) if signature[1] else (second, first)
        results = _joined(self.formula, gate, value, symbols)
        if self.outputs is None:
            results = [ops.passing_nan(value, results)]
        outputs = [select(ops.POSITION == 0, result, 0) for result in results]
        return program(count, outputs, [ROW] * len(outputs), signature[2])


def _joined(f: Formula[...], gate: Real, value: Real, params: dict[str, Real]) -> Real:
    return f(gate, **params) * value if f.is_unary else f(gate, value, **params)
