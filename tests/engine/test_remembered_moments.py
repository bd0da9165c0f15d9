"""Moments are computed once for each set of parameter values, and are never stale."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ogive as og
from ogive.targets.cpu import call

f = og.normalized(og.gelu)


def test_every_way_to_change_a_parameter_is_noticed():
    torch.manual_seed(0)
    x, bias = torch.randn(5, 64), torch.randn(64)
    changes = [
        lambda: None,
        lambda: bias.add_(0.5),
        lambda: bias.data.mul_(2),  # leaves the version counter alone
        lambda: np.put(bias.numpy(), 63, -1.5),
    ]
    for change in changes:
        change()
        for scale in (1.0, 0.5):
            training = f(x.clone().requires_grad_(), bias=bias, scale=scale)
            for _ in range(2):
                assert torch.equal(f(x, bias=bias, scale=scale), training)


def test_known_parameters_are_served_from_memory_at_any_batch_size():
    bias = np.linspace(-1, 1, 128, dtype=np.float32)[::2]
    call._memory.clear()
    assert f(np.ones((3, 64), np.float32), bias=bias).all()
    (block,) = call._memory.values()
    block[:] = bytes(len(block))  # with 1 / std set to 0, only recomputing could give anything else
    assert not f(np.ones((7, 64), np.float32), bias=bias).any()
    call._memory.clear()


def test_training_remembers_nothing():
    call._memory.clear()
    f(torch.randn(5, 64), bias=torch.randn(64, requires_grad=True)).sum().backward()
    assert not call._memory


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 2), (0, 1, 2)])
@pytest.mark.sampled(3)
def test_the_backward_pass_takes_over_the_moments_of_its_forward_pass(wanted):
    torch.manual_seed(0)
    values = [torch.randn(5, 64), torch.randn(64), torch.rand(64) + 0.5]
    inputs = [values[i].requires_grad_() for i in wanted]
    y, cotangent = f(*values), torch.randn(5, 64)
    recomputed = torch.autograd.grad(y, inputs, cotangent, create_graph=True)
    assert_close(torch.autograd.grad(y, inputs, cotangent, retain_graph=True), recomputed)
    y.grad_fn.saved_tensors[-1].data.zero_()
    assert not any(each.any() for each in torch.autograd.grad(y, inputs, cotangent))


def test_kept_moments_fit_an_input_that_comes_back_in_another_order():
    torch.manual_seed(0)
    x, bias = torch.randn(3, 8, 16), torch.randn(8, 16, requires_grad=True)

    def reordered(t):
        return t.transpose(0, -1).contiguous().transpose(0, -1)

    with torch.autograd.graph.saved_tensors_hooks(reordered, lambda t: t):
        y = f(x, bias=bias)
    assert_close(*(torch.autograd.grad(each, bias, x) for each in (y, f(x, bias=bias))))
