"""Measurements behind the tables in the docs."""
