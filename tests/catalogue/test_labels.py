"""pandas and xarray objects are aligned and labelled as by the ufuncs of scipy.special."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import special

import ogive as og

VALUES = np.random.default_rng(0).normal(size=(3, 4))
SERIES = pd.Series(VALUES[0], list("abcd"), name="s")
FRAME = pd.DataFrame(VALUES, list("uvw"), list("abcd"))
ARRAY = xr.DataArray(FRAME, dims=("row", "column"), name="a", attrs={"unit": "m"})
ALONE = {
    "series": SERIES,
    "integers": pd.Series([1, -2]),
    "missing": pd.Series([1.5, None], dtype="Float64"),
    "frame": FRAME.astype({"a": np.float32, "b": int}),
    "frame with missing": pd.DataFrame({"a": pd.array([1, None]), "b": [0.5, 1]}),
    "array": ARRAY,
    "0-d": ARRAY[0, 0],
    "dataset": xr.Dataset({"a": ARRAY, "b": ARRAY[0].drop_vars("row")}),
}
PAIRS = {
    "orders": (SERIES, SERIES[::-1] * 2),
    "gaps": (SERIES[:3], SERIES[1:]),
    "dtypes": (SERIES.astype(np.float32), SERIES[::-1]),
    "frames": (FRAME, FRAME.iloc[::-1, ::-1] + 1),
    "frame and array": (FRAME, VALUES[0]),
    "array first": (VALUES[1], SERIES),
    "number first": (0.5, SERIES),
    "transposed": (ARRAY, ARRAY.T[::-1] + 1),
    "broadcast": (ARRAY[0].drop_vars("row"), ARRAY[:, 1].drop_vars("column")),
    "dataset": (ALONE["dataset"], ARRAY[:, ::-1]),
}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(got, pd.Series):
        pd.testing.assert_series_equal(got, expected)
    elif isinstance(got, pd.DataFrame):
        pd.testing.assert_frame_equal(got, expected)
    else:
        xr.testing.assert_allclose(got, expected)


@pytest.mark.parametrize("x", ALONE.values(), ids=ALONE)
def test_one_argument(x):
    assert_same(og.sigmoid(x), special.expit(x))
    assert_same(og.swish(x, beta=2.0), x * special.expit(2 * x))


@pytest.mark.parametrize(("a", "b"), PAIRS.values(), ids=PAIRS)
def test_two_arguments(a, b):
    a64 = a.astype(float) if isinstance(a, pd.Series) else a
    assert_same(og.glu(a, b), np.multiply(special.expit(a64), b))
    got = og.swish(a64, beta=b)
    assert_same(got, np.multiply(a64, special.expit(np.multiply(a64, b))))


@pytest.mark.parametrize("name", ["orders", "frames", "transposed", "dataset"])
def test_moments(name):
    bias, scale = PAIRS[name]
    mean, std = og.moments("exp", bias, scale)
    expected = np.exp(bias + scale**2 / 2)
    assert_same(mean, expected)
    assert_same(std, expected * np.sqrt(np.expm1(scale**2)))


def test_gain_and_normalized():
    assert_same(og.gain("prelu", alpha=SERIES), np.sqrt(2 / (1 + SERIES**2)))
    got = og.normalized("identity")(SERIES, bias=SERIES[::-1])
    assert_same(got, SERIES)


def test_what_cannot_be_aligned_is_refused():
    with pytest.raises(TypeError, match="cannot be aligned"):
        og.glu(SERIES, ARRAY[0])
    with pytest.raises(TypeError, match="one of its variables"):
        og.softmax(ALONE["dataset"])


@pytest.mark.parametrize("x", [SERIES, FRAME, ARRAY], ids=["series", "frame", "array"])
@pytest.mark.parametrize(
    "f", [og.softmax, og.log_softmax, og.sparsemax, og.entmax15, lambda x: og.k_sparse(x, 2)]
)
def test_along_an_axis(f, x):
    assert_same(f(x), 0 * x + f(np.asarray(x)))


def test_a_mask_is_aligned():
    for x, mask in [
        (SERIES, SERIES[::-1] > 0),
        (FRAME, FRAME.iloc[::-1, ::-1] > 0),
        (FRAME, SERIES[::-1] > 0),
    ]:
        assert_same(
            og.softmax(x, where=mask), og.softmax(x + mask.map(lambda m: 0 if m else -np.inf))
        )
    mask = ARRAY.T[::-1] > 0
    assert_same(og.softmax(ARRAY, where=mask), og.softmax(ARRAY.where(ARRAY > 0, -np.inf)))


def test_an_axis_that_changes_loses_only_its_own_labels():
    assert_same(og.maxout(FRAME), FRAME.max(axis=1))
    assert_same(og.maxout(ARRAY, axis=0), ARRAY.max("row"))
    assert og.maxout(SERIES) == SERIES.max()
    pairs = VALUES.reshape(3, 2, 2).max(-1)
    assert_same(og.maxout(FRAME, 2), pd.DataFrame(pairs, FRAME.index))
    gated = VALUES[:, :2] * special.expit(VALUES[:, 2:])
    assert_same(og.glu(FRAME), pd.DataFrame(gated, FRAME.index))
    assert_same(og.glu(ARRAY), xr.DataArray(gated, {"row": ARRAY.row}, ARRAY.dims))


def test_a_frame_of_coefficients_gives_its_rows():
    got = og.rational(SERIES, p=pd.DataFrame(VALUES), q=[])
    assert_same(got, VALUES[0] + VALUES[1] * SERIES + VALUES[2] * SERIES**2)
