"""Cross-entropy over many classes, against torch's."""

import math

import pytest
import torch
from torch.nn import functional

from ogive.torch import explain
from tests.backend.comparing import assert_as_eager, compiled

ROWS, CLASSES = 130, 4099


def batch(dtype=torch.float32):
    torch.manual_seed(0)
    target = torch.randint(CLASSES, (ROWS,))
    target[:4] = torch.tensor([0, CLASSES - 1, 7, 7])
    return (5 * torch.randn(ROWS, CLASSES, dtype=dtype)).requires_grad_(), target


@pytest.mark.parametrize(
    ("options", "is_fused"),
    [
        ({}, True),
        ({"reduction": "sum", "ignore_index": 7}, True),
        ({"reduction": "none", "ignore_index": 7}, True),
        ({"label_smoothing": 0.1}, False),
        ({"weight": torch.linspace(1, 2, CLASSES)}, False),
    ],
)
def test_it_agrees_with_torch_to_the_second_order(options, is_fused):
    def loss(scores, target):
        return functional.cross_entropy(scores, target, **options)

    assert explain(loss, *batch()).fused == ({"cross_entropy": 1} if is_fused else {})
    assert_as_eager(loss, *batch(), order=2)


def test_masked_scores_ignored_rows_and_scores_that_change_afterwards():
    def loss(x, target):
        scores = x.contiguous()
        return functional.cross_entropy(scores, target)

    scores, target = batch(torch.float64)
    with torch.no_grad():
        scores[:4, 100:200], target[5:20] = -math.inf, -100
    assert_as_eager(loss, scores, target, tolerance=1e-12)
    assert_as_eager(loss, scores, target, afterwards=lambda x, _: x.detach().mul_(2))
    assert_as_eager(loss, scores, torch.full_like(target, -100))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_score_that_is_not_finite_spoils_only_its_row(value):
    def loss(scores, target):
        return functional.cross_entropy(scores, target, reduction="none")

    scores, target = batch()
    scores.data[2, 50] = value
    assert_as_eager(loss, scores, target)


def test_a_class_out_of_range_is_refused():
    scores, target = batch()
    target[9] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        compiled(lambda x, target: functional.cross_entropy(x, target))(scores, target)
