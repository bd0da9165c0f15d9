"""Layers for Equinox, with the arguments of their namesakes in `ogive.torch`.

As is Equinox's habit, a layer takes one sample with its channels on axis 0, `dtype` is that of
the parameters, and randomness comes from a `key`.
"""

from ogive._extras import needs_extra

with needs_extra("equinox"):
    import equinox as _equinox  # noqa: F401

from ogive.equinox.layers import (
    Activation,
    BiasReluNorm,
    BiasSELUNorm,
    Gated,
    KSparse,
    Maxout,
    Normalized,
    RReLU,
    gain_normal,
    gain_orthogonal,
    gain_uniform,
    scale_prior,
    weight_decay_mask,
)
from ogive.equinox.networks import MLP, Residual, UnitConv1d, UnitConv2d, UnitConv3d, UnitLinear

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
