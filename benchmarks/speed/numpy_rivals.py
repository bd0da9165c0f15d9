"""Ours and its peers on NumPy arrays: the textbook formula in NumPy, in SciPy and in numexpr."""

from functools import partial
from types import SimpleNamespace

import numexpr
import numpy as np
from scipy import special

from benchmarks.speed import textbook, timing
from benchmarks.speed.rivals import Contest, as_called, our_function, sample

NUMPY = textbook.namespace(
    np,
    relu=lambda x: np.maximum(x, 0),
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    softplus=lambda x: np.log1p(np.exp(x)),
    cast=lambda mask, like: mask.astype(like.dtype),
    ndtr=special.ndtr,
    erf=special.erf,
    spike=lambda x: (x > 0).astype(x.dtype),
)
SCIPY = {
    "gelu": lambda x: 0.5 * x * (1 + special.erf(x * 0.5**0.5)),
    "log_sigmoid": special.log_expit,
    "log_softmax": partial(special.log_softmax, axis=-1),
    "sigmoid": special.expit,
    "silu": lambda x: x * special.expit(x),
    "softmax": partial(special.softmax, axis=-1),
    "softplus": special.softplus,
}
NEEDS_ERF = ("derf", "gelu", "laplace")  # numexpr has none


class Text:
    """An expression for numexpr. Numbers become named scalars, as literals would be float64."""

    def __init__(self, text, numbers):
        self.text, self.numbers = text, numbers

    def fill(self, template, *operands):
        def name(value):
            if isinstance(value, Text):
                return value.text
            return self.numbers.setdefault(value, f"c{len(self.numbers)}")

        return Text(template.format(*map(name, (self, *operands))), self.numbers)

    def __neg__(self):
        return self.fill("(-{})")

    def __pow__(self, exponent):
        return self.fill(f"({{}} ** {exponent})")


def _template(template):
    return lambda first, *rest: first.fill(template, *rest)


for _name, _sign in {"add": "+", "sub": "-", "mul": "*", "truediv": "/"}.items():
    setattr(Text, f"__{_name}__", _template(f"({{0}} {_sign} {{1}})"))
    setattr(Text, f"__r{_name}__", _template(f"({{1}} {_sign} {{0}})"))
for _name, _sign in {"gt": ">", "ge": ">=", "le": "<="}.items():
    setattr(Text, f"__{_name}__", _template(f"({{0}} {_sign} {{1}})"))


def _clip(x, low, high):
    raised = x.fill("where({0} > {1}, {0}, {1})", low)
    return raised if high is None else x.fill("where({0} < {1}, {2}, {1})", high, raised)


NUMEXPR = SimpleNamespace(
    **{f: _template(f + "({})") for f in ("abs", "exp", "expm1", "log", "sin", "sqrt", "tanh")},
    atan=_template("arctan({})"),
    where=_template("where({}, {}, {})"),
    clip=_clip,
    relu=lambda x: _clip(x, 0, None),
    sigmoid=lambda x: 1 / (1 + (-x).fill("exp({})")),
    spike=lambda x: (x > 0).fill("where({}, {}, {})", 1, 0),
    softplus=_template("log1p(exp({}))"),
    cast=lambda mask, like: mask.fill("where({}, {}, {})", 1, 0),
)


def _in_numexpr(case, formula):
    numbers = {}
    x = Text("x", numbers)
    result = formula(NUMEXPR, x, **case.parameters)
    text = result.text if case.kind == "function" else f"{result.text} * value"
    scalars = {name: np.array(value, case.dtype) for value, name in numbers.items()}

    def evaluate(x, value=None):
        if case.kind == "packed":
            value, x = np.split(x, 2, -1)
        return numexpr.evaluate(text, {"x": x, "value": value, **scalars})

    return evaluate


def _k_sparse(x, k):
    kept, result = np.argpartition(x, -k)[:, -k:], np.zeros_like(x)
    np.put_along_axis(result, kept, np.take_along_axis(x, kept, -1), -1)
    return result


def _peers(case):
    name = case.function if case.kind == "rows" else case.formula.name
    peers = {"SciPy": SCIPY[name]} if name in SCIPY else {}
    if name == "k_sparse":
        return {"top-k and scatter": partial(_k_sparse, **case.arguments)}
    if case.kind == "rows":
        if name == "maxout":
            peers["slices"] = partial(textbook.maxout_by_slices, np, **case.arguments)
        return peers | {"textbook": partial(textbook.ALONG_ROWS[name], np, **case.arguments)}
    for title, table in (("textbook", textbook.ELEMENTWISE), ("branchless", textbook.BRANCHLESS)):
        if name in table:
            peers[title] = partial(table[name], NUMPY, **case.parameters)
    peers = {title: as_called(case, f) for title, f in peers.items()}
    if name not in NEEDS_ERF:
        peers["numexpr"] = _in_numexpr(case, textbook.ELEMENTWISE[name])
    return peers


def _array(values, case):
    values = values.astype(case.dtype)
    if case.layout == "strided":
        return np.repeat(values, 2, -1)[..., ::2]
    if case.layout == "channels-last":
        return np.moveaxis(np.moveaxis(values, 1, -1).copy(), -1, 1)
    return values


def contest(case):
    numexpr.set_num_threads(timing.threads())
    inputs = [_array(values, case) for values in case.inputs()]

    def call(f):
        return lambda: (f(*inputs),)

    return Contest(
        ours={"numpy": call(our_function(case))},
        peers={title: call(f) for title, f in _peers(case).items()},
        copy=partial(np.copyto, np.empty_like(inputs[0]), inputs[0]),
        to_numpy=lambda array: sample(array).astype(np.float64),
        clocks={"wall": timing.wall_clock},
    )
