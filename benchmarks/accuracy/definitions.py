"""The textbook definitions, for mpmath numbers and Taylor series. Nothing here imports ogive.

They overflow and cancel freely: `contract.py` gives them the digits to afford it. At a removable
point a definition returns its Taylor polynomial. At a kink it takes the documented branch.
"""

import inspect

import mpmath as mp

from .taylor import atan, constant, cos, erfc, exp, log, sin, sqrt, tanh

with mp.workdps(40):
    SELU_SCALE, SELU_ALPHA = mp.mpf("1.0507009873554804934"), mp.mpf("1.6732632423543772848")


def clip(x, low, high):
    raised = x if x > low else low
    return raised if raised < high else high


def relu(x):
    return x if x > 0 else mp.mpf(0)


def sigmoid(x):
    return 1 / (1 + exp(-x))


def softplus(x, beta=1):
    return log(1 + exp(beta * x)) / beta


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def sinc(x):
    return sin(x) / x if constant(x) else 1 - x**2 / 6


def exprel(x):
    return (exp(x) - 1) / x if constant(x) else 1 + x / 2 + x**2 / 6 + x**3 / 24


def log1prel(x):
    return log(1 + x) / x if constant(x) else 1 - x / 2 + x**2 / 3 - x**3 / 4


def soft_exponential(x, alpha=0):
    if alpha < 0:
        return -log(1 - alpha * (x + alpha)) / alpha
    return (exp(alpha * x) - 1) / alpha + alpha if alpha > 0 else x * exprel(alpha * x) + alpha


def isru(x, alpha=1):
    return x / sqrt(1 + alpha * x**2)


def prelu(x, alpha=0.25):
    return x if x > 0 else alpha * x


def srelu(x, t_left=-1, a_left=0.2, t_right=1, a_right=1):
    if x <= t_left:
        return t_left + a_left * (x - t_left)
    return t_right + a_right * (x - t_right) if x >= t_right else x


def elu(x, alpha=1):
    return x if x > 0 else alpha * (exp(x) - 1)


def gelu_tanh(x):
    return x / 2 * (1 + tanh(mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3)))


def soft_shrink(x, lambd=0.5):
    return x - lambd if x > lambd else x + lambd if x < -lambd else 0  # slope 0 at ±λ, as in torch


def snake(x, alpha=1):
    return (
        x + sin(alpha * x) ** 2 / alpha
        if constant(alpha)
        else x + alpha * (x * sinc(alpha * x)) ** 2
    )


def xielu(x, alpha_p=0.8, alpha_n=0.8, beta=0.5):
    return beta * x + (alpha_p * x**2 if x > 0 else alpha_n * (exp(x) - 1 - x))


def apl(x, a, b):
    return relu(x) + sum(a_j * relu(b_j - x) for a_j, b_j in zip(a, b, strict=True))


def rational(x, p, q):
    below = sum(q_j * x ** (j + 1) for j, q_j in enumerate(q))
    return sum(p_j * x**j for j, p_j in enumerate(p)) / (1 + abs(below))


def straight_through(value, surrogate):
    return value + (surrogate - constant(surrogate))


def spike(x, alpha=2):
    return straight_through(1 if x > 0 else 0, atan(mp.pi / 2 * constant(alpha) * x) / mp.pi)


def quantize(x, step=1, low=-128, high=127):
    clipped = low if x / step < low else high if x / step > high else x / step
    return step * straight_through(mp.nint(constant(clipped)), clipped)


def derf(x, alpha=0.5, shift=0, weight=1, bias=0):
    return weight * (1 - erfc(alpha * x + shift)) + bias


