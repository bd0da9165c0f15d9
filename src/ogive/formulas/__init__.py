"""What users call: formulas, gated units and functions along an axis."""

from ogive.formulas.activation import activation
from ogive.formulas.formula import Formula, Real, per_formula
from ogive.formulas.gated import GatedUnit
from ogive.formulas.rows import unit_weights

__all__ = ["Formula", "GatedUnit", "Real", "activation", "per_formula", "unit_weights"]
