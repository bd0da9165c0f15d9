"""Print the coefficients of `SCALED_TAIL` in ogive/lowering/polynomials.py."""

import mpmath as mp

SHIFT = 4
DEGREE = 24


def target(v):
    """(x + SHIFT) Φ(−x) exp(x²/2) at v = x / (x + SHIFT)."""
    x = SHIFT * v / (1 - v)
    return (x + SHIFT) * mp.ncdf(-x) * mp.exp(x * x / 2)


if __name__ == "__main__":
    mp.mp.dps = 60
    # The constant term is left out of the fit, so that Φ(0) is exactly one half.
    rest = mp.chebyfit(lambda v: (target(v) - SHIFT / 2) / v, [1e-15, 1 - 1e-15], DEGREE)
    for coefficient in [SHIFT / 2, *reversed(rest)]:
        print(f"    {float(coefficient)!r},")
