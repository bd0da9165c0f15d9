"""Runs the GPU kernels on CPU tensors, in Triton's interpreter (see conftest.py)."""

import contextlib
import functools
from unittest import mock

import numpy as np
import torch

from ogive.frameworks.torch import kernels
from ogive.targets.gpu.plan import Plan


@contextlib.contextmanager
def interpreted():
    # Programs remember launches by the function that planned them, so a new one starts afresh.
    planner = functools.partial(kernels._launch)
    with mock.patch.multiple(kernels, _CpuLaunch=InterpretedLaunch, _launch=planner):
        yield


class InterpretedLaunch(kernels.Launch):
    def __init__(self, program, inputs, device):
        from ogive.targets.gpu import launch

        self.plan = Plan(program, inputs)
        super().__init__(self.plan.outputs, device)
        self.launcher = launch.Launcher(self.plan, device)
        self.launcher.entry = lambda kernel, programs: (
            lambda *arguments, stream: launch._function(kernel)[(programs,)](*arguments)
        )

    def run(self, arguments, inferring):
        outputs = self.new_outputs(arguments)
        scratch = torch.full((self.plan.scratch_bytes,), 255, dtype=torch.uint8)  # NaN
        with np.errstate(all="ignore"):
            self.launcher([*arguments, scratch.data_ptr()], stream=0)
        return outputs
