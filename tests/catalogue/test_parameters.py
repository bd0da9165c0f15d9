"""Parameters away from their defaults, and the derivatives in them."""

import functools

import numpy as np
import pytest

import ogive as og
from benchmarks.accuracy import contract
from tests.catalogue.subjects import (
    DEFINITIONS,
    DTYPES,
    PARAMS,
    WITH_LISTS,
    assert_meets_contract,
    derivatives,
)

REMOVABLE_AT_ZERO = {"soft_exponential", "snake"}
MAY_BE_NAN = {*REMOVABLE_AT_ZERO, "rational"}  # a derivative in a parameter, at infinity
EXACT_DERIVATIVES = [name for name in PARAMS if name not in ("jump_relu", "spike", "quantize")]


def draw(name, dtype):
    """Inputs over the whole range, and parameters that differ from point to point."""
    rng, x = np.random.default_rng(0), contract.inputs(dtype, 30 if name in WITH_LISTS else 120)

    x = x[abs(x) < np.finfo(dtype).max / 256] if name == "rational" else x  # see docs/accuracy.md

    def around(value):
        return (value * np.exp2(rng.uniform(-2, 2, x.shape))).astype(dtype)

    # A bias that cannot cancel the weight; see docs/accuracy.md.
    typical = PARAMS[name] | ({"bias": 1 / 64} if "bias" in og.get(name).defaults else {})
    params = {
        key: tuple(map(around, value)) if isinstance(value, tuple) else around(value)
        for key, value in typical.items()
    }
    if name in REMOVABLE_AT_ZERO:
        sizes = rng.choice([0, 0, 1e-30, 1e-12, 1e-6, 1e-3, 0.1, 1, 1], x.shape)
        params["alpha"] *= (sizes * rng.choice([-1, 1], x.shape)).astype(dtype)
    return x, params


@functools.cache
def reference(name, dtype, in_params):
    return contract.exact(DEFINITIONS[name], *draw(name, dtype), in_params)


def positional(name, x, params):
    """The formula as a function of separate arrays, one for each coefficient; and those arrays."""

    def function(x, *values):
        rest = iter(values)
        given = {
            k: [next(rest) for _ in v] if type(v) is tuple else next(rest)
            for k, v in params.items()
        }
        return og.get(name)(x, **given)

    return function, [x, *(a for v in params.values() for a in (v if type(v) is tuple else [v]))]


@pytest.mark.every_path
@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", EXACT_DERIVATIVES)
@pytest.mark.sampled(31)
def test_value_gradient_and_hessian(lib, name, dtype):
    exact = reference(name, dtype, True)
    f, arguments = positional(name, *draw(name, dtype))
    names = exact.varying
    gradient = lib.grad(f, tuple(range(len(names))))
    rows = sorted({0, len(names) - 1})  # of the Hessian: x's, and the last parameter's

    def everything(*arguments):
        second = [lib.grad(lambda *a, i=i: gradient(*a)[i], tuple(range(len(names)))) for i in rows]
        return f(*arguments), gradient(*arguments), [row(*arguments) for row in second]

    value, first, second = lib.run(everything, *arguments)
    for j, wrt in enumerate(names):
        assert_meets_contract(exact, first[j], (wrt,))
        for i, row in zip(rows, second, strict=True):
            assert_meets_contract(exact, row[j], (names[i], wrt))
    # The value and its derivatives in x get no allowance for the rounding of a scalar parameter.
    exact = reference(name, dtype, name in WITH_LISTS)
    for order, result in enumerate([value, first[0], second[0][0]]):
        assert_meets_contract(exact, result, ("x",) * order)


