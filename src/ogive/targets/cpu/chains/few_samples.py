"""A unit layer's products for a few samples, which take as long as it takes to read the weights.

So each reads them once, in their order in memory, and copies nothing. The matrices are those of
`UnitLayer`.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ogive.graph.node import Node, var
from ogive.graph.ops import rarely, row_sum
from ogive.graph.program import ROW, Program, program
from ogive.graph.rows import as_total, inverse_norm, is_extreme
from ogive.targets.cpu.chains.linked import Linked
from ogive.targets.cpu.chains.matrices import Matrix, add_program

MOST = 4  # each has sums of its own, and with more a blocked product is as quick


def add_forward(linked: Linked, weights: Matrix, factors: Matrix, x: Matrix, y: Matrix) -> None:
    """It also finds the factors."""
    samples, size = _rows(x), factors.shape[0] * factors.strides[0]
    sums = [factors._replace(at=linked.room(("sum", i), size)) for i in range(len(samples) + 1)]
    source = _dots_and_squares(len(samples), weights.is_by_rows)
    add_program(linked, source, [weights, sums[0], *samples], *sums)
    outputs = [*(each.T for each in _rows(y)), factors]
    add_program(linked, _outputs_and_factors(len(samples)), [weights, *samples, *sums], *outputs)


def add_to_input(
    linked: Linked, weights: Matrix, factors: Matrix, cotangent: Matrix, result: Matrix
) -> None:
    results = [each.T for each in _rows(result)]
    source = _scaled_dots(len(results), weights.T.is_by_rows)
    add_program(linked, source, [weights.T, results[0], factors.T, *_rows(cotangent)], *results)


def _rows(matrix: Matrix) -> list[Matrix]:
    return [matrix.rows(range(i, i + 1)) for i in range(matrix.shape[0])]


def _summed(inputs: int, terms: Sequence[Node], is_by_rows: bool) -> Program:
    """Along each row of the first input. The second gives only the results' shape."""
    return program(inputs, terms, [ROW if is_by_rows else 1] * len(terms))


@functools.cache
def _dots_and_squares(samples: int, is_by_rows: bool) -> Program:
    weights, _, *rows = map(var, range(2 + samples))
    return _summed(2 + samples, [weights * each for each in (*rows, weights)], is_by_rows)


@functools.cache
def _scaled_dots(samples: int, is_by_rows: bool) -> Program:
    weights, _, factors, *rows = map(var, range(3 + samples))
    return _summed(3 + samples, [weights * factors * each for each in rows], is_by_rows)


@functools.cache
def _outputs_and_factors(samples: int) -> Program:
    """From the weights, the samples and those sums. It reads only weights of an extreme norm."""
    weights, *rest, square = map(var, range(2 + 2 * samples))
    factor = inverse_norm(weights, square)
    outputs = [
        rarely(is_extreme(square), row_sum(weights * factor * x), dot * factor)
        for x, dot in zip(rest[:samples], rest[samples:], strict=True)
    ]
    return program(2 + 2 * samples, [*map(as_total, (*outputs, factor))], [ROW] * (samples + 1))
