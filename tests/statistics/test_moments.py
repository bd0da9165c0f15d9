"""The moments contract against stored mpmath quadrature, published constants, and refusals."""

import jax
import numpy as np
import pytest
import torch

import ogive as og
from benchmarks.accuracy.contract import up_to_second_order
from tests.catalogue.subjects import DTYPES, PARAMS
from tests.libraries import NumPy, Torch
from tests.statistics.contract import assert_meets_contract
from tests.statistics.exact_moments import NAMES, POINTS, stored

CLOSED = ["identity", "step", "relu", "prelu", "elu", "selu", "exp", "soft_exponential", "sin"]

# Their Hessians take seconds each, and have no kind of term that the others' lack.
SLOW_TO_COMPILE = ["derf", "dyt", "finer", "poly_relu", "quantize", "soft_cap"]


def check_stored(lib, name, dtype, which):
    exact = np.array(stored()[name, which, ()])
    representable = np.abs(exact).max(1) < np.finfo(dtype).max
    bias, scale = np.array(POINTS, dtype)[representable].T
    params = PARAMS.get(name, {}) if which == "given" else {}
    assert_meets_contract(lib.run(og.moments, name, bias, scale, **params), exact[representable].T)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sampled(10)
def test_every_function(name, dtype):
    check_stored(NumPy(), name, dtype, "given")


@pytest.mark.parametrize("name", [name for name in NAMES if (name, "default", ()) in stored()])
@pytest.mark.sampled(4)
def test_default_parameters(name):
    check_stored(NumPy(), name, np.float64, "default")


@pytest.mark.every_path
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["selu", "mish", "threshold", "sinc"])
@pytest.mark.sampled(9)
def test_every_library(lib, name, dtype):
    check_stored(lib, name, dtype, "given")


def check_derivatives(lib, name, dtype, tolerance):
    """Each element of the batch picks the mean or the std, and one row of its Hessian."""
    given = dict(zip(["bias", "scale"], POINTS[0], strict=True)) | PARAMS.get(name, {})
    names, count = list(given), len(given)
    point = np.array([v[0] if type(v) is tuple else v for v in given.values()], dtype)
    picks, directions = np.eye(2, dtype=dtype)[..., None], np.eye(count, dtype=dtype)[:, None]
    everything = tuple(range(count))

    def picked(*values, picks):
        arguments = {
            key: [value, *given[key][1:]] if type(given[key]) is tuple else value
            for key, value in zip(names, values, strict=True)
        }
        mean, std = og.moments(name, arguments.pop("bias"), arguments.pop("scale"), **arguments)
        return picks[0] * mean + picks[1] * std

    def slope(*values, picks, directions):
        gradient = lib.grad(picked, everything)(*values, picks=picks)
        return sum(gradient[i] * directions[i] for i in everything)

    values = [np.full((2, count), value) for value in point]
    first = lib.run(slope, *values, picks=picks, directions=directions)
    second = lib.run(lib.grad(slope, everything), *values, picks=picks, directions=directions)
    for wrt in up_to_second_order(names)[1:]:
        got = first if len(wrt) == 1 else second[names.index(wrt[1])]
        (exact,) = stored()[name, "given", wrt]
        np.testing.assert_allclose(
            got[:, names.index(wrt[0])], exact, tolerance, tolerance, err_msg=str(wrt)
        )


@pytest.mark.parametrize("name", [name for name in NAMES if name not in SLOW_TO_COMPILE])
@pytest.mark.sampled(31)
def test_two_derivatives(name):
    check_derivatives(Torch("torch", "cpu"), name, np.float64, 1e-9)


@pytest.mark.parametrize(("name", "wrt"), [("finer", "omega"), ("quantize", "step")])
def test_a_derivative_that_moves_waves_or_jumps(name, wrt):
    value = torch.tensor(PARAMS[name][wrt], dtype=torch.float64, requires_grad=True)
    mean, std = og.moments(name, *POINTS[0], **PARAMS[name] | {wrt: value})
    (mean + std).backward()
    assert value.grad.item() == pytest.approx(sum(stored()[name, "given", (wrt,)][0]), abs=1e-9)


@pytest.mark.every_path
@pytest.mark.needs("autodiff")
@pytest.mark.parametrize("name", ["prelu", "hard_shrink"])
@pytest.mark.sampled(4)
def test_two_derivatives_on_every_library(lib, name):
    check_derivatives(lib, name, np.float32, 1e-4)


@pytest.mark.parametrize("name", CLOSED)
def test_closed_forms_agree_with_quadrature(name):
    rng, f, params = np.random.default_rng(0), og.get(name), PARAMS.get(name, {})
    largest = 8 if "exp" in name else 50
    scale = np.geomspace(1e-4, largest, 2000) * rng.choice([-1, 1], 2000)
    bias = np.where(
        rng.random(2000) < 0.5, scale * rng.uniform(-9, 9, 2000), rng.uniform(-30, 30, 2000)
    )
    wrapped = og.activation(lambda x: f(x, **params))
    assert_meets_contract(og.moments(f, bias, scale, **params), og.moments(wrapped, bias, scale))


