"""Compile a plan's kernels with Triton and launch them, given addresses and a stream."""

from __future__ import annotations

import dataclasses
import linecache
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

from ogive.graph.walk import digest
from ogive.memo import recent
from ogive.targets.geometry import ITEM_SIZES
from ogive.targets.gpu.plan import Plan, Step
from ogive.targets.gpu.source import Kernel, source
from ogive.targets.planner import Place

_FLOAT, _INTEGER = struct.Struct("d"), struct.Struct("q")


@recent
def _function(kernel: Kernel) -> Any:
    text = source(kernel)
    name = f"<ogive {digest(text)}>"
    linecache.cache[name] = (
        len(text),
        None,
        text.splitlines(keepends=True),
        name,
    )  # Triton reads it
    scope = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    function = triton.jit(scope["kernel"])
    weakref.finalize(function, linecache.cache.pop, name, None)
    return function


def compile_kernel(kernel: Kernel, target: Any = None) -> Any:
    """Build for `target`, or for the current device. Triton keeps the result on disk."""
    signature = dict.fromkeys(kernel.arguments(), "i64")
    code = triton.compiler.ASTSource(_function(kernel), signature)
    options = {
        "num_warps": kernel.warps,
        "num_stages": 1,
        "enable_fp_fusion": True,
        "enable_reflect_ftz": False,  # or abs and floor would read subnormals as 0
    }
    return triton.compile(code, target=target, options=options)


@recent
def _compiled(kernel: Kernel, device: int) -> Any:
    return compile_kernel(kernel)


class Launcher:
    """Launches one plan on one device, which must be the current one."""

    def __init__(self, plan: Plan, device: int) -> None:
        self._device = device
        self._numbers = [i for i, layout in enumerate(plan.inputs) if layout.dtype == "number"]
        self._arrays = [i for i, layout in enumerate(plan.inputs) if layout.dtype != "number"]
        self._plan = plan
        self._launches: dict[bool, list[Any]] = {}

    def __call__(self, arguments: list[Any], stream: int) -> None:
        """`arguments` are those of the plan, then the scratch's address."""
        for i in self._numbers:
            (arguments[i],) = _INTEGER.unpack(_FLOAT.pack(arguments[i]))
        aligned = not any([arguments[i] & 15 for i in self._arrays])  # noqa: C419 (it is faster)
        launches = self._launches.get(aligned)
        if launches is None:
            launches = self._launches[aligned] = [self._bind(s, aligned) for s in self._plan.steps]
        for launch, places, integers in launches:
            launch(*[arguments[i] + offset for i, offset in places], *integers, stream=stream)

    def _bind(
        self, step: Step, aligned: bool
    ) -> tuple[Any, Sequence[tuple[int, int]], Sequence[int]]:
        places = []
        for layout, place, position, _ in step.buffers:
            offset = layout.offset * ITEM_SIZES[layout.dtype]
            places.append((-1, position + offset) if place is Place.SCRATCH else (position, offset))
            aligned &= offset % 16 == 0
        kernel = dataclasses.replace(step.kernel, aligned=aligned)
        return self.entry(kernel, step.programs), places, step.integers

    def entry(self, kernel: Kernel, programs: int) -> Callable[..., None]:
        """What launches a kernel. It skips the JIT's checks on every call, as the plan did them."""
        return _compiled(kernel, self._device)[programs, 1, 1]
