"""Every function and primitive at its default parameters: accuracy, range, kinks, NaN and ±inf."""

import functools

import numpy as np
import pytest

import ogive as og
from benchmarks.accuracy import contract
from benchmarks.accuracy.definitions import CATALOGUE, SELU_ALPHA, SELU_SCALE, defaults
from tests.catalogue.subjects import (
    DEFINITIONS,
    DTYPES,
    WITH_LISTS,
    WITHOUT_LISTS,
    assert_meets_contract,
    derivatives,
    formula,
)

INF = np.inf
RANGES = {
    (0, 1): "step spike sigmoid gaussian hard_sigmoid sparse_sigmoid laplace "
    "math.ndtr math.sigmoid",
    (-1, 1): "tanh sin softsign sinc isru hard_tanh dyt derf finer "
    "math.sin math.cos math.tanh math.erf math.sinc",
    (0, INF): "relu relu2 softplus exp squareplus sparse_plus math.softplus math.exprel",
    (-1, INF): "elu celu isrlu math.expm1",
    (-INF, 0): "log_sigmoid",
    (-30, 30): "soft_cap",
    (-128, 127): "quantize",
    (0, 2): "math.erfc",
    (0, 6): "relu6",
    (-np.pi / 2, np.pi / 2): "atan math.atan",
    (-float(SELU_SCALE * SELU_ALPHA), INF): "selu",
    (-0.4472, INF): "star_relu",
}
RANGE_OF = {name: ends for ends, names in RANGES.items() for name in names.split()}

# One array holds three parts, so that a function is compiled once: points with a reference, the
# edges, and a dense sweep.
EDGES = [np.nan, -INF, INF]


@functools.cache
def reference(name, dtype):
    return contract.exact(DEFINITIONS[name], contract.inputs(dtype, 240))


@functools.cache
def limits(name):
    return [contract.limits(DEFINITIONS[name], sign) for sign in (-1, 1)]


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", WITHOUT_LISTS)
@pytest.mark.sampled(21)
def test_contracts(lib, name, dtype):
    points, dense = contract.inputs(dtype, 240), contract.inputs(dtype, 6000, seed=1)
    x = np.concatenate([points, dtype(EDGES), dense])
    for order, result in derivatives(lib, formula(name), x):
        at_points, (at_nan, *at_infinities), swept = np.split(result, [len(points), -len(dense)])
        wrt = ("x",) * order
        assert_meets_contract(reference(name, dtype), at_points, wrt)
        assert np.isnan(at_nan), f"derivative {order} at NaN"
        for got, limit in zip(at_infinities, limits(name), strict=True):
            if wrt in limit:
                slack = contract.K[order] * np.finfo(dtype).eps
                np.testing.assert_allclose(got, limit[wrt], slack, err_msg=f"derivative {order}")
        if order == 0 and name in RANGE_OF:
            low, high = dtype(RANGE_OF[name])
            assert low <= swept.min() <= swept.max() <= high


def test_every_formula_has_a_reference_with_its_defaults():
    formulas = {name for name in og.names() if og.get(name).is_unary}
    assert formulas == set(CATALOGUE)
    for name in formulas - set(WITH_LISTS):
        assert list(formula(name).defaults.items()) == list(defaults(CATALOGUE[name]).items())
    primitives = {
        f"math.{name}" for name, f in vars(og.math).items() if getattr(f, "is_unary", False)
    }
    assert primitives == set(DEFINITIONS) - formulas


@pytest.mark.parametrize("name", ["inv_softplus", "math.log", "math.log1p", "math.sqrt"])
def test_outside_the_domain_derivatives_are_nan_too(lib, name):
    for _, result in derivatives(lib, formula(name), np.float32([-1.5, -1e30, -INF])):
        assert np.isnan(result).all()


@pytest.mark.parametrize("name", WITHOUT_LISTS)
@pytest.mark.sampled(4)
def test_python_numbers(name):
    points = contract.inputs(np.float64, 240)
    got = [formula(name)(x) for x in points.tolist()]
    assert {type(value) for value in got} == {float}
    assert_meets_contract(reference(name, np.float64), np.array(got))


@pytest.mark.needs("autodiff")
@pytest.mark.parametrize(
    ("f", "values", "slopes"),
    [
        (lambda x: og.math.max(x, 1), [1, 1, 2], [0, 0, 1]),
        (lambda x: og.math.max(1, x), [1, 1, 2], [0, 1, 1]),
        (lambda x: og.math.min(x, 1), [0, 1, 1], [1, 0, 0]),
        (lambda x: og.math.clip(x, 0, 2), [0, 1, 2], [0, 1, 0]),
        (lambda x: og.math.where(x > 1, 3 * x, -1), [-1, -1, 6], [0, 0, 3]),
    ],
)
def test_choices_on_arrays_and_in_formulas(lib, f, values, slopes):
    for form in (f, og.activation(f)):
        got = lib.run(lambda x, f=form: [f(x), lib.grad(f)(x)], np.float32([0, 1, 2]))
        assert [each.tolist() for each in got] == [values, slopes]
        assert form(2.0) == values[2]
