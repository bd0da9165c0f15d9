"""How a layer's parameters line up with the channels of its inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

from ogive.formulas import Formula
from ogive.frameworks import shapes
from ogive.frameworks.views import SAME, View, Views

Array = Any

_VECTOR, _LONG_AXIS = 16, 64  # in entries
_RANKS = range(65)  # as many axes as an array can have
_TRAILING_ONES = tuple(View(inner=(1,) * count) for count in _RANKS)
_MOVED_LAST = tuple(View(depth=depth) for depth in _RANKS)


def views(
    f: Formula,
    others: Sequence[Array],
    params: Mapping[str, Any],
    features: int,
    groups: int | None,
    after: int,
) -> Views:
    """The views for `f.on_views`, where the channels have `after` axes behind them.

    `others` are the inputs after the first. The last axis of each array in `params` has one value,
    one for each group or one for each channel. Pass `groups` only if `should_split`.
    """
    if f.has_rows:
        whole, per_channel = _MOVED_LAST[after], SAME
    elif groups is None:
        whole, per_channel = SAME, _TRAILING_ONES[after]
    else:  # the channels' axis becomes two, and a group's value is shared along the second
        split = groups, features // groups
        whole = View((features,), split, after)
        per_channel = View((features,), split + (1,) * after)
    found: Views = (whole,)
    for other in others:
        found += (whole if whole is SAME else _like(whole, other, features, after),)
    for name, value in params.items():
        is_coarser = groups is not None and _length(value, 0) != features
        view = _TRAILING_ONES[after + 1] if is_coarser else per_channel
        found += (view,) * len(value) if type(f.defaults[name]) is tuple else (view,)
    return found + (whole,) * (f.outputs or 1)


def views_of_arrays(count: int, after: int) -> Views:
    """`views` for one input, one output and this many arrays with a value for each channel."""
    return (SAME, *[_TRAILING_ONES[after]] * count, SAME) if after else ()


def should_split(f: Formula, features: int, groups: int) -> bool:
    """Whether to give the groups an axis of their own, rather than repeat their values.

    A row must stay one axis. And a long axis that is cut into runs shorter than a vector makes
    a kernel several times as slow, if it is the innermost.
    """
    return not f.has_rows and (features < _LONG_AXIS or features // groups >= _VECTOR)


def for_each_channel(array: Array, features: int) -> Array:
    """A parameter with each group's value repeated for its channels."""
    *lists, count = array.shape
    if count in (1, features):
        return array
    return shapes.repeated(array[..., None], -1, features // count).reshape((*lists, features))


def _like(whole: View, other: Array, features: int, after: int) -> View:
    """The view of an input that broadcasts against one whose view is `whole`."""
    if other is None:  # the second half of a packed array
        return whole
    length = _length(other, after)
    if length == features:
        return whole
    if length not in (None, 1):
        raise ValueError(
            f"This layer has features={features}, but an input of shape {tuple(other.shape)} has "
            f"{length} channels. Give it {features}, or 1 if the channels share it."
        )
    if whole.depth:
        return View(depth=after, padding=max(0, after + 1 - getattr(other, "ndim", 0)))
    return View(inner=(1,), after=after) if length and whole.inner else SAME


def _length(value: Any, after: int) -> int | None:
    """That of the axis with `after` axes behind it, if there is one."""
    return value.shape[-1 - after] if getattr(value, "ndim", 0) > after else None
