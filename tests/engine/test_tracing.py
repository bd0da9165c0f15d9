"""What a formula may contain, and the errors for what it may not."""

import math
import numbers
import pickle

import numpy as np
import pytest

import ogive as og
from ogive.graph.node import var

POINTS = [-3.0, -1.0, -0.5, 0.0, 0.5, 1.0, 2.0, 2.5, 7.0]


def early_returns(x):
    if x < -1:
        return -1
    for edge in (0, 1, 2):
        if x <= edge:
            return edge * x
    return x / 4


def newton_root(x):
    guess = 1 + abs(x)
    for _ in range(5):
        guess = (guess + abs(x) / guess) / 2
    return guess


PLAIN_PYTHON = {
    "early returns": early_returns,
    "fixed loop": newton_root,
    "chained comparison": lambda x: x if -1 < x <= 1 else 5,
    "and, or, not": lambda x: 1 if (x > 0 and not x > 2) or x == -1 else -x,
    "truth of a number": lambda x: 1 / x if x else 3,
    "min and max": lambda x: max(min(x, 2), -x, 0.25),
    "comparisons as numbers": lambda x: x * (x > 0) + (x != 1) - 2 * (x <= -1),
    "powers": lambda x: x**3 + 2**x + (x * x + 1) ** -2 + abs(x) ** 0.5 + abs(x) ** 1.5 + x**0,
    "NumPy scalars": lambda x: np.float64(0.5) * x + np.int64(2),
    "isinstance": lambda x: x * isinstance(x + 1, float) + isinstance(x, numbers.Real),
    "not an array": lambda x: 0 if isinstance(x, np.ndarray | int) else x,
    "membership": lambda x: 5 if x in (0, 1) else x,
    "constant": lambda x: 2,
}


@pytest.mark.parametrize("function", PLAIN_PYTHON.values(), ids=PLAIN_PYTHON)
def test_a_formula_computes_what_python_does(function):
    got = og.activation(function)(np.array([*POINTS, np.nan]))
    np.testing.assert_allclose(got, [*map(function, POINTS), np.nan], rtol=1e-14)


def halve_until_small(x):
    while x > 1:
        x = x / 2
    return x


def log_or_zero(x):
    try:
        return math.log(x)
    except ValueError:
        return 0


def spin(x):
    while x > 0:
        pass


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: math.exp(x), "ogive.math.exp"),
        (lambda x: np.sort(x), "numpy.sort"),
        (lambda x: sum(range(x)), "needs the value"),
        (lambda x: x @ 2, "matmul"),
        (lambda x: x * np.ones(3), "Make arrays parameters"),
        (lambda x: x * 1j, "real scalars"),
        (lambda x: x if x > 0 else None, "on every path"),
        (lambda x: (x, (x, x)), "on every path"),
        (lambda x: og.swiglu(x), "no axes"),
        (lambda x: 5 if x in {0, 1} else x, "in a set"),
        (lambda x: {0: 1}.get(x - 1, x), "in a set"),
        (log_or_zero, "needs the value"),
        (halve_until_small, "fixed number of steps"),
        (spin, "fixed number of steps"),
        (lambda: 1, "takes its inputs first"),
        (lambda x, *rest: x, "takes its inputs first"),
        (lambda x, mode=1j: x, "mode needs a number as its default"),
    ],
)
def test_what_cannot_be_traced_says_why(function, message):
    with pytest.raises(og.TraceError, match=f"cannot trace {function.__name__}.*{message}"):
        og.activation(function)


def test_eight_independent_branches_are_the_limit_and_where_has_none():
    def stairs(count, choose):
        return og.activation(lambda x: sum(choose(x > edge) for edge in range(count)))

    assert stairs(8, lambda test: 1 if test else 0)(4.5) == 5
    with pytest.raises(og.TraceError, match=r"more than 256 ways.*where"):
        stairs(9, lambda test: 1 if test else 0)
    many = stairs(65, lambda test: og.math.where(test, 1, 0))
    assert many(40.5) == 41
    with pytest.raises(ValueError, match="more than 64 ways"):
        many.kinks()


def test_a_graph_may_be_deeper_than_pythons_stack():
    def deep(x):
        for _ in range(1500):
            x = 1.001 * x + 0.001
        return x

    assert og.activation(deep).derivative()(0.0) == pytest.approx(1.001**1500)


def test_arithmetic_is_not_reordered():
    assert og.activation(lambda x: (x + 1e30) - 1e30)(np.ones(1)) == 0
    assert np.isnan(og.activation(lambda x: 0 * x)(np.inf))


def test_a_symbol_that_escapes_has_no_truth_value():
    escaped = []
    og.activation(lambda x: escaped.append(x) or x)
    with pytest.raises(og.TraceError, match="outside the formula"):
        bool(escaped[0] > 0)


def test_equal_expressions_are_one_node_but_zeros_keep_their_signs():
    assert (var(0) + 1) * var(1) is (1 + var(0)) * var(1)
    assert var(0) * 0.0 is not var(0) * -0.0


def test_kinks_follow_the_parameters_and_inlined_formulas():
    f = og.activation(lambda x, at=1.0: og.relu6(2 * x - at) + abs(x + 3))
    assert f.kinks() == (-3, 0.5, 3.5)
    assert f.kinks(at=4.0) == (-3, 2, 5)


def test_a_list_takes_any_length_up_to_the_limit():
    f = og.activation(lambda x, c=(1.0, 2.0): sum(each * x**n for n, each in enumerate(c)))
    assert (f(2.0), f(2.0, c=[1, 1, 1]), f.derivative("c[1]")(5.0)) == (5, 7, 5)
    with pytest.raises(ValueError, match="limit is 64"):
        f(2.0, c=[1] * 65)


def test_a_closure_is_read_once_and_survives_pickling():
    factor = 2
    f = og.activation(lambda x: factor * x)
    factor = 3
    assert f(1.0) == pickle.loads(pickle.dumps(f))(1.0) == 2
