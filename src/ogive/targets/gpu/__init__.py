"""Fused GPU kernels: the same graphs, written out as Triton source."""
