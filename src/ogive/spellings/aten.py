"""ATen's operators as nodes. This table does not depend on how the operators were recorded."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ogive import math
from ogive.catalogue import algebraic, exponential, norms, piecewise, sigmoidal, simplex
from ogive.frameworks.torch.private import schema
from ogive.graph import ops
from ogive.graph.node import CONDITIONS, INF, ONE, ZERO, Node, number, refuse, select
from ogive.spellings import operations
from ogive.spellings.operations import ELEMENTWISE, Rule, clamp, lacking


def _div(a: Node, b: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return a / b
    return a // b if rounding_mode == "floor" else operations.trunc(a / b)


def _elu(x: Node, alpha: Node = ONE, scale: Node = ONE, input_scale: Node = ONE) -> Node:
    if input_scale is ONE:
        return scale * exponential.elu(x, alpha)
    return scale * select(x > 0, x, exponential.elu(x * input_scale, alpha))


def _softplus(x: Node, beta: Node = ONE, threshold: Any = 20) -> Node:
    threshold = number(threshold)
    if threshold.op == "const" and threshold.payload >= 20:  # it only guards against overflow
        return exponential.softplus(x, beta)
    return select(beta * x > threshold, x, exponential.softplus(x, beta))


def _rrelu(x: Node, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Node:
    return lacking("rrelu") if training else piecewise.leaky_relu(x, (lower + upper) / 2)


def _bitwise(name: str) -> Rule:
    def rule(*operands: Any) -> Node:
        if any(type(each) is Node and each.op not in CONDITIONS for each in operands):
            lacking(f"bitwise_{name} on integers")
        return ELEMENTWISE[f"logical_{name}"](*operands)

    return rule


def _clamp_by_numbers(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """The slope in x is 0 at both corners."""
    if min is not None:
        x = ops.passing_nan(min, select(x <= min, min, x))
    return x if max is None else ops.passing_nan(max, select(x >= max, max, x))


def _clamp_by_tensors(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    """At a corner, x and the bound each get half of the gradient."""
    y = x if min is None else operations.maximum(x, min)
    y = y if max is None else operations.minimum(y, max)
    return y if min is None or max is None else select(min < max, y, clamp(x, min, max))


def _clamps(rule: Rule) -> dict[str, Rule]:
    return {"clamp": rule, "clamp_min": rule, "clamp_max": lambda x, max: rule(x, None, max)}


def _ignoring_nan(rule: Rule) -> Rule:
    return lambda a, b: select(b != b, a, select(a != a, b, rule(a, b)))


# In that release, torch changed the slopes at ties.
_IS_2_14 = torch.__version__ >= "2.14.0.dev0"
_WITH_TENSORS = _clamps(_clamp_by_tensors) if _IS_2_14 else {}
_SHARING_TIES = {
    "fmax": _ignoring_nan(operations.maximum),
    "fmin": _ignoring_nan(operations.minimum),
}
_GELUS: dict[str, Rule] = {"none": sigmoidal.gelu, "tanh": sigmoidal.gelu_tanh}

# With the names that torch.nn.functional has for their arguments, in the order of ATen's.
ACTIVATIONS: dict[str, Rule] = {
    "relu": piecewise.relu,
    "relu6": piecewise.relu6,
    "leaky_relu": lambda x, negative_slope=0.01: piecewise.leaky_relu(x, negative_slope),
    "prelu": lambda x, weight: piecewise.prelu(x, weight),
    "rrelu": _rrelu,
    "elu": _elu,
    "selu": exponential.selu,
    "celu": exponential.celu,
    "gelu": lambda x, approximate="none": _GELUS[approximate](x),
    "silu": sigmoidal.silu,
    "mish": sigmoidal.mish,
    "softplus": _softplus,
    "softsign": algebraic.softsign,
    "tanhshrink": sigmoidal.tanh_shrink,
    "hardsigmoid": piecewise.hard_sigmoid,
    "hardswish": piecewise.hard_swish,
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: piecewise.hard_tanh(x, min_val, max_val),
    "hardshrink": piecewise.hard_shrink,
    "softshrink": piecewise.soft_shrink,
    "threshold": lambda x, threshold, value: piecewise.threshold(x, threshold, value),
    **_clamps(_clamp_by_numbers if _IS_2_14 else clamp),
}

# The same entries, in an array that may have other axes of length 1, or repeat them.
VIEWS = frozenset({"alias", "view", "_unsafe_view", "unsqueeze", "squeeze", "expand"})

POINTWISE: dict[str, Rule] = {
    **ELEMENTWISE,
    **ACTIVATIONS,
    **(_SHARING_TIES if _IS_2_14 else {}),
    **dict.fromkeys((*VIEWS, "clone", "_to_copy"), lambda x, *_, **__: x),
    **dict.fromkeys(("zeros_like", "new_zeros", "zero"), lambda *_, **__: ZERO),
    **dict.fromkeys(("empty_like", "new_empty"), lambda *_, **__: ZERO),
    **dict.fromkeys(("ones_like", "new_ones"), lambda *_, **__: ONE),
    **dict.fromkeys(("full_like", "fill", "copy"), lambda _, value, *__, **___: value),
    **{f"bitwise_{name}": _bitwise(name) for name in ("and", "or", "not", "xor")},
    "new_full": lambda _, size, value, **__: value,
    "scalar_tensor": lambda value, **_: value,
    "detach": ops.stop_gradient,
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "div": _div,
    "round": lambda x, decimals=ZERO: round(x, int(decimals.payload)),
    "frac": lambda x: x - operations.trunc(x),
    "sgn": math.sign,
    "lerp": lambda start, end, weight: start + weight * (end - start),
    "addcmul": lambda x, a, b, value=1: x + value * a * b,
    "addcdiv": lambda x, a, b, value=1: x + value * a / b,
    "logit": lambda x, eps=None: operations.logit(x if eps is None else clamp(x, eps, 1 - eps)),
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "_prelu_kernel": piecewise.prelu,
    "log_sigmoid_forward": lambda x: (exponential.log_sigmoid(x), ZERO),
    "special_log_ndtr": ELEMENTWISE["log_ndtr"],
    "special_xlog1py": ELEMENTWISE["xlog1py"],
}


def _variance(x: Node, correction: Any = None) -> Node:
    return operations.variance(x, 1 if correction is None else correction)


def _first_largest(x: Node) -> tuple[Node, Node]:
    """The maximum and its first position, which gets all of the gradient."""
    largest = ops.row_max(x)
    first = ops.row_min(select(x == largest, ops.POSITION, INF))
    return ops.passing_nan(largest, math.sum(select(first == ops.POSITION, x, 0))), first


def _first_smallest(x: Node) -> tuple[Node, Node]:
    largest, first = _first_largest(-x)
    return -largest, first


def layer_norm(x: Node, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Node:
    return norms.layer_norm(x, 1 if weight is None else weight, 0 if bias is None else bias, eps)


def rms_norm(x: Node, weight: Any = None, eps: Any = None) -> Node:
    if eps is None:
        refuse("the default eps of rms_norm depends on the dtype. Give it a number, such as 1e-6")
    return norms.rms_norm(x, 1 if weight is None else weight, eps)


NORMS: dict[str, Rule] = {"layer_norm": layer_norm, "rms_norm": rms_norm}

# They get the operator's other arguments by name, except for those about axes and dtypes.
ALONG_ROW: dict[str, Rule] = {
    "sum": math.sum,
    "mean": math.mean,
    "amax": math.amax,
    "amin": operations.amin,
    "max": _first_largest,
    "min": _first_smallest,
    "any": lambda x: math.sum(number(x != 0)) > 0,
    "all": lambda x: math.sum(number(x == 0)) == 0,
    "var": _variance,
    "std": lambda x, **rest: operations.root(_variance(x, **rest)),
    "var_mean": lambda x, **rest: (_variance(x, **rest), math.mean(x)),
    "std_mean": lambda x, **rest: (operations.root(_variance(x, **rest)), math.mean(x)),
    "linalg_vector_norm": lambda x, ord=2: operations.norm(x, ord),
    "logsumexp": operations.logsumexp,
    "_softmax": simplex.softmax,
    "_log_softmax": simplex.log_softmax,
}
_LAYOUT = frozenset({"self", "dim", "keepdim", "dtype", "half_to_float"})


def name_of(op: Any) -> str:
    """The operator's name, without its overload, and without the mark of an in-place form."""
    name: str = op.overloadpacket.__name__
    return name.removesuffix("_") if schema(op).is_mutable else name


