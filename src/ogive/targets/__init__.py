"""The three ways to run a lowered program: array operations, CPU kernels and GPU kernels."""
