"""The peers' formulas as people write them, once, over any library's namespace `xp`.

They need not be accurate in the tails, so they are as cheap as the definitions allow.
"""

from math import pi, sqrt
from types import SimpleNamespace

SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
_SHARED = (
    "abs",
    "atan",
    "clip",
    "exp",
    "expm1",
    "log",
    "log1p",
    "round",
    "sin",
    "sqrt",
    "tanh",
    "where",
)


def namespace(module, **others):
    """`others` adds what the libraries spell differently, such as cast (a mask to a float)."""
    return SimpleNamespace(**{name: getattr(module, name) for name in _SHARED} | others)


def srelu(xp, x, t_left, a_left, t_right, a_right):
    right = xp.where(x >= t_right, t_right + a_right * (x - t_right), x)
    return xp.where(x <= t_left, t_left + a_left * (x - t_left), right)


def xielu(xp, x, alpha_p, alpha_n, beta):
    return beta * x + xp.where(x > 0, alpha_p * x * x, alpha_n * (xp.expm1(x) - x))


def apl(xp, x, a, b):
    return sum((slope * xp.relu(at - x) for slope, at in zip(a, b, strict=True)), xp.relu(x))


def horner(x, coefficients):
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def gelu_tanh(xp, x):
    return 0.5 * x * (1 + xp.tanh(sqrt(2 / pi) * (x + 0.044715 * x * x * x)))


ELEMENTWISE = {
    "apl": apl,
    "atan": lambda xp, x: xp.atan(x),
    "bent_identity": lambda xp, x: (xp.sqrt(x * x + 1) - 1) * 0.5 + x,
    "celu": lambda xp, x, alpha: xp.where(x > 0, x, alpha * xp.expm1(x / alpha)),
    "derf": lambda xp, x, alpha, shift, weight, bias: weight * xp.erf(alpha * x + shift) + bias,
    "elu": lambda xp, x, alpha: xp.where(x > 0, x, alpha * xp.expm1(x)),
    "exp": lambda xp, x: xp.exp(x),
    "finer": lambda xp, x, omega: xp.sin(omega * (xp.abs(x) + 1) * x),
    "gaussian": lambda xp, x: xp.exp(-(x * x)),
    "gelu": lambda xp, x: x * xp.ndtr(x),
    "gelu_tanh": gelu_tanh,
    "hard_mish": lambda xp, x: 0.5 * x * xp.clip(x + 2, 0, 2),
    "hard_shrink": lambda xp, x, lambd: x * (xp.abs(x) > lambd),
    "hard_sigmoid": lambda xp, x: xp.clip(x + 3, 0, 6) * (1 / 6),
    "hard_swish": lambda xp, x: x * xp.clip(x + 3, 0, 6) * (1 / 6),
    "hard_tanh": lambda xp, x, low, high: xp.clip(x, low, high),
    "identity": lambda xp, x: x * 1,  # a new array, as ours is
    "inv_softplus": lambda xp, x: xp.log(xp.expm1(x)),
    "isrlu": lambda xp, x, alpha: xp.where(x >= 0, x, x / xp.sqrt(1 + alpha * x * x)),
    "isru": lambda xp, x, alpha: x / xp.sqrt(1 + alpha * x * x),
    "jump_relu": lambda xp, x, theta, bandwidth: x * (x > theta),
    "laplace": lambda xp, x, mu, sigma: xp.ndtr((x - mu) / sigma),
    "leaky_relu": lambda xp, x, alpha: xp.where(x > 0, x, alpha * x),
    "log_sigmoid": lambda xp, x: -xp.softplus(-x),
    "mish": lambda xp, x: x * xp.tanh(xp.softplus(x)),
    "poly_relu": lambda xp, x, a: horner(xp.relu(x), a),
    "prelu": lambda xp, x, alpha: xp.where(x > 0, x, alpha * x),
    "quick_gelu": lambda xp, x: x * xp.sigmoid(1.702 * x),
    "rational": lambda xp, x, p, q: horner(x, p) / (1 + xp.abs(x * horner(x, q))),
    "relu": lambda xp, x: xp.relu(x),
    "relu2": lambda xp, x: xp.relu(x) ** 2,
    "relu6": lambda xp, x: xp.clip(x, 0, 6),
    "selu": lambda xp, x: SELU_SCALE * xp.where(x > 0, x, SELU_ALPHA * xp.expm1(x)),
    "sigmoid": lambda xp, x: xp.sigmoid(x),
    "silu": lambda xp, x: x * xp.sigmoid(x),
    "sin": lambda xp, x: xp.sin(x),
    "sinc": lambda xp, x: xp.sin(x) / x,
    "snake": lambda xp, x, alpha: x + xp.sin(alpha * x) ** 2 / alpha,
    "snake_beta": lambda xp, x, alpha, beta: x + xp.sin(alpha * x) ** 2 / beta,
    "soft_cap": lambda xp, x, cap: cap * xp.tanh(x / cap),
    "soft_exponential": lambda xp, x, alpha: xp.expm1(alpha * x) / alpha + alpha,  # for α > 0
    "soft_shrink": lambda xp, x, lambd: x - xp.clip(x, -lambd, lambd),
    "softplus": lambda xp, x, beta: xp.softplus(x),  # for β = 1
    "softsign": lambda xp, x: x / (1 + xp.abs(x)),
    "sparse_plus": lambda xp, x: xp.where(x >= 1, x, 0.25 * xp.relu(x + 1) ** 2),
    "sparse_sigmoid": lambda xp, x: xp.clip(0.5 * x + 0.5, 0, 1),
    "spike": lambda xp, x, alpha: xp.spike(x),  # for α = 2
    "squareplus": lambda xp, x, b: 0.5 * (x + xp.sqrt(x * x + b)),
    "srelu": srelu,
    "star_relu": lambda xp, x, gain, shift: gain * xp.relu(x) ** 2 + shift,
    "step": lambda xp, x: xp.cast(x >= 0, x),
    "swish": lambda xp, x, beta: x * xp.sigmoid(beta * x),
    "tanh": lambda xp, x: xp.tanh(x),
    "tanh_shrink": lambda xp, x: x - xp.tanh(x),
    "threshold": lambda xp, x, at, value: xp.where(x > at, x, value),
    "tlu": lambda xp, x, tau: xp.clip(x, tau, None),
    "xielu": xielu,
}


