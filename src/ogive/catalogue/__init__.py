"""The built-in functions, and how to find one by name."""

from ogive.catalogue.lookup import gated, get, get_formula, names

__all__ = ["gated", "get", "get_formula", "names"]
