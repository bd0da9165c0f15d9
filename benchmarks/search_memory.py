"""The memory of a search that makes formulas and drops them. Linux only.

python -m benchmarks.search_memory numbers 100000
python -m benchmarks.search_memory numpy 3000
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path
from typing import Any

import numpy as np

import ogive as og


def candidate(index: int) -> og.Formula[...]:
    shift = 1 + index / 1024
    return og.activation(lambda x, a=0.5: x * x + shift if x > a else a * x)


def on_numbers(f: og.Formula[...]) -> Any:
    return f(1.0), f.derivative()(1.0)


def on_numpy(f: og.Formula[...]) -> Any:
    return f(np.ones(8, np.float32))


def with_moments(f: og.Formula[...]) -> Any:
    return og.moments(f)


def in_torch_layer(f: og.Formula[...]) -> Any:
    import torch

    from ogive.torch import Activation

    return Activation(f, 8, learn=["a"])(torch.ones(2, 8)).sum().backward()


def under_jax_jit(f: og.Formula[...]) -> Any:
    import jax

    return jax.jit(f)(np.ones(1 << 16, np.float32))  # large enough to get a kernel


USES = {
    "numbers": on_numbers,
    "numpy": on_numpy,
    "moments": with_moments,
    "torch": in_torch_layer,
    "jax": under_jax_jit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("use", choices=USES)
    parser.add_argument("count", type=int)
    arguments = parser.parse_args()
    print("formulas  resident MB  memory maps")
    for index in range(1, arguments.count + 1):
        USES[arguments.use](candidate(index))
        if index == 1 or index % max(1, arguments.count // 10) == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            maps = Path("/proc/self/maps").read_text().count("\n")
            megabytes = pages * os.sysconf("SC_PAGE_SIZE") / 1e6
            print(f"{index:8}  {megabytes:11.1f}  {maps:11}", flush=True)


if __name__ == "__main__":
    main()
