"""softmax and its sparse relatives, maxout and k_sparse."""

import functools

import entmax
import numpy as np
import pytest
import torch

import ogive as og
from benchmarks.accuracy import contract
from benchmarks.accuracy.definitions import ALONG_AXIS
from tests.catalogue.subjects import DTYPES, assert_meets_contract

INF, NAN = np.inf, np.nan
PEERS = {
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "sparsemax": entmax.sparsemax,
    "entmax15": entmax.entmax15,
}
ENTRIES = ["x0", "x1", "x2", "x3"]
simplex = pytest.mark.parametrize("name", ALONG_AXIS)


def rows(dtype):
    """From nearly equal entries to entries far apart, close ones far from 0, and any exponents."""
    rng, largest = np.random.default_rng(0), np.finfo(dtype).max
    spread = rng.normal(size=(40, 4)) * np.repeat([1e-20, 0.1, 0.5, 1, 3, 10, 40, 1e4], 5)[:, None]
    shifted = rng.normal(size=(8, 4)) + rng.normal(0, 100, (8, 1))
    huge = rng.choice([-1, 1], (8, 4)) * 10 ** rng.uniform(0, 36, (8, 4))
    special = [[largest, -largest, 0, 1], [0, 0, 0, 0], [20, 0, 0, -5], [0, -20, -30, -50]]
    return np.concatenate([spread, shifted, huge, special]).astype(dtype)


@functools.cache
def reference(name, dtype):
    arguments = dict(zip(ENTRIES, rows(dtype).T, strict=True))
    return contract.Exact(lambda x: ALONG_AXIS[name]([*x.values()])[0], arguments, ENTRIES, dtype)


@simplex
@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.sampled(10)
def test_accuracy(lib, name, dtype):
    def first_output(x):
        return og.get(name)(x)[:, 0]

    exact, x = reference(name, dtype), rows(dtype)
    assert_meets_contract(exact, lib.run(first_output, x))
    if "autodiff" in lib.abilities:
        gradient = lib.grad(first_output)
        second = lib.grad(lambda x, direction: gradient(x) * direction)
        directions = np.eye(4, dtype=dtype)[:2, None]
        first, *hessian = lib.run(
            lambda x, ds: [gradient(x), *(second(x, d) for d in ds)], x, directions
        )
        for j, entry in enumerate(ENTRIES):
            assert_meets_contract(exact, first[:, j], (entry,))
            for other, row in zip(ENTRIES, hessian, strict=False):
                assert_meets_contract(exact, row[:, j], (other, entry))


@simplex
@pytest.mark.parametrize(("shape", "axis"), [((5, 19, 21), 1), ((2, 3000), -1), ((1, 3), 0)])
@pytest.mark.sampled(4)
def test_agrees_with_torch_and_entmax(lib, name, shape, axis):
    x, weight = np.random.default_rng(0).normal(size=(2, *shape))
    tensor = torch.tensor(x, requires_grad=True)
    expected = PEERS[name](tensor, axis)
    np.testing.assert_allclose(lib.run(og.get(name), x, axis), expected.detach(), atol=1e-13)
    if "autodiff" in lib.abilities:
        expected.backward(torch.from_numpy(weight))
        got = lib.run(lib.grad(lambda x, weight: og.get(name)(x, axis) * weight), x, weight)
        np.testing.assert_allclose(got, tensor.grad, atol=1e-12)