def _elu(xp, x, alpha):
    return xp.relu(x) + alpha * xp.expm1(xp.clip(x, None, 0))


def _prelu(xp, x, alpha):
    return xp.relu(x) + alpha * xp.clip(x, None, 0)


def _srelu(xp, x, t_left, a_left, t_right, a_right):
    return x + (1 - a_left) * xp.relu(t_left - x) + (a_right - 1) * xp.relu(x - t_right)


def _xielu(xp, x, alpha_p, alpha_n, beta):
    left = xp.clip(x, None, 0)
    return beta * x + alpha_p * xp.relu(x) ** 2 + alpha_n * (xp.expm1(left) - left)


# Without a compiler `where` is slow on a random mask, so these forms are peers as well.
BRANCHLESS = {
    "celu": _elu,  # for α = 1
    "elu": _elu,
    "isrlu": lambda xp, x, alpha: x / xp.sqrt(1 + alpha * xp.clip(x, None, 0) ** 2),
    "leaky_relu": _prelu,
    "prelu": _prelu,
    "selu": lambda xp, x: SELU_SCALE * _elu(xp, x, SELU_ALPHA),
    "sparse_plus": lambda xp, x: 0.25 * xp.clip(x + 1, 0, 2) ** 2 + xp.relu(x - 1),
    "srelu": _srelu,
    "threshold": lambda xp, x, at, value: x * (x > at),  # for value = 0
    "xielu": _xielu,
}


# Along the last axis, for NumPy and jax.numpy. torch's peers are built-ins or the entmax package.


def softmax(xp, x):
    weights = xp.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def log_softmax(xp, x):
    shifted = x - x.max(-1, keepdims=True)
    return shifted - xp.log(xp.exp(shifted).sum(-1, keepdims=True))


def _ranked(xp, x):
    return xp.sort(x)[..., ::-1], xp.arange(1, x.shape[-1] + 1, dtype=x.dtype)


def sparsemax(xp, x):
    ranked, count = _ranked(xp, x)
    return xp.maximum(x - ((ranked.cumsum(-1) - 1) / count).max(-1, keepdims=True), 0)


def entmax15(xp, x):
    ranked, count = _ranked(xp, x / 2)
    mean, square = ranked.cumsum(-1) / count, (ranked * ranked).cumsum(-1) / count
    thresholds = mean - xp.sqrt(xp.maximum(1 / count - square + mean * mean, 1e-12))
    last = (thresholds <= ranked).sum(-1, keepdims=True) - 1
    return xp.maximum(x / 2 - xp.take_along_axis(thresholds, last, -1), 0) ** 2


def maxout(xp, x, pieces):
    return x.reshape(len(x), -1, pieces).max(-1)


def maxout_by_slices(xp, x, pieces):
    result = x[:, ::pieces]
    for piece in range(1, pieces):
        result = xp.maximum(result, x[:, piece::pieces])
    return result


ALONG_ROWS = {f.__name__: f for f in (softmax, log_softmax, sparsemax, entmax15, maxout)}
