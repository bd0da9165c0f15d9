"""Arguments of other dtypes and devices."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import ogive as og
import ogive.torch as ogt
from ogive.frameworks.torch import conversions, operator

LARGE = [torch.tensor(100000), torch.tensor(1e5), np.array([100000]), 100000, [100000]]


@pytest.mark.parametrize("beta", LARGE, ids=repr)
def test_a_parameter_is_not_narrowed_to_half_precision(beta):
    x = torch.tensor([0, 2e-5], dtype=torch.float16)
    assert_close(og.swish(x, beta), (x.double() * (1e5 * x.double()).sigmoid()).half())


def test_an_integer_parameter_keeps_its_digits_beside_bfloat16():
    assert og.threshold(torch.tensor([256.0]).bfloat16(), torch.tensor(255), 1).item() == 256
    assert og.hard_shrink(torch.tensor([260.0]).bfloat16(), torch.tensor(259)).item() == 260


def test_a_number_as_the_input_is_not_narrowed_either():
    alpha = torch.tensor(0.001, dtype=torch.float16)
    assert_close(og.prelu(-1e5, alpha), (alpha.double() * -1e5).half())


class WithoutFloat64(TorchDispatchMode):
    """Makes the meta device as strict as Apple's GPUs. What is read from it is 1."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.ogive.run.default:  # as the operator does where there is no kernel
            with self:
                return operator._compute(*args)
        if func.overloadpacket is torch.ops.aten.to:
            with self:
                return func.decompose(*args, **kwargs)
        sources = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        is_copy = func is torch.ops.aten._to_copy.default
        if is_copy and args[0].is_meta and kwargs.get("device") == torch.device("cpu"):
            result = torch.ones(args[0].shape, dtype=kwargs.get("dtype", args[0].dtype))
        else:
            result = func(*args, **kwargs)
        tensors = [each for each in (*sources, *tree_leaves(result)) if torch.is_tensor(each)]
        if any(each.is_meta for each in tensors):
            assert all(each.dtype != torch.float64 for each in tensors), func
        return result


LAYER = ogt.BiasReluNorm(3, device="meta")
CALLS = {
    "layer": lambda x: LAYER(x),
    "moments": lambda x: og.moments("relu", bias=0.5, scale=x)[1],
    "numpy": lambda x: og.prelu(x, alpha=np.ones(3)),
    "list": lambda x: og.prelu(x, alpha=[0.1, 0.2, 0.3]),
    "scalar": lambda x: og.prelu(x, alpha=torch.tensor(0.5, dtype=torch.float64)),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_device_without_float64_never_meets_it(call, monkeypatch):
    monkeypatch.setattr(conversions, "has_float64", lambda device: device.type != "meta")
    x = torch.empty(2, 3, device="meta", requires_grad=True)
    with WithoutFloat64():
        y = call(x)
        (slope,) = torch.autograd.grad(y.sum(), x)
    assert (y.dtype, y.device, slope.dtype, slope.device) == (x.dtype, x.device) * 2
