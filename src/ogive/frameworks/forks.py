"""Whether this process is a fork, which inherits its parent's OpenMP team but not its threads."""

import os
import sys
from pathlib import Path

_IMPORTING_PROCESS = os.getpid()
_FORKED_WITHOUT_EXEC = 0x40  # PF_FORKNOEXEC, among the flags in /proc/self/stat


def is_forked() -> bool:
    """On Linux this is also true of a fork that took place before ogive was imported."""
    status = Path("/proc/self/stat")
    if sys.platform == "linux" and status.exists():
        flags = status.read_bytes().rpartition(b")")[2].split()[6]
        return bool(int(flags) & _FORKED_WITHOUT_EXEC)
    return os.getpid() != _IMPORTING_PROCESS
