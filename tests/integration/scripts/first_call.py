"""Load what another process saved. The first call of all is inside torch.compile."""

import sys

import torch

import ogive as og


def f(x):
    return og.normalized("elu")(x) + og.gated(og.tanh)(x, x) + og.softmax(x)


x = torch.linspace(-2, 2, 6)
assert "ogive.frameworks.torch" not in sys.modules
torch.testing.assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(x), f(x))

for loaded, x, y, slope in torch.load(sys.argv[1], weights_only=False):
    got = loaded(x)
    torch.testing.assert_close((got, *torch.autograd.grad(got, x, y)), (y, slope), rtol=0, atol=0)
