import sys

import matplotlib
import numpy as np
import pytest
import torch
from matplotlib import pyplot

import ogive as og

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def gaps(line):
    """The x just before each break in the line."""
    x = line.get_xdata()
    return x[np.flatnonzero(np.isnan(x)) - 1]


def test_it_draws_the_value_and_the_derivatives_without_gaps():
    ax = og.plot("tanh", limits=(-2, 3), derivatives=2)
    x = ax.lines[0].get_xdata()
    assert (x[0], x[-1]) == (-2, 3)
    expected = [np.tanh(x), np.cosh(x) ** -2, -2 * np.tanh(x) * np.cosh(x) ** -2]
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected, atol=1e-14)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["tanh", "tanh′", "tanh′′"]


def test_a_corner_is_drawn_at_its_place_and_only_the_slope_has_a_gap():
    value, slope = og.plot(og.tlu, tau=torch.tensor(0.125, requires_grad=True) / 3).lines
    assert gaps(value).size == 0
    np.testing.assert_allclose(gaps(slope), [0.125 / 3], atol=1e-8)


@pytest.mark.parametrize(
    ("function", "places"),
    [
        (lambda x: x + 0.1 if x * x > 2 else x, [-(2**0.5), 2**0.5]),  # kinks() cannot find these
        (lambda x: 1 / (x - 0.001), [0]),
        (lambda x: og.math.tanh(1000 * x), []),
    ],
    ids=["jumps", "pole", "steep"],
)
def test_jumps_and_poles_are_not_joined(function, places):
    (line,) = og.plot(og.activation(function), derivatives=0).lines
    np.testing.assert_allclose(gaps(line), places, atol=0.01)


def test_several_functions_share_the_given_axes():
    ax = pyplot.subplots()[1]
    assert og.plot("tlu", ax=ax, tau=1) is og.plot("tanh", ax=ax) is ax
    colours = [line.get_color() for line in ax.lines]
    assert colours[0] == colours[1] != colours[2] == colours[3]
    assert ax.lines[0].get_label() == "tlu (tau=1)"


@pytest.mark.parametrize(
    ("f", "options", "error", "message"),
    [
        ("softmax", {}, ValueError, "elementwise"),
        ("tlu", {"limits": (1, 1)}, ValueError, "rising"),
        ("tlu", {"derivatives": 3}, ValueError, "0, 1 or 2"),
        ("tlu", {"tau": np.ones(2)}, ValueError, "one number"),
        ("tlu", {"tao": 1}, TypeError, "Did you mean tau"),
    ],
)
def test_bad_arguments_are_refused_before_a_figure_opens(f, options, error, message):
    with pytest.raises(error, match=message):
        og.plot(f, **options)
    assert pyplot.get_fignums() == []


def test_without_matplotlib_it_names_the_extra(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "matplotlib", None)
        with pytest.raises(ModuleNotFoundError, match=r"ogive\[plot\]"):
            og.plot("relu")
