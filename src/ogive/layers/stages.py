"""A layer's two stages as programs of their own, so that many layers can share the first."""

from __future__ import annotations

from typing import NamedTuple

from ogive.formulas import Formula, per_formula
from ogive.formulas.parameters import Variant
from ogive.graph.node import var
from ogive.graph.program import Family, program
from ogive.graph.walk import frontier, rewrite
from ogive.lowering.passes import variables


class Stages(NamedTuple):
    per_channel: Family  # of the parameters, such as moments. Its variant is None.
    passed_on: tuple[int, ...]  # the parameters that the main stage reads too
    main: Family  # of x, those parameters and the first stage's results; with True, its vjp


@per_formula
def stages(f: Formula[...], variant: Variant) -> Stages:
    whole = f._family.program(variant)
    precise = frontier(whole.outputs, lambda node: node.op == "precise")
    shifted = {var(i): var(i - 1) for i in range(1, whole.inputs)}
    first = program(whole.inputs - 1, rewrite(precise, replace=shifted))

    main = rewrite(whole.outputs, replace={n: var(whole.inputs + i) for i, n in enumerate(precise)})
    used = (0, *(i for i in variables(main) if 0 < i < whole.inputs))
    order = [*used, *range(whole.inputs, whole.inputs + len(precise))]
    second = program(
        len(order), rewrite(main, replace={var(i): var(j) for j, i in enumerate(order)})
    )
    return Stages(
        Family(f"stage:{first.key}", lambda _: first),
        tuple(i - 1 for i in used[1:]),
        Family(
            f"chain:{second.key}",
            lambda back: second.vjp((True,) * second.inputs) if back else second,
        ),
    )