@simplex
@pytest.mark.every_path
@pytest.mark.sampled(9)
def test_masked_and_infinite_entries_are_left_out(lib, name):
    f, nothing = og.get(name), -INF if name == "log_softmax" else 0
    x = np.array([[0.5, NAN, 0.25, -INF], [0.5, INF, 0.25, -INF], [1, 2, 3, 4], [-INF] * 4])
    mask = np.array([[1, 0, 1, 1], [1, 0, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
    pair = torch.tensor([0.5, 0.25], dtype=torch.float64, requires_grad=True)
    expected = np.full((4, 4), float(nothing))
    expected[:2, ::2] = PEERS[name](pair, -1).detach()
    np.testing.assert_allclose(lib.run(f, x, where=mask), expected, atol=1e-15)
    if "autodiff" in lib.abilities:
        PEERS[name](pair, -1)[0].backward()
        expected = np.zeros((4, 4))
        expected[:2, ::2] = pair.grad
        gradient = lib.grad(lambda x, mask: f(x, where=mask)[:, 0])
        np.testing.assert_allclose(lib.run(gradient, x, mask), expected, atol=1e-15)
        second = lib.run(lib.grad(lambda x, mask: gradient(x, mask)[:, 0]), x, mask)
        assert np.isfinite(second).all()
        assert not second[expected == 0].any()


def test_a_mask_broadcasts(lib):
    x, mask = np.zeros((3, 2)), np.array([[True], [False], [True]])
    assert lib.run(og.softmax, x, axis=0, where=mask).tolist() == [[0.5, 0.5], [0, 0], [0.5, 0.5]]
    assert lib.run(og.softmax, x, where=np.array([False, True])).tolist() == [[0, 1]] * 3


@simplex
@pytest.mark.every_path
def test_nan_spoils_its_own_row_and_infinity_takes_all(lib, name):
    y = lib.run(og.get(name), np.array([[1, NAN, 0], [1, INF, 0], [INF, INF, 0]]))
    y = np.exp(y) if name == "log_softmax" else y
    np.testing.assert_allclose(y, [[NAN] * 3, [0, 1, 0], [0.5, 0.5, 0]], rtol=1e-15)


@pytest.mark.parametrize("name", ["softmax", "sparsemax", "entmax15"])
def test_long_rows_in_float32_stay_on_the_simplex(lib, name):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(4, 100_000)) * [[0], [1e-4], [1], [30]]).astype(np.float32)
    x = np.concatenate([x, x[1:2] + 1e-3])
    x[-1, 0] = 1  # the threshold now lies among entries far smaller than the largest
    y = lib.run(og.get(name), x)
    assert 0 <= y.min() <= y.max() <= 1
    np.testing.assert_allclose(y.sum(-1, dtype=np.float64), 1, rtol=2e-6)


@pytest.mark.parametrize(("length", "axis"), [(512, 1), (1024, 1), (32, 0), (64, 0)])
def test_sums_of_equal_terms_stay_within_the_contract(length, axis):
    x = np.repeat(np.random.default_rng(0).uniform(-0.1, 0, (3000, 1)), length, 1).astype(
        np.float32
    )
    x[:, 0] = 0  # the other entries' rounding errors all have one sign
    x = x if axis else x.T.copy()
    exact = torch.softmax(torch.from_numpy(x).double(), axis).numpy()
    allowed = contract.K[0] * np.finfo(np.float32).eps * exact * (1 + 2 * abs(x))
    assert (abs(og.softmax(x, axis) - exact) <= allowed).all()


def with_ties(shape):
    rng = np.random.default_rng(0)
    x = rng.integers(-3, 4, shape) * 10.0 ** rng.choice([-30, 0, 0, 30], shape)
    return np.where(rng.random(shape) < 0.05, rng.choice([-INF, INF], shape), x).astype(np.float32)


@pytest.mark.every_path
@pytest.mark.parametrize(("k", "axis"), [(0, -1), (1, -1), (17, -1), (70, -1), (99, -1), (4, 0)])
@pytest.mark.sampled(4)
def test_k_sparse_keeps_the_first_of_the_largest(lib, k, axis):
    x = with_ties((23, 70))
    kept = np.argsort(np.argsort(-x, axis, kind="stable"), axis) < k
    np.testing.assert_array_equal(lib.run(og.k_sparse, x, k, axis), np.where(kept, x, 0))
    if "autodiff" in lib.abilities:
        np.testing.assert_array_equal(lib.run(lib.grad(og.k_sparse), x, k, axis), kept)


@pytest.mark.every_path
@pytest.mark.parametrize(("pieces", "axis"), [(None, -1), (None, 0), (2, -1), (35, 1), (3, 0)])
@pytest.mark.sampled(3)
def test_maxout_gives_the_gradient_to_the_first_maximum(lib, pieces, axis):
    x = with_ties((24, 70))
    runs = np.moveaxis(x, axis, -1).reshape(-1, pieces or x.shape[axis])

    def unfolded(values):
        return np.moveaxis(values.reshape(x.shape[axis - 1], -1), -1, axis)

    expected = unfolded(runs.max(-1)) if pieces else x.max(axis)
    np.testing.assert_array_equal(lib.run(og.maxout, x, pieces, axis), expected, strict=True)
    if "autodiff" in lib.abilities:
        first = unfolded(np.eye(runs.shape[-1])[runs.argmax(-1)])
        np.testing.assert_array_equal(lib.run(lib.grad(og.maxout), x, pieces, axis), first)


@pytest.mark.every_path
def test_selection_does_not_hide_nan(lib):
    x = np.float32([[1, NAN, 3], [1, 2, 3]])
    np.testing.assert_array_equal(lib.run(og.maxout, x), [NAN, 3])
    np.testing.assert_array_equal(lib.run(og.k_sparse, x, 2), [[0, NAN, 3], [0, 2, 3]])


def keep_two(x, axis):
    top = x.topk(min(2, x.shape[axis]), axis)
    return torch.zeros_like(x).scatter(axis, top.indices, top.values)


KIN = {name: (og.get(name), peer) for name, peer in PEERS.items()} | {
    "k_sparse": (lambda x, axis: og.k_sparse(x, 2, axis), keep_two),
    "maxout": (lambda x, axis: og.maxout(x, axis=axis), torch.amax),
}
kin = pytest.mark.parametrize("name", KIN)


def over_axes(peer, x, axis):
    """A function of one axis on rows that span several."""
    axes = sorted(np.arange(x.ndim)[np.s_[:] if axis is None else list(axis)].tolist())
    ends = list(range(x.ndim - len(axes), x.ndim))
    moved = x.movedim(axes, ends)
    y = peer(moved.reshape(*moved.shape[: x.ndim - len(axes)], -1), -1)
    return y if peer is torch.amax else y.reshape(moved.shape).movedim(ends, axes)


def assert_agrees(lib, ours, theirs, x, *others):
    tensor = torch.tensor(x, requires_grad=True)
    expected = theirs(tensor, *map(torch.tensor, others))
    got = lib.run(ours, x, *others)
    np.testing.assert_allclose(got, expected.detach().numpy(), atol=1e-13, strict=True)
    if "autodiff" in lib.abilities:
        weight = np.asarray(np.random.default_rng(1).normal(size=got.shape))
        expected.backward(torch.tensor(weight))
        got = lib.run(lib.grad(lambda x, w, *rest: ours(x, *rest) * w), x, weight, *others)
        np.testing.assert_allclose(got, tensor.grad.numpy(), atol=1e-12, strict=True)


@pytest.mark.parametrize(
    ("name", "axis"),
    [*((name, (3, -4)) for name in KIN), *(("softmax", axis) for axis in [(1, 2), None, [2], ()])],
    ids=str,
)
@pytest.mark.sampled(4)
def test_rows_span_any_axes(lib, name, axis):
    ours, peer = KIN[name]
    x = np.random.default_rng(0).normal(size=(3, 4, 2, 5))
    assert_agrees(lib, lambda x: ours(x, axis), lambda x: over_axes(peer, x, axis), x)


@pytest.mark.parametrize("shape", [(5,), (4, 1, 1), (3, 1, 1, 1), (3, 1, 2, 5), ()], ids=str)
@pytest.mark.sampled(3)
def test_a_mask_broadcasts_over_some_axes_of_a_row(lib, shape):
    x = np.random.default_rng(0).normal(size=(3, 4, 2, 5))
    mask = np.asarray(np.arange(np.prod(shape)).reshape(shape) % 3 != 1)

    def theirs(x, mask):
        return over_axes(torch.softmax, x.where(mask, -1e300), (0, 1, 3)) * mask

    assert_agrees(lib, lambda x, mask: og.softmax(x, (1, 3, 0), mask), theirs, x, mask)


def test_ties_go_to_the_first_entry_whatever_the_order_of_axes_and_memory():
    for x in (np.ones((3, 4)), np.ones((4, 3)).T, torch.ones(4, 3).T):
        for axis in (None, (1, 0)):
            assert og.k_sparse(x, 2, axis).tolist() == [[1, 1, 0, 0], [0] * 4, [0] * 4]


@pytest.mark.parametrize(("name", "axis"), [*zip(KIN, [-1, 0, None] * 2, strict=True)])
def test_a_0d_input_is_a_row_of_one(lib, name, axis):
    ours, peer = KIN[name]
    assert_agrees(lib, lambda x: ours(x, axis), lambda x: peer(x[None], 0).sum(), np.array(0.5))


@kin
@pytest.mark.every_path
@pytest.mark.parametrize("axis", [1, None])
def test_an_empty_axis(lib, name, axis):
    f, x = KIN[name][0], np.ones((2, 0, 3), np.float32)
    if name == "maxout":
        with pytest.raises(ValueError, match="which is empty"):
            lib.run(f, x, axis)
        f = lambda x, axis: og.maxout(x, 2, 1)  # noqa: E731
    np.testing.assert_array_equal(lib.run(f, x, axis), x, strict=True)
    if "autodiff" in lib.abilities:
        np.testing.assert_array_equal(lib.run(lib.grad(f), x, axis), x, strict=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: og.softmax(x, (0, -2)), ValueError, "one axis twice"),
        (lambda x: og.softmax(x, (0, 2)), IndexError, "axis 2 is out of bounds"),
        (lambda x: og.softmax(x, 1.0), TypeError, "integer"),
        (lambda x: og.softmax(x[0, 0], 1), IndexError, "axis 1 is out of bounds"),
        (lambda x: og.softmax(x, None, where=x.T > 0), ValueError, "must broadcast"),
        (lambda x: og.maxout(x, 2, (0, 1)), ValueError, "Choose one axis"),
    ],
)
def test_bad_axes(lib, call, error, message):
    with pytest.raises(error, match=message):
        lib.run(call, np.ones((2, 4)))


