"""Layers for Flax Linen, with the arguments of their namesakes in `ogive.flax`.

As is Linen's habit, a normalized layer infers `features` from its input, and parameters are
created by `init`.
"""

from ogive._extras import needs_extra

with needs_extra("flax"):
    from flax import linen as _linen  # noqa: F401

from ogive._jax_layers import gain_normal, gain_orthogonal, gain_uniform
from ogive.linen.layers import (
    Activation,
    BiasReluNorm,
    BiasSELUNorm,
    Gated,
    KSparse,
    Maxout,
    Normalized,
    RReLU,
    scale_prior,
    weight_decay_mask,
)
from ogive.linen.networks import MLP, Residual, UnitConv1d, UnitConv2d, UnitConv3d, UnitLinear

__all__ = [
    "MLP",
    "Activation",
    "BiasReluNorm",
    "BiasSELUNorm",
    "Gated",
    "KSparse",
    "Maxout",
    "Normalized",
    "RReLU",
    "Residual",
    "UnitConv1d",
    "UnitConv2d",
    "UnitConv3d",
    "UnitLinear",
    "gain_normal",
    "gain_orthogonal",
    "gain_uniform",
    "scale_prior",
    "weight_decay_mask",
]
