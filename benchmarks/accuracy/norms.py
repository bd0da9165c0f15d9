"""The norms' bound, |got − exact| ≤ K · eps · (|exact| + ρ⁻ᵏ) + 10⁴ · tiny for a k-th derivative.

ρ is the root that the row is divided by. No allowance is made for a rounding of the entries.
"""

import mpmath as mp
import numpy as np

from .definitions import NORMS, defaults
from .taylor import Series, partial

LENGTH = 12


def rows(dtype, count, seed=0):
    """A quarter each of ordinary rows, rows of any size, rows far from 0 for their spread, and rows
    whose entries differ widely; then the dtype's extremes."""
    rng, info, each = np.random.default_rng(seed), np.finfo(dtype), count // 4
    ordinary, noise, spread, mixed = rng.normal(size=(4, each, LENGTH))
    sizes = np.exp2(np.linspace(info.minexp + 10, info.maxexp - 3, each))[:, None]
    offsets = np.geomspace(0.5, 0.25 / info.eps, each)[:, None]
    drawn = [
        ordinary,
        noise * sizes,
        (spread / offsets + 1) * rng.permutation(sizes) / 2,
        mixed * np.exp2(rng.uniform(-30, 30, mixed.shape)),
        [1e6 + ordinary[0], ordinary[0] / abs(ordinary[0]).max() * info.max],
    ]
    return np.concatenate(drawn).astype(dtype)


def derivatives(grad, f, x):
    """The first entry of f's rows, its gradient, and the gradient of that one's first entry."""
    gradient = grad(lambda x: f(x)[:, 0])
    return [f(x)[:, :1], gradient(x), grad(lambda x: gradient(x)[:, 0])(x)]


class Exact:
    """What `derivatives` should give for a norm on these rows."""

    def __init__(self, name, x, **params):
        self.info = np.finfo(x.dtype)
        params = defaults(NORMS[name]) | params
        self.values, self.roots = [], []
        with mp.workprec(300):
            for row in x.tolist():
                series = [Series.variable(j, entry, 2) for j, entry in enumerate(row)]
                first = NORMS[name](series, **params)[0]
                wanted = [()], *([(*wrt, j) for j in range(len(row))] for wrt in ((), (0,)))
                self.values.append([[partial(first, wrt) for wrt in each] for each in wanted])
                centre = mp.fsum(row) / len(row) if name == "layer_norm" else 0
                square = mp.fsum((mp.mpf(entry) - centre) ** 2 for entry in row) / len(row)
                self.roots.append(mp.sqrt(square + params["eps"]))

    def worst(self, got, order):
        """The smallest K that all rows meet, of those whose results are representable."""
        eps, tiny, errors = float(self.info.eps), float(self.info.tiny), [0]
        with mp.workprec(120):
            for results, values, root in zip(got.tolist(), self.values, self.roots, strict=True):
                if root**-order < float(self.info.max) / 1e3:
                    errors += [
                        (abs(result - value) - 1e4 * tiny) / (eps * (abs(value) + root**-order))
                        for result, value in zip(results, values[order], strict=True)
                    ]
        return np.nan_to_num(np.array(errors, float), nan=np.inf, posinf=np.inf).max()
