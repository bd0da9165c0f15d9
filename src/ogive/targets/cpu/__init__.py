"""Fused CPU kernels: a vector loop for each formula, and one Numba driver that runs them all."""
