"""A function and its compiled twin, on copies of the same arguments."""

import copy

import torch
from torch import Tensor, nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

from ogive.torch.backend.compiler import compile_graph


def compiled(function, **options):
    return torch.compile(function, backend=compile_graph, **options)


def weights(tensor):
    return torch.arange(tensor.numel(), device=tensor.device).cos().view(tensor.shape)


def observe(function, owner, args, order=1, afterwards=None):
    """The outputs, `order` derivatives, the state that is left, and the next random number."""
    leaves = [each for each in args if isinstance(each, Tensor) and each.requires_grad]
    state = list(owner.buffers()) if isinstance(owner, nn.Module) else []
    leaves += list(owner.parameters()) if isinstance(owner, nn.Module) else []
    torch.manual_seed(1)
    results = tree_leaves(function(*args))
    seen = {
        "outputs": [each.detach().clone() for each in results],
        "flags": [each.requires_grad for each in results],
        "strides": [
            [s for s, n in zip(y.stride(), y.shape, strict=True) if n > 1] for y in results
        ],
        "random": torch.rand(1),
    }
    if afterwards:
        afterwards(*args)
    for n in range(1, order + 1):
        results = [each for each in results if each is not None and each.requires_grad]
        if results:
            total = sum((each * weights(each)).sum() for each in results)
            results = torch.autograd.grad(total, leaves, create_graph=n < order, allow_unused=True)
        if n == 1:
            seen["unused"] = [each is None for each in results]
        seen[f"derivative {n}"] = [
            torch.zeros_like(leaf) if each is None else each.detach()
            for leaf, each in zip(leaves, results or [None] * len(leaves), strict=True)
        ]
    return seen | {"state": [*state, *(each for each in args if isinstance(each, Tensor))]}


def assert_same(got, expected, tolerance):
    """Each error is measured against the largest of all the values of its kind."""
    for name, values in expected.items():
        floats = [v for v in tree_leaves(values) if isinstance(v, Tensor) and v.numel()]
        scale = max(
            [1e-3, *(v.detach().double().nan_to_num(0, 0, 0).abs().max().item() for v in floats)]
        )
        assert_close(
            got[name],
            values,
            rtol=0,
            atol=tolerance * scale if floats else 0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_as_eager(function, *args, tolerance=1e-5, options=None, **how):
    twin, twin_args = copy.deepcopy((function, args))
    expected = observe(function, function, args, **how)
    assert_same(
        observe(compiled(twin, **options or {}), twin, twin_args, **how), expected, tolerance
    )
