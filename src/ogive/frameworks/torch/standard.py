"""Finds in a program the functions that torch has too, so that a runtime can use its own."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ogive.frameworks.views import View, Views, inward
from ogive.graph import ops
from ogive.graph.node import Node, const, make, select, var
from ogive.graph.program import ROW, Program, program
from ogive.graph.walk import ordered, rewrite


def _prelu(x: Tensor, alpha: Tensor | float) -> Tensor:
    if isinstance(alpha, float):
        return functional.leaky_relu(x, alpha)
    lengths = (1,) * (x.ndim - alpha.ndim) + tuple(alpha.shape)
    others = [n for axis, n in enumerate(lengths) if axis != 1]
    if (
        alpha.ndim <= x.ndim
        and all(n == 1 for n in others)
        and math.prod(lengths) in (1, *x.shape[1:2])
    ):
        return functional.prelu(x, alpha.flatten())
    return torch.where(x > 0, x, x * alpha)


# By their names in the catalogue, with their parameters in its order. The first that fits is taken.
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    "relu2": lambda x: torch.square(functional.relu(x)),
    "leaky_relu": _prelu,
    "prelu": _prelu,
    "elu": functional.elu,
    "selu": functional.selu,
    "celu": functional.celu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "swish": lambda x, beta: x * torch.sigmoid(beta * x),
    "mish": functional.mish,
    "sigmoid": torch.sigmoid,
    "log_sigmoid": functional.logsigmoid,
    "tanh": torch.tanh,
    "tanh_shrink": functional.tanhshrink,
    "softplus": functional.softplus,
    "softsign": functional.softsign,
    "laplace": lambda x, mu, sigma: 0.5 * (1 + torch.erf((x - mu) / (sigma * math.sqrt(2)))),
    "hard_sigmoid": functional.hardsigmoid,
    "hard_swish": functional.hardswish,
    "hard_mish": lambda x: 0.5 * x * functional.hardtanh(x + 2, 0, 2),
    "hard_tanh": functional.hardtanh,
    "hard_shrink": functional.hardshrink,
    "soft_shrink": functional.softshrink,
    "threshold": functional.threshold,
}
_ALONG_AXIS = {"softmax": (torch.softmax, 0.0), "log_softmax": (torch.log_softmax, -math.inf)}


class _Pattern(NamedTuple):
    name: str
    graph: Node
    arguments: list[Node]  # x, then for each parameter a variable or its default
    domains: list[tuple[float, float]]


def function(node: Node) -> Callable[..., Tensor]:
    """What computes a `standard` node from its operands."""
    name, numbers = node.payload
    return lambda *tensors: FUNCTIONS[name](*tensors, *numbers)


def marked(roots: Sequence[Node], numbers: Mapping[Node, float]) -> list[Node]:
    """The graphs with a `standard` node for each such function, given which inputs are numbers."""
    found: dict[Node, Node] = {}

    def operands(node: Node) -> Sequence[Node]:
        if node.op == "precise" or 0 not in node.free:
            return ()
        matches = (_match(pattern, node, numbers) for pattern in _patterns())
        found[node] = next((match for match in matches if match is not None), node)
        return found[node].args

    new: dict[Node, Node] = {}
    for node in ordered(roots, children=operands):
        new[node] = node
        if (form := found.get(node)) is not None:
            new[node] = make(form.op, *(new[arg] for arg in form.args), payload=form.payload)
    return [new[root] for root in roots]


def along_axis(original: Program, values: Sequence[Tensor], axis: int) -> list[Tensor] | None:
    """The output, if `original` is softmax or log_softmax."""
    for name, (compute, where_masked) in _ALONG_AXIS.items():
        if not is_row_function(original, name):
            continue
        if len(values) == 1:
            return [compute(values[0], axis)]
        if isinstance(values[1], Tensor):
            x, mask = values
            scores = torch.where(mask > 0, x, torch.where(mask == 0, -math.inf, math.nan).to(x))
            return [torch.where(mask == 0, where_masked, compute(scores, axis))]
    return None


def is_row_function(original: Program, name: str) -> bool:
    from ogive.catalogue import get

    if not original.has_rows or original.inputs > (1 if name == "maxout" else 2):
        return False
    signature, depth = ("where",)[: original.inputs - 1], original.row_depth
    choices = [(), (1,)][: original.inputs]  # a mask may have one value along the row
    return any(original is get(name)._along.program((signature, depth, each)) for each in choices)


def on_views(
    run: Callable[[Program, Sequence[Any]], Sequence[Tensor]],
    original: Program,
    values: Sequence[Any],
    views: Views,
) -> Sequence[Tensor] | None:
    """The output of a function that torch computes along any axis, with no axis moved."""
    x, view = values[0], views[0]
    if not isinstance(x, Tensor) or not x.is_floating_point():
        return None
    if len(values) == 1 and view == View(depth=view.depth):
        return along_axis(original, values, x.ndim - 1 - view.depth)
    if original.shaped_as != (ROW,) or len(view.inner) != 2 or view.depth != view.after + 1:
        return None
    # A packed gated unit reads entries 0 and 1 of each row, and writes to the first.
    entries = [ops.row_sum(select(j == ops.POSITION, var(0), 0)) for j in range(2)]
    inputs = [*entries, *map(var, range(1, original.inputs))]
    gate_first = entries[0] in ordered([original.outputs[0].args[1].args[0]])
    inputs[:2] = entries if gate_first else entries[::-1]
    renamed = {node: var(i) for i, node in enumerate(inputs)}
    separate = program(len(inputs), rewrite([original.outputs[0].args[1]], replace=renamed))
    axis = x.ndim - view.depth
    (product_,) = marked(separate.outputs, {})
    if not gate_first and product_ is make("standard", var(0), payload=("sigmoid", ())) * var(1):
        return [functional.glu(x, axis)]
    halves = x.chunk(2, axis)
    without_pairs = tuple(each._replace(inner=each.inner[:-1]) for each in views[1:])
    params = inward(values[1:], without_pairs, torch.movedim)
    return run(separate, [*(halves if gate_first else halves[::-1]), *params])


@functools.cache
def _patterns() -> list[_Pattern]:
    from ogive.catalogue import get_formula

    patterns = []
    for name in FUNCTIONS:
        f = get_formula(name)
        domains = [f.domains.get(key, (-math.inf, math.inf)) for key in f.defaults]
        choices = [(var(i), const(value)) for i, value in enumerate(f.defaults.values(), 1)]  # type: ignore[arg-type]
        for chosen in product(*choices):  # a default may have been folded into its neighbours
            graph = f.inline(var(0), dict(zip(f.defaults, chosen, strict=True)))
            patterns.append(_Pattern(name, graph, [var(0), *chosen], domains))
    return patterns


def _match(pattern: _Pattern, node: Node, numbers: Mapping[Node, float]) -> Node | None:
    bound = _bindings(pattern.graph, node)
    if bound is None or (node.op == "passing_nan" and node.args[0] is not bound[var(0)]):
        return None
    x, *params = (bound.get(argument, argument) for argument in pattern.arguments)
    known = [p.payload if p.op == "const" else numbers.get(p) for p in params]
    if pattern.name == "prelu" and known == [None]:
        return make("standard", x, *params, payload=(pattern.name, ()))
    pairs = zip(known, pattern.domains, strict=True)
    if not all(n is not None and low <= n <= high and abs(n) < 1e38 for n, (low, high) in pairs):
        return None
    if pattern.name == "hard_tanh" and not known[0] < known[1]:  # type: ignore[operator]
        return None
    return make("standard", x, payload=(pattern.name, tuple(known)))


def _bindings(pattern: Node, root: Node) -> dict[Node, Node] | None:
    """What stands under `root` for each variable of `pattern`, if they agree but for NaN guards."""
    bound: dict[Node, Node] = {}
    pending = [(pattern, root)]
    while pending:
        want, node = pending.pop()
        if want.op == "var":
            if bound.setdefault(want, node) is not node:
                return None
        elif "passing_nan" in (want.op, node.op):
            want, node = (
                each.args[1] if each.op == "passing_nan" else each for each in (want, node)
            )
            pending.append((want, node))
        elif want.op != node.op or repr(want.payload) != repr(node.payload):
            return None
        else:
            pending += zip(want.args, node.args, strict=True)
    return bound
