import pytest
import torch

from ogive.torch.backend import masks

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("spent", [0, 1, 2, 623, 624, 625])
@pytest.mark.parametrize("keep", [0.1, 0.5, 0.9])
def test_a_mask_and_the_next_numbers_are_torchs(spent, keep):
    def draw(fill):
        torch.manual_seed(spent)
        torch.rand(spent)
        mask = torch.empty_permuted((13, 24, 14), (2, 0, 1), dtype=torch.bool)  # 14 blocks
        return fill(mask, keep).tolist(), torch.randn(700).tolist()

    assert masks._agrees_with_torch()
    assert draw(masks.fill) == draw(torch.Tensor.bernoulli_)
