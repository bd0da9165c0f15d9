"""Nodes that hold other code: checkpoints, `autograd.Function`s and our own formulas.

Dynamo records the first two for a compiler that traces them again. Run as they are, a checkpoint
would draw other random numbers the second time, and a Function would have no second derivative.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import checkpoint

from ogive.frameworks.torch import dynamo
from ogive.torch.backend import private
from ogive.torch.backend.examples import example, name_of

Compile = Callable[[fx.GraphModule], Callable[..., Any]]


def formula(key: str, signature: Hashable, *values: Any) -> Tensor:
    """One of our formulas that has a single result."""
    return dynamo.in_graph(key, signature, *values)[0]


def restore(graph: fx.Graph, module: fx.GraphModule, compile: Compile) -> None:
    """Make these nodes do what the user's code did. A checkpoint's body goes through `compile`."""
    for node in list(graph.nodes):
        if node.op != "call_function":
            continue
        if name_of(node) == private.CHECKPOINT:
            body, *args = node.args
            node.target = _checkpointed(_submodule(module, body), compile)
            node.args = tuple(args)
        elif name_of(node) == private.FUNCTION:
            forward, backward, *args = node.args
            graphs = _submodule(module, forward), _submodule(module, backward)
            node.target, node.args, node.kwargs = _function(*graphs, node.kwargs), tuple(args), {}
        elif node.target is dynamo.in_graph and _has_one_result(node):
            node.target, node.meta["example_value"] = formula, example(node)[0]
            for user in list(node.users):
                user.replace_all_uses_with(node)
                graph.erase_node(user)


def _has_one_result(node: fx.Node) -> bool:
    return len(example(node)) == 1 and all(user.target is operator.getitem for user in node.users)


def _submodule(module: fx.GraphModule, node: Any) -> Any:
    return module.get_submodule(node.target)


def _checkpointed(body: fx.GraphModule, compile: Compile) -> Callable[..., Any]:
    context = body.meta.get(private.CHECKPOINT_CONTEXT)
    fixed: Any = {"use_reentrant": False} | ({"context_fn": context} if context else {})
    run = torch.compiler.disable(compile(body))

    def checkpointed(*args: Any, **options: Any) -> Any:
        return checkpoint(run, *args, **(options | fixed))

    return checkpointed


def _function(forward: fx.GraphModule, backward: fx.GraphModule, marks: Any) -> Callable[..., Any]:
    for node in list(backward.graph.nodes):  # Dynamo traced it with gradients off
        if node.target is private.SET_GRAD_ENABLED and not node.users:
            backward.graph.erase_node(node)
    backward.recompile()
    # What was put on `ctx` by hand is not checked for changes in place.
    checked = marks.get("saved_for_backward_idx")

    def chosen(outputs: Any, mark: str) -> Sequence[Tensor]:
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        return [outputs[i] for i in marks.get(mark, ())]

    class Traced(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            with torch.no_grad():  # the graph ends by turning gradients on
                outputs, kept = forward.forward(*args)
            ctx.mark_dirty(*chosen(outputs, "dirty_idx"))
            ctx.mark_non_differentiable(*chosen(outputs, "non_differentiable_idx"))
            ctx.places = [
                i
                for i, value in enumerate(kept)
                if isinstance(value, Tensor) and (checked is None or i in checked)
            ]
            ctx.save_for_backward(*(kept[i] for i in ctx.places))
            ctx.others = [None if i in ctx.places else value for i, value in enumerate(kept)]
            return outputs

        @staticmethod
        @torch.compiler.disable
        def backward(ctx: Any, *cotangents: Any) -> Any:
            saved = dict(zip(ctx.places, ctx.saved_tensors, strict=True))
            kept = (saved.get(i, value) for i, value in enumerate(ctx.others))
            return backward.forward(*cotangents, *kept)

    def function(*args: Any) -> Any:
        return Traced.apply(*args)

    return function
