"""Finding a function by its name, or by the name that another library has for it."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from typing import Any

from ogive.catalogue import (
    algebraic,
    coefficients,
    exponential,
    glu,
    norms,
    periodic,
    piecewise,
    selection,
    sigmoidal,
    simplex,
    surrogates,
)
from ogive.formulas import Formula, GatedUnit, activation, per_formula
from ogive.memo import Registry

_MODULES = (
    algebraic,
    coefficients,
    exponential,
    norms,
    periodic,
    piecewise,
    selection,
    sigmoidal,
    simplex,
    surrogates,
)
_FUNCTIONS: dict[str, Any] = {
    name: value
    for module in (*_MODULES, glu)
    for name, value in vars(module).items()
    if not name.startswith("_")
    and (isinstance(value, GatedUnit) or getattr(value, "__module__", None) == module.__name__)
}


@activation
def gelu_10(x: Any) -> Any:
    """gelu, clipped to [−10, 10], as Transformers has it."""
    return piecewise.hard_tanh(sigmoidal.gelu(x), -10, 10)


# From torch.nn, jax.nn, Keras, timm and Transformers. Case, underscores and hyphens do not count.
_ALIASES = {
    "sigmoid": ["logistic"],
    "identity": ["linear"],
    "exp": ["exponential"],
    "atan": ["arctan"],
    "step": ["heaviside"],
    "gelu": ["gelu_python", "gelu_erf"],
    "gelu_tanh": [
        *("gelu_new", "gelu_fast", "gelu_accurate", "gelu_approximate"),
        *("gelu_pytorch_tanh", "gelu_python_tanh"),
    ],
    "hard_swish": ["hard_silu"],
    "relu2": ["relu_squared", "squared_relu"],
    "threshold": ["thresholded_relu"],
    "k_sparse": ["top_k"],
    "dyt": ["dynamic_tanh"],
    "derf": ["dynamic_erf"],
}


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


_SPELLINGS = {**_FUNCTIONS, "gelu_10": gelu_10} | {
    alias: _FUNCTIONS[name] for name, aliases in _ALIASES.items() for alias in aliases
}
_BY_PLAIN_NAME = {_plain(name): function for name, function in _SPELLINGS.items()}

# A function is traced at each use, since what it reads may change. These keep their kernels.
_traced: Registry[Formula[...]] = Registry(keep=32)


def names() -> list[str]:
    """The name of every function in the catalogue, without aliases."""
    return sorted(_FUNCTIONS)


def get(name: Any) -> Any:
    """The function with this name or alias, in any case and with or without underscores.

    A formula is returned as it is. Any other function or module is traced, as by `activation`.
    """
    if isinstance(name, Formula):
        return name
    if callable(name) and not isinstance(name, type):
        traced = activation(name)
        return _traced.intern(traced._handle, lambda: traced)
    if not isinstance(name, str):
        raise TypeError(
            f"expected a formula, its name, a function or a module, but got {name!r}."
            + " Pass an instance of that class." * isinstance(name, type)
        )
    if _plain(name) not in _BY_PLAIN_NAME:
        spelled = {_plain(each): each for each in _SPELLINGS}
        nearest = difflib.get_close_matches(_plain(name), spelled, cutoff=0)
        raise ValueError(
            f"there is no activation {name!r}. The nearest names are "
            f"{', '.join(spelled[each] for each in nearest)}; ogive.names() lists them all."
        )
    return _BY_PLAIN_NAME[_plain(name)]


def get_formula(name: Callable[..., Any] | str) -> Formula[...]:
    """`get`, where only an elementwise function will do."""
    function = get(name)
    function.require_unary()
    return function


def gated(f: Callable[..., Any] | str) -> GatedUnit:
    """The unit f(gate) · value, for two arrays `(gate, value)` or a packed one `(x, axis=-1)`."""
    return _gated(get_formula(f))


_gated = per_formula(GatedUnit)
