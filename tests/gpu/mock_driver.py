"""Run as a script: our launches go through Triton's real launcher to a mock of CUDA's driver."""

import contextlib
import ctypes
import os
import re
import shutil
import struct
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch

import ogive as og
from ogive.frameworks.torch import gpu
from ogive.targets.gpu import launch
from tests.gpu.interpreter import on_cpu_tensors

STREAM = 0x5151
SOURCE = """
long loaded, unloaded;
void (*on_launch)(void *, long, void *);
int cuLaunchKernelEx(void *config, long function, void *params, void *extra) {
  if (on_launch) on_launch(config, function, params);
  return 0;
}
int cuModuleLoadData(long *module, char *image) { *module = ++loaded; return image[1] != 'E'; }
int cuModuleGetFunction(long *function, long module, char *name) { *function = module; return 0; }
int cuModuleUnload(long module) { unloaded++; return 0; }
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuDeviceGet(int *device, int index) { *device = index; return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = 227 << 10; return 0; }
int cuFuncGetAttribute(int *value, int which, long function) { *value = 1024; return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuFuncSetCacheConfig(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuGetErrorString(int code, const char **text) { *text = "the mock refuses"; return 0; }
"""


@contextlib.contextmanager
def mock_driver(folder):
    library = folder / "libcuda.so.1"
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library]
    subprocess.run(["cc", *options, "-x", "c", "-"], input=SOURCE, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    sys.setdlopenflags(os.RTLD_LAZY)  # the mock has only the functions that a launch needs
    with (
        on_cpu_tensors(STREAM),
        mock.patch.multiple(
            torch.cuda,
            is_available=lambda: True,
            current_device=lambda: 0,
            get_device_capability=lambda device: (9, 0),
            device=contextlib.nullcontext,
        ),
    ):
        yield ctypes.CDLL(str(library))


def check_start(compiler):
    device, real = torch.device("cuda", 0), shutil.which("cc")
    os.environ["CC"] = str(compiler)  # which is not there yet
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert not gpu.has_triton(device)
        assert not gpu.has_triton(device)
    assert ["Triton cannot start" in str(each.message) for each in said] == [True]
    gpu.has_triton.cache_clear()
    compiler.symlink_to(real)
    assert gpu.has_triton(device)


def check_launches(driver):
    """The driver gets just what the interpreter's tests give to the same kernels."""
    kernels, asked, received = {}, [], []

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_long, ctypes.POINTER(ctypes.c_void_p))
    def on_launch(config, function, params):
        *grid, threads, _, _, _, stream = struct.unpack("7IP", ctypes.string_at(config, 40))
        count = len(re.findall(r"\.param \.u64 kernel_param", kernels[function].asm["ptx"]))
        arguments = [ctypes.c_int64.from_address(params[i]).value for i in range(count)]
        received.append((grid, threads, stream, arguments))

    def entry(self, kernel, programs, real_entry=launch.Launcher.entry):
        run, head = real_entry(self, kernel, programs)
        kernels[run.compiled.function] = run.compiled

        def spy(stream, *arguments):
            asked.append(([programs, 1, 1], 32 * kernel.warps, STREAM, [*arguments[len(head) :]]))
            run(stream, *arguments)

        return spy, head

    slot = ctypes.c_void_p.in_dll(driver, "on_launch")
    slot.value = ctypes.cast(on_launch, ctypes.c_void_p).value
    x, alpha = torch.ones(300, 16), torch.ones(16, requires_grad=True)
    with mock.patch.object(launch.Launcher, "entry", entry):
        y = og.prelu(x, alpha=-0.5)
        (bits,) = struct.unpack("q", struct.pack("d", -0.5))
        assert received[0][3][:3] == [x.data_ptr(), bits, y.data_ptr()]
        og.prelu(x, alpha=alpha).backward(x)
    slot.value = None
    assert received == asked
    assert len(received) == 4  # the backward pass, and the sum of its parts, take one each
    assert ctypes.c_long.in_dll(driver, "unloaded").value == 0


if __name__ == "__main__":
    with mock_driver(Path(sys.argv[1])) as driver:
        check_start(Path(sys.argv[1], "gcc"))
        check_launches(driver)
    print("all checks passed")
