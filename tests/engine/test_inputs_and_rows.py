"""Formulas with several inputs and outputs, and with statistics of a row."""

import inspect
import pickle

import numpy as np
import pytest
import torch
from scipy import special
from torch.testing import assert_close

import ogive as og
from ogive import math

X, Y = np.random.default_rng(0).normal(size=(2, 3, 12, 12))
W = np.linspace(0.5, 1.5, 12)


@og.activation(derivative=lambda x: og.sigmoid.derivative()(x))
def step(x):
    return 1 if x > 0 else 0


@og.activation
def neuron(current, potential, decay=0.9):
    potential = decay * potential + current
    fired = step(potential - 1)
    return fired, potential - fired


@og.activation
def norm(x, weight=1.0, eps=1e-3):
    inverse = 1 / math.sqrt(math.mean(x * x) + eps)
    return weight * x * inverse, inverse


def norm_in_torch(x, weight, eps, axis):
    inverse = (x.square().mean(axis, keepdim=True) + eps).rsqrt()
    return weight * x * inverse, inverse


def tensors(*arrays):
    return [torch.tensor(np.float64(array), requires_grad=True) for array in arrays]


def two_orders(outputs, inputs):
    total = sum(y.sin().sum() for y in outputs)
    first = torch.autograd.grad(total, inputs, create_graph=True)
    return outputs, first, torch.autograd.grad(sum(g.cos().sum() for g in first), inputs)


def test_several_inputs_and_outputs(lib):
    charge = 0.5 * W + X
    expected = 1.0 * (charge > 1), charge - (charge > 1)
    np.testing.assert_allclose(lib.run(neuron, X, W, 0.5), expected)
    np.testing.assert_allclose(lib.run(neuron, decay=0.5, potential=W, current=X), expected)


@pytest.mark.needs("autodiff")
def test_a_gradient_from_one_of_the_outputs(lib):
    p = special.expit(0.9 * W + X - 1)
    got = lib.run(lib.grad(lambda x, w: neuron(x, w)[1], (0, 1)), X, W)
    np.testing.assert_allclose(got[0], 1 - p * (1 - p))
    np.testing.assert_allclose(got[1], 0.9 * (1 - p * (1 - p)).sum((0, 1)))


def test_inputs_promote_and_parameters_do_not():
    half, single = torch.ones(2, dtype=torch.bfloat16), torch.ones(2)
    assert neuron(half, single)[1].dtype == torch.float32
    assert neuron(half, half, decay=single)[1].dtype == torch.bfloat16


def test_nan_reaches_the_outputs_that_use_it():
    pair = og.activation(lambda a, b: (math.max(a, 0), math.max(0, a * b)))
    np.testing.assert_equal(pair(np.array([np.nan, 1]), np.nan), [[np.nan, 1], [np.nan] * 2])


def test_every_input_is_right_where_a_slope_overflows():
    f = og.activation(lambda a, b: math.sigmoid(a * a * a) + math.sigmoid(b * b * b))
    assert f.derivative("a")(1e200, 0.0) == f.derivative("b")(0.0, 1e200) == 0


def test_branches_and_declared_derivatives_of_several_results():
    @og.activation(derivative={"b": lambda a, b: (7, a)})
    def ordered(a, b):
        return (a, b) if a < b else (b, a)

    assert (ordered(1.0, 2.0), ordered(3.0, 2.0)) == ((1, 2), (2, 3))
    assert (ordered.derivative()(3.0, 2.0), ordered.derivative("b")(3.0, 2.0)) == ((0, 1), (7, 3))


@pytest.mark.parametrize("axis", [-1, 1, (1, 2), (0, 2), None])
def test_rows_with_learned_weights(axis):
    inputs = tensors(X, W, 0.1)
    expected = norm_in_torch(*inputs, (0, 1, 2) if axis is None else axis)
    assert_close(two_orders(norm(*inputs, axis=axis), inputs), two_orders(expected, inputs))


@pytest.mark.every_path
def test_rows_on_every_library(lib):
    expected = [y.detach() for y in norm_in_torch(*tensors(X, W[:, None]), 0.1, 1)]
    for got, each in zip(lib.run(norm, X, W[:, None], 0.1, axis=1), expected, strict=True):
        np.testing.assert_allclose(got, each, strict=True)


