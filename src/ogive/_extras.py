"""Errors that name the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its absence names the cure."""
    try:
        yield
    except ImportError as error:
        raise ModuleNotFoundError(
            f"This part of ogive needs an optional dependency that failed to import ({error}). "
            f"Install ogive with its '{extra}' extra: ogive[{extra}].",
            name=error.name,
        ) from error
