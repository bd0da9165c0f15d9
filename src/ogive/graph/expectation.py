"""Gaussian expectations as nodes, so that they are differentiated and compiled like the rest.

An `expect` node has the arguments (measure, integrand, term at kink 0, term at kink 1, …). It is

    ∫ integrand(z) φ(z) dz  +  Σⱼ Σ_{z where switch j crosses 0} termⱼ(z) φ(z).

The terms start as 0; derivatives of jumps and kinks fill them. The `measure` node has the arguments
(function, centre, function − centre in pieces, switches…, bend 0's place and width, …). It alone
decides where the quadrature puts its points, so a value does not depend on which derivatives are
computed beside it.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

from ogive.graph import ops
from ogive.graph.calls import inline_calls
from ogive.graph.derivatives import Z
from ogive.graph.kinks import bends, split_at_kinks, turning_switches, without_guards
from ogive.graph.node import ONE, ZERO, Node, const, hole, make, select
from ogive.graph.walk import ordered, rewrite


class Integral(NamedTuple):
    """The payload of an `expect` node: z, then a hole for each switch, positive where it is."""

    holes: tuple[str, ...]


def mean_and_variance(f: Callable[[Node], Node], bias: Node, scale: Node) -> tuple[Node, Node]:
    """The mean and variance of f(scale · z + bias)."""
    value, weight = f(scale * Z + bias), ONE
    if _may_have_infinite_slope(value):
        u, weight = _with_moving_density(bias, scale)
        value = f(u)
    (plain,) = without_guards(inline_calls([value]))
    if any(node.op == "precise" and Z.free <= node.free for node in ordered([plain])):
        raise ValueError(
            "the formula has no moments here, because it takes moments of something that depends "
            "on x. Give the inner moments parameters only."
        )
    low, middle, high = (rewrite([plain], replace={Z: const(z)})[0] for z in (-1, 0, 1))
    # About a typical value, here a median, the variance is no difference of large numbers.
    centre = ops.stop_gradient(ops.clip(middle, ops.minimum(low, high), ops.maximum(low, high)))
    pieces, switches = split_at_kinks(value, Z, lambda j: hole(f"side {j}") > 0)
    switches += [turning for switch in switches for turning in turning_switches(switch, Z)]
    centred = pieces - centre
    measure = make("measure", plain, centre, centred, *switches, *chain(*bends(plain, Z).items()))
    payload = Integral(("z", *(f"side {j}" for j in range(len(switches)))))
    first, second = (
        make("expect", measure, integrand * weight, *[ZERO] * len(switches), payload=payload)
        for integrand in (centred, centred * centred)
    )
    return centre + first, second - first * first


def _may_have_infinite_slope(value: Node) -> bool:
    nodes = ordered(inline_calls([value], keep_smooth=True))
    return any(n.op in ("sqrt", "pow", "log") and Z.free <= n.args[0].free for n in nodes)


def _with_moving_density(bias: Node, scale: Node) -> tuple[Node, Node]:
    """f's argument held still, and a weight of 1 that has the derivatives of its density.

    So f itself is not differentiated, except at scales so small that dividing by them would
    magnify its rounding.
    """
    small = abs(scale) < 1e-3 * abs(bias) + 1e-6
    b, s = (select(small, v, ops.stop_gradient(v)) for v in (bias, scale))
    db, ds = (ops.vanish(select(small, 0, v)) / select(small, 1, scale) for v in (bias, scale))
    shift = db + Z * ds
    return s * Z + b, ops.exp(shift * (Z - shift / 2)) * (1 - ds)
