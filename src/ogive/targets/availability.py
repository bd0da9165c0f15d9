"""Whether kernels are to be used, and what is said when they cannot be."""

import os
import warnings

_SETTING = os.environ.get("OGIVE_KERNELS") or "1"
if _SETTING not in ("0", "1"):
    raise ValueError(
        f"OGIVE_KERNELS is {_SETTING!r}. Set it to 0 for the frameworks' own operations, or to 1 "
        "for ogive's kernels."
    )
KERNELS_ARE_ON = _SETTING == "1"


def warn_of_fallback(what: str, error: Exception, cure: str) -> None:
    cause = " ".join(f"{type(error).__name__}: {error}".split())
    warnings.warn(
        f"{what} ({cause}), so ogive runs as the framework's own operations, which is slower. "
        f"{cure}, or set OGIVE_KERNELS=0 to choose this without a warning.",
        RuntimeWarning,
        stacklevel=2,
    )
