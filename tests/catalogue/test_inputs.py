"""Every kind of array that a caller may hold, and the errors for what cannot be taken."""

import math

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import ogive as og

# One of each kind of program: elementwise, with a parameter, gated, and along an axis.
FUNCTIONS = {
    "silu": og.silu,
    "prelu": lambda x: og.prelu(x, alpha=x[:1, :, :1, :1]),
    "swiglu": lambda x: og.swiglu(x, axis=1),
    "softmax": lambda x: og.softmax(x, axis=1),
    "k_sparse": lambda x: og.k_sparse(x, 2),
    "maxout": lambda x: og.maxout(x, 2, axis=1),
}
every_kind = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)


def images():
    return np.random.default_rng(0).normal(size=(3, 6, 5, 38)).astype(np.float32)


def unaligned(x):
    return np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def field_of_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


NUMPY_VIEWS = {
    "strided": lambda x: x[::2, :, 1:, ::3],
    "reversed": lambda x: x[::-1, ::-1, :, ::-1],
    "fortran": np.asfortranarray,
    "broadcast": lambda x: np.broadcast_to(x[:, :, :1, :1], x.shape),
    "read-only": lambda x: np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
    "field": field_of_records,
}
TORCH_VIEWS = {
    "strided": lambda x: x[::2, :, 1:, ::3],
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "expanded": lambda x: x[:, :, :1, :1].expand_as(x),
    "overlapping": lambda x: x[:, :, 0].unfold(2, 4, 2),
    "lazily-negated": lambda x: torch.complex(x, x).conj().imag,
}


@every_kind
@pytest.mark.parametrize("view", NUMPY_VIEWS.values(), ids=NUMPY_VIEWS)
@pytest.mark.sampled(3)
def test_numpy_views(f, view):
    x = view(images())
    plain = np.array(x, np.float32, order="C")
    y = f(x)
    np.testing.assert_array_equal(x, plain)
    np.testing.assert_allclose(y, f(plain), rtol=1e-6)
    assert y.dtype == np.float32
    assert y.flags.writeable
    assert not np.shares_memory(x, y)


@every_kind
@pytest.mark.parametrize("view", TORCH_VIEWS.values(), ids=TORCH_VIEWS)
@pytest.mark.sampled(4)
def test_torch_views(f, view):
    x = view(torch.from_numpy(images())).requires_grad_()
    plain = x.detach().clone(memory_format=torch.contiguous_format).requires_grad_()
    y, expected = f(x), f(plain)
    cotangent = expected.detach().cos()
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(*pair, cotangent) for pair in [(y, x), (expected, plain)])
    )
    assert torch.equal(x, plain)


@every_kind
def test_memory_layout_is_kept(f):
    assert f(np.asfortranarray(images())).flags.f_contiguous
    x = torch.from_numpy(images())
    assert f(x).is_contiguous()
    x = x.contiguous(memory_format=torch.channels_last)
    assert f(x).is_contiguous(memory_format=torch.channels_last)


@every_kind
@pytest.mark.every_path
def test_empty_arrays(lib, f):
    x = np.zeros((2, 6, 0, 4), np.float32)
    y = lib.run(f, x)
    assert (y.shape[::2], y.dtype) == ((2, 0), np.float32)
    if "autodiff" in lib.abilities:
        assert lib.run(lib.grad(f), x).shape == x.shape


@pytest.mark.needs("autodiff")
def test_an_empty_batch_gives_a_parameter_no_gradient(lib):
    assert lib.run(lib.grad(og.prelu, 1), np.zeros((0, 3)), np.ones(3)).tolist() == [0, 0, 0]


def test_zero_dimensions(lib):
    y = lib.run(og.elu, np.array(-1, np.float32), alpha=np.array(2.0))
    assert (y.shape, y.dtype) == ((), np.float32)
    assert y == pytest.approx(2 * math.expm1(-1))


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.bool_])
def test_integers_become_the_default_float(lib, dtype):
    x = np.array([0, 1, 1, 0], dtype)
    for f in (og.sigmoid, og.softmax, og.glu, og.maxout):
        y = lib.run(f, x)
        assert y.dtype == (np.float64 if lib.xp is np else np.float32)
        np.testing.assert_allclose(y, f(x.astype(np.float64)), rtol=1e-6)


def test_a_parameter_never_widens_the_result(lib):
    x = np.float32([-2, 3])
    for alpha in (2, 2.0, np.float64(2), np.array([2.0]), np.array([2, 2])):
        y = lib.run(og.prelu, x, alpha=alpha)
        assert (y.tolist(), y.dtype) == ([-4, 3], np.float32)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 65, 1000, 300_001])
def test_an_element_does_not_depend_on_the_size_of_its_array(lib, size):
    x = np.random.default_rng(0).normal(0, 3, 101).astype(np.float32)
    for f in [og.mish, *([lib.grad(og.mish)] if "autodiff" in lib.abilities else [])]:
        np.testing.assert_array_equal(
            lib.run(f, np.resize(x, size)), np.resize(lib.run(f, x), size)
        )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: og.prelu(x, alpha=x[:, :2]), ValueError, r"\(2, 3\).*\(2, 2\).*not broadcast"),
        (lambda x: og.prelu(x, alpah=0.1), TypeError, "no parameter 'alpah'. Did you mean alpha"),
        (lambda x: og.relu(x, alpha=0.1), TypeError, "It has no parameters"),
        (lambda x: og.prelu(x, alpha=1j), TypeError, "complex"),
        (lambda x: og.prelu(x, alpha=None), TypeError, "Pass numbers"),
        (lambda x: og.apl(x, a=[1, 2, 3], b=[1, 2]), ValueError, "one b for each a"),
        (lambda x: og.rational(x, p=1.0), TypeError, "list of coefficients"),
        (lambda x: og.glu(x), ValueError, "its length is 3"),
        (lambda x: og.softmax(x, axis=2), IndexError, "axis 2 is out of bounds"),
        (lambda x: og.softmax(x, where=x[:, :2] > 0), ValueError, "`where` must broadcast"),
        (lambda x: og.maxout(x, pieces=2), ValueError, "length 3 into runs of 2"),
        (lambda x: og.k_sparse(x, -1), ValueError, "k of 0 or more"),
    ],
)
def test_bad_arguments(lib, call, error, message):
    with pytest.raises(error, match=message):
        lib.run(call, np.ones((2, 3), np.float32))


def test_complex_input(lib):
    with pytest.raises(TypeError, match=r"complex.*real functions"):
        lib.run(og.tanh, np.ones(3, np.complex64))


def test_arrays_of_two_frameworks():
    with pytest.raises(TypeError, match="Convert it to torch"):
        og.prelu(torch.ones(3), alpha=jnp.ones(3))


def test_an_unknown_name_lists_the_nearest():
    with pytest.raises(ValueError, match=r"no activation 'sofplus'.*softplus"):
        og.get("sofplus")