@pytest.mark.parametrize("name", ["relu", "step", "selu", "sin", "mish", "threshold"])
@pytest.mark.sampled(4)
def test_scale_zero(name):
    bias = torch.tensor([-1.5, 0, 0.75, 2], dtype=torch.float64, requires_grad=True)
    scale = torch.zeros_like(bias, requires_grad=True)
    mean, std = og.moments(name, bias, scale)
    torch.testing.assert_close(mean, og.get(name)(bias), rtol=1e-14, atol=1e-14)
    assert not std.any()
    assert not any(
        slope.any() for slope in torch.autograd.grad(std.sum(), (bias, scale), retain_graph=True)
    )
    slope = torch.autograd.grad(mean.sum(), bias)[0]
    torch.testing.assert_close(slope[[0, 3]], og.get(name).derivative()(bias)[[0, 3]])


@pytest.mark.parametrize("name", ["relu", "step", "selu", "mish"])
def test_extremes_have_finite_moments_and_gradients(name):
    grid = torch.cartesian_prod(
        torch.tensor([-1e30, -1e4, -50, -1e-30, 0, 1e-30, 50, 1e4, 1e30]),
        torch.tensor([-50, -1e-3, 0, 1e-30, 1e-10, 1, 50]),
    ).requires_grad_()
    mean, std = og.moments(name, *grid.T)
    assert all(
        each.isfinite().all()
        for each in (mean, std, *torch.autograd.grad((mean + std).sum(), grid))
    )


@pytest.mark.parametrize(
    ("name", "bias", "scale", "mean", "std"),
    [
        ("relu", 0, 1, 0.3989422804014, 0.5838193701035),
        ("relu", 0.5, 2, 1.072689396447, 1.334356571425),
        ("relu", -2, 1, 0.00849070261683, 0.07547605370972),
        ("relu", -6, 1, 1.563569795971e-10, 6.960299377949e-6),
        ("selu", 0, 1, 0, 1),
        ("selu", 1, 0.1, 1.050700987355, 0.1050700987355),
        ("selu", 3, 0.3, 3.152102962066, 0.3152102962066),
        ("selu", -6, 1, -1.750914390836, 0.009418225733329),
        ("selu", 0, 10, 3.382097501591, 6.717349153512),
        ("gelu", 0, 1, 0.2820947917739, 0.5879149692127),
        ("silu", 0, 1, 0.2066209641419, 0.5595384678415),
        ("mish", 0, 1, 0.2404038883748, 0.6281306892918),
    ],
)
def test_cases_that_capped_scores_get_wrong(name, bias, scale, mean, std):
    got = og.moments(name, bias=bias, scale=scale)
    assert [type(each) for each in got] == [float, float]
    assert got == pytest.approx((mean, std), rel=1e-11, abs=1e-15)


def test_the_jacobian_at_selus_fixed_point():
    """Klambauer et al. 2017 give it for weights of sum 0, which hide the input's mean."""

    def mean_and_variance(variance):
        mean, std = og.moments(og.selu, 0.0, variance.sqrt())
        return torch.stack([mean, std**2])

    column = torch.autograd.functional.jacobian(mean_and_variance, torch.tensor(1.0).double())
    assert column.tolist() == pytest.approx([0.088834, 0.782648], abs=1e-6)
    assert column.norm().item() == pytest.approx(0.7877, abs=1e-4)


def test_arguments_broadcast(lib):
    bias, scale, alpha = np.float32([[0], [1]]), np.float32([1, 2, 3]), np.float32([[[0.5]], [[2]]])
    mean, std = lib.run(og.moments, og.celu, bias, scale, alpha=alpha)
    assert mean.shape == std.shape == (2, 2, 3)
    assert_meets_contract((mean[0, 1, 2:], std[0, 1, 2:]), og.moments(og.celu, 1, 3, alpha=0.5))


@pytest.mark.parametrize("name", ["selu", "mish"])
def test_vmap(name):
    bias, scale = np.float32([-1, 0, 2]), np.float32([0.5, 10])
    expected = og.moments(name, bias[:, None], scale)
    for vmap, array in ((jax.vmap, jax.numpy.array), (torch.vmap, torch.tensor)):
        got = vmap(lambda b, array=array: og.moments(name, b, array(scale)))(array(bias))
        assert_meets_contract([np.asarray(each) for each in got], expected)


@pytest.mark.parametrize(
    ("f", "params"),
    [
        (og.inv_softplus, {}),
        (og.soft_exponential, {"alpha": -1e-9}),
        (og.soft_exponential, {"alpha": np.array([0.5, -0.5])}),
        (og.soft_exponential, {"alpha": torch.tensor(-0.5)}),
        (og.isru, {"alpha": -1e-6}),
        (og.activation(lambda x: og.math.sqrt(x + 100)), {}),
        (og.activation(lambda x: og.math.log(x * x - 1)), {}),
    ],
)
def test_a_formula_that_is_undefined_somewhere_is_refused(f, params):
    with pytest.raises(ValueError, match=r"no moments.*undefined on part"):
        og.moments(f, bias=30.0, **params)


@pytest.mark.parametrize("f", [lambda x: 1 / (x - 0.3), lambda x: og.math.exp(x * x)])
def test_a_divergent_integral_is_refused(f):
    with pytest.raises(ValueError, match="has no moments"):
        og.moments(og.activation(f))


def test_a_traced_parameter_without_moments_gives_nan():
    mean, std = jax.jit(lambda a: og.moments(og.soft_exponential, alpha=a))(np.float32([-0.5, 0]))
    np.testing.assert_array_equal([mean, std], [[np.nan, 0], [np.nan, 1]])


def test_functions_along_an_axis_are_refused():
    with pytest.raises(ValueError, match="function of one number"):
        og.moments("softmax")
