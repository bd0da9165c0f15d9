"""Record a Python function as a graph, by running it once for each way through its branches."""

from __future__ import annotations

from collections.abc import Callable

from ogive.graph.node import Node, Operand, TraceError, decide, number, select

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
        return explore({})
    except TraceError as error:
        raise TraceError(f"cannot trace {name}: {error}.") from error
    except Exception as error:
        raise TraceError(
            f"cannot trace {name}: it raised {type(error).__name__} ({error}). A formula is "
            "called on symbols, once for each branch. It may use arithmetic, comparisons, `if`, "
            "ogive.math and other formulas, but not math, NumPy, torch or JAX."
        ) from error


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

    token = decide.set(answer)
    try:
        result = run()
    finally:
        decide.reset(token)
    if result is None or isinstance(result, tuple | list):
        raise TraceError(f"a branch returns {result!r}. Return one number on every path")
    return number(result)
