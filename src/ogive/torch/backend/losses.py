"""Cross-entropy over many classes, in one pass each way.

torch writes three arrays as large as the scores, which is a tenth of a small language model's step.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import functional

from ogive.frameworks.torch import kernels, routes
from ogive.graph import ops
from ogive.graph.node import select, var
from ogive.graph.program import ROW, Program, program
from ogive.torch.backend import examples, passes
from ogive.torch.backend.effects import Effects
from ogive.torch.backend.examples import constant, example
from ogive.torch.backend.probing import Arguments
from ogive.torch.backend.tape import Tape

_FEWEST_CLASSES, _FEWEST_ENTRIES = 1 << 8, 1 << 19
_MOST_CLASSES = 1 << 24  # which float32 can count
_SIGNATURE = inspect.signature(functional.cross_entropy)
_UNUSUAL = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0}


def is_large_cross_entropy(node: fx.Node) -> bool:
    """Whether it is the usual kind: rows of scores on a CPU, and the number of a class for each."""
    if node.target is not functional.cross_entropy:
        return False
    given = _named(node)
    if not all(examples.is_dense(given[name]) for name in ("input", "target")):
        return False
    scores, target = example(given["input"]), example(given["target"])
    return (
        all(constant(given[name]) == default for name, default in _UNUSUAL.items())
        and type(constant(given["ignore_index"])) is int
        and (scores.ndim, target.ndim, target.dtype) == (2, 1, torch.int64)
        and scores.dtype in (torch.float32, torch.float64)
        and scores.is_cpu
        and kernels.has_kernels(scores.device)
        and examples.entries(given["input"]) >= _FEWEST_ENTRIES
    )


def _named(node: fx.Node) -> dict[str, Any]:
    given = _SIGNATURE.bind(*node.args, **node.kwargs)
    given.apply_defaults()
    return given.arguments


class CrossEntropy:
    """Takes the place of such a node. Its arguments are the values of the nodes `arguments`."""

    __name__ = "cross_entropy"

    def __init__(self, node: fx.Node, effects: Effects) -> None:
        given, self.arguments = _named(node), node.all_input_nodes
        self._call = Arguments(node.args, node.kwargs, self.arguments)
        self._places = [self.arguments.index(given[name]) for name in ("input", "target")]
        self._ignored, self._reduction = constant(given["ignore_index"]), given["reduction"]
        # torch keeps only its own result, so a caller may change the scores.
        source = given["input"]
        self._needs_copy = effects.is_outside(source) or effects.is_changed_after(source, node)

    def __call__(self, tape: Tape | None, *arguments: Any) -> Tensor:
        scores, target = (arguments[place] for place in self._places)
        if not self._fits(scores, target):
            return self._call.on(functional.cross_entropy, arguments)
        if self._needs_copy and scores.requires_grad and torch.is_grad_enabled():
            scores = _Copy.apply(scores)
        counts = target != self._ignored
        classes = torch.where(counts, target, -1).to(scores.dtype).unsqueeze(1)
        losses = routes.run(_losses(), [scores, classes])[0].squeeze(1)
        if self._reduction == "none":
            return losses
        return losses.sum() if self._reduction == "sum" else losses.sum() / counts.sum()

    def _fits(self, scores: Tensor, target: Tensor) -> bool:
        """A class that is out of range is left to torch, which has the error for it."""
        if not (passes.is_plain((scores, target)) and scores.stride(1) == 1):
            return False
        count = scores.shape[1]
        is_valid = ((target >= 0) & (target < count)) | (target == self._ignored)
        return _FEWEST_CLASSES <= count <= _MOST_CLASSES and bool(is_valid.all())


@functools.cache
def _losses() -> Program:
    """From the scores and each row's class to each row's loss."""
    shifted = var(0) - ops.stop_gradient(ops.row_max(var(0)))
    loss = ops.log(ops.row_sum(ops.exp(shifted))) - shifted
    return program(2, [select(var(1) == ops.POSITION, loss, 0)], [ROW])


class _Copy(torch.autograd.Function):
    """Several times as fast as `clone` on a large array, as our kernels write to huge pages."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return routes.run(program(1, [var(0)]), [x])[0]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent
