"""Power series, and the shortest polynomial that stands in for one at a given precision."""

from __future__ import annotations

from math import factorial

from ogive.memo import recent

# Taylor coefficients, each in the variable named, and with more terms than float64 needs.
EXPM1_REST = tuple(1 / factorial(n + 2) for n in range(24))  # (e^x − 1 − x) / x², in x
ATANH_REST = tuple(1 / (2 * n + 3) for n in range(24))  # (atanh x − x) / x³, in x²
ATAN_REST = tuple(-((-1) ** n) / (2 * n + 3) for n in range(26))  # (atan x − x) / x³, in x²
SIN_REST = tuple(-((-1) ** n) / factorial(2 * n + 3) for n in range(14))  # (sin x − x) / x³, in x²
COS_REST = tuple(-((-1) ** n) / factorial(2 * n + 2) for n in range(14))  # (cos x − 1) / x², in x²
ERF = tuple((-1) ** n / (factorial(n) * (2 * n + 1)) for n in range(20))  # √π erf(x) / 2x, in x²

# (x + 4) Φ(−x) exp(x²/2) in x / (x + 4), as printed by tools/fit_scaled_tail.py.
SCALED_TAIL = (
    2.0,
    -4.383076486422923,
    5.23384702715419,
    -3.192304053531161,
    0.29539567780267073,
    0.7160329029148546,
    -0.12031583342506177,
    -0.21787492382734278,
    -0.0018506081531557675,
    0.06959874227500873,
    0.03055474002528769,
    -0.04316215205088527,
    0.0983372724297696,
    -0.36572318738442855,
    0.9268723671213477,
    -1.8753706305545397,
    3.066197555874253,
    -3.983372950950445,
    4.075003052599509,
    -3.23140795254304,
    1.9314670485623018,
    -0.8348846202400019,
    0.24495500914704565,
    -0.0434959667587973,
    0.003520250336975569,
)
# Φ(−x) exp(x²/2) / (1 − v) in v = x / (x + 3.875), for x up to 14.5, from the same tool.
SCALED_TAIL_32 = (
    0.5,
    -1.0458930414287901,
    1.1618125740721985,
    -0.6100755756494796,
    -0.037940626697256646,
    0.21204219991736944,
    -0.07731862862363487,
)


@recent
def economize(
    coefficients: tuple[float, ...], low: float, high: float, tolerance: float
) -> tuple[float, ...]:
    """A polynomial of lower degree within `tolerance` on [low, high], with the same value at 0.

    Lanczos's economization: cancel the top term with a Chebyshev polynomial while that fits.
    """
    first, *rest = coefficients
    middle, quarter = (low + high) / 2, (high - low) / 4
    monic = [[1.0], [-middle, 1.0]]
    while len(monic) < len(rest):
        older, last = monic[-2:]
        weight = quarter**2 * (2 if len(monic) == 2 else 1)
        terms = zip([0, *last], [*last, 0], [*older, 0, 0], strict=True)
        monic.append([shifted - middle * same - weight * old for shifted, same, old in terms])
    budget = tolerance / max(abs(low), abs(high))
    while len(rest) > 1:
        budget -= 2 * abs(rest[-1]) * quarter ** (len(rest) - 1)
        if budget < 0:
            break
        rest = [c - rest[-1] * t for c, t in zip(rest, monic[len(rest) - 1], strict=True)][:-1]
    return first, *rest
