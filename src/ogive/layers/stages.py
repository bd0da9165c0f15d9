"""A layer's two stages as programs of their own, so that many layers can share the first."""

from __future__ import annotations

from typing import NamedTuple

from ogive.formulas import Formula, per_formula
from ogive.formulas.parameters import Signature
from ogive.graph.node import var
from ogive.graph.program import ProgramFamily, program
from ogive.graph.walk import precise_values, rewrite
from ogive.lowering.passes import variables


class Stages(NamedTuple):
    per_channel: ProgramFamily  # of the parameters, such as moments. Its signature is None.
    passed_on: tuple[int, ...]  # the parameters that the main stage reads too
    main: ProgramFamily  # of x, those parameters and the first stage's results; with True, its vjp


@per_formula
def stages(f: Formula[...], signature: Signature) -> Stages:
    whole = f._family.program(signature)
    precise = precise_values(whole.outputs)
    shifted = {var(i): var(i - 1) for i in range(1, whole.inputs)}
    first = program(whole.inputs - 1, rewrite(precise, replace=shifted))

    main = rewrite(whole.outputs, replace={n: var(whole.inputs + i) for i, n in enumerate(precise)})
    used = (0, *(i for i in variables(main) if 0 < i < whole.inputs))
    order = [*used, *range(whole.inputs, whole.inputs + len(precise))]
    second = program(
        len(order), rewrite(main, replace={var(i): var(j) for j, i in enumerate(order)})
    )
    return Stages(
        ProgramFamily(f"stage:{first.key}", lambda _: first),
        tuple(i - 1 for i in used[1:]),
        ProgramFamily(
            f"chain:{second.key}",
            lambda back: second.vjp((True,) * second.inputs) if back else second,
        ),
    )
