"""An activation with zero mean and unit variance under standard normal input."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ogive.catalogue import get_formula
from ogive.formulas import Formula, Real, per_formula
from ogive.graph import ops
from ogive.graph.node import Node
from ogive.statistics.moments import moment_graphs, require_defined, require_moments


def normalized(
    f: Callable[..., Any] | str, min_std: float = 1e-3, *, norm_grad_block: bool = False
) -> Formula[...]:
    """The formula (f(scale · x + bias) − mean) / max(std, min_std), with f's exact moments.

    Its parameters are `bias`, `scale` and f's own. Gradients flow through the mean and the std,
    unless `norm_grad_block`.
    """
    if not 0 <= min_std < math.inf:
        raise ValueError(
            f"min_std is {min_std}, but must be a small positive number, such as 1e-3."
        )
    return _normalized(get_formula(f), float(min_std), bool(norm_grad_block))


class _Normalized(Formula[...]):
    def __init__(self, f: Formula[...], min_std: float, norm_grad_block: bool) -> None:
        self._recipe = f, min_std, norm_grad_block
        if taken := sorted({"bias", "scale"} & f.defaults.keys()):
            raise ValueError(
                f"{f.name} has a parameter named {taken[0]}, which a normalized formula needs for "
                "itself. Rename that parameter."
            )
        if not f.defaults:
            require_defined(f, {})

        def body(x: Node, /, bias: Node, scale: Node, **params: Any) -> Node:
            mean, std = moment_graphs(f, bias, scale, params)
            if norm_grad_block:
                mean, std = ops.stop_gradient(mean), ops.stop_gradient(std)
            inverse = ops.precise(1 / ops.maximum(min_std, std))
            return (f.as_unit(scale * x + bias, params) - ops.precise(mean)) * inverse

        super().__init__(
            f"normalized_{f.name}",
            body,
            {"bias": 0.0, "scale": 1.0, **f.defaults},
            learned=f.learned,
            shared=f.shared,
            domains=f.moment_domains,
            doc=f"({f.name}(scale · x + bias) − mean) / max(std, {min_std}).",
        )

    def __call__(self, /, *args: Real, **params: Real) -> Real:
        x, params = self.bound(args, params)
        f = self._recipe[0]
        own = {name: params[name] for name in f.defaults if name in params}
        require_moments(f, params.get("bias", 0.0), params.get("scale", 1.0), own)
        return self.apply(x, params)

    def __reduce__(self) -> tuple[Any, ...]:
        return _normalized, self._recipe


@per_formula
def _normalized(f: Formula[...], min_std: float, norm_grad_block: bool) -> Formula[...]:
    return _Normalized(f, min_std, norm_grad_block)
