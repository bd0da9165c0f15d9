"""Set up another platform, or other versions of our dependencies, and run tests there.

    python tools/platforms.py {arm,windows,oldest,newest} [pytest's arguments]

docs/platforms.md says what each needs. Environments are kept in OGIVE_PLATFORMS, or in .venv.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
HOME = Path(os.environ.get("OGIVE_PLATFORMS", ROOT / ".venv/platforms"))
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.15"
OWN_PYTHON = "{}.{}".format(*sys.version_info)  # an emulator then finds its bytecode compiled
ENGINE = ["torch", "jax", "pytest", "mpmath", "entmax"]  # what tests/engine imports
EXTRAS = ["ogive.torch", "ogive.flax", "ogive.linen", "ogive.equinox", "ogive.plotting", "blackjax"]


def run(*command, **environment):
    print("+", shlex.join(map(str, command)), flush=True)
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    if status := subprocess.run(command, cwd=ROOT, env=settings).returncode:
        sys.exit(status)


def python(name, platform, version):
    """The folder of a Python from conda-forge."""
    folder = HOME / name
    if not folder.exists():
        source = "--override-channels", "--channel", "conda-forge", "--platform", platform
        run("micromamba", "create", "--yes", "--prefix", folder, *source, f"python={version}")
    return folder


def install(*arguments):
    run("uv", "pip", "install", "--quiet", "--requirements", "pyproject.toml", *arguments)


def install_for(platform, folder):
    options = "--python", sys.executable, "--python-platform", platform, "--compile-bytecode"
    install(*options, "--target", folder, "--extra", "torch", "--extra", "jax", *ENGINE)


def arm(tests):
    folder = python("arm", "linux-aarch64", OWN_PYTHON)
    install_for("aarch64-manylinux_2_28", folder / f"lib/python{OWN_PYTHON}/site-packages")
    # As a script, so that a test can start another Python.
    script = folder / "bin/emulated"
    emulator = "qemu-aarch64-static -cpu neoverse-n1 -L /usr/aarch64-linux-gnu"
    script.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" "$(dirname "$0")/python" "$@"\n')
    script.chmod(0o755)
    run(script, "-m", "pytest", *tests, PYTHONPATH=ROOT / "src")


def windows(tests):
    folder = python("windows", "win-64", OWN_PYTHON)
    install_for("x86_64-pc-windows-msvc", folder / "Lib/site-packages")
    wine = {
        "WINEPREFIX": HOME / "wine",
        "WINEPATH": folder / "Library/bin",
        "WINEDLLOVERRIDES": "ucrtbase=n,b",  # Microsoft's C runtime, which comes with Python
        "WINEDEBUG": "-all",
    }
    run("wine", folder / "python.exe", "-m", "pytest", *tests, PYTHONPATH=ROOT / "src", **wine)


def versions(name, version, extras_options, tests):
    """Every extra, resolved by these options. The tests' own tools are the newest that fit."""
    own = python(name, "linux-64", version) / "bin/python"
    extras = [f"--extra={each}" for each in ("torch", "flax", "equinox", "plot", "demo", "bayes")]
    install("--python", own, *extras, *extras_options)
    run(own, "-c", f"import {', '.join(EXTRAS)}", PYTHONPATH=ROOT / "src")
    pins = HOME / f"{name}.txt"
    pins.write_bytes(subprocess.check_output(["uv", "pip", "freeze", "--python", own]))
    install("--python", own, "--extra=dev", "--constraints", pins)
    run(own, "-m", "pytest", *tests, PYTHONPATH=ROOT / "src")


if __name__ == "__main__":
    name, *tests = sys.argv[1:] or [""]
    match name:
        case "arm" | "windows":
            {"arm": arm, "windows": windows}[name](tests or ["tests/engine"])
        case "oldest":
            versions(name, OLDEST_PYTHON, ["--resolution=lowest-direct"], tests)
        case "newest":
            versions(name, NEWEST_PYTHON, ["--upgrade"], tests)
        case _:
            sys.exit(__doc__)
