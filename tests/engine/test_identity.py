"""Formulas that can differ are never taken for one, and equal ones stay equal."""

import copy
import gc
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

import ogive as og

ONES = [1.0, 1.0]
STEP = 1


def waves(step):
    @og.activation(learned=["c"])
    def wave(x, c=(1.0,)):
        return sum(each * og.math.sin((1 + step * j) * x) for j, each in enumerate(c))

    return wave


def value(step):
    return math.sin(1) + math.sin(1 + step)


@pytest.mark.parametrize("step", [1, 2])
def test_lists_that_agree_only_at_the_default_length(step):
    other, f = waves(3 - step), waves(step)
    assert other != f
    variance = sum(
        (math.exp(-((a - b) ** 2) / 2) - math.exp(-((a + b) ** 2) / 2)) / 2
        for a in (1, 1 + step)
        for b in (1, 1 + step)
    )
    for each in (other, f):
        got = (
            each(1.0, c=ONES),
            each.derivative()(1.0, c=ONES),
            og.gated(each)(1.0, 2.0, c=ONES),
            pickle.loads(pickle.dumps(each))(1.0, c=ONES),
            og.normalized(each)(1.0, c=ONES),
        )
    slope = math.cos(1) + (1 + step) * math.cos(1 + step)
    y = value(step)
    assert got == pytest.approx((y, slope, 2 * y, y, y / math.sqrt(variance)))


def test_layers_and_compiled_functions_tell_them_apart():
    torch = pytest.importorskip("torch")
    from ogive.torch import Activation

    x = torch.ones(1, 1)
    compiled = torch.compile(lambda f, x: f(x, c=ONES), backend="eager", fullgraph=True)
    for step in (1, 2):
        assert Activation(waves(step), 1, c=ONES)(x).item() == pytest.approx(value(step))
        assert compiled(waves(step), x).item() == pytest.approx(value(step))


def test_static_arguments_of_jax_tell_them_apart():
    jax = pytest.importorskip("jax")
    compiled = jax.jit(lambda f, x: f(x, c=ONES), static_argnums=0)
    for step in (1, 2):
        assert compiled(waves(step), 1.0) == pytest.approx(value(step))


@pytest.mark.parametrize(
    "make",
    [
        lambda: waves(1),
        lambda: waves(1).derivative("c[0]"),
        lambda: og.normalized(waves(1)),
        lambda: og.gated(waves(1)),
        lambda: og.rational.derivative(),
        lambda: og.activation(lambda x, a=2.0: og.mish(x) * og.snake(x, a)).derivative(),
    ],
)
def test_copies_are_equal(make):
    f = make()
    for twin in (pickle.loads(pickle.dumps(f)), copy.copy(f), copy.deepcopy(f)):
        assert twin == f
        assert hash(twin) == hash(f)


def test_pickles_of_one_formula_pool_their_lengths():
    f = waves(2)
    early = pickle.dumps(f)
    f(1.0, c=ONES)
    late = pickle.dumps(f)
    del f
    gc.collect()
    first = pickle.loads(early)
    with pytest.raises(og.TraceError, match="lengths that it was used with"):
        first(1.0, c=ONES)
    second = pickle.loads(late)
    assert first == second
    assert second.derivative()(0.0, c=ONES) == 4
    assert pickle.loads(pickle.dumps(second))(1.0, c=ONES) == pytest.approx(value(2))


def test_a_later_change_does_not_reach_a_new_length(monkeypatch):
    local, steps, array, table = 1, [1], np.ones(1), {"step": [1]}

    def helper(j):
        return j and helper(j - 1) + local * STEP * steps[0] * array[0] * table["step"][0]

    def total(x, c=(1.0,)):
        return sum(each * (1 + helper(j)) * x for j, each in enumerate(c))

    f = og.activation(total, derivative=lambda x, c: total(1, c))
    local = steps[0] = array[0] = table["step"][0] = 5
    monkeypatch.setitem(globals(), "STEP", 5)
    assert f(1.0, c=ONES) == f.derivative()(1.0, c=ONES) == 3


class Settings:
    step = 1

    def factor(self, j):
        return 1 + self.step * j


@pytest.mark.parametrize("kind", ["namespace", "method", "class"])
def test_a_changed_attribute_is_refused(kind, monkeypatch):
    space, settings = SimpleNamespace(step=1), Settings()
    factor, owner = {
        "namespace": (lambda j: 1 + space.step * j, space),
        "method": (lambda j: settings.factor(j), settings),
        "class": (lambda j: 1 + Settings.step * j, Settings),
    }[kind]
    f = og.activation(lambda x, c=(1.0,): sum(a * factor(j) * x for j, a in enumerate(c)))
    assert f(1.0, c=ONES) == 3
    monkeypatch.setattr(owner, "step", 2)
    with pytest.raises(og.TraceError, match="step has changed"):
        f(1.0, c=[1, 1, 1])
