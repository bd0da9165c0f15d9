"""Activation functions for NumPy, PyTorch and JAX: accurate, fused and self-normalizing."""

import sys as _sys

from ogive import math
from ogive.catalogue import gated, get, names
from ogive.catalogue.algebraic import bent_identity, isrlu, isru, softsign, squareplus
from ogive.catalogue.coefficients import apl, poly_relu, rational
from ogive.catalogue.exponential import (
    celu,
    elu,
    exp,
    gaussian,
    inv_softplus,
    log_sigmoid,
    selu,
    soft_exponential,
    softplus,
    xielu,
)
from ogive.catalogue.glu import clamped_swiglu, geglu, glu, reglu, swiglu
from ogive.catalogue.norms import derf, dyt, layer_norm, poly_norm, rms_norm
from ogive.catalogue.periodic import finer, sin, sinc, snake, snake_beta
from ogive.catalogue.piecewise import (
    hard_mish,
    hard_shrink,
    hard_sigmoid,
    hard_swish,
    hard_tanh,
    identity,
    jump_relu,
    leaky_relu,
    prelu,
    relu,
    relu2,
    relu6,
    soft_shrink,
    sparse_plus,
    sparse_sigmoid,
    srelu,
    star_relu,
    step,
    threshold,
    tlu,
)
from ogive.catalogue.selection import k_sparse, maxout
from ogive.catalogue.sigmoidal import (
    atan,
    gelu,
    gelu_tanh,
    laplace,
    mish,
    quick_gelu,
    sigmoid,
    silu,
    soft_cap,
    swish,
    tanh,
    tanh_shrink,
)
from ogive.catalogue.simplex import entmax15, log_softmax, softmax, sparsemax
from ogive.catalogue.surrogates import quantize, spike
from ogive.formulas import Formula, activation
from ogive.graph.node import TraceError
from ogive.plotting import plot
from ogive.statistics.gain import gain
from ogive.statistics.moments import moments
from ogive.statistics.normalized import normalized
from ogive.statistics.tailor import tailor

if _sys.modules.get("keras"):  # it loads only the functions that have been registered with it
    from ogive import keras  # noqa: F401

__all__ = [
    "Formula",
    "TraceError",
    "activation",
    "apl",
    "atan",
    "bent_identity",
    "celu",
    "clamped_swiglu",
    "derf",
    "dyt",
    "elu",
    "entmax15",
    "exp",
    "finer",
    "gain",
    "gated",
    "gaussian",
    "geglu",
    "gelu",
    "gelu_tanh",
    "get",
    "glu",
    "hard_mish",
    "hard_shrink",
    "hard_sigmoid",
    "hard_swish",
    "hard_tanh",
    "identity",
    "inv_softplus",
    "isrlu",
    "isru",
    "jump_relu",
    "k_sparse",
    "laplace",
    "layer_norm",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "math",
    "maxout",
    "mish",
    "moments",
    "names",
    "normalized",
    "plot",
    "poly_norm",
    "poly_relu",
    "prelu",
    "quantize",
    "quick_gelu",
    "rational",
    "reglu",
    "relu",
    "relu2",
    "relu6",
    "rms_norm",
    "selu",
    "sigmoid",
    "silu",
    "sin",
    "sinc",
    "snake",
    "snake_beta",
    "soft_cap",
    "soft_exponential",
    "soft_shrink",
    "softmax",
    "softplus",
    "softsign",
    "sparse_plus",
    "sparse_sigmoid",
    "sparsemax",
    "spike",
    "squareplus",
    "srelu",
    "star_relu",
    "step",
    "swiglu",
    "swish",
    "tailor",
    "tanh",
    "tanh_shrink",
    "threshold",
    "tlu",
    "xielu",
]
