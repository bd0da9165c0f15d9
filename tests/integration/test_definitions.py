"""Formulas that are defined or called in unusual places."""

import pytest

import ogive as og


def test_an_inner_formula_may_not_use_the_outer_one_s_symbols():
    def in_value(x, a=2.0):
        return og.activation(lambda y: y * x)(a)

    def in_derivative(x, a=2.0):
        return og.activation(derivative=lambda y: a)(lambda y, b=1.0: y * b)(x)

    for outer in (in_value, in_derivative):
        with pytest.raises(og.TraceError, match="uses an argument of the formula around it"):
            og.activation(outer)


def test_an_inner_formula_may_take_them_as_parameters():
    def outer(x, a=2.0):
        return og.activation(lambda y, by=1.0: y * by if y > 0 else 0)(a, by=x)

    assert og.activation(outer)(3.0) == 6


def test_the_input_may_be_passed_by_name():
    assert og.prelu(x=-2.0, alpha=0.5) == -1
    assert og.normalized("identity")(x=1.5) == pytest.approx(1.5)


def test_mistakes_in_the_decorator_s_options():
    with pytest.raises(TypeError, match="Did you mean domains"):
        og.activation(domain={"a": (0, 1)})
    with pytest.raises(ValueError, match="low below high"):
        og.activation(domains={"a": (1, 0)})(lambda x, a=0.5: a * x)
