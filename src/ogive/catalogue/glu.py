"""The gated units that have names.

Dauphin et al. 2017, and Shazeer 2020, GLU Variants Improve Transformer.
"""

from __future__ import annotations

from ogive import math
from ogive.catalogue.piecewise import relu
from ogive.catalogue.sigmoidal import gelu, sigmoid, silu, swish
from ogive.formulas import GatedUnit, Real, activation

glu = GatedUnit(sigmoid, "glu")
reglu = GatedUnit(relu, "reglu")
geglu = GatedUnit(gelu, "geglu")
swiglu = GatedUnit(silu, "swiglu")


@activation
def clamped_swiglu(gate: Real, value: Real, limit: Real = 7.0, alpha: Real = 1.702) -> Real:
    """g σ(αg) · (clip(value, −limit, limit) + 1), with g = min(gate, limit).

    An input that is exactly at a limit still gets its gradient, as from `clamp` up to torch 2.13.
    This is the unit in the experts of gpt-oss. It takes two arrays, which a `Gated` layer can cut
    from one.
    """
    clipped = math.min(limit, math.max(-limit, value))
    return swish(math.min(limit, gate), alpha) * (clipped + 1)
