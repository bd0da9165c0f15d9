"""One function of every kind, each called as f(x, p) with x of shape (..., 6) and p of shape (6,).

The accuracy tests tie their eager results to exact references. These tests tie the rest to eager.
"""

import numpy as np

import ogive as og


@og.activation(derivative=lambda x: og.sigmoid.derivative()(x))
def spike(x):
    """A step with a sigmoid's slope. Autodiff of its operations would give 0."""
    return 1.0 if x > 0 else 0.0


@og.activation
def root(x, knee=1.0):
    return og.math.sqrt(knee * x) if x > knee else x


ELEMENTWISE = {
    "gelu": lambda x, p: og.get("GELU")(x),
    "prelu": lambda x, p: og.prelu(x, alpha=p),
    "number": lambda x, p: og.elu(x, alpha=0.5),
    "derivative": lambda x, p: og.snake.derivative("alpha")(x, alpha=p),
    "coefficients": lambda x, p: og.apl(x, a=[p, 0.5], b=p[:2]),
    "own": lambda x, p: root(x, knee=p),
    "surrogate": lambda x, p: spike(x),
    "gated": lambda x, p: og.gated(spike)(x, x * p[None]),
}
ROWS = {
    "packed": lambda x, p: og.swiglu(x),
    "softmax": lambda x, p: og.softmax(x, where=p > 0.6),
    "log_softmax": lambda x, p: og.log_softmax(x, axis=0),
    "sparsemax": lambda x, p: og.sparsemax(x),
    "entmax15": lambda x, p: og.entmax15(x),
    "maxout": lambda x, p: og.maxout(x, 2),
    "k_sparse": lambda x, p: og.k_sparse(x, 2),
}
GAUSSIAN = {
    "moments": lambda x, p: x * og.moments("relu", bias=p[None])[1],
    "closed_form": lambda x, p: og.normalized(og.selu)(x, bias=p, scale=1.5),
    "quadrature": lambda x, p: og.normalized("silu")(x, scale=p),
}
SUBJECTS = ELEMENTWISE | ROWS | GAUSSIAN
# Those that the frameworks can tell apart, for transformations that are slow.
KINDS = {name: SUBJECTS[name] for name in ("own", "gated", "softmax", "maxout", "quadrature")}


def inputs(rows=4, dtype=np.float32):
    x = np.random.default_rng(rows).normal(0, 1.5, (rows, 6))
    return x.astype(dtype), np.linspace(0.5, 1.5, 6, dtype=dtype)


def together(subjects):
    """One function that calls them all, so that one compilation covers them."""
    return lambda x, p: {name: f(x, p) for name, f in subjects.items()}
