"""torch.func and autograd's other modes, against plain backward passes and finite differences."""

import contextlib

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ogive as og
import ogive.torch as ogt
from tests.integration.subjects import KINDS, SUBJECTS, spike
from tests.integration.torch_subjects import gradients, loss, network, step, tensors

every = pytest.mark.parametrize("f", SUBJECTS.values(), ids=SUBJECTS)
kinds = pytest.mark.parametrize("f", KINDS.values(), ids=KINDS)


@every
@pytest.mark.sampled(3)
def test_per_sample_gradients(f):
    x, p = tensors()
    batch = torch.stack([x, x.flip(0) / 2]).detach()
    got = func.vmap(func.grad(lambda x, p: loss(f(x, p)), (0, 1)), (0, None))(batch, p)
    for i, sample in enumerate(batch):
        sample = sample.clone().requires_grad_()
        assert_close((got[0][i], got[1][i]), gradients(loss(f(sample, p)), (sample, p)))


@kinds
def test_vmap_over_a_parameter_and_over_an_inner_axis(f):
    x, p = tensors()
    both = torch.stack([p, p.flip(0)], dim=1)
    assert_close(func.vmap(f, (None, 1))(x, both), torch.stack([f(x, p), f(x, p.flip(0))]))


@every
@pytest.mark.sampled(3)
def test_forward_mode_is_the_transpose_of_reverse_mode(f):
    x, p = tensors()
    tangents = x.detach().cos(), p.detach().sin()
    _, got = func.jvp(lambda x, p: loss(f(x, p)), (x, p), tangents)
    slopes = gradients(loss(f(x, p)), (x, p))
    assert_close(got, sum((g * t).sum() for g, t in zip(slopes, tangents, strict=True)))


@pytest.mark.parametrize("name", ["own", "softmax", "quadrature"])
@pytest.mark.sampled(3)
def test_second_derivatives_in_every_order_of_modes(name):
    x, p = (t.detach() for t in tensors(1, torch.float64))

    def f(p):
        return loss(SUBJECTS[name](x * p, p))

    slope = func.grad(f)
    expected = torch.stack(
        [(slope(p + h) - slope(p - h)) / 2e-6 for h in 1e-6 * torch.eye(6).double()]
    )
    for outer in (func.jacfwd, func.jacrev):
        for inner in (func.jacfwd, func.jacrev):
            assert_close(outer(inner(f))(p), expected, rtol=1e-6, atol=1e-7)
    assert_close(torch.autograd.functional.hessian(f, p), expected, rtol=1e-6, atol=1e-7)
    vectorized = torch.autograd.functional.hessian(f, p, vectorize=True)
    assert_close(vectorized, expected, rtol=1e-6, atol=1e-7)


def test_a_surrogate_survives_every_mode():
    x = tensors()[0].detach()[0]
    slope = x.sigmoid() * (-x).sigmoid()
    with forward_ad.dual_level():
        dual = spike(forward_ad.make_dual(x, torch.ones_like(x)))
        assert_close(forward_ad.unpack_dual(dual).tangent, slope)
    assert_close(func.linearize(spike, x)[1](x), slope * x)
    assert_close(func.grad(lambda x: func.functionalize(spike)(x).sum())(x), slope)
    assert_close(func.hessian(lambda x: spike(x).sum())(x), torch.diag(-slope * (x / 2).tanh()))


@every
def test_the_output_may_be_changed_in_place(f):
    x, p = tensors()
    expected = gradients(loss(f(x, p) * 2), (x, p))
    assert_close(gradients(loss(f(x, p).mul_(2)), (x, p)), expected)


def test_changing_the_input_in_place_is_noticed():
    x = tensors()[0] * 1
    y = og.gelu(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, x = network(), tensors()[0]
    loss(checkpoint(model, x, use_reentrant=reentrant)).backward()
    assert_close([p.grad for p in model.parameters()], list(step(model, x)[1]))


def test_autocast_keeps_the_half_precision_of_the_input():
    torch.manual_seed(0)
    linear, layer, x = nn.Linear(6, 6), ogt.BiasSELUNorm(6), tensors()[0]
    with torch.autocast("cpu", torch.bfloat16):
        hidden = linear(x)
        y = layer(hidden)
    assert_close(y, layer(hidden.float()).bfloat16())
    (got,) = gradients(y, [layer.bias])
    assert_close(got, gradients(layer(hidden.float()), [layer.bias])[0])


def test_inference_mode_leaves_nothing_behind_that_training_trips_over():
    model, x = network(), tensors(5)[0]
    with torch.inference_mode():
        y = model(x.clone())
    assert_close(step(model, x)[0], y)


@every
@pytest.mark.parametrize("fake", [False, True], ids=["meta", "fake"])
def test_tensors_without_data(f, fake):
    expected = f(*tensors())
    with torch._subclasses.FakeTensorMode() if fake else torch.device("meta"):
        x, p = torch.empty(4, 6, requires_grad=True), torch.empty(6, requires_grad=True)
        y = f(x, p)
        assert [g.shape for g in gradients(y, (x, p))] == [x.shape, p.shape]
    assert (y.shape, y.stride(), y.device) == (expected.shape, expected.stride(), x.device)


def test_a_network_built_on_the_meta_device_starts_like_any_other():
    with torch.device("meta"):
        model = network()
    model.to_empty(device="cpu")
    torch.manual_seed(0)
    for module in model.modules():
        with contextlib.suppress(AttributeError):
            module.reset_parameters()
    assert_close(model.state_dict(), network().state_dict())


@kinds
def test_tensor_subclasses(f):
    from torch.testing._internal.two_tensor import TwoTensor

    class Tagged(torch.Tensor):
        pass

    x, p = tensors()
    y = f(x.as_subclass(Tagged), p)
    assert type(y) is Tagged
    assert_close(gradients(loss(y), (x, p)), gradients(loss(f(x, p)), (x, p)))
    pair = f(TwoTensor(x.detach(), -x.detach()), p.detach())
    assert_close((pair.a, pair.b), (f(x, p), f(-x, p)))


def test_opacus_trains_a_normalized_network():
    from opacus import PrivacyEngine

    model, x = network(), tensors(8)[0].detach()
    samples = [step(model, sample[None])[1] for sample in x]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), batch_size=8)
    private, optimizer, _ = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01),
        data_loader=loader,
        noise_multiplier=0.01,
        max_grad_norm=1.0,
        loss_reduction="sum",
        poisson_sampling=False,
    )
    before = loss(private(x))
    before.backward()
    expected = [torch.stack(each) for each in zip(*samples, strict=True)]
    assert_close([p.grad_sample for p in model.parameters()], expected)
    optimizer.step()
    assert loss(private(x)) < before
