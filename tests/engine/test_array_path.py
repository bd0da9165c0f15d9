"""Plain array operations, as on a device without kernels: their memory, and the device's rules."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import special
from torch.nn import functional
from torch.testing import assert_close

import ogive as og
from ogive.frameworks import numpy as numpy_adapter
from ogive.targets import availability, blocks
from tests.devices import StrictDevice
from tests.integration import processes
from tests.integration.subjects import SUBJECTS, inputs


def both_passes(f, x, *params):
    given = [each.requires_grad_() for each in (x, *params)]
    y = f(*given)
    return [y.detach(), *torch.autograd.grad(y, given, y.detach(), allow_unused=True)]


def on(device, f, *tensors):
    """Both passes on the device."""
    placed = [device.holding(each) for each in tensors]
    with device.active():
        results = both_passes(f, *placed)
    return [None if each is None else device.read(each) for each in results]


@pytest.mark.parametrize("is_apple", [False, True], ids=["cuda", "mps"])
@pytest.mark.parametrize("name", SUBJECTS)
@pytest.mark.sampled(5)
def test_a_device_gets_the_results_of_the_kernels_within_its_rules(name, is_apple):
    x, p = map(torch.from_numpy, inputs())
    device = StrictDevice(is_apple=is_apple)
    got = on(device, SUBJECTS[name], x, p)
    assert_close(got, both_passes(SUBJECTS[name], x, p), rtol=1e-4, atol=1e-5)
    assert max(device.copies, default=0) <= p.numel()  # only moments go through the host


def test_apple_gets_moments_without_any_kernel(monkeypatch):
    x, p = map(torch.from_numpy, inputs())
    expected = both_passes(SUBJECTS["closed_form"], x, p)
    monkeypatch.setattr(availability, "KERNELS_ARE_ON", False)
    assert_close(on(StrictDevice(is_apple=True), SUBJECTS["closed_form"], x, p), expected)


@pytest.mark.parametrize(
    "breach",
    [
        lambda x: x.sum().item(),
        lambda x: x + torch.ones(2).to(x.device),
        lambda x: x.cpu(),
    ],
)
def test_the_device_notices(breach):
    device = StrictDevice()
    with device.active(), pytest.raises(AssertionError):
        breach(device.holding(torch.ones(2)))


LARGE = {
    "gelu": (og.gelu, [(1 << 18,)]),
    "log_softmax": (og.log_softmax, [(6, 50257)]),
    "one row": (og.log_softmax, [(1 << 18,)]),
    "short axes": (og.mish, [(2,) * 18]),
    "snake": (og.snake, [(8, 32, 1024), (32, 1)]),
    "layer_norm": (og.layer_norm, [(256, 1024), (1024,), (1024,)]),
    "normalized": (og.normalized("selu"), [(4096, 64), (64,)]),
    "swiglu": (og.swiglu, [(256, 1024)]),
    "entmax15": (og.entmax15, [(256, 1024)]),
    "k_sparse": (lambda x: og.k_sparse(x, 9), [(256, 1024)]),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.sampled(5)
def test_both_passes_take_at_most_six_times_the_input(name, dtype):
    torch.manual_seed(0)
    f, shapes = LARGE[name]
    tensors = [torch.randn(shape).to(dtype) for shape in shapes]
    device = StrictDevice()
    got = on(device, f, *tensors)
    assert device.peak - sum(each.nbytes for each in tensors) <= 6 * tensors[0].nbytes
    for result, expected in zip(got, both_passes(f, *tensors), strict=True):
        slack = max(1e-5, 2 * torch.finfo(dtype).eps) * float(expected.abs().max())
        assert_close(result, expected, rtol=0, atol=slack)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(12)
def test_blocks_of_any_size_give_the_same_sums(seed):
    rng = np.random.default_rng(seed)
    full = rng.integers(2, 6, 3)
    shapes = [full, *(np.where(rng.random(3) < 0.5, full, 1)[rng.integers(3) :] for _ in range(2))]
    tensors = [torch.from_numpy(rng.normal(size=shape)) for shape in shapes]

    def theirs(x, weight, bias):
        return functional.layer_norm(x, x.shape[-1:], eps=1e-5) * weight + bias

    with mock.patch.multiple(blocks, _ROOM=0, _LEAST_ROOM=400 << seed % 4):
        got = on(StrictDevice(), lambda *args: og.layer_norm(*args, eps=1e-5), *tensors)
    assert_close(got, both_passes(theirs, *tensors))


@pytest.mark.parametrize("shape", [(1 << 18,), (6, 50257)])
def test_numpy_takes_as_little(shape, monkeypatch):
    monkeypatch.setattr(numpy_adapter, "_PLANNED", numpy_adapter._ArrayCall)
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    cases = {og.gelu: x * special.ndtr(x), og.log_softmax: special.log_softmax(x, -1)}
    for f, expected in cases.items():
        np.testing.assert_allclose(f(x), expected, rtol=1e-5)
        tracemalloc.start()
        f(x)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert x.nbytes <= peak <= 5 * x.nbytes


def test_a_mistyped_switch_is_an_error():
    process = processes.start("-c", "import ogive", OGIVE_KERNELS="off")
    assert "OGIVE_KERNELS is 'off'. Set it to 0" in process.communicate()[1]
