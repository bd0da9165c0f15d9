"""A formula against the function that it was traced from, as that function's library runs it."""

import inspect

import jax
import numpy as np
import torch

import ogive as og
from tests.libraries import TorchOperations

KINKS = [0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 6, 1.5, 2.5]
WITHOUT_KERNELS = TorchOperations("torch-ops", "cpu")  # hundreds would take long to compile


def inputs(count=1):
    """Rows with the usual kinks, and with ties within a row and between two inputs."""
    rng = np.random.default_rng(0)
    rows = [np.concatenate([KINKS, [6], rng.normal(0, 2, 11)]).reshape(2, 12) for _ in range(count)]
    return [np.concatenate([each, each[:1] / 7, np.zeros((1, 12))]) for each in rows]


def _weights(results):
    rng = np.random.default_rng(1)
    return [rng.normal(size=tuple(each.shape)) for each in results]


def _listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def in_torch(function, arrays, order=1):
    """The results, and the gradients of a weighted sum of them."""
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    found = results = _listed(function(*(each.clone() for each in leaves)))
    for _ in range(order):
        terms = zip(results, _weights(results), strict=True)
        total = sum((y * torch.tensor(w)).sum() for y, w in terms) + 0 * leaves[0].sum()
        results = torch.autograd.grad(total, leaves, create_graph=True, materialize_grads=True)
        found = [*found, *results]
    return [each.detach().numpy() for each in found]


def in_jax(function, arrays, order=1):
    def level(inner):
        def total(*values):
            results = inner(*values)
            return sum((y * w).sum() for y, w in zip(results, _weights(results), strict=True))

        return jax.grad(total, range(len(arrays)))

    levels = [lambda *values: [1.0 * each for each in _listed(function(*values))]]
    for _ in range(order):
        levels.append(level(levels[-1]))
    standard = jax.numpy_dtype_promotion("standard")
    with jax.enable_x64(), standard, jax.numpy_rank_promotion("allow"):
        whole = jax.jit(lambda *values: [y for each in levels for y in each(*values)])
        return whole.lower(*arrays).compile({"xla_backend_optimization_level": 0})(*arrays)


def in_numpy(function, arrays, order=0):
    with np.errstate(all="ignore"):
        return _listed(function(*map(np.copy, arrays)))


def assert_agrees(function, source, order=1, tolerance=1e-11):
    """In values and derivatives, wherever the source's are finite. Parameters become arrays."""
    formula = og.activation(function)
    arrays = inputs(len(formula.inputs))
    if inspect.isfunction(function) and formula.name == "<lambda>":
        arrays += [np.array(default) for default in formula.defaults.values()]
    assert_same(formula, function, source, arrays, order, tolerance)
    return formula


def assert_same(formula, function, source, arrays, order=1, tolerance=1e-11):
    with WITHOUT_KERNELS.active():
        ours = in_torch(formula, arrays, 0 if source is in_numpy else order)
    theirs = [np.asarray(each, float) for each in source(function, arrays, order)]
    assert np.array_equal(np.isnan(ours[0]), np.isnan(theirs[0]))
    for got, expected in zip(ours, theirs, strict=True):
        assert got.shape == expected.shape
        known = np.isfinite(expected) & (np.isfinite(theirs[0]) if got.shape == (4, 12) else True)
        np.testing.assert_allclose(got[known], expected[known], rtol=tolerance, atol=tolerance)


def label(function):
    """A lambda's own line, as a test's name."""
    if getattr(function, "__name__", "") == "<lambda>":
        return inspect.getsource(function).partition(":")[2].strip(" ,\n")[:60]
    # No repr: it may hold an address, and parallel workers must agree on the names.
    return getattr(function, "__name__", type(function).__name__)
