"""Remembering results without keeping everything alive, as a search makes formulas without end.

What is computed from a formula or a program is kept in its `Memo`, and goes when it does. A
`Registry` finds such objects by name while somebody holds them. Any other cache is `recent`.
"""

from __future__ import annotations

import collections
import functools
import os
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast

recent = functools.lru_cache(maxsize=256)
_per_owner = functools.lru_cache(maxsize=1024)


def fork_safe_lock() -> Any:
    """A reentrant lock that is free in a child, where the thread that held it does not exist."""
    lock: Any = threading.RLock()
    if os.name == "posix":
        os.register_at_fork(after_in_child=lock._at_fork_reinit)
    return lock


class Memo(dict[Callable[..., Any], Callable[..., Any]]):
    """`owner.memo[function](*args)` is `function(owner, *args)`, remembered."""

    def __init__(self, owner: object) -> None:
        self._owner = owner

    def __missing__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.setdefault(function, _per_owner(functools.partial(function, self._owner)))


def memoized[F: Callable[..., Any]](function: F) -> F:
    """Remember the results in the `memo` of the first argument."""

    @functools.wraps(function)
    def wrapper(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        return owner.memo[function](*args, **kwargs)

    return cast(F, wrapper)


class Registry[T]:
    """One object for each key, for as long as somebody holds it or it is among the `keep` newest.

    Those spare a loop that makes the same thing again and again.
    """

    def __init__(self, keep: int = 0) -> None:
        self._objects: weakref.WeakValueDictionary[Hashable, T] = weakref.WeakValueDictionary()
        self._newest: collections.deque[T] = collections.deque(maxlen=keep)
        self._lock = fork_safe_lock()

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, key: Hashable) -> T:
        return self._objects[key]

    def get(self, key: Hashable) -> T | None:
        return self._objects.get(key)

    def intern(self, key: Hashable, make: Callable[[], T]) -> T:
        """The object with this key, which `make` gives if there is none."""
        found = self._objects.get(key)
        if found is None:
            new = make()
            with self._lock:
                found = self._objects.setdefault(key, new)
            self._newest.append(found)
        return found
