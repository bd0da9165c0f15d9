"""Activations under Gaussian input: moments, and what is built on them."""