@pytest.mark.parametrize("name", EXACT_DERIVATIVES)
@pytest.mark.sampled(4)
def test_derivative_formulas(name):
    exact, (x, params) = reference(name, np.float64, True), draw(name, np.float64)
    for wrt in exact.varying[1:]:
        assert_meets_contract(exact, og.get(name).derivative(wrt)(x, **params), (wrt,))


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *PARAMS.items(),
        *((name, {"alpha": 0.0}) for name in ("prelu", "isru", "isrlu", "elu", "snake")),
        ("soft_exponential", {"alpha": -0.5}),
        ("swish", {"beta": 0.0}),
        ("swish", {"beta": -2.0}),
        ("softplus", {"beta": -2.0}),
        ("srelu", {"a_left": 0.0, "a_right": 0.0}),
        ("star_relu", {"gain": 0.0}),
        ("dyt", {"alpha": 0.0}),
        ("poly_relu", {"a": (1.0, -2.0, 0.0)}),
        ("xielu", {"alpha_p": 0.0, "alpha_n": 0.5}),
        ("apl", {"a": (0.5, -0.5), "b": (-1.0, 2.0)}),
        ("rational", {"p": (1.0, 2.0, 3.0, 0.0), "q": (0.5, -2.0)}),
        ("rational", {"p": (1.0, 2.0, 3.0, 4.0), "q": (0.5, 0.0)}),
    ],
    ids=str,
)
@pytest.mark.sampled(4)
def test_limits_and_nan(name, params):
    forms = [og.get(name), og.get(name).derivative(), og.get(name).derivative().derivative()]
    assert all(np.isnan(form(np.nan, **params)) for form in forms)
    for sign in (-1, 1):
        for wrt, limit in contract.limits(DEFINITIONS[name], sign, params).items():
            for order in {wrt, wrt[::-1]}:
                form = functools.reduce(og.Formula.derivative, order, og.get(name))
                got = form(sign * np.inf, **params)
                if not (np.isnan(got) and name in MAY_BE_NAN and set(wrt) - {"x"}):
                    np.testing.assert_allclose(got, limit, 1e-13, err_msg=str(order))


@pytest.mark.parametrize("name", WITH_LISTS)
@pytest.mark.sampled(4)
def test_default_coefficients(lib, name):
    x = contract.inputs(np.float32, 30)
    exact = contract.exact(DEFINITIONS[name], x, dict(og.get(name).defaults), in_params=True)
    for order, result in derivatives(lib, og.get(name), x):
        assert_meets_contract(exact, result, ("x",) * order)


def test_coefficients_come_as_a_sequence_or_along_the_first_axis(lib):
    rng = np.random.default_rng(0)
    x, a, b = rng.normal(size=(5, 3)), rng.normal(size=(3, 3)), rng.normal(size=3)
    expected = np.maximum(x, 0) + (a[:, None] * np.maximum(b[:, None, None] - x, 0)).sum(0)
    np.testing.assert_allclose(lib.run(og.apl, x, a=a, b=b), expected, atol=1e-14)
    np.testing.assert_allclose(lib.run(og.apl, x, a=list(a), b=b.tolist()), expected, atol=1e-14)


@pytest.mark.parametrize(
    ("p", "q"), [((2.0,), ()), ((1.0, -2.0, 0.5), ()), ((0.5,), (1.0, 0.0, -2.0))]
)
def test_rational_of_any_degrees(p, q):
    x = contract.inputs(np.float64, 30)
    exact = contract.exact(DEFINITIONS["rational"], x, {"p": p, "q": q}, in_params=True)
    assert_meets_contract(exact, og.rational(x, p=p, q=q))
    assert_meets_contract(exact, og.rational.derivative()(x, p=p, q=q), ("x",))


@pytest.mark.needs("autodiff")
def test_jump_relu_has_its_surrogate_in_theta(lib):
    x = np.array([0.5, 0.75, 0.875, 1, 1.125, 1.25, 2])

    def f(x, theta):
        return og.jump_relu(x, theta=theta, bandwidth=0.5)

    in_x, in_theta = lib.run(lib.grad(f, (0, 1)), x, np.ones(7))
    assert lib.run(f, x, np.ones(7)).tolist() == [0, 0, 0, 0, 1.125, 1.25, 2]
    assert in_x.tolist() == [0, 0, 0, 0, 1, 1, 1]
    assert in_theta.tolist() == [0, 0, -2, -2, -2, 0, 0]
