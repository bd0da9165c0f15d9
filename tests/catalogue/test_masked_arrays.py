"""NumPy's masked arrays: what lies under a mask never reaches an entry that shows."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ogive as og

DATA = np.array([[0.5, 9.0, -1.0, 0.25], [np.nan, 2.0, 1.5, np.inf], [1.0, 2.0, 3.0, 4.0]])
MASK = np.array([[0, 1, 0, 0], [1, 0, 0, 1], [1, 1, 1, 1]], bool)
MASKED = np.ma.array(DATA, mask=MASK)

ALONG = {name: og.get(name) for name in ("softmax", "log_softmax", "sparsemax", "entmax15")}
ALONG["k_sparse"] = lambda x, axis=-1: og.k_sparse(x, 1, axis)


@pytest.mark.parametrize("f", ALONG.values(), ids=ALONG)
def test_a_row_is_computed_without_its_masked_entries(f):
    for got in (f(MASKED), f(MASKED.T, axis=0).T):
        assert_array_equal(got.mask, MASK)
        for i in range(2):
            assert_allclose(got[i].compressed(), f(MASKED[i].compressed()))


def test_softmax_of_masked_integers():
    assert og.softmax(np.ma.array([0, 0, 0], mask=[0, 0, 1])).tolist() == [0.5, 0.5, None]


def test_maxout_is_masked_only_where_all_its_pieces_are():
    assert og.maxout(MASKED).tolist() == MASKED.max(-1).tolist()
    assert og.maxout(MASKED, 2).tolist() == MASKED.reshape(3, 2, 2).max(-1).tolist()


def test_an_element_is_masked_if_any_argument_is():
    ones = np.ones(4)
    assert og.prelu(-ones, alpha=MASKED).tolist() == (-MASKED).tolist()
    assert og.reglu(ones, MASKED).tolist() == MASKED.tolist()
    assert og.reglu(MASKED).tolist() == [[0.0, None], [None, None], [None, None]]
