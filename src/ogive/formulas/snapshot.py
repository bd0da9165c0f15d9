"""A function as it is now, for a formula with lists, which is traced again for each length."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import site
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ogive.graph.node import TraceError

_INSTALLED = tuple(site.getsitepackages())
_PLAIN = (int, float, str, np.number, type(None))


class Snapshot:
    """Copies of the user's functions, with the variables and the containers that they read.

    Other objects cannot be copied safely, so those of their attributes that the code names are
    watched.
    """

    def __init__(self, function: Callable[..., Any], *others: Any) -> None:
        self._home = _package(function)
        self._copies: dict[int, tuple[Any, Any]] = {}  # with the original, whose id it keeps taken
        self._names = {"__call__"}
        self._objects: list[Any] = []
        self._watched: dict[tuple[int, str], tuple[Any, Any]] = {}
        self.values = self._copy((function, *others))
        while self._watch_more():
            pass

    def require_unchanged(self) -> None:
        for (_, name), (owner, then) in self._watched.items():
            now = inspect.getattr_static(owner, name, None)
            if then != _state(now, owner):
                raise TraceError(
                    f"the attribute {name} has changed since the formula was made, and lists of a "
                    "new length would see that. Read it into a variable before the decorator"
                )

    def _copy(self, value: Any) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value  # what a cycle finds
            self._copies[id(value)] = value, self._new(value)
        return self._copies[id(value)][1]

    def _new(self, value: Any) -> Any:
        kind = type(value)
        if kind is FunctionType:
            return self._function(value) if self._is_users(value) else value
        if kind is MethodType:
            return MethodType(self._copy(value.__func__), self._copy(value.__self__))
        if kind is functools.partial:
            return kind(*self._copy((value.func, *value.args)), **self._copy(value.keywords))
        if kind in (list, tuple):
            return kind(map(self._copy, value))
        if kind is dict:
            return {key: self._copy(each) for key, each in value.items()}
        if isinstance(value, np.ndarray | list | dict | set | deque):
            return copy.copy(value)
        if self._is_users(value) or not (callable(value) or kind is ModuleType):
            self._objects.append(value)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        names = set(_names(function.__code__))
        self._names |= names
        scope = {key: each for key, each in function.__globals__.items() if key.startswith("__")}
        cells = tuple(CellType() for _ in function.__closure__ or ())
        new = FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._copies[id(function)] = function, new
        scope.update(
            {
                name: self._copy(function.__globals__[name])
                for name in names & {*function.__globals__}
            }
        )
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                cell.cell_contents = self._copy(original.cell_contents)
        new.__defaults__, new.__kwdefaults__ = self._copy(
            (function.__defaults__, function.__kwdefaults__)
        )
        new.__dict__.update(function.__dict__)
        self._objects.append(new)
        return new

    def _watch_more(self) -> bool:
        """One round. A method that it finds may name further attributes."""
        before = len(self._watched)
        for owner in list(self._objects):
            for name in list(self._names):
                value = inspect.getattr_static(owner, name, self)
                if value is not self and (id(owner), name) not in self._watched:
                    self._watched[id(owner), name] = owner, _state(value, owner)
                    self._copy(getattr(value, "fget", None) or getattr(value, "__func__", value))
        return len(self._watched) > before

    def _is_users(self, value: Any) -> bool:
        package = _package(value)
        if package == "ogive" or package in sys.stdlib_module_names:
            return False
        file = getattr(sys.modules.get(package), "__file__", None) or ""
        return package == self._home or not file.startswith(_INSTALLED)


def _package(value: Any) -> str:
    value = value.func if isinstance(value, functools.partial) else value
    if isinstance(value, ModuleType):
        return value.__name__.partition(".")[0]
    named = value if isinstance(value, FunctionType | MethodType | type) else type(value)
    return (named.__module__ or "").partition(".")[0]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _state(value: Any, owner: Any) -> Any:
    """What an attribute holds, as plain data that a change in place does not reach."""
    if inspect.ismemberdescriptor(value) and not isinstance(owner, type):  # a slot
        value = getattr(owner, value.__name__, None)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, dict):
        return [(key, _state(each, None)) for key, each in value.items()]
    if isinstance(value, list | tuple | set | deque):
        return [_state(each, None) for each in value]
    return repr(value) if isinstance(value, _PLAIN) else id(value)
