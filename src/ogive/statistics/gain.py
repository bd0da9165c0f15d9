"""The factor by which weights make up for what an activation does to the signal's size."""

from typing import Any

from ogive.formulas import Formula
from ogive.statistics.moments import moments


def gain(f: Formula[...] | str, **params: Any) -> Any:
    """1 / √E[f(z)²] for a standard normal z: √2 for ReLU, 1.5335 for GELU.

    Weights with standard deviation gain / √fan_in keep the pre-activations at unit variance.
    `params` are f's own. Numbers give a float; arrays give an array, which is differentiable.
    """
    mean, std = moments(f, **params)
    try:
        return (mean * mean + std * std) ** -0.5
    except ZeroDivisionError:
        raise ValueError(
            f"{getattr(f, 'name', f)} is 0 on a standard normal input, so no gain gives it unit "
            "size. Check its parameters."
        ) from None
