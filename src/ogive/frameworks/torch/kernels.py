"""Launch kernels on plain tensors. Everything about a call but its addresses is planned once."""

from __future__ import annotations

import abc
import ctypes
import functools
import importlib.util
import operator
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ogive.frameworks.forks import is_forked
from ogive.graph.program import Program
from ogive.targets.geometry import NUMBER, Layout

DTYPES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
BY_NAME = {name: dtype for dtype, name in DTYPES.items()}

PLAIN = (Tensor, torch.nn.Parameter)


def prepare(program: Program, values: Sequence[Any]) -> tuple[Launch, list[Any]] | None:
    """A launch and the addresses for it, or None if no kernel can take the values as they are."""
    signature: list[Any] = []
    arguments = []
    try:
        for value in values:
            if type(value) is float:
                signature.append(None)
                arguments.append(value)
            elif type(value) in PLAIN and (address := value.data_ptr()) and not value.is_neg():
                signature.append((value.dtype, value.shape, value.stride(), value.device))
                arguments.append(address)
            else:
                return None
    except RuntimeError:  # it has no memory of its own, as a sparse or batched tensor
        return None
    launch = _launch(program, *signature)
    return None if launch is None else (launch, arguments)


@functools.lru_cache(maxsize=4096)
def _launch(program: Program, *signature: Any) -> Launch | None:
    tensors = [each for each in signature if each is not None]
    if signature[0] is None or any(t[0] not in DTYPES or t[3] != signature[0][3] for t in tensors):
        return None
    layouts = [NUMBER if s is None else Layout(DTYPES[s[0]], tuple(s[1]), s[2]) for s in signature]
    device = signature[0][3]
    if device.type == "cpu":
        return _CpuLaunch(program, layouts, device)
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from ogive.frameworks.torch import gpu

        return gpu.launch_for(program, layouts, device)
    return None


class Launch(abc.ABC):
    """Runs one program on tensors of fixed layouts."""

    def __init__(self, outputs: Sequence[Layout], device: torch.device) -> None:
        self._allocators = [
            functools.partial(
                torch.empty_strided, out.shape, out.strides, dtype=BY_NAME[out.dtype], device=device
            )
            for out in outputs
        ]

    @abc.abstractmethod
    def run(self, arguments: list[Any], inferring: bool) -> tuple[Tensor, ...]:
        """The outputs. `arguments` holds an address or a number for each input, and is used up.

        `inferring` says that no gradient is recorded, so the parameters are likely to come again.
        """

    def new_outputs(self, arguments: list[Any]) -> tuple[Tensor, ...]:
        """Allocate the outputs, and append their addresses."""
        outputs = tuple(map(operator.call, self._allocators))
        arguments += map(Tensor.data_ptr, outputs)
        return outputs


class _CpuLaunch(Launch):
    def __init__(self, program: Program, inputs: Sequence[Layout], device: torch.device) -> None:
        from ogive.targets.cpu.call import Call

        call = Call(program, inputs)
        super().__init__(call.plan.outputs, device)
        self._ways = call.run, call.run_remembering if call.can_remember else call.run

    def run(self, arguments: list[Any], inferring: bool) -> tuple[Tensor, ...]:
        outputs = self.new_outputs(arguments)
        self._ways[inferring](arguments, _team(torch.get_num_threads()))
        return outputs


@functools.cache
def _team(threads: int) -> bytes:
    """torch's own OpenMP threads, so that two pools never compete for the processors."""
    from ogive.targets.cpu import runtime

    library = ctypes.CDLL(torch._C.__file__)
    if not hasattr(library, "GOMP_parallel") or is_forked():  # a fork loses OpenMP's threads
        return runtime.own_team(threads)
    parallel, rank = map(runtime.address_of, (library.GOMP_parallel, library.omp_get_thread_num))
    return runtime.openmp_team(parallel, rank, threads)


if os.name == "posix":
    os.register_at_fork(after_in_child=_team.cache_clear)
