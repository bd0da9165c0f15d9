"""Moments by brute force, with NumPy and SciPy alone: the reference for formulas of any kind.

A formula is written as `f(m, x, a)`, where `m` is `ogive.math` or the `Recorder` here.
"""

import numpy as np
from scipy import special

_POINTS, _WEIGHTS = np.polynomial.legendre.leggauss(12)
_REACH = 11
_GRADES = 0.02 * 0.6 ** np.arange(56)


class Recorder:
    """NumPy under the names of `ogive.math`. It notes each argument whose zeros may matter."""

    def __init__(self):
        self.noted = []

    def __getattr__(self, name):
        function = getattr(np, name, None) or getattr(special, {"sigmoid": "expit"}.get(name, name))
        return lambda x: function(self.note(x))

    def note(self, x):
        self.noted.append(x)
        return x

    def where(self, test, yes, no):
        return np.where(test, yes, no)

    def max(self, a, b):
        return np.maximum(a, b)

    def stop_gradient(self, x):
        return x


def noted(m, x):
    """Marks a value that is compared with 0 or divided by, or whose zeros make a peak."""
    return m.note(x) if isinstance(m, Recorder) else x


def _edges(f, bias, scale, a):
    """A fine grid in z, which grows ever finer toward each zero of a noted argument."""

    def signs(z):
        m = Recorder()
        f(m, bias + scale * z, a)
        return np.reshape([each > 0 for each in m.noted], (-1, z.size))

    grid = np.linspace(-_REACH, _REACH, 40_001)
    sides = signs(grid)
    which, index = np.nonzero(sides[:, 1:] != sides[:, :-1])
    low, high = grid[index], grid[index + 1]
    for _ in range(45 if index.size else 0):
        middle = (low + high) / 2
        same = signs(middle)[which, np.arange(index.size)] == sides[which, index]
        low, high = np.where(same, middle, low), np.where(same, high, middle)
    offsets = np.concatenate([-_GRADES, [0], _GRADES])
    return np.unique([*grid[::40], *(high[:, None] + offsets).ravel()])


def moments(f, bias, scale, a):
    with np.errstate(all="ignore"):
        edges = _edges(f, bias, scale, a)
        half = np.diff(edges)[:, None] / 2
        z = edges[:-1, None] + half * (1 + _POINTS)
        values = np.nan_to_num(f(Recorder(), bias + scale * z, a), posinf=0, neginf=0)
    weights = half * _WEIGHTS * np.exp(-z * z / 2) / np.sqrt(2 * np.pi)
    mean = (weights * values).sum()
    return np.array([mean, np.sqrt((weights * (values - mean) ** 2).sum())])


def jacobian(f, point):
    """Of (mean, std) in (bias, scale, a) by finite differences, and how far two steps disagree."""

    def difference(step):
        shifts = step * np.array([point[1], point[1], min(point[1], 1)]) * np.eye(3)
        return np.transpose(
            [(moments(f, *(point + h)) - moments(f, *(point - h))) / (2 * h.sum()) for h in shifts]
        )

    coarse, fine = difference(2e-4), difference(1e-4)
    return (4 * fine - coarse) / 3, abs(fine - coarse)
