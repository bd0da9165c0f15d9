"""From a layer's keywords to its spec and its parameters' starts."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import ogive
from ogive.formulas import Formula, GatedUnit, per_formula
from ogive.formulas.axes import Axis
from ogive.formulas.scores import OnScores
from ogive.layers import arguments, channels
from ogive.layers.arguments import Function, Names, Start, Trainable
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

_gated_unit = per_formula(GatedUnit)


@dataclass(frozen=True)
class Options:
    """The arguments that every layer of a formula takes, as the user gave them."""

    f: Function
    features: int | None
    axis: Axis
    learn: Names
    shared: Names
    groups: int | None
    params: Mapping[str, Any]


class _Parameters:
    """Which of a formula's parameters a layer learns, and how many values each has."""

    def __init__(self, f: Formula, options: Options, keywords: Collection[str]) -> None:
        # A formula's parameter may have one of these names, so long as the layer leaves it unset.
        also = [name for name in ("shared", "groups") if getattr(options, name) is not None]
        arguments.check_names_are_free(f, f.defaults, lambda name: name in (*keywords, *also))
        arguments.check_given(f, options.params)
        self.f, self.features = f, arguments.channel_count(options.features)
        self.axis = arguments.axes(options.axis, f, self.features)
        self.groups = arguments.group_count(options.groups, self.features)
        held = [name for name, value in options.params.items() if isinstance(value, Trainable)]
        self.learned = arguments.names("learn", options.learn, f, (*f.learned, *held))
        self.shared = arguments.names("shared", options.shared, f, self.learned & {*f.shared})

    def count(self, name: str) -> int:
        """The number of values of a parameter that is learned."""
        if self.features is None or name in self.shared:
            return 1
        return self.groups if self.groups and name in self.f.defaults else self.features

    def start(self, name: str, value: Any) -> Start:
        """What was given for a parameter, checked against the shapes that it may have."""
        counts, why = [self.count(name)], ""
        if self.features is None:
            why = ", unless `features` is set"
        elif name in self.shared:
            why = ", as the channels share it. For more values, pass a `shared` that leaves it out"
        elif name not in self.learned:
            counts.append(self.features)
        elif counts != [self.features]:
            why = ", which is one value for each of the `groups`"
        is_list = isinstance(self.f.defaults.get(name), tuple)
        return arguments.start(name, value, counts, why, is_list=is_list)


def activation(options: Options) -> Built:
    """An `Activation` layer."""
    f = ogive.get(options.f)
    if isinstance(f, GatedUnit):  # which takes a packed array too
        return gated(options, gate_first=False)
    spec, starts = _on_scores(f, options) if isinstance(f, OnScores) else _plain(f, options)
    counts = [shape[-1] for _, shape in spec.learned]
    counts += [np.shape(values)[-1] for _, values in spec.fixed_per_channel]
    if f.has_rows and spec.groups not in (None, 1, *counts):
        raise ValueError(
            f"`groups` sets how many values a parameter has, and this {f.name} layer has no "
            "parameter that it applies to. It does not split the row: for statistics of each "
            "group, reshape the input so that a group has an axis of its own."
        )
    return spec, starts


def gated(options: Options, gate_first: bool) -> Built:
    """A `Gated` layer."""
    named = ogive.get(options.f)
    f = named.formula if isinstance(named, GatedUnit) else named
    if isinstance(f, OnScores) or not (f.is_unary or len(f.inputs) == 2):
        raise ValueError(
            "Gated needs an elementwise formula of one number, or a formula of a gate and a "
            f"value, and {f.name} is neither. Use Activation for it."
        )
    arguments.integer("axis", options.axis)
    spec, starts = _plain(f, options, _GATED_KEYWORDS)
    function = _gated_unit(spec.function)
    return replace(spec, activation=named, function=function, gate_first=gate_first), starts


def normalized(
    options: Options,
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
    f = ogive.get(options.f)
    f.require_unary()
    features = arguments.integer("features", options.features, at_least=1)
    held = _Parameters(f, options, _NORMALIZED_KEYWORDS)
    readings = _reflections(f.moment_domains, held.learned)
    starts = {name: held.start(name, value) for name, value in options.params.items()}
    known = {n: channels.for_each_channel(a, features) for n, a in starts.items() if _is_known(a)}
    if scale_init is None:  # a formula may have moments at small scales only
        require_moments(f, 0.0, 1.0, known)
    else:
        require_defined(f, known)
    for name, is_learned, init in (("bias", bias, bias_init), ("scale", scale, scale_init)):
        _check_init(name, is_learned, init, depth)
        if is_learned:
            held.learned.add(name)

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
    return _assemble(whole, held, {**options.params, **values}, readings)


def _plain(f: Formula, options: Options, keywords: Collection[str] = _KEYWORDS) -> Built:
    held = _Parameters(f, options, keywords)
    return _assemble(f, held, options.params, _reflections(f.domains, held.learned))


def _on_scores(f: OnScores, options: Options) -> Built:
    """Softmax and its kin have no parameters, and their settings are counts, such as `k`."""
    try:
        inspect.signature(f).bind(None, **options.params)
    except TypeError as error:
        raise TypeError(f"The keywords of this layer do not fit {f!r}: {error}.") from None
    if "where" in options.params:
        raise TypeError(f"A layer holds no mask. Call {f.name} as a function to pass `where`.")
    for keyword, value in (("learn", options.learn), ("shared", options.shared)):
        if value and value is not True:
            raise ValueError(f"`{keyword}` cannot name {value!r}: {f.name} has no parameters.")
    features = arguments.channel_count(options.features)
    spec = Spec(
        activation=f,
        defaults=(),
        function=f,
        features=features,
        axis=arguments.axes(options.axis, f, features),
        learned=(),
        fixed=tuple((n, arguments.integer(n, value)) for n, value in options.params.items()),
        fixed_per_channel=(),
        readings=(),
        groups=arguments.group_count(options.groups, features),
    )
    return spec, {}


def _assemble(
    whole: Formula, held: _Parameters, given: Mapping[str, Any], readings: dict[str, Reading]
) -> Built:
    """Sort the parameters of `whole` into learned, fixed and fixed per channel."""
    defaults = dict(whole.defaults)
    starts, shapes, fixed, fixed_per_channel = {}, {}, {}, {}
    for name, default in whole.defaults.items():
        is_list = isinstance(default, tuple)
        start = held.start(name, given.get(name, default))
        if is_list and not callable(start) and len(start) != np.size(default):
            defaults[name] = (0.0,) * len(start)  # only the length matters: a call passes values
        if name in held.learned:
            starts[name] = start
            shapes[name] = (*np.shape(defaults[name]), held.count(name))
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
        activation=held.f,
        defaults=tuple(defaults.items()),
        function=on_stored_values(whole, tuple(defaults.items()), ordered_readings),
        features=held.features,
        axis=held.axis,
        learned=tuple(shapes.items()),
        fixed=tuple(fixed.items()),
        fixed_per_channel=tuple(fixed_per_channel.items()),
        readings=ordered_readings,
        groups=held.groups,
    )
    return spec, starts


def _reflections(domains: Mapping[str, tuple[float, float]], learned: set[str]) -> dict[str, Any]:
    return {name: domains[name] for name in learned if domains.get(name, UNBOUNDED) != UNBOUNDED}


def _frozen(array: np.ndarray) -> Any:
    return tuple(map(_frozen, array)) if array.ndim else float(array)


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
