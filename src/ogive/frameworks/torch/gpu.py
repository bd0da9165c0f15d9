"""Triton kernels on CUDA tensors: on torch's current stream, with memory from its allocator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from ogive.frameworks.torch import private
from ogive.frameworks.torch.kernels import Launch
from ogive.graph.program import Program
from ogive.targets.geometry import Layout
from ogive.targets.gpu.launch import Launcher
from ogive.targets.gpu.plan import Plan


class GpuLaunch(Launch):
    def __init__(self, program: Program, inputs: Sequence[Layout], device: torch.device) -> None:
        plan = Plan(program, inputs)
        super().__init__(plan.outputs, device)
        self._device, self._launcher = device.index, Launcher(plan, device.index)
        self._current_device, self._stream = private.cuda_state()
        self._scratch = plan.scratch_bytes and functools.partial(
            torch.empty, plan.scratch_bytes, dtype=torch.uint8, device=device
        )

    def run(self, arguments: list[Any], inferring: bool) -> tuple[torch.Tensor, ...]:
        if self._current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.run(arguments, inferring)
        outputs = self.new_outputs(arguments)
        if self._scratch:
            scratch = self._scratch()  # the allocator reuses it only later on this stream
            arguments.append(scratch.data_ptr())
        self._launcher(arguments, self._stream(self._device))
        return outputs
