"""One record for each function of one number that is not written in terms of the others.

Everything that derivatives and moments need to know of it is here. A target either has the
operation, or takes its expansion from `lowering/elementary.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from math import inf, pi

from ogive.graph.node import NAN, NEVER_NEGATIVE, ZERO, Node, Operand, apply, select

Operation = Callable[[Operand], Node]

NORMAL_PEAK = 0.3989422804014327  # 1 / √(2π)
_ANY = (-inf, inf)
_ERF_PEAK = 2 / pi**0.5


class Kind(Enum):
    """How a function can change abruptly."""

    BEND = auto()  # it changes character while its argument is within about 1 of 0
    POLE = auto()  # it is infinite where its domain begins
    ROOT = auto()  # it is finite there, but its slope is not
    WAVE = auto()  # its argument is an angle
    STEPS = auto()  # it is a whole number, which changes once for each unit of its argument
    SWITCH = auto()  # of a comparison: the formula changes branch where the argument is 0
    POWER = auto()  # of a product: it has so many factors that more could make a peak of it


class Growth(Enum):
    BOUNDED = auto()
    LOGARITHMIC = auto()
    SQUARE_ROOT = auto()
    LINEAR = auto()  # it is within 1 of x, or of its least value
    EXPONENTIAL = auto()


@dataclass(frozen=True)
class Primitive:
    # f′ from x and y = f(x). None may take a difference of rounded outputs, as σ(1 − σ) would.
    slope: Callable[[Node, Node], Node]
    kind: Kind
    growth: Growth
    values: tuple[float, float]  # it is never outside them
    defined_from: float  # it is NaN below
    is_monotone: bool


PRIMITIVES: dict[str, Primitive] = {}


def unary(op: str, doc: str, record: Primitive | None = None) -> Operation:
    """The function that makes a node of this operation."""

    def function(x: Operand) -> Node:
        return apply(op, x)

    function.__name__ = function.__qualname__ = op
    function.__doc__ = doc
    if record:
        PRIMITIVES[op] = record
        NEVER_NEGATIVE.update([op] if record.values[0] >= 0 else [])
    return function


def normal_density(x: Node) -> Node:
    return NORMAL_PEAK * exp(-0.5 * (x * x))


exp = unary(
    "exp",
    "e^x.",
    Primitive(lambda x, y: y, Kind.BEND, Growth.EXPONENTIAL, (0, inf), -inf, is_monotone=True),
)
expm1 = unary(
    "expm1",
    "e^x − 1, accurate near 0.",
    Primitive(
        lambda x, y: exp(x), Kind.BEND, Growth.EXPONENTIAL, (-1, inf), -inf, is_monotone=True
    ),
)
log = unary(
    "log",
    "The natural logarithm.",
    Primitive(
        lambda x, y: select(x < 0, NAN, 1 / abs(x)),
        Kind.POLE,
        Growth.LOGARITHMIC,
        _ANY,
        0,
        is_monotone=True,
    ),
)
log1p = unary(
    "log1p",
    "ln(1 + x), accurate near 0.",
    Primitive(
        lambda x, y: select(x < -1, NAN, 1 / (1 + x)),
        Kind.POLE,
        Growth.LOGARITHMIC,
        _ANY,
        -1,
        is_monotone=True,
    ),
)
sqrt = unary(
    "sqrt",
    "The square root.",
    Primitive(
        lambda x, y: 1 / (2 * y), Kind.ROOT, Growth.SQUARE_ROOT, (0, inf), 0, is_monotone=True
    ),
)
sin = unary(
    "sin",
    "The sine.",
    Primitive(lambda x, y: cos(x), Kind.WAVE, Growth.BOUNDED, (-1, 1), -inf, is_monotone=False),
)
cos: Operation = unary(
    "cos",
    "The cosine.",
    Primitive(lambda x, y: -sin(x), Kind.WAVE, Growth.BOUNDED, (-1, 1), -inf, is_monotone=False),
)
tanh = unary(
    "tanh",
    "The hyperbolic tangent.",
    Primitive(
        lambda x, y: 4 * bell(2 * x), Kind.BEND, Growth.BOUNDED, (-1, 1), -inf, is_monotone=True
    ),
)
atan = unary(
    "atan",
    "The inverse tangent.",
    Primitive(
        lambda x, y: 1 / (1 + x * x), Kind.BEND, Growth.BOUNDED, (-2, 2), -inf, is_monotone=True
    ),
)
erf = unary(
    "erf",
    "The error function.",
    Primitive(
        lambda x, y: _ERF_PEAK * exp(-(x * x)),
        Kind.BEND,
        Growth.BOUNDED,
        (-1, 1),
        -inf,
        is_monotone=True,
    ),
)
erfc = unary(
    "erfc",
    "1 − erf(x), accurate for large x.",
    Primitive(
        lambda x, y: -_ERF_PEAK * exp(-(x * x)),
        Kind.BEND,
        Growth.BOUNDED,
        (0, 2),
        -inf,
        is_monotone=True,
    ),
)
ndtr = unary(
    "ndtr",
    "Φ(x), the standard normal distribution function.",
    Primitive(
        lambda x, y: normal_density(x), Kind.BEND, Growth.BOUNDED, (0, 1), -inf, is_monotone=True
    ),
)
sigmoid = unary(
    "sigmoid",
    "σ(x) = 1 / (1 + e^−x).",
    Primitive(lambda x, y: bell(x), Kind.BEND, Growth.BOUNDED, (0, 1), -inf, is_monotone=True),
)
softplus = unary(
    "softplus",
    "ln(1 + e^x).",
    Primitive(lambda x, y: sigmoid(x), Kind.BEND, Growth.LINEAR, (0, inf), -inf, is_monotone=True),
)
bell: Operation = unary(
    "bell",
    "σ(x) σ(−x), the slope of the sigmoid.",
    Primitive(
        lambda x, y: -y * tanh(0.5 * x),
        Kind.BEND,
        Growth.BOUNDED,
        (0, 0.25),
        -inf,
        is_monotone=False,
    ),
)
scaled_tail = unary(
    "scaled_tail",
    "Φ(−x) exp(x²/2) for x ≥ 0.",
    Primitive(
        lambda x, y: x * y - NORMAL_PEAK,
        Kind.BEND,
        Growth.BOUNDED,
        (0, 0.5),
        -inf,
        is_monotone=True,
    ),
)
floor = unary(
    "floor",
    "The largest whole number that is not above x.",
    Primitive(lambda x, y: ZERO, Kind.STEPS, Growth.LINEAR, _ANY, -inf, is_monotone=True),
)
round = unary(
    "round",
    "The nearest whole number, and the even one on a tie.",
    Primitive(lambda x, y: ZERO, Kind.STEPS, Growth.LINEAR, _ANY, -inf, is_monotone=True),
)
