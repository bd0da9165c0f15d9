"""Checks on a layer's arguments, made when it is built."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from ogive.formulas import Formula
from ogive.formulas.axes import Axis

Function = Callable[..., Any] | str
"""Whatever `ogive.get` takes."""
Names = bool | str | Iterable[str] | None
"""Some of a formula's parameters, all, none, or with None those that it declares."""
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


def axes(axis: Any, f: Formula, features: int | None) -> Axis:
    """One axis. A row may also have several, or with None all."""
    if not f.has_rows or not (axis is None or isinstance(axis, tuple | list)):
        return integer("axis", axis)
    if axis is not None and len(axis) == 1:
        return integer("axis", axis[0])
    if features is not None:
        raise ValueError(
            f"`features` counts the channels on one axis, but axis={axis} is not one. Leave out "
            f"`features`, so that each parameter has one value, or call {f.name} as a function "
            "with parameters of any shape."
        )
    return None if axis is None else tuple(integer("axis", each) for each in axis)


def channel_count(features: Any) -> int | None:
    """The keyword `features`."""
    return None if features is None else integer("features", features, at_least=1)


def group_count(groups: Any, features: int | None) -> int | None:
    """The number of equal runs that the channels are split into."""
    if groups is None:
        return None
    count = integer("groups", groups, at_least=1)
    if features is None:
        raise ValueError("`groups` splits the channels, so it needs their number. Set `features`.")
    if features % count:
        raise ValueError(
            f"groups={count} does not divide features={features}. It is the number of groups, "
            "which all have the same size, so choose a divisor."
        )
    return count


def check_given(f: Formula, given: Iterable[str]) -> None:
    """Refuse a keyword that is neither the layer's nor a parameter of its formula."""
    for name in given:
        if name in f.inputs:
            raise TypeError(f"{name!r} is an input of {f.name}. Pass it when you call the layer.")
        if name not in f.defaults:
            raise TypeError(
                f"Unexpected keyword {name!r}: it is not one of this layer's, and {_offer(f)}."
            )


def check_names_are_free(f: Formula, names: Iterable[str], taken: Callable[[str], bool]) -> None:
    """Refuse a formula's parameter whose name the layer needs for itself."""
    for name in filter(taken, names):
        raise ValueError(
            f"{f.name} has a parameter named {name!r}, which is already a keyword or an attribute "
            "of this layer. Rename the formula's parameter."
        )


def names(keyword: str, value: Names, f: Formula, default: Iterable[str]) -> set[str]:
    """The parameters of f that the keyword `learn` or `shared` chooses."""
    if value is None:
        return set(default)
    if isinstance(value, bool):
        return set(f.defaults) if value else set()
    if not isinstance(value, Iterable):
        raise TypeError(f"`{keyword}` must be True, False or parameter names, not {value!r}.")
    chosen = [value] if isinstance(value, str) else list(value)
    for name in chosen:
        if name not in f.defaults:
            raise ValueError(f"`{keyword}` cannot name {name!r}: {_offer(f)}.")
    return set(chosen)


def start(name: str, value: Any, counts: Collection[int], why: str, *, is_list: bool) -> Start:
    """An initializer as it is, or numbers as an array whose last length is 1 or in `counts`.

    `why` ends the error message, with the reason for those counts.
    """
    value = value.array if isinstance(value, Trainable) else constant(name, value)
    if callable(value):
        return value
    array = value.array if isinstance(value, Traced) else _numbers(name, value)
    shape, own_axes = array.shape, int(is_list)
    if array.ndim == own_axes:
        array = array[..., None]
    if array.ndim != own_axes + 1 or array.shape[-1] not in (1, *counts):
        expected = ["a list of n coefficients" if is_list else "a number"]
        expected += [
            f"have shape (n, {count})" if is_list else f"have shape ({count},)"
            for count in sorted({*counts} - {1})
        ]
        raise ValueError(
            f"{name!r} was given shape {shape}, but must be {' or '.join(expected)}{why}."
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
