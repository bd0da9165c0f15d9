"""What only a real GPU can show."""

import pytest
import torch

import ogive as og
import ogive.torch as ot

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def step(layer, x):
    y = layer(x)
    return [y, *torch.autograd.grad(y, [x, *layer.parameters()], x.detach())]


@pytest.fixture(params=["selu", "gelu"])
def case(request):
    torch.manual_seed(0)
    layer = ot.Normalized(request.param, 96, bias_init=torch.randn(96) / 2).cuda()
    return layer, torch.randn(20000, 96, device="cuda", requires_grad=True)


def test_gradients_repeat_bit_for_bit(case):
    first = step(*case)
    assert all(all(map(torch.equal, first, step(*case))) for _ in range(5))


def test_a_cuda_graph_follows_its_parameters(case):
    layer, x = case
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(layer, x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):  # any wait for the device would fail here
        captured = step(layer, x)
    with torch.no_grad():
        layer.bias += 0.25
    graph.replay()
    assert all(map(torch.equal, captured, step(layer, x)))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled(case, mode):
    layer, x = case
    compiled = torch.compile(layer, fullgraph=True, mode=mode)
    expected = step(layer, x)
    for _ in range(3):
        torch.testing.assert_close(step(compiled, x), expected)


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("it needs 24 GiB")
    x = torch.full((2**21 + 3, 1024), -1.0, dtype=torch.float16, device="cuda")
    x[-1] = -3
    alpha = torch.full((1024,), 0.5, device="cuda", requires_grad=True)
    y = og.prelu(x.requires_grad_(), alpha=alpha)
    assert (y[:-1] == -0.5).all()
    assert (y[-1] == -1.5).all()
    dx, dalpha = torch.autograd.grad(y, [x, alpha], x.new_ones(()).expand_as(x))
    assert (dx == 0.5).all()
    assert (dalpha == -(2**21) - 5).all()


def test_a_vocabulary():
    x = torch.randn(3, 50257, device="cuda")
    torch.testing.assert_close(og.log_softmax(x), x.log_softmax(-1))