def compiled(f):
    torch.compiler.reset()
    return torch.compile(f, fullgraph=True, backend="eager")


@pytest.mark.slow
def test_the_axis_of_a_compiled_function_may_change():
    def f(x, axis, other):
        pair = og.softmax(x, (axis, other), where=x[0, 0] > 0)
        return og.log_softmax(x, axis), pair, og.maxout(x, 2, axis), og.glu(x, axis=axis)

    x, fast = torch.randn(2, 4, 6), compiled(f)
    for axes in [(0, 1), (2, 0), (-2, 2)]:
        torch.testing.assert_close(fast(x, *axes), f(x, *axes))


@pytest.mark.slow
def test_sizes_may_depend_on_the_data():
    def f(x):
        rows = x[x[:, 0, 0] > 0]
        return og.softmax(rows, (0, 2), where=rows[:, :1] < 1), og.maxout(rows, axis=0)

    torch.manual_seed(0)
    x, fast = torch.randn(6, 3, 4), compiled(f)
    torch.testing.assert_close(fast(x), f(x))
    with pytest.raises(RuntimeError, match="assertion"):  # the maximum of no rows
        fast(-x.abs())


def test_a_mask_that_is_meant_to_be_added_is_refused(lib):
    x = np.float32([1, 2, 3])
    for mask in ([0, 0, -INF], [0, 0, -1e9], [0, 0, 0], [1, 1, 0.5]):
        for name in ALONG_AXIS:
            with pytest.raises(TypeError, match="where=mask == 0"):
                lib.run(og.get(name), x, where=np.float32(mask))
    for mask in ([0, 0, -INF], [0, 0, -10000]):
        with pytest.raises(ValueError, match="where=mask == 0"):
            og.softmax(lib.array(x), where=mask)
    with pytest.raises(TypeError, match="where=mask == 0"):
        og.softmax(lib.array(x), where=lib.array(np.float32([0, 0, -INF])))


