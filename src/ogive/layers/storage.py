"""How a stored value becomes the value in use. Checkpoints depend on this: never change it."""

from functools import lru_cache
from math import expm1, inf, log
from typing import Any, Literal

from ogive import math
from ogive.formulas import Formula
from ogive.memo import memoized

Reading = Literal["softplus"] | tuple[float, float]
"""Through softplus, or reflected into a closed interval."""

Readings = tuple[tuple[str, Reading], ...]
Defaults = tuple[tuple[str, Any], ...]

UNBOUNDED = (-inf, inf)


def raw_scale(scale: float) -> float:
    """The stored value whose softplus is `scale`. Plain Python, so that no kernel is compiled."""
    return scale + log(-expm1(-scale))


def raw_unit_scale(softplus: bool) -> float:
    """The stored value at which the scale in use is 1."""
    return raw_scale(1.0) if softplus else 1.0


def read(stored: Any, how: Reading) -> Any:
    """The value in use, as part of a formula."""
    if how == "softplus":
        return math.softplus(stored)
    low, high = how
    width = high - low

    def bounce(overshoot: Any) -> Any:
        # Between two bounds the mirror image is squeezed, so that it never meets the other one.
        return overshoot if width == inf else width / (1 + width / overshoot)

    # A bound itself counts as inside, with slope 1, so that a parameter can start there and leave.
    value = stored
    if low > -inf:
        value = math.where(stored < low, low + bounce(low - stored), value)
    if high < inf:
        value = math.where(stored > high, high - bounce(stored - high), value)
    return value


@lru_cache
def reader(how: Reading) -> Formula:
    """`read` as a formula of its own, to apply to arrays."""
    return Formula("in_use", lambda x: read(x, how), {})


class _OnStoredValues(Formula[...]):
    def __init__(self, f: Formula, defaults: Defaults, readings: Readings) -> None:
        self._recipe = f, defaults, readings

        def body(x: Any, /, **params: Any) -> Any:
            for name, how in readings:
                stored = params[name]
                if isinstance(stored, tuple):
                    params[name] = tuple(math.precise(read(each, how)) for each in stored)
                else:
                    params[name] = math.precise(read(stored, how))
            return f.on_symbols(x, params)

        super().__init__(f.name, body, dict(defaults), inputs=f.inputs)

    def __reduce__(self) -> tuple[Any, ...]:
        return on_stored_values, self._recipe  # so that a pickled layer holds no graph of ours


@memoized
def on_stored_values(f: Formula, defaults: Defaults, readings: Readings) -> Formula:
    """`f` with the readings fused in, so that a layer is a single call."""
    return _OnStoredValues(f, defaults, readings)