CATALOGUE = {
    "identity": lambda x: x,
    "step": lambda x: 1 if x >= 0 else 0,
    "sigmoid": sigmoid,
    "tanh": tanh,
    "atan": atan,
    "sin": sin,
    "softsign": lambda x: x / (1 + abs(x)),
    "relu": relu,
    "softplus": softplus,
    "inv_softplus": lambda x: log(exp(x) - 1),
    "bent_identity": lambda x: (sqrt(x**2 + 1) - 1) / 2 + x,
    "silu": lambda x: x * sigmoid(x),
    "soft_exponential": soft_exponential,
    "sinc": sinc,
    "gaussian": lambda x: exp(-(x**2)),
    "isru": isru,
    "isrlu": lambda x, alpha=1: x if x >= 0 else isru(x, alpha),
    "prelu": prelu,
    "leaky_relu": lambda x, alpha=0.01: prelu(x, alpha),
    "srelu": srelu,
    "elu": elu,
    "selu": lambda x: SELU_SCALE * elu(x, SELU_ALPHA),
    "relu6": lambda x: clip(x, 0, 6),
    "relu2": lambda x: relu(x) ** 2,
    "celu": lambda x, alpha=1: x if x > 0 else alpha * (exp(x / alpha) - 1),
    "gelu": lambda x: x * ndtr(x),
    "gelu_tanh": gelu_tanh,
    "quick_gelu": lambda x: x * sigmoid(mp.mpf("1.702") * x),
    "swish": lambda x, beta=1: x * sigmoid(beta * x),
    "mish": lambda x: x * tanh(softplus(x)),
    "hard_mish": lambda x: x / 2 * clip(x + 2, 0, 2),
    "log_sigmoid": lambda x: log(sigmoid(x)),
    "exp": exp,
    "hard_sigmoid": lambda x: clip(x + 3, 0, 6) / mp.mpf(6),
    "hard_swish": lambda x: x * clip(x + 3, 0, 6) / 6,
    "hard_tanh": lambda x, low=-1, high=1: clip(x, low, high),
    "hard_shrink": lambda x, lambd=0.5: x if abs(x) > lambd else 0,
    "soft_shrink": soft_shrink,
    "tanh_shrink": lambda x: x - tanh(x),
    "threshold": lambda x, at=0, value=0: x if x > at else value,
    "tlu": lambda x, tau=0: x if x > tau else tau,
    "jump_relu": lambda x, theta=0, bandwidth=0.001: x if x > theta else 0,
    "squareplus": lambda x, b=4: (x + sqrt(x**2 + b)) / 2,
    "sparse_plus": lambda x: 0 if x <= -1 else x if x >= 1 else (x + 1) ** 2 / 4,
    "sparse_sigmoid": lambda x: clip((x + 1) / 2, 0, 1),
    "snake": snake,
    "snake_beta": lambda x, alpha=1, beta=1: x + sin(alpha * x) ** 2 / beta,
    "star_relu": lambda x, gain=0.8944, shift=-0.4472: gain * relu(x) ** 2 + shift,
    "laplace": lambda x, mu=0.707107, sigma=0.282095: ndtr((x - mu) / sigma),
    "xielu": xielu,
    "apl": apl,
    "rational": rational,
    "poly_relu": lambda x, a: a[0] + sum(a[i] * relu(x) ** i for i in range(1, len(a))),
    "dyt": lambda x, alpha=0.5, weight=1, bias=0: weight * tanh(alpha * x) + bias,
    "derf": derf,
    "soft_cap": lambda x, cap=30: cap * tanh(x / cap),
    "finer": lambda x, omega=30: sin(omega * (abs(x) + 1) * x),
    "spike": spike,
    "quantize": quantize,
}

PRIMITIVES = {
    "exp": exp,
    "expm1": lambda x: exp(x) - 1,
    "log": log,
    "log1p": lambda x: log(1 + x),
    "sqrt": sqrt,
    "sin": sin,
    "cos": cos,
    "tanh": tanh,
    "atan": atan,
    "erf": lambda x: 1 - erfc(x),
    "erfc": erfc,
    "ndtr": ndtr,
    "sigmoid": sigmoid,
    "softplus": lambda x: softplus(x),
    "sinc": sinc,
    "exprel": exprel,
    "log1prel": log1prel,
    "abs": lambda x: abs(x),
    "sign": lambda x: mp.sign(constant(x)),
    "floor": lambda x: mp.floor(constant(x)),
    "ceil": lambda x: mp.ceil(constant(x)),
    "round": lambda x: mp.nint(constant(x)),
}


def defaults(definition):
    """The parameters that a definition gives a default, by name."""
    parameters = inspect.signature(definition).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def softmax(row):
    weights = [exp(x) for x in row]
    scale = 1 / sum(weights)
    return [weight * scale for weight in weights]


def log_softmax(row):
    total = log(sum(exp(x) for x in row))
    return [x - total for x in row]


def _thresholded(row, power, threshold):
    """max(0, x − τ)^power, with the τ of the smallest support that leaves out nothing above it."""
    ranked = sorted(row, key=constant, reverse=True)
    for size in range(1, len(row) + 1):
        tau = threshold(ranked[:size])
        if size == len(row) or ranked[size] <= tau:
            return [relu(x - tau) ** power for x in row]


def sparsemax(row):
    return _thresholded(row, 1, lambda kept: (sum(kept) - 1) / len(kept))


def entmax15(row):
    def threshold(kept):  # the smaller root of Σ (x − τ)² = 1
        mean = sum(kept) / len(kept)
        return mean - sqrt((1 - sum((x - mean) ** 2 for x in kept)) / len(kept))

    return _thresholded([x / 2 for x in row], 2, threshold)


ALONG_AXIS = {f.__name__: f for f in (softmax, log_softmax, sparsemax, entmax15)}


def rms_norm(row, eps=1e-6):
    inverse = 1 / sqrt(sum(x**2 for x in row) / mp.mpf(len(row)) + eps)
    return [x * inverse for x in row]


def layer_norm(row, eps=1e-5):
    mean = sum(row) / mp.mpf(len(row))
    return rms_norm([x - mean for x in row], eps)


def poly_norm(row, eps=1e-6):
    powers = [rms_norm([x**i for x in row], eps) for i in (1, 2, 3)]
    return [sum(terms) / mp.mpf(3) + 1 for terms in zip(*powers, strict=True)]


NORMS = {f.__name__: f for f in (rms_norm, layer_norm, poly_norm)}


def clamped_swiglu(gate, value, limit=7, alpha=1.702):
    gate = limit if gate > limit else gate
    value = limit if value > limit else -limit if value < -limit else value
    return gate * sigmoid(alpha * gate) * (value + 1)
