"""Record a Python function as a graph, by running it once for each way through its branches."""

from __future__ import annotations

import sys
from collections.abc import Callable

from ogive.graph.calls import inline_calls
from ogive.graph.limits import MAX_NODES, one_job, too_large
from ogive.graph.node import (
    Node,
    Operand,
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


def trace(run: Callable[[], Operand], name: str) -> Node:
    """The graph of what `run` returns, with each `if` on a symbol joined by a select."""
    paths = 0

    def explore(settled: dict[Node, bool]) -> Node:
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
            result = select(test, result, explore(taken | {test: False}))
        return result

    try:
        with one_job():
            graph = explore({})
            # The first count is quick, but takes no account of what calls share.
            if size([graph]) > MAX_NODES and (count := size(inline_calls([graph]))) > MAX_NODES:
                raise too_large(f"it has {count:,} operations, and the limit is {MAX_NODES:,}")
        return graph
    except TraceError as error:
        raise TraceError(f"cannot trace {name}: {str(error).rstrip('.')}.") from error
    except Exception as error:
        raise TraceError(
            f"cannot trace {name}: it raised {type(error).__name__} ({error}). A formula is "
            "called on symbols, once for each branch. It may use arithmetic, comparisons, `if`, "
            "ogive.math and other formulas, but not math, NumPy, torch or JAX."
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


def _run_path(run: Callable[[], Operand], taken: dict[Node, bool]) -> Node:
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
    if result is None or isinstance(result, tuple | list):
        raise TraceError(f"a branch returns {result!r}. Return one number on every path")
    return number(result)