def test_a_parameter_that_varies_along_the_row_makes_a_result_vary():
    _, inverse = norm(X, eps=W)
    np.testing.assert_allclose(inverse, ((X * X).mean(-1, keepdims=True) + W) ** -0.5, strict=True)


def test_the_maximum_is_torchs():
    x = torch.tensor([[1, 3, 3.0], [np.nan, 0, 1], [-np.inf, 2, np.inf]], requires_grad=True)
    got, expected = math.amax(x), x.amax(-1, keepdim=True)
    assert_close(got, expected, equal_nan=True)
    ours, theirs = (torch.autograd.grad(y.sum(), x)[0] for y in (got, expected))
    assert_close(ours[::2], theirs[::2])
    assert ours[1, 0].isnan()


def test_the_catalogues_formulas_nest_in_a_users():
    f = og.activation(lambda x, y: og.softmax(og.swiglu(x, y), where=y > 0) + og.maxout(x))
    scores = np.where(Y > 0, X * special.expit(X) * Y, -np.inf)
    expected = special.softmax(scores, 1) + X.max(1, keepdims=True)
    np.testing.assert_allclose(f(X, Y, axis=1), expected)


def test_a_declared_derivative_stands_for_the_whole_row():
    @og.activation(derivative=lambda x: 1 / math.amax(abs(x)))
    def rounded(x, levels=7.0):
        return math.round(levels * x / math.amax(abs(x))) / levels

    x, levels = inputs = tensors(X, 7.0)
    top = x.abs().amax(-1, keepdim=True)
    to_x, to_levels = torch.autograd.grad(rounded(*inputs).sum(), inputs, create_graph=True)
    assert_close(to_x, (1 / top).expand_as(x))
    assert_close(to_levels, -(levels * x / top).round().sum() / levels**2)
    assert_close(*(torch.autograd.grad(g.sum(), x) for g in (to_x, 12 / top)))


def test_compiled_mapped_and_pickled():
    def f(x, w):
        y, inverse = copy(neuron(x, x.flip(0))[1], w, axis=(0, 1))
        return norm(y, w, eps=0.1, axis=0)[0], inverse

    copy, inputs = pickle.loads(pickle.dumps(norm)), tensors(X, W)
    assert copy == norm
    assert_close(torch.compile(f, fullgraph=True, backend="aot_eager")(*inputs), f(*inputs))
    one_by_one = [torch.stack(ys) for ys in zip(*(f(x, inputs[1]) for x in inputs[0]), strict=True)]
    assert_close(list(torch.vmap(f, (0, None))(*inputs)), one_by_one)


def test_signatures():
    assert str(inspect.signature(norm)) == "(x, weight=1.0, eps=0.001, *, axis=-1)"
    assert (neuron.inputs, neuron.outputs, neuron.has_rows) == (("current", "potential"), 2, False)
    assert all(isinstance(og.get(name), og.Formula) for name in og.names())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: neuron(X), "needs a value for potential"),
        (lambda: neuron(X, Y, axis=0), "no parameter 'axis'"),
        (lambda: og.moments(neuron), "takes current and potential"),
        (lambda: og.gain(og.activation(lambda x: (x, x))), "several results"),
        (lambda: og.normalized(norm), "mixes several entries"),
        (lambda: norm.kinks(), "mixes several entries"),
        (lambda: norm.derivative(), "its derivative is a matrix"),
        (lambda: norm(np.ma.array(W, mask=W > 1)), "would count masked entries"),
        (lambda: norm(np.ones((2, 0))), "at least one entry"),
        (lambda: og.activation(lambda x: (x, x) if x > 0 else x), "different numbers of results"),
        (lambda: og.activation(lambda x, axis=0: math.sum(x)), "statistics need no axis"),
        (lambda: og.activation(lambda x: og.softmax(x, 0)), "Give `axis` to the outer call"),
        (lambda: og.activation(derivative=lambda x: 1)(lambda x: (x, x)), "one for each result"),
        (
            lambda: og.activation(derivative=lambda x: 1)(lambda x, a=1.0: math.sum(a * x)),
            "Declare one for each",
        ),
    ],
)
def test_what_has_no_meaning_is_an_error(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
