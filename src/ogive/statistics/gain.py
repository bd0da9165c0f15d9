"""The factor by which weights make up for what an activation does to the signal's size."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ogive.catalogue import get_formula
from ogive.graph import ops
from ogive.graph.node import Node
from ogive.statistics.moments import statistics


def gain(f: Callable[..., Any] | str, **params: Any) -> Any:
    """1 / √E[f(z)²] for a standard normal z: √2 for ReLU, 1.5335 for GELU.

    Weights with standard deviation gain / √fan_in keep the pre-activations at unit variance.
    `params` are f's own. Numbers give a float; arrays give an array, which is differentiable.
    """
    f = get_formula(f)
    (result,) = statistics(f, _gain, 0.0, 1.0, params)
    if isinstance(result, float) and result == math.inf:
        raise ValueError(
            f"{f.name} is 0 on a standard normal input, so no gain gives it unit size. Check its "
            "parameters."
        )
    return result


def _gain(mean: Node, std: Node) -> Sequence[Node]:
    return [1 / ops.sqrt(mean * mean + std * std)]
