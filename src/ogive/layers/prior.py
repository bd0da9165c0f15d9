"""The Gaussian prior on normalization scales."""

from collections.abc import Iterable
from numbers import Real
from typing import Any

from ogive.layers.spec import Spec
from ogive.layers.storage import raw_unit_scale


def scale_centre(spec: Spec) -> float:
    """The raw scale at which a normalized layer's scale is 1."""
    return raw_unit_scale(softplus=("scale", "softplus") in spec.readings)


def scale_penalty(
    scales: Iterable[tuple[Any, float]], strength: Any, train_size: Any, kind: str
) -> Any:
    """½ · strength / train_size · Σ (raw − centre)², or the number 0 if there is no term."""
    if kind not in ("normal", "none"):
        raise ValueError(f"Unknown kind of prior {kind!r}. Use 'normal' or 'none'.")
    if kind == "none":
        return 0.0
    if isinstance(train_size, Real) and not float(train_size) > 0:
        raise ValueError(f"`train_size` counts samples, so it must be positive, not {train_size}.")
    if isinstance(strength, Real) and not float(strength) >= 0:
        raise ValueError(f"`strength` is a precision, so it must be 0 or more, not {strength}.")
    return 0.5 * strength / train_size * sum(((raw - centre) ** 2).sum() for raw, centre in scales)
