"""What the catalogue's tests run on, and how they hold a result to the accuracy contract."""

import functools

import numpy as np

import ogive as og
from benchmarks.accuracy.contract import K
from benchmarks.accuracy.definitions import CATALOGUE, PRIMITIVES

DTYPES = [np.float32, np.float64]
DEFINITIONS = CATALOGUE | {f"math.{name}": f for name, f in PRIMITIVES.items()}
WITH_LISTS = ["apl", "rational", "poly_relu"]
WITHOUT_LISTS = [name for name in DEFINITIONS if name not in WITH_LISTS]

# Every parameter away from its default, and exact in float32.
PARAMS = {
    "softplus": {"beta": 2.5},
    "soft_exponential": {"alpha": 0.125},
    "isru": {"alpha": 3.0},
    "isrlu": {"alpha": 0.375},
    "prelu": {"alpha": -0.75},
    "leaky_relu": {"alpha": 0.125},
    "srelu": {"t_left": -0.5, "a_left": 0.125, "t_right": 2.0, "a_right": 1.75},
    "elu": {"alpha": 1.75},
    "celu": {"alpha": 0.375},
    "swish": {"beta": 3.25},
    "hard_tanh": {"low": -0.5, "high": 2.0},
    "hard_shrink": {"lambd": 1.25},
    "soft_shrink": {"lambd": 1.25},
    "threshold": {"at": 0.75, "value": -2.0},
    "tlu": {"tau": -0.625},
    "jump_relu": {"theta": 0.75},
    "squareplus": {"b": 0.375},
    "snake": {"alpha": 1.75},
    "snake_beta": {"alpha": 1.75, "beta": 0.625},
    "star_relu": {"gain": 1.25, "shift": 0.375},
    "laplace": {"mu": -0.25, "sigma": 0.75},
    "xielu": {"alpha_p": 0.375, "alpha_n": 1.25, "beta": 0.25},
    "apl": {"a": (0.375, -0.25), "b": (-0.75, 1.25)},
    "rational": {"p": (0.125, 0.625, 0.5, 0.125), "q": (0.75, 0.25)},
    "poly_relu": {"a": (0.25, 0.75, -0.375, 0.125)},
    "dyt": {"alpha": 1.25, "weight": -0.75},  # to the moments' tests, `bias` is the Gaussian's
    "derf": {"alpha": 1.25, "shift": 0.375, "weight": -0.75},
    "soft_cap": {"cap": 2.5},
    "finer": {"omega": 2.5},
    "spike": {"alpha": 3.0},
    "quantize": {"step": 0.375, "low": -4.0, "high": 3.0},
}


@functools.cache
def formula(name):
    """A function of the catalogue, or a primitive, such as "math.exp"."""
    if name in CATALOGUE:
        return getattr(og, name)
    return getattr(og.math, name.removeprefix("math."))


def derivatives(lib, f, x, **params):
    """[(order, result)] for f, its `derivative` formulas, and the library's own autodiff of f."""
    forms = [(0, f), (1, f.derivative()), (2, f.derivative().derivative())]
    if "autodiff" in lib.abilities:
        forms += [(1, lib.grad(f)), (2, lib.grad(lib.grad(f)))]
    results = lib.run(lambda x, params: [form(x, **params) for _, form in forms], x, params)
    return [(order, result) for (order, _), result in zip(forms, results, strict=True)]


def assert_meets_contract(exact, got, wrt=()):
    assert got.dtype == exact.info.dtype
    errors = exact.errors(got, wrt)
    worst = errors.argmax()
    assert errors[worst] <= K[len(wrt)], (
        f"derivative {wrt} at {exact.points[worst]} is {got[worst]!r}, not "
        f"{exact.bounds(wrt)[0, worst]!r}: an error of {errors[worst]:.3g} where "
        f"{K[len(wrt)]} is allowed. {(errors > K[len(wrt)]).sum()} of {len(errors)} points fail."
    )
