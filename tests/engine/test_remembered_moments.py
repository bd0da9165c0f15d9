"""Moments are computed once for each set of parameter values, and are never stale."""

import sys

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ogive as og
from ogive.targets.cpu import runtime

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


@pytest.fixture
def stages_run(monkeypatch):
    """How many stages each native call has. Moments are one of their own."""
    counts, run = [], runtime.runner()

    def counting(code, *rest):
        counts.append(int.from_bytes(code[:8], sys.byteorder))
        return run(code, *rest)

    monkeypatch.setattr(runtime, "runner", lambda: counting)
    return counts


def test_moments_are_computed_again_only_for_new_values(stages_run):
    bias = np.linspace(-1, 1.5, 128, dtype=np.float32)[::2]
    for batch, values in [(3, bias), (7, bias), (7, bias), (7, bias + 1)]:
        f(np.ones((batch, 64), np.float32), bias=values)
    assert stages_run == [2, 1, 1, 2]


def test_training_remembers_nothing(stages_run):
    x, bias = torch.randn(5, 64), torch.linspace(-1, 0.7, 64, requires_grad=True)
    f(x, bias=bias).sum().backward()
    f(x, bias=bias.detach())
    assert stages_run[-1] == 2


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 2), (0, 1, 2)])
@pytest.mark.sampled(3)
def test_kept_moments_give_the_same_gradients_as_new_ones(wanted):
    torch.manual_seed(0)
    values = [torch.randn(5, 64), torch.randn(64), torch.rand(64) + 0.5]
    inputs = [values[i].requires_grad_() for i in wanted]
    y, cotangent = f(*values), torch.randn(5, 64)
    recomputed = torch.autograd.grad(y, inputs, cotangent, create_graph=True)
    assert_close(torch.autograd.grad(y, inputs, cotangent, retain_graph=True), recomputed)


def test_kept_moments_fit_an_input_that_comes_back_in_another_order():
    torch.manual_seed(0)
    x, bias = torch.randn(3, 8, 16), torch.randn(8, 16, requires_grad=True)

    def reordered(t):
        return t.transpose(0, -1).contiguous().transpose(0, -1)

    with torch.autograd.graph.saved_tensors_hooks(reordered, lambda t: t):
        y = f(x, bias=bias)
    assert_close(*(torch.autograd.grad(each, bias, x) for each in (y, f(x, bias=bias))))
