"""Triton kernels on CUDA tensors: on torch's current stream, with memory from its allocator."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.torch import private
from ogive.frameworks.torch.kernels import BY_NAME, Launch
from ogive.graph.program import Program
from ogive.targets import availability
from ogive.targets.geometry import Layout
from ogive.targets.gpu.plan import Plan, RememberingPlan

_LARGEST_BLOCK = 256 << 10  # bytes of remembered moments, for one layer


@functools.cache
def has_triton(device: torch.device) -> bool:
    try:
        from ogive.targets.gpu import launch

        with torch.cuda.device(device):
            launch.try_out(device.index)
    except Exception as error:  # from Python, a C compiler, ptxas or the driver
        cure = "Install Triton, a C compiler and Python's headers"
        availability.warn_of_fallback("Triton cannot start", error, cure)
        return False
    return True


class GpuLaunch(Launch):
    def __init__(self, program: Program, inputs: Sequence[Layout], device: torch.device) -> None:
        from ogive.targets.gpu.launch import Launcher

        plan = Plan(program, inputs)
        super().__init__(plan.outputs, device)
        self._index, self._launcher = device.index, Launcher(plan, device.index)
        self._current_device, self._stream = private.cuda_state()
        self._scratch = plan.scratch_bytes and self.allocator(
            Layout("uint8", (plan.scratch_bytes,), (1,))
        )
        self._remembering: tuple[Any, ...] = ()
        is_forward = max(program.shaped_as) < 0 and not program.handover
        if is_forward and plan.precise_inputs:
            other = RememberingPlan(program, inputs)
            if other.block_bytes <= _LARGEST_BLOCK:  # batches of all sizes share a block
                stage = repr((program.key, other.block))
                self._remembering = Launcher(other, device.index), other, stage

    def allocator(self, layout: Layout) -> Any:
        if not private.empty_on_current_gpu:
            return super().allocator(layout)
        arguments = layout.shape, layout.strides, BY_NAME[layout.dtype]
        return functools.partial(private.empty_on_current_gpu, *arguments)

    def run(self, arguments: list[Any], inferring: bool) -> tuple[Tensor, ...]:
        if self._current_device() != self._index:
            with torch.cuda.device(self._index):
                return self.run(arguments, inferring)
        outputs = self.new_outputs(arguments)
        launcher, stream = self._launcher, self._stream(self._index)
        # A CUDA graph would hold the block's address for longer than we hold the block.
        if inferring and self._remembering and not torch.cuda.is_current_stream_capturing():
            launcher, plan, stage = self._remembering
            parameters = [arguments[i] for i in plan.precise_inputs]
            block = _block(plan.block_bytes, self.device, stream, stage, *parameters)
            arguments.append(block.data_ptr())
        if self._scratch:
            scratch = self._scratch()  # the allocator reuses it only later on this stream
            arguments.append(scratch.data_ptr())
        launcher(arguments, stream)
        return outputs


@functools.lru_cache(maxsize=1024)
def _block(size: int, device: torch.device, *owner: Hashable) -> Tensor:
    """Memory for one layer's moments on one stream. It starts as NaN."""
    return torch.full((size,), 255, dtype=torch.uint8, device=device)
