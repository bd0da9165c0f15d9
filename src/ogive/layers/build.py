"""From a layer's keywords to its spec and its parameters' starts."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

import ogive
from ogive.formulas import Formula
from ogive.layers import arguments
from ogive.layers.arguments import Learn, Start, Trainable
from ogive.layers.spec import Spec
from ogive.layers.storage import UNBOUNDED, Reading, on_stored_values, raw_scale
from ogive.statistics.moments import require_defined, require_moments

Built = tuple[Spec, dict[str, Start]]

# The keywords of all adapters together, so that a formula fits every framework or none.
_KEYWORDS = {
    *("f", "features", "axis", "learn", "inplace"),
    *("dtype", "device", "param_dtype", "rngs", "key"),
}
_GATED_KEYWORDS = _KEYWORDS | {"gate_first"}
_NORMALIZED_KEYWORDS = _KEYWORDS | {
    *("bias", "scale", "bias_init", "scale_init"),
    *("softplus", "norm_grad_block", "min_std", "depth"),
}


def activation(
    f: Formula | str, features: int | None, axis: int, learn: Learn, params: Mapping[str, Any]
) -> Built:
    """An `Activation` layer."""
    f = arguments.formula(f, _KEYWORDS, params)
    learned = arguments.names_to_learn(f, learn, params)
    return _assemble(f, f, features, axis, params, learned, _reflections(f.domains, learned))


def gated(
    f: Formula | str,
    features: int | None,
    axis: int,
    gate_first: bool,
    learn: Learn,
    params: Mapping[str, Any],
) -> Built:
    """A `Gated` layer."""
    f = arguments.formula(f, _GATED_KEYWORDS, params)
    spec, starts = activation(f, features, axis, learn, params)
    return replace(spec, function=ogive.gated(spec.function), gate_first=gate_first), starts


def normalized(
    f: Formula | str,
    features: int,
    axis: int,
    learn: Learn,
    params: Mapping[str, Any],
    *,
    bias: bool,
    scale: bool,
    softplus: bool,
    norm_grad_block: bool,
    bias_init: Any,
    scale_init: Any,
    min_std: float,
    depth: int | None,
) -> Built:
    """A `Normalized` layer."""
    f = arguments.formula(f, _NORMALIZED_KEYWORDS, params)
    features = arguments.integer("features", features, at_least=1)
    learned = arguments.names_to_learn(f, learn, params)
    readings = _reflections(f.moment_domains, learned)
    starts = _starts(f, features, params)
    known = {name: each for name, each in starts.items() if _is_known(each)}
    if scale_init is None:  # a formula may have moments at small scales only
        require_moments(f, 0.0, 1.0, known)
    else:
        require_defined(f, known)
    for name, is_learned, init in (("bias", bias, bias_init), ("scale", scale, scale_init)):
        _check_init(name, is_learned, init, depth)
        if is_learned:
            learned.add(name)

    values = {"bias": 0.0, "scale": 1.0}
    if depth is not None:
        values["bias"], values["scale"] = _tailored(f, depth, starts)
    if scale and softplus:
        readings["scale"] = "softplus"
        values["scale"] = raw_scale(values["scale"])
    inits = {"bias": bias_init, "scale": scale_init}
    values |= {name: init for name, init in inits.items() if init is not None}

    min_std = arguments.constant("min_std", min_std)
    whole = ogive.normalized(f, min_std=min_std, norm_grad_block=norm_grad_block)
    return _assemble(f, whole, features, axis, {**params, **values}, learned, readings)


def _assemble(
    f: Formula,
    whole: Formula,
    features: int | None,
    axis: int,
    given: Mapping[str, Any],
    learned: set[str],
    readings: dict[str, Reading],
) -> Built:
    """Sort the parameters of `whole` into learned, fixed and fixed per channel."""
    if features is not None:
        features = arguments.integer("features", features, at_least=1)
    defaults = dict(whole.defaults)
    starts, shapes, fixed, fixed_per_channel = {}, {}, {}, {}
    for name, default in whole.defaults.items():
        is_list = isinstance(default, tuple)
        start = arguments.start(name, given.get(name, default), features, is_list=is_list)
        if is_list and not callable(start) and len(start) != np.size(default):
            defaults[name] = (0.0,) * len(start)  # only the length matters: a call passes values
        if name in learned:
            starts[name] = start
            shapes[name] = (*np.shape(defaults[name]), features or 1)
            if _is_known(start) and isinstance(domain := readings.get(name), tuple):
                arguments.check_domain(name, start, domain)
        elif not _is_known(start):
            raise ValueError(
                f"{name!r} is fixed, so it needs known values, not an initializer or a traced "
                "array. Give it a number or a NumPy array, or learn it."
            )
        elif start.shape[-1] > 1:
            fixed_per_channel[name] = _frozen(start)
        elif (value := _frozen(start[..., 0])) != defaults[name]:
            fixed[name] = value  # passed at run time, so that a new value compiles nothing
        if isinstance(given.get(name), Trainable):
            arguments.check_trainable(name, given[name], shapes.get(name))
            starts[name] = given[name]

    ordered_readings = tuple(sorted(readings.items()))
    spec = Spec(
        activation=f,
        defaults=tuple(defaults.items()),
        function=on_stored_values(whole, tuple(defaults.items()), ordered_readings),
        features=features,
        axis=arguments.integer("axis", axis),
        learned=tuple(shapes.items()),
        fixed=tuple(fixed.items()),
        fixed_per_channel=tuple(fixed_per_channel.items()),
        readings=ordered_readings,
    )
    return spec, starts


def _reflections(domains: Mapping[str, tuple[float, float]], learned: set[str]) -> dict[str, Any]:
    return {name: domains[name] for name in learned if domains.get(name, UNBOUNDED) != UNBOUNDED}


def _frozen(array: np.ndarray) -> Any:
    return tuple(map(_frozen, array)) if array.ndim else float(array)


def _starts(f: Formula, features: int, params: Mapping[str, Any]) -> dict[str, Start]:
    return {
        name: arguments.start(name, value, features, is_list=isinstance(f.defaults[name], tuple))
        for name, value in params.items()
    }


def _is_known(start: Start) -> bool:
    return isinstance(start, np.ndarray)


def _tailored(f: Formula, depth: int, starts: dict[str, Start]) -> tuple[float, float]:
    values = {}
    for name, start in starts.items():
        if not _is_known(start) or (start != start[..., :1]).any():
            raise ValueError(
                f"`depth` picks one bias and scale for all channels, so {name!r} must start at "
                "one known value in all of them. Give it a number, or drop `depth`."
            )
        values[name] = _frozen(start[..., 0])
    return ogive.tailor(f, depth, **values)


def _check_init(name: str, is_learned: Any, init: Any, depth: int | None) -> None:
    if not isinstance(is_learned, bool | np.bool_):
        raise TypeError(
            f"`{name}` says whether the {name} is learned, so it is True or False, not "
            f"{is_learned!r}. Its first value goes in `{name}_init`."
        )
    if init is not None and depth is not None:
        raise ValueError(f"`depth` and `{name}_init` both set the first {name}. Drop one of them.")
    if init is not None and not is_learned:
        raise ValueError(
            f"`{name}=False` leaves no parameter for `{name}_init` to set. Drop one of them."
        )
