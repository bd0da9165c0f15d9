"""Intervals that parameters are kept in while they are learned."""

from math import inf

NON_NEGATIVE = (0.0, inf)
POSITIVE = (1e-6, inf)  # for a parameter that is divided by
