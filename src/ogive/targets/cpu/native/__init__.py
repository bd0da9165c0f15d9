"""The control flow around kernels, in Python that Numba compiles to plain C functions.

It is compiled once for all formulas. It touches no Python object and no Numba runtime, so later
processes load the machine code alone. Addresses are plain integers.
"""
