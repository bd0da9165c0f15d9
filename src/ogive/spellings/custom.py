"""A function with a backward pass of its own, as a node with declared derivatives."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ogive.graph.derivatives import derivative
from ogive.graph.node import REDUCTIONS, ZERO, Node, hole, is_const, make, refuse, var
from ogive.graph.walk import Definition, ordered, rewrite

_numbers = itertools.count()


def placeholder() -> Node:
    """A symbol that no graph has yet."""
    return hole(f"placeholder {next(_numbers)}")


def with_backward(
    name: str,
    values: Sequence[Node],
    outputs: Sequence[Node],
    cotangents: Sequence[Node],
    gradients: Sequence[tuple[Node, Node]],
) -> list[Node]:
    """`values`, with the derivatives that a backward pass gives them.

    Args:
        outputs: What stands for each of the values where the backward pass reads it.
        cotangents: The placeholders that the backward pass was run on, one for each value.
        gradients: Each input, and what the backward pass returned for it.
    """
    totals: dict[Node, Node] = {}  # the same input may have been passed twice
    for x, gradient in gradients:
        totals[x] = totals.get(x, ZERO) + gradient
    totals = {x: gradient for x, gradient in totals.items() if x.free}
    if any(node.op in REDUCTIONS for node in _beyond(totals, *values, *totals.values())):
        refuse(
            f"{name} has a backward pass of its own, and works along a row. Write it without "
            "the custom derivative"
        )
    if not all(_is_linear(gradient, cotangents) for gradient in totals.values()):
        refuse(
            f"the backward pass of {name} is not a slope times the incoming gradient, so it is "
            "no derivative. Apply that function outside the formula"
        )
    slopes = [[derivative(gradient, each) for gradient in totals.values()] for each in cotangents]
    results: dict[Node, Node] = {}
    pending = dict(zip(outputs, zip(values, slopes, strict=True), strict=True))
    while pending:  # an output's slope may read another output, which then comes first
        for output, (_, own) in pending.items():
            if not any(node in pending and node is not output for node in ordered(own)):
                break
        else:
            refuse(f"the backward pass of {name} reads several outputs. Make it one function each")
        value, own = pending.pop(output)
        results[output] = _call(value, output, list(totals), rewrite(own, replace=results))
    return [results[output] for output in outputs]


def _beyond(inputs: Sequence[Node] | dict[Node, Node], *roots: Node) -> list[Node]:
    return ordered(roots, skip=dict.fromkeys(inputs))


def _call(value: Node, output: Node, inputs: list[Node], slopes: list[Node]) -> Node:
    # Anything else that it reads is an argument too, through which no gradient flows.
    read = _beyond([*inputs, output], value, *slopes)
    arguments = inputs + [node for node in read if node.op in ("var", "hole")]
    renamed = {output: var(len(arguments))} if output.free else {}
    renamed |= {argument: var(i) for i, argument in enumerate(arguments)}
    value, *slopes = rewrite([value, *slopes], replace=renamed)
    partials = (*slopes, *[ZERO] * (len(arguments) - len(inputs)))
    if not arguments:
        return value
    return make("call", *arguments, payload=Definition(value, partials, smooth=False))


def _is_linear(root: Node, cotangents: Sequence[Node]) -> bool:
    names = {each.payload for each in cotangents}
    linear = set(cotangents)
    for node in ordered([root], skip=linear):
        moving = [arg for arg in node.args if arg.free & names]
        match node.op:
            case "add" | "sub" | "neg":
                holds = all(arg in linear for arg in node.args)
            case "mul" | "damp":
                holds = len(moving) < 2 and any(arg in linear for arg in moving or node.args)
            case "div":
                holds = node.args[0] in linear and not node.args[1].free & names
            case "select" | "passing_nan":
                holds = not node.args[0].free & names and linear.issuperset(node.args[1:])
            case _:
                holds = is_const(node, 0)
        if holds:
            linear.add(node)
    return root in linear
