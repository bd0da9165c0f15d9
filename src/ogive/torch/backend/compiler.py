"""The backend itself: from Dynamo's graph to a function that runs it."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx

from ogive.frameworks.torch import autograd, kernels
from ogive.torch.backend import effects, examples, hidden, nested, private, regions, report
from ogive.torch.backend.calls import Fused, Repeatable
from ogive.torch.backend.effects import Effects
from ogive.torch.backend.examples import example, name_of
from ogive.torch.backend.losses import CrossEntropy, is_large_cross_entropy
from ogive.torch.backend.steps import Step, step_for
from ogive.torch.backend.tape import Tape

# Besides the steps of formulas, these take about one pass and draw no random numbers.
_CHEAP = frozenset(
    {
        *("contiguous", "reshape", "flatten", "cat", "concat", "concatenate", "stack", "pad"),
        *("roll", "flip", "repeat", "repeat_interleave", "tile", "interpolate", "glu"),
        *("pixel_shuffle", "pixel_unshuffle", "channel_shuffle", "to", "float", "type_as"),
        *("avg_pool1d", "avg_pool2d", "avg_pool3d", "formula"),
    }
)


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any] = (), **settings: Any
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="ogive")` calls for each graph that it finds."""
    if settings:
        raise TypeError(f"ogive's backend takes no {' or '.join(settings)}. Leave that out.")
    if any(name_of(node).endswith(private.TRANSFORMS) for node in module.graph.nodes):
        return _runner(module, report.Summary(left={"the graph: it uses torch.func": 1}), None)
    try:
        return _rewritten(module)
    except Exception as error:  # a model that runs in eager mode must run here too
        cause = f"{type(error).__name__}: {error}"
        warnings.warn(
            f"ogive could not read a graph ({cause}), so torch runs it. Please report this.",
            RuntimeWarning,
            stacklevel=2,
        )
        summary = report.Summary(left={f"the graph: {cause}": 1})
        return _runner(fx.GraphModule(module, _restored(module)), summary, None)


def _restored(module: fx.GraphModule) -> fx.Graph:
    graph = fx.Graph()  # Dynamo goes on using its own
    graph.output(graph.graph_copy(module.graph, {}))
    nested.restore(graph, module, compile_graph)
    return graph


def _rewritten(module: fx.GraphModule) -> Callable[..., Any]:
    graph = _restored(module)
    hidden.write_out(graph)
    effects.name_results_of_changes(graph)
    found = Effects(graph)
    steps = {node: step for node in graph.nodes if _has_kernels(node) and (step := step_for(node))}
    partition = regions.Partition(steps, found)

    calls: dict[fx.Node, Fused | Repeatable | CrossEntropy] = {
        region.root: Fused(region, steps, found) for region in partition.regions
    }
    inside = {node for region in partition.regions for node in region.members[:-1]}
    is_training = any(getattr(example(node), "requires_grad", False) for node in steps)
    for node in graph.nodes if is_training else ():
        is_left = node not in calls and node not in inside
        if is_left and _is_repeatable(node, steps.get(node), found):
            calls[node] = Repeatable(node, found)
    needs_tape = is_training and any(examples.entries(node) >= regions.LARGE for node in calls)
    losses = list(filter(is_large_cross_entropy, graph.nodes))
    calls |= {node: CrossEntropy(node, found) for node in losses}
    summary = report.summarize(partition, losses)

    with graph.inserting_before(next(iter(graph.nodes))):
        tape = graph.placeholder("tape")
    for node, call in calls.items():
        node.op, node.target = "call_function", call
        node.args, node.kwargs = (tape, *call.arguments), {}
        del call.arguments
    for node in reversed(graph.nodes):
        if node in inside:
            graph.erase_node(node)
        node.meta = {}
    return _runner(fx.GraphModule(module, graph), summary, needs_tape)


def _runner(module: fx.GraphModule, summary: report.Summary, needs_tape: bool | None) -> Any:
    forward = module.forward

    def run(*arguments: Any) -> Any:
        report.note(summary)
        if needs_tape is None:
            return forward(*arguments)
        if not (needs_tape and autograd.is_eager() and private.are_hooks_allowed()):
            return forward(None, *arguments)
        with Tape() as tape:
            return forward(tape, *arguments)

    return run


def _has_kernels(node: fx.Node) -> bool:
    value = example(node)
    return isinstance(value, Tensor) and kernels.has_kernels(value.device)


def _is_repeatable(node: fx.Node, step: Step | None, found: Effects) -> bool:
    if step is None:
        if not (effects.is_known(node) and effects.plain_name(node) in _CHEAP):
            return False
    elif step.keep or step.running:
        return False
    values = [node, *node.all_input_nodes]
    return (
        examples.is_dense(node)
        and example(node).device.type != "meta"
        and examples.entries(node) >= regions.LARGE
        and found.is_new(node)
        and not effects.is_in_place(node)
        and not any(type(example(each)) in (tuple, list) for each in values)
        and not any(found.is_changed_after(each, node) for each in values)
    )
