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
OLDEST_PYTHON, NEWEST_PYTHON = "3.12", "3.15"
OWN_PYTHON = "{}.{}".format(*sys.version_info)  # an emulator then finds its bytecode compiled
ENGINE = ["torch", "jax", "pytest", "mpmath", "entmax"]  # what tests/engine imports
EXTRAS = ["ogive.torch", "ogive.flax", "ogive.linen", "ogive.equinox", "ogive.plotting", "blackjax"]
NEOVERSE_N1 = """\
Features\t: fp asimd aes pmull sha1 sha2 crc32 atomics fphp asimdhp cpuid asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x4
CPU part\t: 0xd0c
CPU revision\t: 1
"""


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


def arm_root():
    """The emulator looks here first for each file. torch crashes if Linux describes an x86."""
    root = HOME / "arm-root"
    files = {"proc/cpuinfo": ""}
    for index in range(os.cpu_count()):
        files["proc/cpuinfo"] += f"processor\t: {index}\n{NEOVERSE_N1}\n"
        files[f"sys/devices/system/cpu/cpu{index}/regs/identification/midr_el1"] = "0x414fd0c1\n"
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    if not (root / "lib").is_symlink():
        (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    return root


def arm(tests):
    folder = python("arm", "linux-aarch64", OWN_PYTHON)
    install_for("aarch64-manylinux_2_28", folder / f"lib/python{OWN_PYTHON}/site-packages")
    # As a script, so that a test can start another Python.
    script = folder / "bin/emulated"
    emulator = f"qemu-aarch64-static -cpu neoverse-n1 -L {shlex.quote(str(arm_root()))}"
    script.write_text(f'#!/bin/sh\nexec {emulator} -0 "$0" "$(dirname "$0")/python" "$@"\n')
    script.chmod(0o755)
    run(script, "-m", "pytest", *tests, PYTHONPATH=ROOT / "src")


def windows(tests):
    folder = python("windows", "win-64", OWN_PYTHON)
    install_for("x86_64-pc-windows-msvc", folder / "Lib/site-packages")
    runtimes = ",".join(path.stem for path in folder.glob("*140*.dll")) + ",ucrtbase"
    wine = {
        "WINEPREFIX": HOME / "wine",
        "WINEPATH": folder / "Library/bin",
        # Microsoft's runtimes come with Python. Wine's lack what NumPy and JAX need.
        "WINEDLLOVERRIDES": f"{runtimes}=n,b;winedbg.exe=d",
        "WINEDEBUG": "-all",
        "KMP_AFFINITY": "disabled",  # Wine cannot tell torch's OpenMP about NUMA nodes
    }
    run("wine", folder / "python.exe", "-m", "pytest", *tests, PYTHONPATH=ROOT / "src", **wine)


def versions(name, version, extras_options, tests):
    """Every extra, resolved by these options. The tests' own tools are the newest that fit."""
    own = python(name, "linux-64", version) / "bin/python"
    extras = [f"--extra={each}" for each in ("torch", "flax", "equinox", "plot", "demo", "bayes")]
    install("--python", own, *extras, *extras_options)
    run(own, "-c", f"import {', '.join(EXTRAS)}", PYTHONPATH=ROOT / "src")
    pins = HOME / f"{name}.txt"
    listing = "uv", "pip", "list", "--format=freeze", "--python", own
    pins.write_bytes(subprocess.check_output(listing))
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
