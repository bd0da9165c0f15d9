"""Long polynomials as one operation each, for graphs whose cost is their number of operators."""

from __future__ import annotations

from ogive.graph.node import Node, make
from ogive.graph.walk import ordered
from ogive.memo import recent

_FEWEST_TERMS = 5


@recent
def collapse(roots: tuple[Node, ...]) -> tuple[Node, ...]:
    """The graphs with a `power_sum` node, whose payload is the coefficients, for Horner's rule."""
    new: dict[Node, Node] = {}
    for node in ordered(roots):
        x, coefficients = _horner(node)
        if len(coefficients) >= _FEWEST_TERMS:
            new[node] = make("power_sum", new[x], payload=coefficients)
        else:
            new[node] = make(node.op, *(new[arg] for arg in node.args), payload=node.payload)
    return tuple(new[root] for root in roots)


def _horner(node: Node) -> tuple[Node, tuple[float, ...]]:
    """x and c₀, c₁, … if `node` is c₀ + (c₁ + (…) x) x; else no coefficients."""
    x = node
    coefficients: list[float] = []
    while node.op == "add" and (node.args[0].op, node.args[1].op) == ("const", "mul"):
        constant, product = node.args
        if coefficients and product.args[1] is not x:
            break
        coefficients.append(constant.payload)
        node, x = product.args
    return x, (*coefficients, node.payload) if node.op == "const" else ()
