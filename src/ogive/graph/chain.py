"""A stack of layers that differ only in their parameters, as the programs that it is made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ogive.graph import rows
from ogive.graph.calls import without_steering
from ogive.graph.derivatives import derivative
from ogive.graph.guards import spelled_out
from ogive.graph.node import Node, var
from ogive.graph.program import FULL, ROW, Program, program
from ogive.graph.walk import precise_values, rewrite
from ogive.memo import memoized

# Of weights with a row for each output.
CENTRED = program(1, [var(0) - rows.mean(var(0))])
UNIT = program(1, [rows.unit(var(0))])
UNIT_BY_COLUMNS = program(1, UNIT.outputs, row_depth=1)  # for weights that are stored transposed
INVERSE_NORMS = program(1, [rows.as_total(rows.inverse_norm(var(0)))], [ROW])
# The same, given each row's sum of squares. Transposed weights are quicker to sum apart.
FROM_SQUARES = program(2, [rows.as_total(rows.inverse_norm(var(0), var(1)))], [ROW], row_depth=1)
AS_ONE = program(1, [rows.as_one(var(0))])


class Chain(NamedTuple):
    """Each layer is activation(x @ UNIT(weight).T, *arrays, *numbers), for arrays per channel.

    For dropout, that is multiplied by a mask. All layers' masks are one array, and the last input.
    """

    activation: Program | None = None  # a lone layer may have none
    numbers: tuple[float, ...] = ()
    has_masks: bool = False
    outputs_first: bool = True  # otherwise the weights are stored transposed, as in Flax
    centre: bool = False  # whether the weights are `CENTRED` first, which only a lone layer may be

    @property
    def arrays(self) -> int:
        return self.activation.inputs - 1 - len(self.numbers) if self.activation else 0

    def stages(self, is_training: bool) -> Stages:
        assert self.activation
        wanted = (is_training,) * (1 + self.arrays) + (False,) * len(self.numbers)
        return _stages(self.activation, wanted, self.has_masks)

    def tables(self, is_training: bool) -> int:
        """How many values a channel has: its arrays', and those that follow from them."""
        if not self.activation:
            return 0
        return self.arrays + len(self.stages(is_training).per_channel.outputs)

    def kept_size(self, batch: int, width: int, depth: int, is_training: bool) -> int:
        """The entries that a forward pass keeps: each table, with a row for each layer, then each
        activation's input, and then the weights' inverse norms."""
        inputs = batch * (depth if is_training else 1) if self.activation else 0
        return ((self.tables(is_training) + 1) * depth + inputs) * width


class Stages(NamedTuple):
    """An activation with its per-channel values apart, so that all layers get theirs at once."""

    per_channel: Program  # inputs → values. The first input gives only the dtype and the shape.
    forward: Program  # (inputs, values, any mask) → y
    backward: Program | None  # (the same, cotangent) → the arrays' gradients, then y again


@memoized
def _stages(activation: Program, wanted: tuple[bool, ...], has_mask: bool) -> Stages:
    """`wanted` says which inputs get gradients."""
    count, (y,) = activation.inputs, without_steering(activation.outputs)
    vjp = activation.vjp(wanted) if any(wanted) else None
    gradients = without_steering(vjp.outputs) if vjp else []
    values = precise_values([y, *gradients])
    cotangent, inputs = var(count), count + len(values) + has_mask
    moved = {node: var(i) for i, node in enumerate(values, count)}

    def masked(node: Node) -> Node:
        return node * var(inputs - 1) if has_mask else node

    def on_values(gradients: Sequence[Node]) -> list[Node]:
        roots = rewrite([*gradients, y], replace={cotangent: masked(var(inputs))})
        *gradients, output = spelled_out(roots, moved)
        return [*gradients, masked(output)]

    return Stages(
        program(count, values),
        program(inputs, on_values([])),
        vjp and program(inputs + 1, on_values(gradients), (*vjp.shaped_as, FULL)),
    )


class Apart(NamedTuple):
    """The same for a framework that differentiates the parts itself."""

    values: Program  # as `Stages.per_channel`
    with_slopes: Program  # inputs → values, then the slope of each in each array
    main: Program  # (inputs, values) → y


@memoized
def apart(activation: Program, arrays: int) -> Apart:
    count, values = activation.inputs, precise_values(activation.outputs)
    slopes = [derivative(value, var(1 + i)) for value in values for i in range(arrays)]
    moved = {node: var(i) for i, node in enumerate(values, count)}
    return Apart(
        program(count, values),
        program(count, [*values, *slopes]),
        program(count + len(values), rewrite(activation.outputs, replace=moved)),
    )
