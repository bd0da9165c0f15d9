"""Layers for Flax NNX. Channels are on the last axis unless `axis` says otherwise."""

from ogive._extras import needs_extra

with needs_extra("flax"):
    from flax import nnx as _nnx  # noqa: F401

from ogive._jax_layers import gain_normal, gain_orthogonal, gain_uniform
from ogive.flax.activations import Activation, BiasReluNorm, BiasSELUNorm, Gated, Normalized
from ogive.flax.networks import MLP, Residual, UnitConv1d, UnitConv2d, UnitConv3d, UnitLinear
from ogive.flax.plain import KSparse, Maxout, RReLU
from ogive.flax.regularization import scale_prior, weight_decay_mask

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
