"""Finding the library that a function is written for, and holding it to one result."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

from ogive.graph.limits import ScopeError
from ogive.graph.node import Node, TraceError, decide, observer, refusals, refuse
from ogive.spellings.matching import are_alike
from ogive.spellings.private import autograd_nodes_made

_PROBES = [
    ("torch", "TorchProbe"),
    ("torch", "NumbersProbe"),
    ("numpy", "NumpyProbe"),
    ("jax", "JaxProbe"),
]
# The first gives the formula. The others show that it would be the same for other arrays.
_RANKS_AND_DTYPES = ((4, "float64"), (2, "float32"), (3, "float32"))
_TORCH_SIGNS = ("__torch_function__", "check_autograd")  # what refuses a node on torch's behalf
_explained = ContextVar("explained", default=0)  # of the nodes that autograd has made


def on_nodes(
    function: Callable[..., Any],
    arrays: Sequence[Node | None],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)` for nodes, in whichever spelling it is written.

    The nodes in `arrays` stand for whole arrays, and the others for parameters.
    """
    before = _unexplained_nodes()
    try:
        return _in_any_spelling(function, arrays, args, kwargs)
    finally:  # a formula that calls this one has not made them
        _explained.set(autograd_nodes_made() - before)


def _in_any_spelling(function: Any, arrays: Sequence[Node | None], args: Any, kwargs: Any) -> Any:
    try:
        with _attempt(), _with_autograd_watched():
            return function(*args, **kwargs)
    except ScopeError:  # which no other spelling can cure
        raise
    except Exception as error:
        failure, best = error, 0
    is_torch = any(frame.f_code.co_name in _TORCH_SIGNS for frame in _frames(failure))
    for library, probe in _PROBES:
        if not sys.modules.get(library) or (is_torch and library != "torch"):
            continue
        kind = getattr(importlib.import_module(f"{__package__}.{library}"), probe)
        try:
            return _probed(kind, function, args, kwargs, arrays)
        except Exception as error:
            if (weight := _weight(error, library, is_torch)) > best:
                failure, best = error, weight
    raise failure


def _unexplained_nodes() -> int:
    return autograd_nodes_made() - _explained.get()


def _weight(error: Exception, library: str, is_written_for_it: bool) -> int:
    """How much an error tells. A library rejects the stand-ins of another for their type."""
    if isinstance(error, TraceError):
        return 2
    homes = {frame.f_globals.get("__package__") for frame in _frames(error)}
    if library == "jax":
        from ogive.frameworks.jax.private import PACKAGE

        is_written_for_it |= PACKAGE in homes
    return int(is_written_for_it or not isinstance(error, TypeError | AttributeError))


def _probed(kind: Any, function: Any, args: Any, kwargs: Any, arrays: Sequence[Node | None]) -> Any:
    first, *others = (kind(rank, dtype) for rank, dtype in _RANKS_AND_DTYPES)

    def run(probe: Any, answer: Callable[[Node], bool]) -> Any:
        def lifted(value: Any) -> Any:
            if type(value) is Node:
                is_array = any(value is each for each in arrays)
                return probe.stand_in(value, probe.shape if is_array else ())
            return tuple(map(lifted, value)) if isinstance(value, tuple) else value

        watched = contextlib.nullcontext() if probe.follows_autograd else _with_autograd_watched()
        with _attempt(), watched, _set(decide, answer), probe.running():
            named = {name: lifted(value) for name, value in kwargs.items()}
            return probe.result(function(*map(lifted, args), **named), arrays[0])

    ask = decide.get()
    answers: list[tuple[Node, bool]] = []

    def record(test: Node) -> bool:
        answers.append((test, ask(test)))
        return answers[-1][1]

    def replay(recorded: Iterator[tuple[Node, bool]], tolerance: float, test: Node) -> bool:
        earlier, answer = next(recorded, (None, False))
        _require_alike(earlier, test, tolerance)
        return answer

    result = run(first, record)
    finished = first.finished(result)
    halves = [kind(2, dtype) for dtype in kind.halves if first.may_test_for_half]
    for probe in (*others, *halves):
        tolerance = 2e-2 if probe in halves else 1e-6
        other = run(probe, functools.partial(replay, iter(answers), tolerance))
        # A built-in may choose its constants by the dtype, which ours does not.
        if not _are_alike(result, other, tolerance):
            _require_alike(finished, probe.finished(other), tolerance)
    return finished


def _are_alike(a: Any, b: Any, tolerance: float) -> bool:
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_are_alike, a, b, [tolerance] * len(a)))
    return are_alike(a, b, tolerance) if type(a) is Node else repr(a) == repr(b)


def _require_alike(a: Any, b: Any, tolerance: float) -> None:
    if not _are_alike(a, b, tolerance):
        refuse(
            "it computes something else when it is called again, with another shape and dtype. A "
            "formula cannot depend on those, on random numbers or on state. A row's length is the "
            "sum of ones_like(x) along it. Pass any other such value as a parameter"
        )


@contextlib.contextmanager
def _set(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def _attempt() -> Iterator[None]:
    """Raise what was refused inside, even if the function caught it, and leave no record of it."""
    caught: list[TraceError] = []
    with _set(refusals, caught), _set(observer, None):
        try:
            yield
        except Exception:
            if not caught:
                raise
    if caught:
        raise caught[0]


@contextlib.contextmanager
def _with_autograd_watched() -> Iterator[None]:
    """Plain arithmetic takes any symbol, also where torch would change its derivative."""
    torch = sys.modules.get("torch")
    if torch is None:
        yield
        return

    before = _unexplained_nodes()

    def check_autograd() -> None:
        is_in_function = sys._getframe(2).f_globals.get("__name__") == "torch.autograd.function"
        if not torch.is_grad_enabled() or is_in_function or _unexplained_nodes() != before:
            refuse("it uses torch's autograd on something that is not a tensor")

    with torch.enable_grad(), _set(observer, check_autograd):
        yield
        check_autograd()


def _frames(error: Exception) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
