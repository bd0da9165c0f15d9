"""Print the coefficients of both scaled tails in ogive/lowering/polynomials.py."""

import mpmath as mp
import numpy as np


def scaled_tail(x):
    return mp.ncdf(-x) * mp.exp(x * x / 2)


def for_float64(shift=4, degree=24):
    def target(v):
        x = shift * v / (1 - v)
        return (x + shift) * scaled_tail(x)

    # The constant term is left out of the fit, so that Φ(0) is exactly one half.
    rest = mp.chebyfit(lambda v: (target(v) - shift / 2) / v, [1e-15, 1 - 1e-15], degree)
    return [shift / 2, *reversed(rest)]


def for_float32(shift=3.875, degree=6):
    """The least relative error in units of 1 + x²/4, which is what rounding x² costs anyway."""
    x = np.geomspace(0.01, 14.5, 2000)
    v = x / (x + shift)
    target = np.array([float(scaled_tail(mp.mpf(each))) for each in x]) / (1 - v)
    unit = target * (1 + x * x / 4)
    basis, goal = v[:, None] ** np.arange(1, degree + 1) / unit[:, None], (target - 0.5) / unit
    weight = np.ones_like(x)
    for _ in range(200):  # Lawson's iteration, which takes least squares to the minimax fit
        rest = np.linalg.lstsq(basis * weight[:, None] ** 0.5, goal * weight**0.5)[0]
        weight *= abs(basis @ rest - goal)
        weight /= weight.sum()
    return [0.5, *rest]


if __name__ == "__main__":
    mp.mp.dps = 60
    for fit in (for_float64, for_float32):
        print(fit.__name__, *(f"    {float(c)!r}," for c in fit()), sep="\n")
