import warnings

import pytest
import torch

from ogive.torch.backend import regions


@pytest.fixture(autouse=True)
def small_tensors_count_as_large(monkeypatch):
    monkeypatch.setattr(regions, "LARGE", 1)
    torch.compiler.reset()
    torch.manual_seed(0)
    warnings.filterwarnings("error", "ogive could not read")
