"""Rewrites that turn a program into the operations that a target has."""
