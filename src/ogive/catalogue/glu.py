"""The gated units that have names (Dauphin et al. 2017; Shazeer 2020, GLU Variants)."""

from ogive.catalogue.piecewise import relu
from ogive.catalogue.sigmoidal import gelu, sigmoid, silu
from ogive.formulas import GatedUnit

glu = GatedUnit(sigmoid, "glu")
reglu = GatedUnit(relu, "reglu")
geglu = GatedUnit(gelu, "geglu")
swiglu = GatedUnit(silu, "swiglu")
