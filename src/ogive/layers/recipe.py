"""The arithmetic of networks without batch statistics, for every framework's layers to call."""

import math
from typing import Any, NamedTuple

import ogive
from ogive.formulas import activation
from ogive.graph.program import Program
from ogive.layers import arguments
from ogive.layers.arguments import Function
from ogive.memo import recent
from ogive.statistics.tailor import tailor

DEFAULT_ACTIVATION = "silu"
DEFAULT_SHARE = 0.5
_LEAST_TAILORED_DEPTH = 4  # fewer layers would reach ζ only from the far left of most activations
_DEEP = 64
_UNITS_PER_NORM = 128  # puts Adam's best rate near 0.01 at depths from 64 to 1000


def checked_init_norm(init_norm: float) -> float:
    if not 1e-30 <= init_norm <= 1e30:  # so that float32 holds the weights and their gradients
        raise ValueError(f"`init_norm` must be positive, from 1e-30 to 1e30, not {init_norm!r}.")
    return float(init_norm)


def checked_centre(centre: bool, fan_in: int) -> bool:
    if centre and fan_in < 2:
        raise ValueError("Each output has one weight, which centring would make 0. Drop `centre`.")
    return centre


def checked_share(share: float) -> float:
    if not 0 <= arguments.constant("share", share) <= 1:
        raise ValueError(
            f"`share` is the branch's share of the variance, from 0 to 1, not {share!r}. "
            "Use 0.5 for a few blocks, and 1 / blocks for many."
        )
    return float(share)


def checked_dropout(dropout: float) -> float:
    if not 0 <= arguments.constant("dropout", dropout) < 1:
        raise ValueError(
            f"`dropout` is the share of values to drop, from 0 to less than 1, not {dropout!r}."
        )
    return float(dropout)


@activation
def _weighted_sum(x: Any, branch: Any, kept: Any = 1.0, added: Any = 1.0) -> Any:
    return kept * x + added * branch


@recent
def residual_program(share: float) -> tuple[Program, float, float]:
    """`residual` as a program of x, the branch's output and these two numbers."""
    return _weighted_sum._family.program(("branch", "kept", "added")), *_weights(share)


def _weights(share: float) -> tuple[float, float]:
    return math.sqrt(1 - share), math.sqrt(share)


def residual(x: Any, branch_output: Any, share: float) -> Any:
    """The sum of two uncorrelated signals of unit variance, weighted to have unit variance."""
    if branch_output.shape != x.shape:
        raise ValueError(
            f"The branch gave shape {tuple(branch_output.shape)}, which cannot be added to the "
            f"skipped {tuple(x.shape)}. Pass a `shortcut` that changes the shape in the same way."
        )
    return _weighted_sum(x, branch_output, *_weights(share))


class Stack(NamedTuple):
    """How an MLP's hidden layers start."""

    first_norm: float
    other_norm: float
    activation: dict[str, Any]
    """The keywords of each `Normalized`."""


def stack(
    in_features: int,
    out_features: int,
    width: int,
    depth: int,
    f: Function,
    zeta: float,
    params: dict[str, Any],
) -> Stack:
    """The start of an MLP, from its sizes."""
    sizes = {"in_features": in_features, "out_features": out_features}
    for name, size in (sizes | {"width": width, "depth": depth}).items():
        arguments.integer(name, size, at_least=1)
    for name, value in params.items():
        arguments.constant(name, value)  # each layer learns a copy of its own
    bias, scale = tailor(f, max(depth, _LEAST_TAILORED_DEPTH), zeta=zeta, **params)
    # A step of Adam changes the stack by about rate · width · depth / norm, as the layers of a
    # nearly linear stack all push the same way. Long weights slow them, but not the head.
    # They slow SGD by their square, for which √depth is enough, so shallow stacks get little more.
    deepness = min(1.0, depth / _DEEP)
    long_norm = deepness * width * depth / _UNITS_PER_NORM
    first_norm = max(1.0, min(deepness * long_norm, math.sqrt(in_features)))
    activation = {"bias_init": bias, "scale_init": ogive.inv_softplus(scale), **params}
    return Stack(first_norm, max(long_norm, math.sqrt(depth)), activation)
