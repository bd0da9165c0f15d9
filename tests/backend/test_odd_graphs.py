"""Operations that few models have, each between steps that are fused."""

import pytest
import torch
from torch.nn import functional as F

import ogive as og
from tests.backend.comparing import assert_as_eager


def written_out(x, y):
    torch.mul(y, 2, out=(result := torch.empty_like(y)))
    return result.tanh() * x


def set_in_place(x, y):
    z = x * 1
    z[z > 0.5] = 0.25
    z[0] += y[1]
    return z


def made_a_leaf(x, y):
    return (y * 2).requires_grad_().sin() * x.detach()


CASES = {
    "complex": lambda x, y: torch.fft.irfft(torch.fft.rfft(x).conj() * (1 + 2j)).exp(),
    "integers": lambda x, y: x * (torch.arange(6) // 2 % 2 + 1) / (y > 0).sum().clamp(min=1),
    "tuples": lambda x, y: x.max(-1, keepdim=True).values * x.topk(6)[0] + torch.var_mean(x)[1],
    "chunks": lambda x, y: torch.cat([F.silu(x.chunk(2, -1)[0]) * x.split(3, -1)[1]] * 2, -1),
    "selected": lambda x, y: (x[y > 0].sin() * 2).exp().sum() * x,
    "item": lambda x, y: (x * y.max().item()).tanh() + 1,
    "no axes": lambda x, y: (x.sum().tanh() * y.mean()).exp() * x + torch.tensor(2.0).double(),
    "outer": lambda x, y: (x[..., None] * y[..., None, :]).sigmoid().mean(-1),
    "expanded": lambda x, y: F.dropout(x[:1].expand_as(x), 0.5).sin() * y[:, :1].expand_as(y),
    "transposed": lambda x, y: F.layer_norm(x.mT, (4,)).mT,
    "one entry": lambda x, y: F.layer_norm(x[..., :1], (1,)) + x[..., :1].mean(-1, True) * x,
    "empty": lambda x, y: torch.cat([x[:0].sin() * 2, x]).exp() + x[:0].sum(0),
    "flat groups": lambda x, y: F.group_norm(x.flatten(1), 3).relu().view_as(x),
    "flat batch": lambda x, y: F.batch_norm(x.flatten(1), None, None, training=True).tanh(),
    "sparse": lambda x, y: torch.sparse.mm(y[0].T.relu().to_sparse(), x[0].sin() * 2).exp(),
    "cond": lambda x, y: (
        torch.cond(y.sum() > 0, lambda t: t.sin(), lambda t: t.cos(), (y * 2,)) * x
    ),
    "out": written_out,
    "set": set_in_place,
    "leaf": made_a_leaf,
    "logic": lambda x, y: torch.where((x > 0) & ~(y > 0) | (x < -1), x, 0.0) + (y > 0) * 2.0,
    "steps": lambda x, y: (x * 3).floor() + x % 0.7 + (x.round() - x).detach() + x.sign(),
    "powers": lambda x, y: 2**x + x.abs() ** 1.5 + (y * y + 1) ** x + 1 / (x * x + 1) ** -0.5,
    "infinities": lambda x, y: (x * 2).masked_fill(y > 1, -torch.inf).softmax(-1),
    "doubles": lambda x, y: (x.double().sin() * 2).float().exp() * y.double(),
    "formulas": lambda x, y: og.swiglu(x, y) + og.softmax(x, axis=1) + og.normalized("relu")(x),
    "other dropouts": lambda x, y: (
        F.dropout(x) + F.dropout1d(x) * F.dropout(y) + F.rrelu(x, training=True)
    ),
    "copies": lambda x, y: F.glu(x.repeat(1, 1, 2)) * F.pad(x, (1, -1)).sin(),
    "resized": lambda x, y: F.interpolate(x, scale_factor=2.0).sin()[..., ::2] * x.roll(1, 0),
    "sizes": lambda x, y: x / x.shape[-1] ** 0.5 + x.size(0) * x.sum(0, True) - x.numel(),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.sampled(11)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_it_does_what_it_does_in_eager_mode(name, dynamic):
    def function(x, y):
        return CASES[name](x.sin() * 1.5, y).cos() * 2

    x, y = torch.randn(2, 3, 4, 6)
    with torch._dynamo.config.patch(
        capture_scalar_outputs=dynamic, capture_dynamic_output_shape_ops=dynamic
    ):
        args = x.clone().requires_grad_(), y.clone()
        assert_as_eager(function, *args, tolerance=1e-4, options={"dynamic": dynamic})
