"""The mean and std of f(s·z + b) where they have a closed form. They are computed in float64."""

from __future__ import annotations

from collections.abc import Callable
from math import factorial

from ogive import math
from ogive.catalogue import exponential, periodic, piecewise
from ogive.catalogue.exponential import SELU_ALPHA, SELU_SCALE
from ogive.formulas import Formula
from ogive.graph import ops
from ogive.graph.expectation import mean_and_variance
from ogive.graph.node import Node, Operand, select
from ogive.graph.ops import exp, expm1, ndtr, normal_density

Moments = tuple[Node, Node]

_FAR = 40  # standard deviations beyond which φ underflows
_SMALL_SCALE = 0.03
_SERIES_TERMS = 16


def root(variance: Node) -> Node:
    """The square root, with slope 0 where the variance is 0 or was rounded below it."""
    return select(variance <= 0, 0, ops.sqrt(variance))


def _size(s: Node) -> Node:
    """|s|, without abs's zero slope, so that even functions of s keep their curvature at 0."""
    return select(s < 0, -s, s)


def _score(b: Node, s: Node) -> Node:
    """b / |s|, where that makes a difference. At scale 0, a bias of 0 lies on the left."""
    return select(abs(b) < _FAR * abs(s), b / _size(s), select(b > 0, _FAR, -_FAR))


def _tail(t: Node) -> tuple[Node, Node, Node]:
    """E[(z − t)ᵏ; z > t] for k = 0, 1, 2."""
    mass = ndtr(-t)
    first = normal_density(t) - t * mass
    return mass, first, mass - t * first


def _prelu(b: Node, s: Node, alpha: Operand) -> Moments:
    # The line on the bias's own side, plus a correction from the tail on the other side.
    t = _score(b, s)
    mass, first, second = _tail(select(b > 0, t, -t))
    slope, bend = select(b > 0, 1, alpha), 1 - alpha
    across = select(b > 0, -2, 2) * slope * bend * mass
    variance = slope * slope + across + bend * bend * (second - first * first)
    return slope * b + bend * _size(s) * first, abs(s) * root(variance)


def _elu(b: Node, s: Node, alpha: Operand) -> Moments:
    size, t = _size(s), _score(b, s)
    negative, below, below_square = _tail(t)  # of −u/|s|, where u = s·z + b is negative
    positive, above, above_square = _tail(-t)
    above, above_square = (
        select(t < _FAR, size * above, b),
        select(t < _FAR, s * s * above_square, b * b + s * s),
    )

    def growth(k: int) -> Node:
        """E[e^ku; u < 0], through the scaled tail where the exponential would overflow."""
        shifted = t + k * size
        direct = exp(k * b + k * k * (s * s) / 2) * ndtr(-shifted)
        scaled = exp(-0.5 * (t * t)) * ops.scaled_tail(shifted)
        return select(shifted > 0, scaled, direct)

    once, twice = growth(1), growth(2)
    first, second = once - negative, twice - 2 * once + negative  # of e^u − 1, where u < 0

    # Those differences cancel at small scales, where a series in the moments of u does not.
    powers = [negative, -size * below]
    for n in range(2, _SERIES_TERMS + 1):
        powers.append(b * powers[-1] + (n - 1) * (s * s) * powers[-2])
    terms = [(n, power * (1 / factorial(n))) for n, power in enumerate(powers)][1:]
    small = (size < _SMALL_SCALE) & (abs(t) < 13)
    first = ops.unlikely(small, sum(term for _, term in terms), first)
    second = ops.unlikely(small, sum((2**n - 2) * term for n, term in terms[1:]), second)

    mean = above + alpha * first
    # Each variance is taken about the centre that suits it: 0, the line's, or the floor −α.
    about_zero = above_square + alpha * alpha * second - mean * mean
    shift = size * below + alpha * first
    about_line = s * s * (1 - below_square) + alpha * alpha * second - shift * (2 * b + shift)
    lifted = above + alpha * (positive + once)
    about_floor = above_square + alpha * (2 * above + alpha * (positive + twice)) - lifted * lifted
    std = root(select(small, about_zero, select(b > 0, about_line, about_floor)))

    # Far to the left, all of it is log-normal.
    left = t + 2 * size <= -13
    left_mean, left_std = expm1(b + s * s / 2), _exp(b, s)[1]
    left_std = abs(alpha + 0 * b) * left_std
    return ops.unlikely(left, alpha * left_mean, mean), ops.unlikely(left, left_std, std)


def _selu(b: Node, s: Node) -> Moments:
    mean, std = _elu(b, s, SELU_ALPHA)
    return SELU_SCALE * mean, SELU_SCALE * std


def _step(b: Node, s: Node) -> Moments:
    t = -_score(-b, s)
    return ndtr(t), root(ndtr(t) * ndtr(-t))


def _exp(b: Node, s: Node) -> Moments:
    # Adding a tiny s² to a large b would round away more than such a small std allows.
    mean = select(abs(s) < 1, exp(b) * (1 + expm1(s * s / 2)), exp(b + s * s / 2))
    return mean, abs(s) * exp(b + s * s) * ops.sqrt(math.exprel(-(s * s)))


def _soft_exponential(b: Node, s: Node, alpha: Node) -> Moments:
    square = (alpha * s) ** 2
    mean = exponential.soft_exponential(b + alpha * (s * s) / 2, alpha)
    return mean, abs(s) * exp(alpha * b + square) * ops.sqrt(math.exprel(-square))


def _sin(b: Node, s: Node) -> Moments:
    lost, kept = -expm1(-(s * s)), exp(-(s * s))
    return ops.sin(b) * exp(-(s * s) / 2), root(lost * (lost / 2 + kept * ops.cos(b) ** 2))


def _finer(b: Node, s: Node, omega: Node) -> Moments:
    """A wide Gaussian covers too many waves for quadrature. But far from 0 they are so short that
    they have mean 0 and variance ½ under it, so they are faded out and counted as that."""
    unit = ops.stop_gradient(1 / ops.sqrt(ops.maximum(abs(omega), 1e-30)))
    edge = ops.stop_gradient(select(abs(s) > unit, 12 * unit, abs(b) + 40 * unit))

    def faded(u: Node, value: Operand) -> Node:
        return select(abs(u) < edge + 9 * unit, value * ndtr((edge - abs(u)) / unit), 0)

    mean, variance = mean_and_variance(lambda u: faded(u, periodic.finer(u, omega)), b, s)
    beyond, _ = mean_and_variance(lambda u: 1 - faded(u, 1) ** 2, b, s)
    return mean, root(variance + beyond / 2)


CLOSED_FORMS: dict[Formula[...], Callable[..., Moments]] = {
    piecewise.identity: lambda b, s: (b, abs(s)),
    piecewise.step: _step,
    piecewise.relu: lambda b, s: _prelu(b, s, 0),
    piecewise.prelu: _prelu,
    piecewise.leaky_relu: _prelu,
    exponential.elu: _elu,
    exponential.selu: _selu,
    exponential.exp: _exp,
    exponential.soft_exponential: _soft_exponential,
    periodic.sin: _sin,
    periodic.finer: _finer,
}
