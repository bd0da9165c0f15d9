"""Compile a plan's kernels with Triton and launch them, given addresses and a stream."""

from __future__ import annotations

import dataclasses
import functools
import linecache
import operator
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ogive.graph import ops
from ogive.graph.node import var
from ogive.graph.program import program
from ogive.graph.walk import digest
from ogive.memo import recent
from ogive.targets.geometry import ITEM_SIZES, Layout
from ogive.targets.gpu.plan import Plan, Step
from ogive.targets.gpu.source import Kernel, source
from ogive.targets.planner import Place

_FLOAT, _INTEGER = struct.Struct("d"), struct.Struct("q")


@recent
def _function(kernel: Kernel, has_ptx: bool = True) -> Any:
    text = source(kernel, has_ptx=has_ptx)
    name = f"<ogive {digest(text)}>"
    linecache.cache[name] = (
        len(text),
        None,
        text.splitlines(keepends=True),
        name,
    )  # Triton reads it
    scope = {"tl": tl, "libdevice": libdevice, "__name__": __name__}
    exec(compile(text, name, "exec"), scope)
    function = triton.jit(scope["kernel"])
    weakref.finalize(function, linecache.cache.pop, name, None)
    return function


def compile_kernel(kernel: Kernel, target: Any = None) -> Any:
    """Build for `target`, or for the current device. Triton keeps the result on disk."""
    signature = dict.fromkeys(kernel.arguments(), "i64")
    target = target or triton.runtime.driver.active.get_current_target()
    code = triton.compiler.ASTSource(_function(kernel, target.backend == "cuda"), signature)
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
        low_bits = 0
        for i in self._arrays:
            low_bits |= arguments[i]
        aligned = not low_bits & 15
        launches = self._launches.get(aligned)
        if launches is None:
            launches = self._launches[aligned] = [self._bind(s, aligned) for s in self._plan.steps]
        for launch, head, operands, integers in launches:
            launch(stream, *head, *operands(arguments), *integers)

    def _bind(self, step: Step, aligned: bool) -> tuple[Any, ...]:
        places = []
        for layout, place, position, _ in step.buffers:
            offset = 0 if place is Place.VALUE else layout.offset * ITEM_SIZES[layout.dtype]
            places.append((-1, position + offset) if place is Place.SCRATCH else (position, offset))
            aligned &= offset % 16 == 0

        def shifted(arguments: list[Any]) -> list[int]:
            return [arguments[i] + offset for i, offset in places]

        positions, offsets = zip(*places, strict=True)
        operands = shifted if any(offsets) or len(places) == 1 else operator.itemgetter(*positions)
        kernel = dataclasses.replace(step.kernel, aligned=aligned)
        return *self.entry(kernel, step.programs), operands, step.integers

    def entry(self, kernel: Kernel, programs: int) -> tuple[Callable[..., None], Sequence[Any]]:
        """What launches a kernel, and its arguments between the stream and the kernel's own.

        As Inductor's code does, it skips the JIT's checks on every call, which the plan has done.
        """
        compiled = _compiled(kernel, self._device)
        launch: Any = functools.partial(compiled.run, programs, 1, 1)
        launch.compiled = compiled  # Triton unloads a kernel that nothing holds
        return launch, (compiled.function, compiled.packed_metadata, None, None, None)


def try_out(device: int) -> None:
    """Raise unless a kernel builds, loads and takes its arguments. Its grid is empty."""
    plan = Plan(program(1, [ops.sigmoid(var(0))]), [Layout("float32", (1,), (1,))])
    plan.steps = [step._replace(programs=0) for step in plan.steps]
    Launcher(plan, device)([0, 0], 0)