def has(op: Any) -> bool:
    return op.namespace == "aten" and (name_of(op) in POINTWISE or name_of(op) in ALONG_ROW)


def evaluate(
    op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], require_row: Callable[[Any], None]
) -> Any:
    """The node for each result of an operator that the table `has`, whose tensors are nodes.

    Casts and views are the identity here, so the caller must check the results' dtypes and shapes.
    `require_row` gets the `dim` of an operator that has one, and raises unless that is the row.
    """
    name = name_of(op)
    if name in POINTWISE:
        return by_name(name, args, kwargs)
    named = dict(zip((each.name for each in schema(op).arguments), args, strict=False), **kwargs)
    require_row(named.get("dim"))
    rest = {key: value for key, value in named.items() if key not in _LAYOUT}
    return ALONG_ROW[name](number(named["self"]), **rest)


def by_name(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """A call of one of `POINTWISE` or `NORMS`, in which only the tensors are nodes."""
    others = [each for each in (*args[1:], *kwargs.values()) if each is not None]
    has_tensors = name in _WITH_TENSORS and all(type(each) is Node for each in others)
    rule = _WITH_TENSORS[name] if has_tensors else NORMS.get(name) or POINTWISE[name]
    return rule(*map(operand, args), **{k: operand(v) for k, v in kwargs.items()})


def operand(value: Any) -> Any:
    """A number as a node. Flags and settings stay as they are."""
    return number(value) if isinstance(value, int | float) and type(value) is not bool else value
