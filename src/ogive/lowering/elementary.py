"""Each primitive in terms of simpler ones, without branches, so that kernels vectorize.

A target uses an expansion for every operation that it does not have. Related functions start from
the same subexpressions, so a pass that needs σ(x) and σ′(x) computes one exponential. Nothing here
relies on a fused multiply-add, although targets may form them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ogive.graph import ops
from ogive.graph.node import INF, NAN, Node, Operand, apply, is_never_positive, make, select
from ogive.lowering import polynomials


@dataclass(frozen=True)
class Format:
    """The constants that differ between float32 and float64."""

    eps: float
    tiny: float
    exp_range: tuple[float, float]  # beyond it e^x is 0 or inf
    ln2: tuple[float, ...]  # in parts whose products with a small integer are exact
    half_pi: tuple[float, ...]
    reducible: float  # the largest angle for which that holds


_HALF_LN2 = 0.3467

FORMATS = {
    32: Format(
        eps=2.0**-23,
        tiny=2.0**-126,
        exp_range=(-104, 89),
        ln2=(0.693145751953125, 1.4286068203094173e-06),
        half_pi=(1.5703125, 4.837512969970703e-04, 7.549789954891882e-08),
        reducible=8000,
    ),
    64: Format(
        eps=2.0**-52,
        tiny=2.0**-1022,
        exp_range=(-746, 710),
        ln2=(0.6931471803691238, 1.9082149292705877e-10),
        half_pi=(1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21),
        reducible=1e6,
    ),
}


@dataclass(frozen=True)
class Expansions:
    """One method for each operation, for a target that has the `native` ones."""

    format: Format
    native: frozenset[str]
    beside: frozenset[str] = frozenset()  # the operations of the graphs that are being expanded

    def damp(self, growth: Node, decay: Node) -> Node:
        return select(decay == 0, 0, growth * decay)

    def series(self, x: Node, coefficients: Sequence[float], low: float, high: float) -> Node:
        size = next((abs(c) for c in coefficients if c), 0)
        return self._polynomial(x, coefficients, low, high, ulps=size / 4)

    def exp(self, x: Node, is_negative: bool = False) -> Node:
        """`is_negative` says that the result only counts where x is at most 0."""
        is_small = is_negative or is_never_positive(x)
        n, r = self._split_exp(x, is_small)
        rest = self._small_expm1(r, _HALF_LN2)
        if is_negative and "expm1" in self.beside:  # with which it shares the power
            return _ldexp(1, n, "small") * rest + _ldexp(1, n, "small")
        return _ldexp(1 + rest, n, "small" if is_small else "any")

    def expm1(self, x: Node, is_negative: bool = False) -> Node:
        if "exp" in self.native:
            return select(abs(x) < 0.5, self._small_expm1(x, 0.5), ops.exp(x) - 1)
        is_small = is_negative or is_never_positive(x)
        n, r = self._split_exp(x, is_small)
        # With a quarter of the power, nothing overflows before the result does.
        share = 1 if is_small else 0.25
        power = _ldexp(share, n, "small" if is_small else "any")
        return (power * self._small_expm1(r, _HALF_LN2) + (power - share)) / share

    def log(self, x: Node) -> Node:
        small = x < self.format.tiny
        normal = select(small, x * 2.0**60, x)
        n = _exponent(normal)
        result = self._log_from_parts(_ldexp(normal, -n) - 1, select(small, n - 60, n))
        return _log_edges(x, result)

    def log1p(self, x: Node) -> Node:
        if "log" in self.native:
            return select(abs(x) < 0.5, self._small_log1p(x, 1 / 3), ops.log(1 + x))
        n = _exponent(1 + x)
        return _log_edges(1 + x, self._log_from_parts(_ldexp(x, -n) + (_ldexp(1, -n) - 1), n))

    def pow(self, x: Node, p: Node) -> Node:
        size = abs(x)
        n = _exponent(size)
        # p · n is split into an exact whole part and a rest, as its rounding error would show.
        coarse = _round(256 * p) / 256
        whole = _round(coarse * n)
        rest = (coarse * n - whole) + (p - coarse) * n
        rest += p * ops.log(_ldexp(size, -n)) / math.log(2)
        carry = _round(rest)
        reach = 1.9 * -math.log2(self.format.tiny) // 1
        result = _ldexp(
            ops.exp((rest - carry) * math.log(2)), ops.clip(whole + carry, -reach, reach)
        )
        ordinary = (size >= self.format.tiny) & ops.is_finite(size) & (abs(p) < 1e30)
        result = select(ordinary, result, ops.exp(ops.damp(ops.log(size), p)))
        result = select(size == 1, 1, result)  # also where p is infinite or NaN
        if x.op == "abs":
            return result
        is_whole = _round(p) == p
        is_odd = is_whole & (_round(p / 2) != p / 2)
        is_negative = select(x == 0, 1 / x, x) < 0  # as −0 is
        signed = select(is_odd & is_negative, -result, result)
        return select(~is_whole & (x < 0) & (x > -INF), NAN, signed)

    def sigmoid(self, x: Node) -> Node:
        tail = ops.exp(-abs(x))
        return select(x < 0, tail, 1) * self._quotient(1, 1 + tail)

    def bell(self, x: Node) -> Node:
        tail = ops.exp(-abs(x))
        share = self._quotient(1, 1 + tail)
        return tail * share * share

    def softplus(self, x: Node) -> Node:
        return ops.maximum(x, 0) + self._small_log1p(ops.exp(-abs(x)), 1 / 3)

    def tanh(self, x: Node) -> Node:
        if "exp" in self.native:
            less = ops.expm1(-abs(2 * x))
        elif "bell" in self.beside:  # which is its slope, and has all but the last steps in common
            n, r = self._split_exp(-abs(2 * x), is_small=True)
            tail = ops.exp(-abs(2 * x))
            gap = select(n == 0, 0 - self._small_expm1(r, _HALF_LN2), 1 - tail)
            return _with_sign(x, gap * (1 / (1 + tail)))
        else:  # e^−2|x| counts only beside 1, so it needs neither its range nor ln 2 in two parts
            size = ops.minimum(-math.log(self.format.eps) / 2 + 11, abs(x))
            n = _round(size * (-2 / math.log(2)))
            r, power = size + n * (math.log(2) / 2), _ldexp(1, n, "normal")
            rest = [c * (-2) ** k for k, c in enumerate(polynomials.EXPM1_REST, 2)]
            rest_of = self._polynomial(r, rest, -_HALF_LN2 / 2, _HALF_LN2 / 2, ulps=10)
            less = power * (r * (r * rest_of - 2)) + (power - 1)
        return _with_sign(x, self._quotient(0 - less, 2 + less))

    def scaled_tail(self, x: Node) -> Node:
        if self.format is FORMATS[32]:
            x = ops.minimum(14.5, x)  # it is only ever multiplied by exp(−x²/2), which is 0 there
            v = self._quotient(x, x + 3.875)
            rest = ops.horner(v, polynomials.SCALED_TAIL_32)
            return rest - v * rest
        weight = 1 / (x + 4)
        return weight * self._polynomial(1 - 4 * weight, polynomials.SCALED_TAIL, 0, 1, ulps=2)

    def ndtr(self, x: Node) -> Node:
        tail = ops.exp(-0.5 * (x * x)) * ops.scaled_tail(abs(x))
        return select(x > 0, 1 - tail, tail)

    def erfc(self, x: Node) -> Node:
        tail = 2 * ops.exp(-(x * x)) * ops.scaled_tail(math.sqrt(2) * abs(x))
        return select(x < 0, 2 - tail, tail)

    def erf(self, x: Node) -> Node:
        near = 2 / math.sqrt(math.pi) * ops.series(x * x, polynomials.ERF, 0, 1) * x
        return select(abs(x) < 1, near, _with_sign(x, 1 - ops.erfc(abs(x))))

    def atan(self, x: Node) -> Node:
        size, edge = abs(x), math.tan(math.pi / 8)
        large, medium = size > 1 / edge, size > edge
        top = select(large, -1, select(medium, size - 1, size))
        t = top / select(large, size, select(medium, size + 1, 1))
        base = select(large, math.pi / 2, select(medium, math.pi / 4, 0))
        rest = self._polynomial(t * t, polynomials.ATAN_REST, 0, edge**2, ulps=2)
        return _with_sign(x, base + (t + t * (t * t) * rest))

    def sin(self, x: Node) -> Node:
        turn, sine, cosine = self._split_angle(x)
        return self._unless_huge("sin", x, select(abs(turn) == 1, turn * cosine, sine))

    def cos(self, x: Node) -> Node:
        turn, sine, cosine = self._split_angle(x)
        return self._unless_huge("cos", x, select(abs(turn) == 1, -turn * sine, cosine))

    def _quotient(self, a: Operand, b: Node) -> Node:
        """a / b for a moderate b, where an error of 1.5 ulps does no harm."""
        is_quick = "reciprocal" in self.native and self.format is FORMATS[32]
        return a * make("reciprocal", b) if is_quick else a / b

    def _polynomial(
        self, x: Node, coefficients: Sequence[float], low: float, high: float, *, ulps: float
    ) -> Node:
        tolerance = ulps * self.format.eps
        return ops.horner(x, polynomials.economize(tuple(coefficients), low, high, tolerance))

    def _small_expm1(self, x: Node, radius: float) -> Node:
        rest = self._polynomial(x, polynomials.EXPM1_REST, -radius, radius, ulps=2.5)
        return x * (1 + x * rest)

    def _split_exp(self, x: Node, is_small: bool) -> tuple[Node, Node]:
        """(n, r) with e^x = 2ⁿ e^r."""
        low, high = self.format.exp_range
        bounded = ops.maximum(low, x)
        bounded = bounded if is_small else ops.minimum(high, bounded)
        n = _round(bounded * (1 / math.log(2)))
        return n, _subtract_multiple(bounded, n, self.format.ln2)

    def _small_log1p(self, x: Node, radius: float) -> Node:
        """ln(1 + x) = 2 atanh(s), where s = x / (2 + x) is at most `radius` in size."""
        s = self._quotient(x, 2 + x)
        square = s * s
        rest = self._polynomial(square, polynomials.ATANH_REST, 0, radius**2, ulps=0.4 / radius**2)
        return x - s * (x - 2 * square * rest)

    def _log_from_parts(self, fraction: Node, n: Node) -> Node:
        """ln(2ⁿ (1 + fraction))."""
        high, low = self.format.ln2
        return n * high + (n * low + self._small_log1p(fraction, 0.1716))

    def _split_angle(self, x: Node) -> tuple[Node, Node, Node]:
        """Quarter turns from −2 to 2, and the sine and cosine of the rest, negated at ±2."""
        n = _round(x * (2 / math.pi))
        r = _subtract_multiple(x, n, self.format.half_pi)
        turn, square = n - 4 * _round(n / 4), r * r
        sine = r + r * square * self._polynomial(square, polynomials.SIN_REST, 0, 0.62, ulps=0.5)
        cosine = 1 + square * self._polynomial(square, polynomials.COS_REST, 0, 0.62, ulps=0.5)
        half = abs(turn) == 2
        return turn, select(half, -sine, sine), select(half, -cosine, cosine)

    def _unless_huge(self, function: str, x: Node, value: Node) -> Node:
        """`value`, patched from the C library in the rare vectors that hold a huge angle."""
        return ops.rarely(abs(x) > self.format.reducible, make(f"libm_{function}", x), value)


def _round(x: Node) -> Node:
    return make("round", x)


def _ldexp(x: Operand, n: Node, reach: str = "any") -> Node:
    """x · 2ⁿ. The `reach` is "small" if x is near 1 and n is that of an exponential of at most 1,
    and "normal" if 2ⁿ is a normal number."""
    return apply("ldexp", x, n, payload=reach)


def _exponent(x: Node) -> Node:
    """The n for which x / 2ⁿ is between √½ and √2."""
    return make("exponent", x * math.sqrt(2))


def _subtract_multiple(x: Node, n: Node, parts: Sequence[float]) -> Node:
    for part in parts:
        x -= n * part
    return x


def _log_edges(x: Node, result: Node) -> Node:
    return select(x > 0, select(x < INF, result, x), select(x == 0, -INF, NAN))


def _with_sign(x: Node, size: Node) -> Node:
    return select(x < 0, -size, size)
