"""Compiled code on disk, named by its source. Any trouble with the disk only costs time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs


def directory() -> Path:
    return Path(os.environ.get("OGIVE_CACHE_DIR") or platformdirs.user_cache_dir("ogive"))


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
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()
