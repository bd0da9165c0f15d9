"""Pictures of a formula and its derivatives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from ogive._extras import needs_extra
from ogive.catalogue import get_formula

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from numpy.typing import NDArray

    Values = NDArray[np.float64]

_POINTS = 1001
_HALVINGS = 40
_STYLES = ("-", "--", ":")


def plot(
    f: Callable[..., Any] | str,
    /,
    *,
    ax: Axes | None = None,
    limits: tuple[float, float] = (-4.0, 4.0),
    derivatives: int = 1,
    **params: Any,
) -> Axes:
    """Draw f and its derivative, with a gap at each jump, and return the matplotlib axes.

    Args:
        f: A formula or its name.
        ax: The axes to add the curves to. By default, those of a new figure.
        limits: The range of x.
        derivatives: How many to draw: 0, 1 (dashed) or 2 (dotted).
        **params: f's own, as numbers.
    """
    f, (low, high) = get_formula(f), limits
    if not -math.inf < low < high < math.inf:
        raise ValueError(f"limits must be finite and rising, such as (-4, 4), not {limits}.")
    if derivatives not in range(len(_STYLES)):
        raise ValueError(f"derivatives must be 0, 1 or 2, not {derivatives!r}.")
    params = {name: v.tolist() if hasattr(v, "tolist") else v for name, v in params.items()}
    if np.ndim(f(0.0, **params)):
        raise ValueError(
            "plot draws one curve, so each parameter must be one number. To compare several "
            "values, call it for each with the same `ax`."
        )
    with needs_extra("plot"):
        from matplotlib import pyplot

    if ax is None:
        ax = pyplot.subplots()[1]
        ax.set_xlabel("x")
        ax.grid(alpha=0.3)
    corners = [kink for kink in f.kinks(**params) if low < kink < high]
    x = np.union1d(np.linspace(low, high, _POINTS), corners)
    settings = ", ".join(f"{name}={value}" for name, value in params.items())
    curve, colour = f, None
    for order, style in enumerate(_STYLES[: derivatives + 1]):
        curve = curve.derivative() if order else curve
        # matplotlib leaves a label that starts with an underscore out of the legend.
        label = f.name.lstrip("_") + "′" * order + (f" ({settings})" if settings else "")
        points = _with_gaps(functools.partial(curve, **params), x)
        colour = ax.plot(*points, linestyle=style, color=colour, label=label)[0].get_color()
    ax.legend()
    return ax


def _with_gaps(f: Callable[[Values], Values], x: Values) -> tuple[Values, Values]:
    """The curve's points, with NaN between any two that have a jump or a pole between them.

    Each interval is halved, again and again, toward its larger change. Only a jump's survives.
    """
    y, left, right = f(x), x[:-1], x[1:]
    with np.errstate(invalid="ignore", over="ignore"):
        for _ in range(_HALVINGS):
            middle = (left + right) / 2
            centre = f(middle)
            is_left = np.abs(centre - f(left)) > np.abs(f(right) - centre)
            left, right = np.where(is_left, left, middle), np.where(is_left, middle, right)
        rounding = 1e-9 * (1 + np.abs(y[1:]))
        jumps = np.abs(f(right) - f(left)) > np.abs(np.diff(y)) / 4 + rounding
    after = np.flatnonzero(jumps) + 1
    return np.insert(x, after, np.nan), np.insert(y, after, np.nan)
