"""Truncated Taylor series in several variables, over mpmath's numbers.

A definition evaluated on series yields all its partial derivatives at once, with no step size and
with nothing shared with ogive's own rules. Comparisons look at the constant term, so a piecewise
definition is differentiated along the branch that it gives the point.
"""

import math
from collections import Counter

import mpmath as mp


class Undefined(ArithmeticError):
    """The point is outside the definition's domain."""


class Series:
    """`terms` maps a sorted tuple of variable names, one per factor, to its coefficient."""

    def __init__(self, terms, degree):
        self.terms, self.degree = terms, degree

    @classmethod
    def variable(cls, name, value, degree):
        return cls({(): mp.mpf(value), (name,): mp.mpf(1)}, degree)

    def compose(self, coefficients):
        """g(self), from g's Taylor coefficients at our constant term."""
        step = Series({key: c for key, c in self.terms.items() if key}, self.degree)
        result = Series({(): coefficients[self.degree]}, self.degree)
        for coefficient in reversed(coefficients[: self.degree]):
            result = result * step + coefficient
        return result

    def __add__(self, other):
        terms = dict(self.terms)
        for key, coefficient in _terms(other).items():
            terms[key] = terms[key] + coefficient if key in terms else coefficient
        return Series(terms, self.degree)

    def __mul__(self, other):
        terms = {}
        for left, a in self.terms.items():
            for right, b in _terms(other).items():
                if len(left) + len(right) <= self.degree:
                    key = tuple(sorted(left + right))
                    terms[key] = terms[key] + a * b if key in terms else a * b
        return Series(terms, self.degree)

    def __pow__(self, exponent):
        return math.prod([self] * exponent)

    def __neg__(self):
        return Series({key: -c for key, c in self.terms.items()}, self.degree)

    def __sub__(self, other):
        return self + -other

    def __rsub__(self, other):
        return -self + other

    def __truediv__(self, other):
        return self * reciprocal(other)

    def __rtruediv__(self, other):
        return reciprocal(self) * other

    def __abs__(self):
        return self * mp.sign(constant(self))

    def __lt__(self, other):
        return constant(self) < constant(other)

    def __le__(self, other):
        return constant(self) <= constant(other)

    def __gt__(self, other):
        return constant(self) > constant(other)

    def __ge__(self, other):
        return constant(self) >= constant(other)

    __radd__, __rmul__ = __add__, __mul__


def _terms(value):
    return value.terms if isinstance(value, Series) else {(): mp.mpf(value)}


def constant(value):
    return _terms(value)[()]


def partial(value, names):
    """The derivative of a series (or of a plain number) in each of `names` in turn."""
    repeats = math.prod(math.factorial(count) for count in Counter(names).values())
    return _terms(value).get(tuple(sorted(names)), mp.mpf(0)) * repeats


def _elementary(value, derivatives):
    """A function of numbers or series, from its value and, given x and that, three derivatives."""

    def function(argument):
        x = constant(argument)
        y = value(x)
        if not isinstance(y, mp.mpf) or not mp.isfinite(y):
            raise Undefined
        if not isinstance(argument, Series):
            return y
        first, second, third = derivatives(x, y)
        return argument.compose([y, first, second / 2, third / 6])

    return function


def _exp(x):
    # mpmath takes a slow path for integers, and every huge float is one.
    return mp.exp(x) if abs(x) < 10_000 else mp.exp(x - 0.5) * mp.exp(0.5)


def _erfc(x):
    # mpmath overflows on huge arguments, where erfc is 0 or 2 to millions of digits.
    return mp.erfc(x) if abs(x) < 10_000 else 1 - mp.sign(x)


def _erfc_derivatives(x, _):
    slope = -2 * _exp(-x * x) / mp.sqrt(mp.pi)
    return slope, -2 * x * slope, (4 * x * x - 2) * slope


def _sqrt_derivatives(_, y):
    inverse = 1 / y if y else mp.inf
    return inverse / 2, -(inverse**3) / 4, 3 * inverse**5 / 8


def _tanh_derivatives(_, y):
    slope = 1 - y * y
    return slope, -2 * y * slope, (6 * y * y - 2) * slope


def _atan_derivatives(x, _):
    slope = 1 / (1 + x * x)
    return slope, -2 * x * slope**2, (6 * x * x - 2) * slope**3


reciprocal = _elementary(
    lambda x: 1 / x if x else mp.nan, lambda x, y: (-y * y, 2 * y**3, -6 * y**4)
)
exp = _elementary(_exp, lambda x, y: (y, y, y))
log = _elementary(mp.log, lambda x, y: (1 / x, -1 / x**2, 2 / x**3))
sqrt = _elementary(mp.sqrt, _sqrt_derivatives)
sin = _elementary(mp.sin, lambda x, y: (slope := mp.cos(x), -y, -slope))
cos = _elementary(mp.cos, lambda x, y: (slope := -mp.sin(x), -y, -slope))
tanh = _elementary(mp.tanh, _tanh_derivatives)
atan = _elementary(mp.atan, _atan_derivatives)
erfc = _elementary(_erfc, _erfc_derivatives)
