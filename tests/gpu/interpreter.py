"""Runs the GPU kernels on CPU tensors, in Triton's interpreter (see conftest.py)."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from ogive.frameworks.torch import gpu, kernels, private
from tests.libraries import without_repeats

# What NVIDIA documents for each instruction: its function, and its largest error in ulps.
INSTRUCTIONS = {"ex2": (np.exp2, 2), "rcp": (np.reciprocal, 1)}


@contextlib.contextmanager
def on_cpu_tensors(stream=0):
    """Gives CPU tensors to the launches for a GPU."""

    def dirty(shape, strides, dtype):
        blank = torch.empty_strided(shape, strides, dtype=dtype)
        return blank.fill_(255) if dtype == torch.uint8 else blank  # scratch starts as NaN

    # Programs remember launches by the function that planned them, so a new one starts afresh.
    planner, state = functools.partial(kernels._launch), (lambda: None, lambda device: stream)
    with (
        mock.patch.multiple(kernels, _cpu_launch=gpu.GpuLaunch, _launch=planner),
        without_repeats(),
        mock.patch.multiple(private, cuda_state=lambda: state, empty_on_current_gpu=dirty),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=False),
    ):
        yield


@contextlib.contextmanager
def interpreted():
    from triton.runtime.interpreter import InterpreterBuilder

    from ogive.targets.gpu import launch

    def entry(self, kernel, programs):
        def run(stream, *arguments):
            with np.errstate(all="ignore"):
                launch._function(kernel)[(programs,)](*arguments)

        return run, ()

    with (
        on_cpu_tensors(),
        mock.patch.object(launch.Launcher, "entry", entry),
        mock.patch.object(launch, "libdevice", SimpleNamespace(fmod=lambda a, b: a % b)),
        mock.patch.object(InterpreterBuilder, "create_inline_asm", inline_assembly),
    ):
        yield


def inline_assembly(builder, text, constraints, operands, *_):
    """An instruction with as much error as it may have, up or down, and no subnormals."""
    from triton.runtime.interpreter import TensorHandle

    (function, ulps), (operand,) = INSTRUCTIONS[text[:3]], operands
    exact = function(operand.data.astype(np.float64))
    nearest = exact.astype(np.float32)
    is_exact = (nearest == exact) | ~np.isfinite(nearest)  # as at 0 and at powers of two
    side = np.where(operand.data.view(np.int32) & 2, 1, -1)
    unit = np.ldexp(1.0, np.frexp(exact)[1] - 24)
    result = np.where(is_exact, nearest, exact + side * (ulps - 0.5) * unit).astype(np.float32)
    result = np.where(abs(result) < np.finfo(np.float32).tiny, np.float32(0), result)
    return SimpleNamespace(get_result=lambda _: TensorHandle(result, operand.dtype))
