"""Functions written with NumPy give what NumPy gives, or are refused."""

import numpy as np
import pytest
from scipy import special

import ogive as og
from tests.spellings.agreement import assert_agrees, in_numpy, label

UFUNCS = """negative absolute fabs sign exp exp2 expm1 log log2 log10 log1p sqrt cbrt square
reciprocal sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arccosh arctanh floor ceil trunc
rint isfinite signbit add subtract multiply divide power remainder floor_divide fmod maximum minimum
fmax fmin arctan2 hypot logaddexp heaviside copysign less greater_equal not_equal logical_xor"""
SPECIAL = "erf erfc expit log_expit logit ndtr log_ndtr exprel xlogy xlog1py"


def in_place(x):
    y = alias = x.copy()
    alias = alias.astype(x.dtype, copy=False)
    alias *= 2
    y[x < -1] = 3
    y[x > 1] *= np.sqrt(x[x > 1])
    np.maximum(y, 1, out=y)
    return y + x


FUNCTIONS = [
    *(getattr(np, name) for name in UFUNCS.split()),
    *(getattr(special, name) for name in SPECIAL.split()),
    lambda x, a=0.5: np.where((x > 0) & (x < 3), x, a * np.expm1(x)),
    lambda x: np.clip(x, -1, 2) + x.clip(min=0) + np.clip(x, None, 1) + np.sinc(x) + x.round(1),
    lambda x: np.select([x < -1, x < 1], [np.ones_like(x), x], 2) * (x > -2).astype(x.dtype),
    lambda x: np.array(2.0) * og.gelu(np.sin(x)) + np.float64(3) * x,
    lambda x: (x - x.mean(-1, keepdims=True)) / (x.std(axis=-1, keepdims=True) + 1),
    lambda x: np.exp(x - np.max(x, axis=-1, keepdims=True)) * np.sum(x, -1, keepdims=True),
    lambda x: np.linalg.norm(x, axis=-1, keepdims=True) + np.var(x, -1, ddof=1, keepdims=True),
    in_place,
]


@pytest.mark.parametrize("function", FUNCTIONS, ids=label)
def test_functions_agree(function):
    assert_agrees(function, in_numpy)


REFUSED = [
    (special.gammaln, "gammaln"),
    (lambda x: np.cumsum(x), "numpy.cumsum"),
    (lambda x: x - np.mean(x), "last axis"),
    (lambda x: np.sum(x, axis=-1), "keepdims"),
    (lambda x: np.tanh(x) + np.random.default_rng().normal(), "random"),
    (lambda x: np.tanh(x) + np.random.default_rng().normal(size=x.shape), "array of shape"),
    (lambda x: np.tanh(x) / x.shape[-1], "another shape"),
    (lambda x: np.tanh(x) * (2 if x.dtype == np.float16 else 1), "dtype"),
    (lambda x: x.astype(np.int64), "integers"),
    (lambda x: x.astype(np.float16), "float16"),
    (lambda x: np.tanh(np.asarray(x)), "np.asarray"),
]


@pytest.mark.parametrize(("function", "cause"), REFUSED, ids=[label(f) for f, _ in REFUSED])
def test_refusals_name_the_cause(function, cause):
    with pytest.raises(og.TraceError, match=cause):
        og.activation(function)
