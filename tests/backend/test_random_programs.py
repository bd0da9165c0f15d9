"""Seeded programs of operations that the backend fuses, leaves, or must not move."""

import copy
import itertools
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import ogive as og
from tests.backend.comparing import assert_same, compiled, observe

CHANNELS, WIDTH = 4, 5


def without_gradients(m, x, y):
    with torch.no_grad():
        scale = y.sigmoid() + 1
    return x * scale


def after_a_break(m, x, y):
    torch._dynamo.graph_break()
    return x + y


def assigned(m, x, y):
    x = x * 1.5
    x[:, 0] = y[:, 1]
    return x


def through_a_view(m, x, y):
    x[..., 1:3].mul_(0.5)
    return x


def with_a_buffer(m, x, y):
    result = (x - m.average).tanh()
    m.average.lerp_(y.detach().mean((0, 1, 2)), 0.5)
    return result


def through_data(m, x, y):
    x = x + y
    x.data.clamp_(-1, 1)
    return x


def added_to(m, x, y):
    x += y
    return x


POINTWISE = [
    *(lambda m, x, y, f=f: f(x) for f in (torch.tanh, torch.sigmoid, torch.sin, torch.erf, F.gelu)),
    *(lambda m, x, y, f=f: f(x) for f in (F.relu, F.silu, F.mish, F.softplus, F.elu, F.hardswish)),
    *(lambda m, x, y, f=f: f(x) for f in (F.softsign, F.logsigmoid, F.relu6, torch.abs, og.gelu)),
    lambda m, x, y: x + y,
    lambda m, x, y: x + y,
    lambda m, x, y: x * y,
    lambda m, x, y: torch.sub(x, y, alpha=0.5),
    lambda m, x, y: x / (1 + y**2),
    lambda m, x, y: 1 - x / x.shape[0],
    lambda m, x, y: (-x.square()).exp(),
    lambda m, x, y: torch.where(x > 0.1, x, y * 0.3),
    lambda m, x, y: x.masked_fill(m.mask, -2.0),
    lambda m, x, y: x * (y > 0.1).to(x.dtype),
    lambda m, x, y: torch.maximum(x, y + 0.37),
    lambda m, x, y: x.clamp(-0.7, 0.9),
    lambda m, x, y: torch.lerp(x, y, m.row.sigmoid()),
    lambda m, x, y: x * m.row + m.channel[:, None, None],
    lambda m, x, y: x + (y.tanh() - x).detach(),
    lambda m, x, y: F.prelu(x, m.channel),
    lambda m, x, y: og.snake(x, m.row.exp()),
    lambda m, x, y: F.dropout(x, 0.3),
    lambda m, x, y: F.dropout(x, 0.3, training=False),
    lambda m, x, y: x.to(y.dtype).clone(),
]
NORMS = [
    lambda m, x, y: m.batch_norm(x),
    lambda m, x, y: m.frozen_norm(x),
    lambda m, x, y: F.layer_norm(x, (WIDTH,), m.row, None, 0.1),
    lambda m, x, y: F.layer_norm(x, x.shape[1:], eps=0.1),
    lambda m, x, y: F.group_norm(x, 2, m.channel, m.channel, 0.1),
    lambda m, x, y: F.instance_norm(x, weight=m.channel, eps=0.1),
    lambda m, x, y: F.rms_norm(x, (WIDTH,), m.row, 0.1),
    lambda m, x, y: og.rms_norm(x, m.row, 0.1),
    lambda m, x, y: F.normalize(x + 0.1, dim=1),
    lambda m, x, y: x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 0.1),
    lambda m, x, y: (x - x.mean(1, keepdim=True)) / (x.var(1, keepdim=True) + 0.1).sqrt(),
    lambda m, x, y: x * (y.exp().sum((2, 3)) / 20)[..., None, None].tanh(),
    lambda m, x, y: x / (1 + (y + 0.1).norm(dim=(1, 2), keepdim=True)),
    lambda m, x, y: x - y.sin().mean(),
]
IN_PLACE = [
    lambda m, x, y: x.relu_(),
    lambda m, x, y: F.silu(x * 2, inplace=True),
    lambda m, x, y: F.hardtanh(x + y, -1.0, 1.5, True),
    lambda m, x, y: (x * 0.5).add_(y).sigmoid_(),
    lambda m, x, y: F.dropout(x * 2, 0.2, True, True),
    added_to,
    assigned,
    through_a_view,
    through_data,
    with_a_buffer,
]
OTHERS = [
    *[lambda m, x, y: m.linear(x), lambda m, x, y: m.conv(x)] * 3,
    lambda m, x, y: x.softmax(-1),
    lambda m, x, y: x.flatten(2).view(x.shape) if x.is_contiguous() else x.contiguous(),
    lambda m, x, y: x.transpose(1, 3).contiguous().transpose(1, 3),
    lambda m, x, y: torch.cat([x[:, 2:], -y[:, :2]], 1),
    lambda m, x, y: x[:, :1].expand_as(x) * y,
    lambda m, x, y: x + torch.rand_like(x),
    lambda m, x, y: checkpoint(lambda t: F.dropout(m.linear(t).sin(), 0.2), x, use_reentrant=False),
    without_gradients,
    after_a_break,
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.linear, self.conv = nn.Linear(WIDTH, WIDTH), nn.Conv2d(CHANNELS, CHANNELS, 1)
        self.batch_norm = nn.BatchNorm2d(CHANNELS, eps=0.1)
        self.frozen_norm = nn.BatchNorm2d(CHANNELS, eps=0.1).eval()
        self.row, self.channel = (nn.Parameter(torch.randn(n)) for n in (WIDTH, CHANNELS))
        self.register_buffer("average", torch.randn(WIDTH))
        self.register_buffer("mask", torch.rand(CHANNELS, 1, WIDTH) < 0.3)
        self.lines = []
        for count in range(2, draw.randint(6, 14)):
            (kind,) = draw.choices([POINTWISE, NORMS, IN_PLACE, OTHERS], [9, 3, 2, 4])
            first = count - 1 if draw.random() < 0.8 else draw.randrange(count)
            self.lines.append((draw.choice(kind), first, draw.randrange(count)))
        self.returned = [-1, *draw.sample(range(2, count), draw.randint(0, 1))]
        # Written out, so that Dynamo can go on after a break, which in a loop it cannot.
        lines = (
            f"v{i} = lines[{i - 2}][0](m, v{a}, v{b})" for i, (_, a, b) in enumerate(self.lines, 2)
        )
        results = ", ".join(f"v{i % (count + 1)}" for i in self.returned)
        source = "\n    ".join(["def run(m, lines, v0, v1):", *lines, f"return [{results}]"])
        exec(source, scope := {})
        self.run = scope["run"]

    def forward(self, x, y):
        return self.run(self, self.lines, x, y)


def overwrite_input(x, y):
    y.mul_(3)


def inputs(draw, dtype, batch):
    x, y = torch.randn(2, batch, CHANNELS, 3, WIDTH, dtype=dtype)
    layout = draw.choice([torch.contiguous_format, torch.channels_last])
    return x.clone(memory_format=layout).requires_grad_(), y.clone()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.sampled(38)
@pytest.mark.parametrize("seed", range(300))
def test_a_random_program_does_what_it_does_in_eager_mode(seed):
    draw = random.Random(seed)
    dtype, tolerance = draw.choice([(torch.float64, 1e-9), (torch.float32, 2e-4)])
    how = {"order": draw.choice([1, 2]), "afterwards": draw.choice([None, overwrite_input])}
    is_dynamic = draw.random() < 0.25
    for attempt in itertools.count():
        model = Program(1000 * seed + attempt).to(dtype)
        calls = [inputs(draw, dtype, batch) for batch in ((6, 7) if is_dynamic else (2,))]
        twin, twin_calls = copy.deepcopy((model, calls))
        try:
            expected = [copy.deepcopy(observe(model, model, args, **how)) for args in calls]
            break
        except RuntimeError:  # it overwrites what torch needs, so draw another
            assert attempt < 50
    function = compiled(twin, dynamic=is_dynamic)
    for args, each in zip(twin_calls, expected, strict=True):
        assert_same(observe(function, twin, args, **how), each, tolerance)
