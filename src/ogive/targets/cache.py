"""Compiled code on disk, named by its source. Any trouble with the disk only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import CodeType
from typing import Any

import platformdirs

from ogive.graph.walk import digest

MAX_BYTES = 256 << 20
_TRIM_ODDS = 256  # about one write in so many looks at the whole folder


def directory() -> Path:
    return Path(os.environ.get("OGIVE_CACHE_DIR") or platformdirs.user_cache_dir("ogive"))


def fingerprint(module: str) -> str:
    """A name for what a module does, without importing it. It is taken from the bytecode, because
    a frozen application has no source files."""
    spec: Any = importlib.util.find_spec(module)
    return digest(_content(spec.loader.get_code(module)))


def _content(value: Any) -> Any:
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, [*map(_content, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returned for this name, in this process or an earlier one."""
    try:
        path = directory() / name
    except RuntimeError:  # there is no home directory
        return build()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == _checksum(name, stored[32:]):
            return stored[32:]
    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, name)
            draft.write_bytes(_checksum(name, content) + content)
            draft.replace(path)  # atomic, so readers never see half of it
        if int.from_bytes(_checksum(name, b"")) % _TRIM_ODDS == 0:
            _trim(path.parent)
    return content


def _trim(folder: Path) -> None:
    """Delete the entries that were used longest ago, and no file that is not ours."""
    entries = []
    for path in folder.glob(f"ogive_{'?' * 32}.o"):
        with contextlib.suppress(OSError):  # another process may be trimming too
            status = path.stat()
            entries.append((max(status.st_atime, status.st_mtime), status.st_size, path))
    room = MAX_BYTES
    for _, size, path in sorted(entries, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