def test_masks_of_ones_and_zeros(lib):
    x = np.float32([1, 1, 3])
    assert lib.run(og.softmax, x, where=np.int32([1, 1, 0])).tolist() == [0.5, 0.5, 0]
    for dtype in (np.int32, np.float32):  # constants, whose values can be checked
        with_mask = functools.partial(og.softmax, where=lib.array(dtype([1, 1, 0])))
        assert lib.run(with_mask, x).tolist() == [0.5, 0.5, 0]


@simplex
def test_a_traced_mask_of_the_other_convention_gives_an_error_or_nan(name):
    f, x = og.get(name), torch.ones(3)
    batched = torch.vmap(lambda mask: f(x, where=mask))
    with pytest.raises(TypeError, match="where=mask == 0"):
        batched(torch.tensor([[0, 0, -INF]]))
    assert batched(torch.tensor([[0, 0, -10000]]))[0, 2].isnan()


def test_masks_in_a_compiled_function():
    x = torch.ones(3)
    assert compiled(lambda x: og.softmax(x, where=[True, True, False]))(x).tolist() == [0.5, 0.5, 0]
    for mask in ([0, 0, -INF], torch.tensor([0, 0, -INF])):
        with pytest.raises(Exception, match="where=mask == 0"):
            compiled(og.softmax)(x, where=mask)
