"""Functions with row statistics and learned weights, and random layouts to try them on."""

import numpy as np
import torch

import ogive as og


@og.activation
def norm(x, weight=1.0, bias=0.0):
    centred = x - og.math.mean(x)
    spread = og.math.sqrt(og.math.mean(centred * centred) + 1)
    return og.math.precise(weight * weight) * centred / spread + bias, og.math.sum(x * bias)


def norm_in_torch(x, weight, bias, axes):
    centred = x - x.mean(axes, keepdim=True)
    variance = centred.square().mean(axes, keepdim=True)
    return weight * weight * centred / (variance + 1).sqrt() + bias, (x * bias).sum(
        axes, keepdim=True
    )


_TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.bfloat16: 2e-2}


def random_case(rng):
    """Three inputs that broadcast in any way, often to a square shape, and the row's axes."""
    ndim, sizes = rng.integers(1, 5), [2, 3, 9, 21, 37]
    full = rng.choice(sizes, ndim) if rng.random() < 0.6 else np.full(ndim, rng.choice(sizes[:4]))
    full[: max(0, ndim - 3)] = 2
    dtype = list(_TOLERANCES)[rng.choice(3, p=[0.3, 0.6, 0.1])]
    inputs = []
    for shared in (0.2, 0.5, 0.6):
        shape = np.where(rng.random(ndim) < shared, 1, full)
        shape = shape[rng.integers(ndim + 1) :] if inputs and rng.random() < 0.4 else shape
        order, step = rng.permutation(len(shape)), rng.choice([1, 1, 1, 2])
        order = order if rng.random() < 0.4 else np.sort(order)
        stored = torch.tensor(rng.normal(size=(*shape[order], step)))
        stored = stored.to(torch.float32 if inputs and dtype == torch.bfloat16 else dtype)
        inputs.append(stored[..., 0].permute(np.argsort(order).tolist()))
    axes = rng.permutation(ndim)[: rng.choice([1, 1, 1, 2])].tolist()
    return inputs, axes[0] if len(axes) == 1 else tuple(axes)


def assert_norm_agrees(inputs, axis, device="cpu", used=(0, 1)):
    """The `used` outputs and their gradients, against torch's own operations in float64."""
    ours = [each.to(device).detach().requires_grad_() for each in inputs]
    wide = [each.double().detach().requires_grad_() for each in inputs]
    outputs = norm(*ours, axis=axis), norm_in_torch(*torch.broadcast_tensors(*wide), axis)
    got, expected = ([each[i] for i in used] for each in outputs)
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(y.shape, generator=generator).to(y) for y in got]
    got += torch.autograd.grad(got, ours, cotangents, materialize_grads=True)
    wide_cotangents = [each.cpu().double() for each in cotangents]
    expected += torch.autograd.grad(expected, wide, wide_cotangents, materialize_grads=True)
    case = f"axis {axis} of {[(x.dtype, tuple(x.shape), x.stride()) for x in inputs]}"
    terms = np.prod(torch.broadcast_shapes(*(x.shape for x in inputs)))
    for result, reference in zip(got, expected, strict=True):
        scale = float(reference.detach().abs().max()) + np.sqrt(terms / reference.numel())
        torch.testing.assert_close(
            result.cpu().double(),
            reference,
            rtol=0,
            atol=_TOLERANCES[inputs[0].dtype] * scale,
            msg=lambda text: f"{text}\n{case}",
        )
