"""The regions of the backend for torch.compile, on the Triton kernels."""

import pytest
import torch
from torch import nn

from ogive.torch.backend import regions
from tests.backend.comparing import assert_as_eager


@pytest.mark.slow
@pytest.mark.parametrize(
    "norm",
    [nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.LayerNorm(12)],
    ids=["batch", "group", "layer"],
)
def test_a_norm_and_an_activation_between_two_layers(gpu, norm, monkeypatch):
    monkeypatch.setattr(regions, "LARGE", 1)
    torch.compiler.reset()
    model = nn.Sequential(nn.Linear(12, 12), norm, nn.SiLU(), nn.Linear(12, 2)).to(gpu.device)
    assert_as_eager(model, torch.randn(3, 4, 12, device=gpu.device), order=2, tolerance=1e-4)
