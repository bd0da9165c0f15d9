"""A native unit layer, with its weights in either order, against torch."""

import random

import pytest
import torch

from ogive.formulas.rows import unit_program
from ogive.graph.chain import Chain

pytestmark = pytest.mark.kernels


def guarded(*shape, dtype):
    """A tensor of NaN, and one that holds it with a margin."""
    whole = torch.full((torch.Size(shape).numel() + 128,), torch.nan, dtype=dtype)
    return whole[64:-64].view(shape), whole


@pytest.mark.sampled(4)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("centre", [False, True])
@pytest.mark.parametrize("outputs_first", [False, True])
def test_any_size_is_right_and_stays_in_its_arrays(outputs_first, centre, dtype):
    from ogive.targets.cpu import runtime
    from ogive.targets.cpu.chains.call import ChainCall
    from ogive.targets.cpu.chains.passes import Sizes

    rng, kind, team = random.Random(0), getattr(torch, dtype), runtime.own_team(2)
    chain = Chain(unit_program(centre=centre), outputs_first=outputs_first)
    torch.manual_seed(0)
    for _ in range(30):
        batch, width = (rng.choice([1, 2, 3, 16, 33, 68, 257]) for _ in range(2))
        fan_in = rng.choice([3, 4, 17, 64, 512, 700])
        stored = (width, fan_in) if outputs_first else (fan_in, width)
        shapes = (batch, width), (batch, fan_in), stored
        cotangent, x, weight = (guarded(*n, dtype=kind)[0].normal_() for n in shapes)
        results, wholes = zip(*(guarded(*n, dtype=kind) for n in shapes), strict=True)
        call = ChainCall(chain, Sizes(dtype, batch, fan_in, width, 1, True, 2))
        call.forward([each.data_ptr() for each in (results[0], x, weight)], team)
        call.backward(True)(
            [each.data_ptr() for each in (cotangent, x, weight, *results[1:])], team
        )

        x, weight = x.requires_grad_(), weight.requires_grad_()
        rows = weight if outputs_first else weight.T
        y = x @ torch.nn.functional.normalize(rows - centre * rows.mean(1, True)).T
        allowed = 2000 * torch.finfo(kind).eps
        expected = y, *torch.autograd.grad(y, (x, weight), cotangent)
        torch.testing.assert_close(results, expected, rtol=allowed, atol=allowed)
        assert all(whole.isnan().sum() == 128 for whole in wholes)
