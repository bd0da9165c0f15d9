"""How large a graph may be, and how much work may go into one before it is refused."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

MAX_NODES = 10_000  # in a formula
MAX_LOWERED = 20_000  # in a kernel
MAX_STEPS = 150_000  # in one job, such as tracing. Each node counts each time that it is asked for.

_steps_left: ContextVar[list[int] | None] = ContextVar("steps_left", default=None)


class TraceError(TypeError, ValueError):
    """A formula does something that cannot be recorded as a graph."""


class ScopeError(TraceError):
    """An inner formula uses a symbol of the one around it."""


def too_large(reason: str) -> TraceError:
    return TraceError(
        f"the formula is too large: {reason}. Use fewer steps or coefficients, or split it into "
        "formulas that are called one after the other on arrays"
    )


@contextlib.contextmanager
def one_job() -> Iterator[None]:
    """Count the steps inside. A job within another shares its count."""
    token = _steps_left.set(_steps_left.get() or [MAX_STEPS])
    try:
        yield
    finally:
        _steps_left.reset(token)


def count_step() -> None:
    if left := _steps_left.get():
        left[0] -= 1
        if left[0] < 0:
            raise too_large(
                f"to trace, differentiate or compile it takes more than {MAX_STEPS:,} steps"
            )
