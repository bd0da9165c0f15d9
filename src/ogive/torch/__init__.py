"""Layers for PyTorch. Channels are on axis 1 unless `axis` says otherwise."""

from ogive._extras import needs_extra

with needs_extra("torch"):
    import torch as _torch  # noqa: F401

from ogive.torch.activations import Activation, BiasReluNorm, BiasSELUNorm, Gated, Normalized
from ogive.torch.backend.report import explain
from ogive.torch.converting.conversion import convert
from ogive.torch.converting.folding import fold
from ogive.torch.initializers import gain_normal_, gain_orthogonal_, gain_uniform_
from ogive.torch.networks import MLP, Residual
from ogive.torch.plain import KSparse, Maxout, RReLU
from ogive.torch.probe import probe
from ogive.torch.regularization import parameter_groups, scale_prior
from ogive.torch.swapping import swap
from ogive.torch.unit import UnitConv1d, UnitConv2d, UnitConv3d, UnitLinear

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
    "convert",
    "explain",
    "fold",
    "gain_normal_",
    "gain_orthogonal_",
    "gain_uniform_",
    "parameter_groups",
    "probe",
    "scale_prior",
    "swap",
]
