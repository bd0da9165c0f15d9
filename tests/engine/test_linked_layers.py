"""Native layers, with their weights in either order, against torch."""

import random

import pytest
import torch

from ogive.graph import ops
from ogive.graph.chain import Chain
from ogive.graph.node import make, var
from ogive.graph.program import program

pytestmark = pytest.mark.kernels

SINE = program(2, [ops.sin(var(0) + make("precise", var(1) / 2) * 2)])
CHAINS = {
    "alone": Chain(),
    "centred": Chain(centre=True),
    "rows": Chain(SINE),
    "columns": Chain(SINE, outputs_first=False),
}


def guarded(*shape, dtype):
    """A tensor of NaN, and one that holds it with a margin."""
    whole = torch.full((torch.Size(shape).numel() + 128,), torch.nan, dtype=dtype)
    return whole[64:-64].view(shape), whole


def natively(chain, cotangent, inputs, threads):
    """y and the inputs' gradients. Nothing beside them may be written."""
    from ogive.targets.cpu import runtime
    from ogive.targets.cpu.chains.call import ChainCall
    from ogive.targets.cpu.chains.passes import Sizes

    (batch, width), dtype = cotangent.shape, cotangent.dtype
    depth, team = (len(inputs) - 1) // (1 + chain.arrays), runtime.own_team(threads, 1)
    shapes = (chain.kept_size(batch, width, depth, True),), *(n.shape for n in (cotangent, *inputs))
    (kept, y, *gradients), wholes = zip(*(guarded(*n, dtype=dtype) for n in shapes), strict=True)
    sizes = Sizes(str(dtype)[6:], batch, inputs[0].shape[1], width, depth, True, threads)
    call = ChainCall(chain, sizes)
    call.forward([each.data_ptr() for each in (*inputs, y, kept)], team)
    call.backward(True)([each.data_ptr() for each in (*inputs, cotangent, kept, *gradients)], team)
    assert all(whole.isnan().sum() == 128 for whole in wholes)
    return [y, *gradients]


def by_torch(chain, cotangent, inputs):
    y, *parameters = inputs = [each.double().requires_grad_() for each in inputs]
    while parameters:
        weight = parameters.pop(0)
        rows = weight if chain.outputs_first else weight.T
        rows = rows - chain.centre * rows.mean(1, True)
        y = y @ (rows / rows.norm(dim=1, keepdim=True)).T
        y = torch.sin(y + parameters.pop(0)) if chain.activation else y
    return [y, *torch.autograd.grad(y, inputs, cotangent.double())]


def drawn(chain, batch, fan_in, width, depth, dtype):
    """A cotangent and the inputs."""
    shapes = [(batch, width), (batch, fan_in)]
    for n in [fan_in] + [width] * (depth - 1):
        shapes += [(width, n) if chain.outputs_first else (n, width), *[(width,)] * chain.arrays]
    cotangent, *inputs = (guarded(*n, dtype=dtype)[0].normal_() for n in shapes)
    return cotangent, inputs


def assert_close(results, expected):
    for result, exact in zip(results, expected, strict=True):
        size = exact.abs().max().item() if exact.numel() > 1 else 10  # a lone weight's is 0
        allowed = 100 * torch.finfo(result.dtype).eps * size
        torch.testing.assert_close(result.double(), exact, rtol=0, atol=allowed)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", CHAINS)
def test_any_size_is_right_with_the_same_bits_on_any_threads(kind, dtype):
    rng, chain = random.Random(0), CHAINS[kind]
    torch.manual_seed(0)
    for _ in range(25):
        width = rng.choice([1, 2, 3, 7, 16, 33, 68, 131, 290, 530])
        batch = rng.choice([1, 2, 3, 4, 7, 16, 33, 131, 290, 530, 1301])
        fan_in, depth = rng.choice([3, 4, 17, 64, 512, 700]), rng.randint(1, 1 + 2 * chain.arrays)
        case = chain, *drawn(chain, batch, fan_in, width, depth, dtype)
        results = natively(*case, threads=1)
        assert_close(results, by_torch(*case))
        assert all(map(torch.equal, results, natively(*case, threads=rng.choice([2, 3, 7]))))


@pytest.mark.parametrize("kind", CHAINS)
def test_a_long_batch_has_the_same_bits_in_turn_and_side_by_side(kind):
    torch.manual_seed(0)
    chain = CHAINS[kind]
    case = chain, *drawn(chain, 701, 9, 150, 1 + 3 * chain.arrays, torch.float32)
    results = natively(*case, threads=2)
    assert_close(results, by_torch(*case))
    assert all(map(torch.equal, results, natively(*case, threads=5)))


@pytest.mark.parametrize("batch", [3, 5])
@pytest.mark.parametrize("norm", [1e-25, 1e-15, 1e15])
@pytest.mark.parametrize("kind", CHAINS)
def test_the_weights_may_have_any_norm(kind, norm, batch):
    torch.manual_seed(0)
    cotangent, inputs = drawn(CHAINS[kind], batch, 40, 20, 1, torch.float32)
    inputs[1] *= norm
    case = CHAINS[kind], cotangent, inputs
    assert_close(natively(*case, threads=1), by_torch(*case))


@pytest.mark.parametrize("batch", [3, 5])
@pytest.mark.parametrize("kind", CHAINS)
def test_a_row_of_zeros_has_no_effect_and_no_gradient(kind, batch):
    chain, cotangent, inputs = CHAINS[kind], *drawn(CHAINS[kind], batch, 40, 20, 1, torch.float32)
    axis = 0 if chain.outputs_first else 1
    inputs[1].select(axis, 3).zero_()
    results = natively(chain, cotangent, inputs, threads=1)
    assert not results[2].select(axis, 3).any()
    bias = inputs[2][3] if chain.arrays else torch.zeros(())
    torch.testing.assert_close(results[0][:, 3], bias.sin().expand(batch))
