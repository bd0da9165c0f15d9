"""In inference the moments are computed once for each set of parameter values, and never stale."""

import numpy as np
import torch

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
