"""Record a Python function as a graph, by running it once for each way through its branches."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ogive.graph.calls import inline_calls
from ogive.graph.limits import MAX_NODES, one_job, too_large
from ogive.graph.node import (
    Node,
    TraceError,
    decide,
    is_asked_by_formula,
    number,
    refusals,
    refuse,
    select,
)
from ogive.graph.walk import size
from ogive.memo import fork_safe_lock

MAX_PATHS = 256
MAX_DECISIONS = 64


class Traced(NamedTuple):
    nodes: tuple[Node, ...]
    length: int | None  # of the tuple that was returned, if it was one

    def as_returned(self, results: Sequence[Any]) -> Any:
        return results[0] if self.length is None else tuple(results)


def trace(run: Callable[[], Any], name: str) -> Traced:
    """The graphs of what `run` returns, with each `if` on a symbol joined by a select."""
    paths = 0

    def explore(settled: dict[Node, bool]) -> Traced:
        nonlocal paths
        paths += 1
        if paths > MAX_PATHS:
            raise TraceError(
                f"there are more than {MAX_PATHS} ways through its branches. Write independent "
                "choices with ogive.math.where, max, min or clip, which do not multiply"
            )
        taken = dict(settled)
        result = _run_path(run, taken)
        # Every new test was answered "yes". Go back through them and add the other side.
        while len(taken) > len(settled):
            test, _ = taken.popitem()
            result = _joined(test, result, explore(taken | {test: False}))
        return result

    try:
        with one_job():
            traced = explore({})
            # The first count is quick, but takes no account of what calls share.
            if (
                size(traced.nodes) > MAX_NODES
                and (count := size(inline_calls(traced.nodes))) > MAX_NODES
            ):
                raise too_large(f"it has {count:,} operations, and the limit is {MAX_NODES:,}")
        return traced
    except TraceError as error:
        raise TraceError(f"cannot trace {name}: {str(error).rstrip('.')}.") from error
    except Exception as error:
        raise TraceError(
            f"cannot trace {name}: it raised {type(error).__name__} ({error}). A formula is "
            "called on symbols, once for each branch. It may use arithmetic, comparisons, `if`, "
            "ogive.math, other formulas, and the functions of one of torch, JAX and NumPy."
        ) from error


class _NoLookups:
    """While a user's function is traced, it may not hash a symbol: `x in {0, 1}` would be false.

    The check is not there for good, because every walk of a graph would pay for it.
    """

    def __init__(self) -> None:
        self._lock, self._users = fork_safe_lock(), 0

    def __enter__(self) -> None:
        self._count(1)

    def __exit__(self, *_: object) -> None:
        self._count(-1)

    def _count(self, change: int) -> None:
        with self._lock:
            self._users += change
            Node.__hash__ = _checked_hash if self._users else object.__hash__  # type: ignore


def _checked_hash(symbol: Node) -> int:
    if sys._getframe(1).f_globals.get("__package__") != __package__ and is_asked_by_formula(()):
        refuse(
            "it looks up an argument in a set, a dictionary or a cache, which needs its value. "
            "Compare with ==, or use a tuple, as in `x in (0, 1)`"
        )
    return object.__hash__(symbol)


no_lookups = _NoLookups()


def _joined(test: Node, yes: Traced, no: Traced) -> Traced:
    if yes.length != no.length:
        raise TraceError("its branches return different numbers of results. Return as many on each")
    return Traced(tuple(map(functools.partial(select, test), yes.nodes, no.nodes)), yes.length)


def _run_path(run: Callable[[], Any], taken: dict[Node, bool]) -> Traced:
    asked = 0

    def answer(test: Node) -> bool:
        nonlocal asked
        if test.op == "flag":
            return bool(test.payload)
        if test.op == "not":
            return not answer(test.args[0])
        asked += 1
        if len(taken) >= MAX_DECISIONS or asked > MAX_DECISIONS**2:
            raise TraceError(
                f"it tests its arguments more than {MAX_DECISIONS} times on one path, as a loop "
                "on a symbol does. Give the loop a fixed number of steps"
            )
        return taken.setdefault(test, True)

    caught: list[TraceError] = []
    tokens = decide.set(answer), refusals.set(caught)
    try:
        result = run()
    finally:
        decide.reset(tokens[0])
        refusals.reset(tokens[1])
    if caught:  # the path that it took then says nothing about what it does with numbers
        raise caught[0]
    is_tuple = type(result) is not Node and isinstance(result, tuple | list)
    results = result if is_tuple else [result]
    if not results or any(each is None or type(each) in (tuple, list) for each in results):
        raise TraceError(
            f"a branch returns {result!r}. Return a number, or a tuple of numbers, on every path"
        )
    return Traced(tuple(map(number, results)), len(results) if is_tuple else None)
