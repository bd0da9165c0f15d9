"""The accuracy contract, |got − exact| ≤ K · eps · (|exact| + |x · exact′|) + 10⁴ · tiny."""

import itertools
import math

import mpmath as mp
import numpy as np

from .definitions import defaults
from .taylor import Series, Undefined, partial

K = (8, 16, 64)  # for the value, the first derivative and the second


def inputs(dtype, count, seed=0):
    """Ordinary numbers, tails up to where exp underflows, and the whole exponent range: a third of
    `count` each, of both signs; then 0, the extremes and the usual kinks with their neighbours."""
    rng, info, each = np.random.default_rng(seed), np.finfo(dtype), count // 3

    def powers_of_two(low, high):  # one from each of `each` equal slices, so that no gap is wide
        exponents = low + (high - low) * (np.arange(each) + rng.random(each)) / each
        return np.exp2(exponents) * (-1) ** np.arange(each)

    drawn = [
        rng.normal(0, 2.5, each),
        powers_of_two(-4, math.log2(info.maxexp * 0.8)),
        powers_of_two(info.minexp, info.maxexp - 0.01),
    ]
    kinks = np.array([0.5, 1, 2, 3, 6], dtype)
    marks = [kinks, np.nextafter(kinks, 0), np.nextafter(kinks, 9), [1e-30, 1e36, info.max / 3]]
    marks = np.concatenate([*marks, [info.tiny, info.max]])
    return np.concatenate([*drawn, [0], marks, -marks]).astype(dtype)


def _bits(numbers, dtype):
    """Enough for a result near `tiny` that is a difference of fourth powers of the arguments."""
    exponents = sum(abs(mp.frexp(number)[1]) for number in numbers)
    return 100 - np.finfo(dtype).minexp + 4 * exponents


class Exact:
    """A definition's value and first two derivatives at each of some points.

    `arguments` maps names to numbers or to arrays with one entry a point; an array's own dtype is
    kept, so a float32 parameter counts as exact. `function` takes one such mapping. Derivatives
    are taken in `varying`, and the contract's term in x is summed over those.
    """

    def __init__(self, function, arguments, varying, dtype, degree=3):
        self.info, self.varying = np.finfo(dtype), varying
        columns = np.broadcast_arrays(*(np.asarray(v, np.float64) for v in arguments.values()))
        rows = np.stack(columns, -1).tolist()
        self.points = [dict(zip(arguments, row, strict=True)) for row in rows]
        self.series = [self._expand(function, point, degree) for point in self.points]
        self._bounds = {}

    def _expand(self, function, point, degree):
        with mp.workprec(_bits(point.values(), self.info.dtype)):
            numbers = {name: mp.mpf(value) for name, value in point.items()}
            numbers |= {name: Series.variable(name, point[name], degree) for name in self.varying}
            try:
                return function(numbers)
            except Undefined:
                return None

    def _bound(self, point, series, wrt):
        if series is None:
            return math.nan, 0.0, 0.0
        value = partial(series, wrt)
        moved = sum(abs(point[name] * partial(series, (*wrt, name))) for name in self.varying)
        unit = float(self.info.eps) * (abs(value) + moved)
        return _float(value), _float(value - _float(value)), _float(unit)

    def bounds(self, wrt=()):
        """The derivative in float64, its rounding error, and eps · (|exact| + |x · exact′|)."""
        if wrt not in self._bounds:
            with mp.workprec(120):
                pairs = zip(self.points, self.series, strict=True)
                self._bounds[wrt] = np.array([self._bound(*pair, wrt) for pair in pairs]).T
        return self._bounds[wrt]

    def errors(self, got, wrt=()):
        """The smallest K for which each entry of `got` meets the contract.

        Where the exact result is not representable there is no demand, and where one rounding of
        an input moves it that far any number will do. Outside the domain the value must not be
        finite. Everywhere else NaN or inf is an infinite error.
        """
        value, remainder, unit = self.bounds(wrt)
        with np.errstate(all="ignore"):
            got = np.asarray(got, np.float64)
            excess = np.abs(got - value - remainder) - 1e4 * float(self.info.tiny)
            errors = np.where(excess <= 0, 0, np.where(np.isfinite(excess), excess / unit, np.inf))
        errors[np.abs(value) > float(self.info.max)] = 0
        errors[(unit > float(self.info.max)) & ~np.isnan(got)] = 0
        undefined = np.isnan(value)
        errors[undefined] = np.where(np.isfinite(got[undefined]) & (not wrt), np.inf, 0)
        return errors


def _float(number):
    if mp.mag(number) > 1100:  # float() would first build the integer
        return math.copysign(math.inf, mp.sign(number))
    return float(number) if mp.mag(number) > -1100 else 0.0


def _with_flat_arguments(definition, params):
    """The definition as a function of one mapping, and its parameters there: p[0], p[1], …"""
    params = defaults(definition) | (params or {})
    lists = {name: len(value) for name, value in params.items() if isinstance(value, tuple)}
    flat = {name: value for name, value in params.items() if name not in lists}
    flat |= {f"{name}[{j}]": params[name][j] for name in lists for j in range(lists[name])}

    def function(numbers):
        for name, length in lists.items():
            numbers[name] = [numbers.pop(f"{name}[{j}]") for j in range(length)]
        return definition(numbers.pop("x"), **numbers)

    return function, flat


def exact(definition, x, params=None, in_params=False):
    """`Exact` for an elementwise definition. With `in_params`, they vary as well as x."""
    function, flat = _with_flat_arguments(definition, params)
    return Exact(function, {"x": x} | flat, ["x", *flat] if in_params else ["x"], x.dtype)


def up_to_second_order(names):
    """(), then each name, then each pair of them."""
    return [wrt for n in range(3) for wrt in itertools.combinations_with_replacement(names, n)]


def limits(definition, sign, params=None):
    """The value and derivatives that have a limit as x → sign · ∞, by what they are taken in."""
    function, flat = _with_flat_arguments(definition, params)
    far = []
    for exponent in range(1200, 1208):  # so many that an oscillation does not pass for a trend
        point = {"x": sign * mp.mpf(2) ** exponent} | flat
        with mp.workprec(6000):
            try:
                far.append(function({n: Series.variable(n, v, 2) for n, v in point.items()}))
            except Undefined:
                return {(): math.nan}
    found = {}
    for wrt in up_to_second_order(point):
        values = [partial(series, wrt) for series in far]
        side = mp.sign(values[0])
        if all(100 < side * a < side * b for a, b in itertools.pairwise(values)):
            found[wrt] = math.copysign(math.inf, side)
        elif len({_float(value) for value in values}) == 1:
            found[wrt] = _float(values[0])
    return found
