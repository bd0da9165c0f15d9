"""The moments contract: errors within t · max(std, 10⁻³) + 8 · eps · |mean|."""

import numpy as np


def assert_meets_contract(got, exact):
    """Both are (mean, std). The dtype of `got` sets t."""
    got, (mean, std) = np.array(got), exact
    t = {np.float32: 1e-4, np.float64: 1e-10}[got.dtype.type]
    allowed = t * np.maximum(std, 1e-3) + 8 * float(np.finfo(got.dtype).eps) * np.abs(mean)
    errors = np.maximum(np.abs(got[0] - mean), np.abs(got[1] - std)) / allowed
    assert np.all(errors <= 1), (
        f"{np.max(errors):.3g} times the bound, at index {np.argmax(errors)}"
    )
