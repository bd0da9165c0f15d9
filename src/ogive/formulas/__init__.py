"""What users call: the one kind of formula, and the ways to call it."""

from ogive.formulas.activation import activation
from ogive.formulas.formula import Formula, Real, per_formula
from ogive.formulas.gated import GatedUnit

__all__ = ["Formula", "GatedUnit", "Real", "activation", "per_formula"]
