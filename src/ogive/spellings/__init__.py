"""Formulas in the spelling of torch, JAX and NumPy.

A function is first called on nodes. If it cannot take those, it is called on a library's
stand-ins, which turn that library's operations into nodes.
"""

from ogive.spellings.callables import formula_for, is_built_in, with_inputs_only, without_flags
from ogive.spellings.search import on_nodes

__all__ = ["formula_for", "is_built_in", "on_nodes", "with_inputs_only", "without_flags"]
