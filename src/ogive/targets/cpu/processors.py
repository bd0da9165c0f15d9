"""How many threads this process can keep busy, and how large their cache is."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath


def thread_limit() -> int:
    """The processors that it may use, or fewer if a quota or OMP_NUM_THREADS says so."""
    available = os.cpu_count() or 1
    if sys.platform == "linux":
        available = math.ceil(min(len(os.sched_getaffinity(0)), quota(Path("/"))))
    wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    return max(1, min(available, int(wanted))) if wanted.isdecimal() else available


@functools.cache
def quota(root: Path) -> float:
    """The processors' worth of time that Linux allows, as in `docker run --cpus`. It may be inf."""
    least = math.inf
    for group in _control_groups(root):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:  # versions 2 and 1
            with contextlib.suppress(OSError, ValueError):  # no such file, or it says "max"
                text = b" ".join((group / name).read_bytes() for name in names)
                time, period = map(int, text.split())
                least = min(least, time / period) if time > 0 else least
    return least


def _control_groups(root: Path) -> Iterator[Path]:
    """The process's own and all above it. A container may see only its own, at the top."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount, own = root / "sys/fs/cgroup" / controllers, PurePosixPath(path.lstrip("/"))
                yield from (mount / each for each in (own, *own.parents))


def last_cache_bytes() -> int:
    """The size of the processor's third cache, or 0 where the system does not say."""
    size = Path("/sys/devices/system/cpu/cpu0/cache/index3/size")
    text = size.read_text().strip() if os.access(size, os.R_OK) else ""
    return 1024 * int(text[:-1]) if text.endswith("K") else 0
