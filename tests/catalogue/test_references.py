"""The checks themselves: the references are right, and the error measure can fail."""

import mpmath as mp
import numpy as np
import pytest

from benchmarks.accuracy import contract, peers
from benchmarks.accuracy.__main__ import main
from benchmarks.accuracy.definitions import CATALOGUE, PRIMITIVES
from benchmarks.accuracy.taylor import Series, partial
from tests.statistics import exact_moments


@pytest.mark.parametrize("name", PRIMITIVES)
def test_taylor_arithmetic_agrees_with_numerical_differentiation(name):
    def f(x, a):
        return PRIMITIVES[name](a * x) / (a + x)

    with mp.workdps(40):
        series = f(Series.variable("x", 0.75, 3), Series.variable("a", 1.25, 3))
        for wrt in ("", "x", "xx", "xxx", "xa", "xaa"):
            expected = mp.diff(f, (0.75, 1.25), (wrt.count("x"), wrt.count("a")))
            assert mp.almosteq(partial(series, wrt), expected, 1e-30)


def test_the_error_measure():
    exact = contract.exact(CATALOGUE["identity"], np.float32([1, 1, 1, 1, 0, 0]))
    got = [1, 1 + 2**-18, np.nan, np.inf, 1e-35, 1e-30]
    np.testing.assert_allclose(exact.errors(got), [0, 16, np.inf, np.inf, 0, np.inf])


def test_the_stored_moments_are_what_their_script_computes():
    with mp.workdps(40):
        fresh = exact_moments.moments("gelu", *exact_moments.POINTS[0])
    assert exact_moments.stored()["gelu", "given", ()][0] == pytest.approx(list(fresh), rel=1e-15)


def test_the_table_counts_a_wrong_peer_as_outside_the_contract(capsys, monkeypatch):
    monkeypatch.setitem(peers.TORCH, "relu", lambda x: 1.001 * x.relu() + 0 * x * x)
    main(["relu", "--points", "90"])
    assert capsys.readouterr().out.endswith("| 1 of 1 | 1 of 1 | 0 of 1 | 1 of 1 |\n")
