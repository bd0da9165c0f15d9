"""Launch kernels on plain tensors. Everything about a call but its addresses is planned once."""

from __future__ import annotations

import abc
import ctypes
import functools
import operator
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ogive.frameworks.forks import is_forked
from ogive.frameworks.torch import kept, private
from ogive.frameworks.torch.kept import Dropped
from ogive.frameworks.torch.repeating import PLAIN, Ready, Site
from ogive.frameworks.views import Views, inward, outward
from ogive.graph.program import Program
from ogive.graph.split import Split
from ogive.targets import availability, handover
from ogive.targets.geometry import NUMBER, Layout, NeedsCopy

DTYPES = {
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float32: "float32",
    torch.float64: "float64",
}
BY_NAME = {name: dtype for dtype, name in DTYPES.items()} | {"uint8": torch.uint8}

CPU = torch.device("cpu")
_NUMBER = (None,) * 4  # in place of a dtype, a shape, strides and a device


def prepare(program: Program, values: Sequence[Any], views: Views = ()) -> Ready[Launch]:
    """A launch and the addresses for it, or None if no kernel can take the values as they are."""
    if type(first := values[0]) not in PLAIN or first.is_nested:
        return look_up(program, views, values)
    return program.memo[_site](views, first.shape, len(values)).prepare(values)


def _site(program: Program, views: Views, *_key: Any) -> Site[Launch]:
    return Site(functools.partial(look_up, program, views))


def look_up(program: Program, views: Views, values: Sequence[Any]) -> Ready[Launch]:
    """`prepare`, with no memory of the last call."""
    signature: tuple[Any, ...] = (views,)  # with True for the CPU, which is quicker to look up
    arguments = []
    try:
        for value in values:
            if type(value) in PLAIN and (address := value.data_ptr()) and not value.is_neg():
                signature += (
                    value.dtype,
                    value.shape,
                    value.stride(),
                    value.is_cpu or value.device,
                )
                arguments.append(address)
            elif type(value) is float:
                signature += _NUMBER
                arguments.append(value)
            elif type(value) is Dropped:
                signature += value
                arguments.append(0)
            else:
                return None
    except RuntimeError:  # it has no memory of its own, as a sparse or batched tensor
        return None
    launch = program.memo[_launch](*signature)
    return None if launch is None else (launch, arguments)


def _launch(program: Program, views: Views, *signature: Any) -> Launch | None:
    described = [signature[i : i + 4] for i in range(0, len(signature), 4)]
    described = [(*rest, CPU if at is True else at) for *rest, at in described]
    device, arrays = described[0][3], []
    if program.handover and not program.kept:
        dtype, shape, strides, at = described.pop()
        if (dtype, strides, at) != (torch.uint8, (1,), device):
            return None
        arrays.append(Layout("uint8", tuple(shape), strides))
    if not device or any(d and (d not in DTYPES or at != device) for d, _, _, at in described):
        return None
    values = [Layout(DTYPES[d], tuple(n), s) if d else 0.0 for d, n, s, _ in described]
    try:
        values = inward(values, views, Layout.moveaxis) if views else values
        inputs = [value if isinstance(value, Layout) else NUMBER for value in values]
        if not (launch := _plan(program, inputs + arrays, device)):
            return None
        if views:
            own = [
                views[k if i < 0 else i] for k, i in enumerate(program.shaped_as, program.inputs)
            ]
            pairs = zip(launch.outputs, own, strict=False)
            outputs = [outward(y, view, Layout.moveaxis) for y, view in pairs]
            launch.allocate_as([*outputs, *launch.outputs[len(own) :]])
    except NeedsCopy:
        return None

    def training(wanted: tuple[bool, ...]) -> Training | None:
        if not (split := handover.choose(program, wanted, inputs)):
            return None
        forward = split.forward.memo[_launch](views, *signature)
        dropped = {i: Dropped(*described[i]) for i in split.dropped}
        anchor = Layout("float32", (0,), (kept.mark(split.order),))
        return Training(split, forward.run, dropped, allocator(anchor, device))

    launch.training = functools.cache(training)
    return launch


def has_kernels(device: torch.device) -> bool:
    if device.type != "cuda" or not availability.KERNELS_ARE_ON:
        return device.type == "cpu" and availability.KERNELS_ARE_ON
    from ogive.frameworks.torch import gpu

    return gpu.has_triton(device)


def _plan(program: Program, inputs: Sequence[Layout], device: torch.device) -> Launch | None:
    if not has_kernels(device):
        return None
    if device.type == "cpu":
        return _cpu_launch(program, inputs, device)
    from ogive.frameworks.torch import gpu

    return gpu.GpuLaunch(program, inputs, device)


class Training(NamedTuple):
    """How to run a call as a split."""

    split: Split
    forward: Callable[[list[Any], bool], Sequence[Tensor]]  # as `Launch.run`
    dropped: dict[int, Dropped]
    new_anchor: Callable[[], Tensor]


class Launch(abc.ABC):
    """Runs one program, or one pass of a chain, on tensors of fixed layouts."""

    training: Callable[[tuple[bool, ...]], Training | None]  # given the inputs that need gradients

    def __init__(self, outputs: Sequence[Layout], device: torch.device) -> None:
        self.device = device
        self.allocate_as(outputs)

    def allocate_as(self, outputs: Sequence[Layout]) -> None:
        self.outputs = outputs
        self._allocators = list(map(self.allocator, outputs))

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        return allocator(layout, self.device)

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


def allocator(layout: Layout, device: torch.device) -> Callable[[], Tensor]:
    shape, strides, dtype = layout.shape, layout.strides, BY_NAME[layout.dtype]
    if device.type == "cpu":
        return functools.partial(private.empty_on_cpu, shape, strides, dtype)
    return functools.partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)


class NativeLaunch(Launch):
    """On a CPU. A way takes the arguments with the outputs' addresses, and a team."""

    def __init__(self, outputs: Sequence[Layout], way: Any, way_to_infer: Any = None) -> None:
        super().__init__(outputs, CPU)
        self._ways = way, way_to_infer or way

    def run(self, arguments: list[Any], inferring: bool) -> tuple[Tensor, ...]:
        outputs = self.new_outputs(arguments)
        self._ways[inferring](arguments, team(torch.get_num_threads()))
        return outputs


def _cpu_launch(program: Program, inputs: Sequence[Layout], device: torch.device) -> Launch:
    from ogive.targets.cpu.call import Call

    call = Call(program, inputs)
    return NativeLaunch(call.plan.outputs, call.run, call.can_remember and call.run_remembering)


@functools.cache
def team(threads: int) -> bytes:
    """torch's own OpenMP threads, so that two pools never compete for the processors."""
    from ogive.targets.cpu import runtime

    library = private.LIBRARY_PATH and ctypes.CDLL(private.LIBRARY_PATH)
    if not hasattr(library, "GOMP_parallel") or is_forked():  # a fork loses OpenMP's threads
        return runtime.own_team(threads)
    parallel, rank = map(runtime.address_of, (library.GOMP_parallel, library.omp_get_thread_num))
    return runtime.openmp_team(parallel, rank, threads)


if os.name == "posix":
    os.register_at_fork(after_in_child=team.cache_clear)
