"""What is kept between the passes, counted in tensors of the size of a layer's output."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from ogive.torch import explain
from tests.backend.comparing import compiled

pytestmark = pytest.mark.kernels
ROWS, WIDTH = 256, 64


class Net(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.a, self.b, self.c, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.function = nn.BatchNorm1d(WIDTH), function

    def forward(self, x):
        return self.out(self.function(self, x))


def under_autocast(m, x):
    with torch.autocast("cpu"):
        h = F.layer_norm(x, (WIDTH,), m.norm.weight)
        return (m.a(h) + m.b(h) + m.c(h)).float()


# With what is kept besides the model's input.
CASES = {
    "activation": (lambda m, x: F.gelu(m.a(x)), 1),
    "gate": (lambda m, x: F.silu(m.a(x)) * m.b(x), 2),
    "norm": (lambda m, x: m.norm(m.a(x)).relu_(), 1),
    "norm of a sum": (lambda m, x: F.layer_norm(m.a(x) + m.b(x) + m.c(x), (WIDTH,)), 1),
    "dropout": (lambda m, x: F.dropout(m.a(x).tanh()), 1.25),
    "copies": (lambda m, x: m.a(x).sin().T.contiguous().T.flip(0), 1),
    "a small part": (lambda m, x: m.a(x)[:, :8].tanh().repeat(1, 8), 1 / 8),
    "autocast": (under_autocast, 1 + 3 / 8),  # the last layer's input, and three narrow weights
    "nothing to gain": (lambda m, x: (m.a(x) + m.b(x)).relu(), 1),
}


@pytest.mark.parametrize("name", CASES)
def test_only_products_are_kept(name):
    function, expected = CASES[name]
    x = torch.randn(ROWS, WIDTH)
    report = explain(Net(function), x)
    assert report.compiled_bytes / x.nbytes - 1 == pytest.approx(expected, abs=0.02)
    assert report.compiled_bytes <= report.eager_bytes


def test_without_hooks_an_output_is_freed_and_so_is_the_rest():
    model = compiled(Net(CASES["activation"][0]))
    model(torch.randn(ROWS, WIDTH))
    gc.collect()
    gc.disable()
    try:
        before = _large_tensors()
        y = model(x := torch.randn(ROWS, WIDTH))
        assert len(_large_tensors() - before) == 3  # with x and y
        del x, y
        assert not _large_tensors() - before
    finally:
        gc.enable()


def _large_tensors():
    plain = (each for each in gc.get_objects() if type(each) is torch.Tensor)
    return {each.data_ptr() for each in plain if each.shape == (ROWS, WIDTH)}


def test_a_users_hooks_may_bring_tensors_back_in_another_layout():
    model, x = Net(CASES["norm"][0]), torch.randn(ROWS, WIDTH)
    expected = torch.autograd.grad(model(x).square().sum(), model.out.weight)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().flip(0).t().contiguous(), lambda t: t.t().flip(0)
    ):
        y = compiled(model)(x)
    got = torch.autograd.grad(y.square().sum(), model.out.weight)
    assert_close(got, expected, rtol=1e-4, atol=1e-3)
