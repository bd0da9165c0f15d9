"""A chain on a GPU, where a small layer's time goes to launching its kernels.

Each layer takes one product and one kernel each way. All else is done for all layers at once.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import kernels
from ogive.frameworks.torch.repeating import Run
from ogive.graph.chain import UNIT, Chain
from ogive.graph.program import Program, Shape, program


class Layered:
    """As `chain.Native`, for a chain with an activation and two layers or more. It takes tensors
    in place of their addresses."""

    def __init__(self, chain: Chain, shape: Shape, width: int, depth: int, is_training: bool):
        self._chain, self._stages = chain, chain.stages(is_training)
        self._batch, self._width, self._depth = prod(shape[:-1]), width, depth
        self._kept = chain.kept_size(self._batch, width, depth, is_training)
        self._tables = chain.tables(is_training)
        if backward := self._stages.backward:
            self._to_product = program(backward.inputs, backward.outputs[:1])

    def forward(self, inputs: Sequence[Tensor], inferring: bool) -> list[Tensor]:
        (x, parameters, masks), arrays = self._split(inputs), self._chain.arrays
        kept = x.new_empty(self._kept)
        tables, products = self._parts(kept)
        by_kind = [each for k in range(arrays) for each in parameters[1 + k :: 1 + arrays]]
        torch.cat(by_kind, out=tables[:arrays].view(-1))
        values = _run(self._stages.per_channel, tables[0], *tables[:arrays], *self._chain.numbers)
        torch.stack(values, out=tables[arrays:])

        first, others = (_run(UNIT, each)[0] for each in self._weights(parameters))
        activation = _by_layer(self._stages.forward, self._operands(tables, products, masks))
        y = x.view(self._batch, -1)
        for i, (unit, product) in enumerate(zip((first.T, *others.mT), products, strict=True)):
            torch.mm(y, unit, out=product)
            y = activation(i)
        return [y.resize_(*x.shape[:-1], self._width), kept]

    def backward(self, is_x_wanted: bool) -> Run:
        """It gives the gradients in stacks, for `unstacked`."""
        return lambda tensors, _: self._gradients(tensors, is_x_wanted)

    def _gradients(self, tensors: Sequence[Tensor], is_x_wanted: bool) -> list[Tensor]:
        (x, parameters, masks), (cotangent, kept) = self._split(tensors[:-2]), tensors[-2:]
        (tables, products), weights = self._parts(kept), self._weights(parameters)
        first, others = (_run(UNIT, each)[0] for each in weights)
        cotangents = torch.empty_like(products)
        cotangents[-1] = cotangent.view(self._batch, -1)
        operands = *self._operands(tables, products, masks), cotangents
        to_product = _by_layer(self._to_product, operands)
        for i, (unit, before) in reversed([*enumerate(zip(others, cotangents, strict=False), 1)]):
            torch.mm(to_product(i), unit, out=before)

        assert self._stages.backward
        to_products, *to_arrays, outputs = _run(self._stages.backward, *operands)
        to_units = to_products[0].T @ x.view(self._batch, -1), to_products[1:].mT @ outputs[:-1]
        vjp = UNIT.vjp((True,))
        to_weights = (_run(vjp, *pair)[0] for pair in zip(weights, to_units, strict=True))
        to_x = [(to_products[0] @ first).view(x.shape)] if is_x_wanted else []
        return [*to_x, *to_weights, *to_arrays]

    def _split(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Sequence[Tensor], list[Tensor]]:
        end = len(inputs) - self._chain.has_masks
        masks = [each.view(self._depth, self._batch, -1) for each in inputs[end:]]
        return inputs[0], inputs[1:end], masks

    def _parts(self, kept: Tensor) -> tuple[Tensor, Tensor]:
        """The tables and each activation's input. In inference the layers share a place for it."""
        size = self._tables * self._depth * self._width
        products = kept[size : -self._depth * self._width].view(-1, self._batch, self._width)
        products = products.expand(self._depth, -1, -1)
        return kept[:size].view(-1, self._depth, 1, self._width), products

    def _weights(self, parameters: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        first, *others = parameters[:: 1 + self._chain.arrays]
        return first, torch.stack(others)

    def _operands(self, tables: Tensor, products: Tensor, masks: list[Tensor]) -> tuple[Any, ...]:
        arrays = self._chain.arrays
        return products, *tables[:arrays], *self._chain.numbers, *tables[arrays:], *masks


def shapes_of_stacks(first: Shape, depth: int, arrays: int) -> list[Shape]:
    """Those of the first weights' gradient, of the other weights', and of each kind of array's."""
    return [first, (depth - 1, first[0], first[0]), *[(depth, 1, first[0])] * arrays]


def unstacked(gradients: Sequence[Tensor], is_x_wanted: bool) -> list[Tensor]:
    first, others, *arrays = gradients[is_x_wanted:]
    layers = zip((first, *others), *(each.squeeze(1) for each in arrays), strict=True)
    return [*gradients[:is_x_wanted], *itertools.chain.from_iterable(layers)]


def _run(source: Program, *values: Any) -> tuple[Tensor, ...]:
    ready = kernels.prepare(source, values)
    assert ready, "the tensors are dense, and there are kernels"
    return ready[0].run(ready[1], False)


def _by_layer(source: Program, stacks: Sequence[Any]) -> Callable[[int], Tensor]:
    """Runs a program on one layer of each stack."""
    ready = kernels.prepare(source, [each if type(each) is float else each[0] for each in stacks])
    assert ready, "the tensors are dense, and there are kernels"
    steps = [0 if type(each) is float else each.stride(0) * each.itemsize for each in stacks]
    run, pairs = ready[0].run, list(zip(ready[1], steps, strict=True))
    return lambda i: run([at + i * step if step else at for at, step in pairs], False)[0]
