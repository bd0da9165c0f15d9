"""The settings of the layers that hold no parameters."""

from math import isfinite

from ogive.layers.arguments import constant, integer


def slope_range(lower: float, upper: float) -> tuple[float, float]:
    """The bounds of RReLU's slope."""
    lower, upper = constant("lower", lower), constant("upper", upper)
    if not (isfinite(lower) and isfinite(upper) and lower <= upper):
        raise ValueError(f"RReLU needs finite bounds with lower <= upper, not {lower} and {upper}.")
    return float(lower), float(upper)


def maxout_pieces(pieces: int | None) -> int | None:
    """The length of Maxout's runs."""
    return None if pieces is None else integer("pieces", pieces, at_least=1)


def kept_count(k: int) -> int:
    """The number of values that KSparse keeps."""
    return integer("k", k, at_least=0)
