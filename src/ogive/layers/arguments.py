"""Checks on a layer's arguments, made when it is built."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ogive.catalogue import get
from ogive.formulas import Formula

Learn = bool | str | Iterable[str] | None
Start = Any
"""A parameter's first value: an initializer, or an array that broadcasts to its shape. The array
is NumPy's, unless it was `Traced`. A `Trainable` is the parameter itself."""


@dataclass(frozen=True)
class Traced:
    """An adapter's mark on an array that has a shape but no values to check."""

    array: Any


@dataclass(frozen=True)
class Trainable:
    """An adapter's mark on one of its framework's parameters, which the layer holds as it is."""

    parameter: Any
    array: Any
    """Its present values, which may be `Traced`."""


def constant(name: str, value: Any) -> Any:
    """`value`, which the layer will copy, and which must therefore not be meant for training."""
    if isinstance(value, list | tuple):
        return [constant(name, each) for each in value]
    if _is_meant_for_training(value):
        raise ValueError(
            f"{name!r} was given a value that tracks gradients, but the layer would copy it, and "
            "it would never train. To use its present value, pass plain numbers, as from "
            "`.detach()`. To train one of a formula's parameters, name it in `learn`, or pass one "
            "nn.Parameter to a torch layer or one nnx.Param to an NNX layer."
        )
    return value


def _is_meant_for_training(value: Any) -> bool:
    """By the marks of torch, Keras and NNX, none of which need be imported."""
    return (
        getattr(value, "requires_grad", False) is True
        or getattr(value, "trainable", False) is True
        or any(kind.__name__ == "Param" for kind in type(value).__mro__)
    )


def integer(name: str, value: Any, *, at_least: int | None = None) -> int:
    """`value` as an int."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"`{name}` must be an integer, not {value!r}.")
    if at_least is not None and int(value) < at_least:
        raise ValueError(f"`{name}` must be at least {at_least}, not {value}.")
    return int(value)


def formula(f: Formula | str, keywords: Collection[str], given: Collection[str]) -> Formula:
    """The formula behind `f`, checked against the layer's keywords and the parameters given."""
    found = get(f)
    if not found.is_unary:
        raise ValueError(
            f"This layer needs an elementwise formula, and {f!r} works along an axis. "
            "Call it as a function, or use the Gated, Maxout or KSparse layer."
        )
    check_names_are_free(found, found.defaults, lambda name: name in keywords)
    for name in given:
        if name not in found.defaults:
            raise TypeError(
                f"Unexpected keyword {name!r}: it is not one of this layer's, and {_offer(found)}."
            )
    return found


def check_names_are_free(f: Formula, names: Iterable[str], taken: Callable[[str], bool]) -> None:
    """Refuse a formula's parameter whose name the layer needs for itself."""
    for name in filter(taken, names):
        raise ValueError(
            f"{f.name} has a parameter named {name!r}, which is already a keyword or an attribute "
            "of this layer. Rename the formula's parameter."
        )


def names_to_learn(f: Formula, learn: Learn, given: Mapping[str, Any]) -> set[str]:
    """Resolve the `learn` keyword."""
    if learn is None:
        return {*f.learned, *(name for name in given if isinstance(given[name], Trainable))}
    if isinstance(learn, bool):
        return set(f.defaults) if learn else set()
    if not isinstance(learn, Iterable):
        raise TypeError(f"`learn` must be True, False or parameter names, not {learn!r}.")
    names = [learn] if isinstance(learn, str) else list(learn)
    for name in names:
        if name not in f.defaults:
            raise ValueError(f"Cannot learn {name!r}: {_offer(f)}.")
    return set(names)


def start(name: str, value: Any, features: int | None, *, is_list: bool) -> Start:
    """An initializer as it is, or numbers as an array whose last axis is the channels' or 1."""
    value = value.array if isinstance(value, Trainable) else constant(name, value)
    if callable(value):
        return value
    array = value.array if isinstance(value, Traced) else _numbers(name, value)
    shape, own_axes = array.shape, int(is_list)
    if array.ndim == own_axes:
        array = array[..., None]
    if array.ndim != own_axes + 1 or array.shape[-1] not in (1, features):
        expected = "a list of n coefficients" if is_list else "a number"
        per_channel = f"(n, {features})" if is_list else f"({features},)"
        raise ValueError(
            f"{name!r} was given shape {shape}, but must be {expected}"
            + (f" or have shape {per_channel}." if features else ", unless `features` is set.")
        )
    return array


def _numbers(name: str, value: Any) -> np.ndarray:
    # tolist reads an array of any library, device and dtype, whether or not it tracks gradients.
    array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name!r} must be a real number, an array or an initializer: {value!r}.")
    if np.isnan(array).any():
        raise ValueError(f"{name!r} was given NaN. Give it a number.")
    return array.astype(np.float64)


def check_trainable(name: str, value: Trainable, shape: tuple[int, ...] | None) -> None:
    """Refuse a parameter that cannot be the stored one, which has `shape` if it is learned."""
    if shape is None:
        raise ValueError(
            f"{name!r} was given a trainable parameter, but `learn` leaves it out. Name it in "
            "`learn`, or pass plain numbers to keep it fixed."
        )
    if tuple(value.parameter.shape) != shape:
        raise ValueError(
            f"{name!r} was given a trainable parameter of shape {tuple(value.parameter.shape)}, "
            f"but this layer stores it with shape {shape}. Create it with that shape, or pass "
            "plain numbers for the layer's own parameter to start from."
        )


def check_domain(name: str, values: np.ndarray, domain: tuple[float, float]) -> None:
    """Refuse values outside the closed interval `domain`."""
    low, high = domain
    outside = values[(values < low) | (values > high)]
    if outside.size:
        raise ValueError(
            f"{name}={outside[0]:g} is outside [{low:g}, {high:g}], the range in which it can "
            "be learned. Start it there."
        )


def _offer(f: Formula) -> str:
    if not f.defaults:
        return f"{f.name} has no parameters"
    return f"the parameters of {f.name} are {', '.join(f.defaults)}"
