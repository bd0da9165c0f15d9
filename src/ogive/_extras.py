"""Errors that name the extra to install, or say that what is installed is broken."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the import of an optional dependency, so that its failure names the cure."""
    try:
        yield
    except (ImportError, AttributeError) as error:
        package = (error.name or "").partition(".")[0]
        is_missing = isinstance(error, ModuleNotFoundError) and package
        if is_missing and importlib.util.find_spec(package) is None:
            raise ModuleNotFoundError(
                f"This part of ogive needs an optional dependency that is missing ({error}). "
                f"Install ogive with its '{extra}' extra: ogive[{extra}].",
                name=error.name,
            ) from error
        raise ImportError(
            f"The packages of ogive's '{extra}' extra are installed, but do not import ({error}). "
            "Their versions probably do not fit together. Upgrade the package that the traceback "
            "ends in, or go back to an earlier release of the one that it imports."
        ) from error
