"""Hide torch's private names from ogive, "all" at once or "each" in turn, and check its calls."""

import os
import pkgutil
import re
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, vmap
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

import ogive as og

X = torch.linspace(-2, 2, 12, dtype=torch.float64).reshape(2, 6)


def ours(x):
    return (og.gelu(x) * og.softmax(x)).sum()


def theirs(x):
    return (functional.gelu(x) * torch.softmax(x, -1)).sum()


def twice_backward(f):
    x = X.clone().requires_grad_()
    (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
    return slope, torch.autograd.grad(slope.square().sum(), x)


def batched_backward(f):
    x = X.clone().requires_grad_()
    return torch.autograd.grad(f(x), x, torch.arange(3.0).double(), is_grads_batched=True)


def dual(f):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(X, X.cos()))))


def in_inference(f):
    with torch.inference_mode():
        return f(X)


WAYS = [
    twice_backward,
    batched_backward,
    dual,
    in_inference,
    lambda f: vmap(grad(f))(X),
    lambda f: jacfwd(jacfwd(f))(X),
    lambda f: twice_backward(make_fx(f)(X)),
]


def check_network():
    from ogive.torch import MLP

    for batch in 4, 1 << 14:  # one node for all layers, and inputs that are computed again
        model, x = MLP(3, 2, 4, 4).double(), torch.randn(batch, 3).double()
        got = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        one_by_one = mock.patch("ogive.frameworks.torch.chain.takes", return_value=False)
        with torch.autograd.graph.save_on_cpu(), one_by_one:
            expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
        torch.testing.assert_close(got, expected)


def check(hidden, ways):
    def resolve(path, resolve_name=pkgutil.resolve_name):
        if path in hidden:
            raise AttributeError(path)
        return resolve_name(path)

    with mock.patch("pkgutil.resolve_name", resolve):
        from ogive.frameworks.torch import private

    assert private.MISSING
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for way in ways:
            torch.testing.assert_close(way(ours), way(theirs))
    said = [each for each in caught if "Upgrade ogive" in str(each.message)]
    assert len(said) == (not private.HAS_OPERATOR_RULES)


source = (Path(og.__file__).parent / "frameworks/torch/private.py").read_text(encoding="utf-8")
paths = [path for path in re.findall(r'"(torch[\w.]*:[\w.]+)"', source) if "cuda" not in path]
assert len(paths) > 20
if sys.argv[1] == "all":
    check(paths, [twice_backward, lambda f: vmap(f)(X)])
    sys.exit()
torch.set_num_threads(1)  # or a fork would wait for threads that it has lost
for way in WAYS:  # so that torch loads its own parts only once
    way(theirs)
for hidden in [paths, *([path] for path in paths)]:
    if not (child := os.fork()):
        try:
            check(hidden, WAYS)
            check_network()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, hidden
