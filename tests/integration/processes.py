"""Run a module of `scripts` in a fresh interpreter."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start(*arguments, cwd=ROOT, python=sys.executable, **environment):
    return subprocess.Popen(
        [python, *map(str, arguments)],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process printed. It must succeed; the time limit only ends a deadlock."""
    try:
        output, errors = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == 0, output + errors
    return output


def run(*arguments, **options):
    return finish(start(*arguments, **options))


def script(name, *arguments, **options):
    return run("-m", f"tests.integration.scripts.{name}", *arguments, **options)
