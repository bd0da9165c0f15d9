"""What is recorded of a stored object, by the release that wrote it and by every later one."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import linen, nnx


def sample(shape):
    return np.random.default_rng(0).normal(0, 1.5, shape).astype(np.float32)


def observe(subject, shape):
    """The output and its gradients, as arrays by name. The order of the names counts too."""
    x = sample(shape)
    if isinstance(subject, torch.nn.Module):
        return _in_torch(subject, x, dict(subject.named_parameters()))
    if isinstance(subject, tuple) and isinstance(subject[0], linen.Module):
        return _in_jax(subject[0].apply, subject[1], x)
    if isinstance(subject, nnx.Module | eqx.Module):
        return _in_jax(lambda layer, x: layer(x), subject, x)
    defaults = getattr(getattr(subject, "formula", subject), "defaults", {})
    defaults = {name: value for name, value in defaults.items() if name != "where"}  # a mask
    params = {name: torch.tensor(value, requires_grad=True) for name, value in defaults.items()}
    return _in_torch(lambda x: subject(x, **params), x, params)


def _in_torch(f, x, params):
    leaves = {"x": torch.tensor(x, requires_grad=True), **params}
    y = f(leaves["x"])
    slopes = torch.autograd.grad(y, list(leaves.values()), y.cos(), materialize_grads=True)
    return {"y": y.detach().numpy()} | {n: g.numpy() for n, g in zip(leaves, slopes, strict=True)}


def _in_jax(f, params, x):
    @jax.jit
    def run(params, x):
        y, pull_back = jax.vjp(f, params, x)
        return y, *pull_back(jnp.cos(y))

    y, to_params, to_x = run(params, x)
    named = {jax.tree_util.keystr(path): g for path, g in jax.tree.leaves_with_path(to_params)}
    return {name: np.asarray(array) for name, array in ({"y": y, "x": to_x} | named).items()}


def train(model, optimizer, steps):
    """A few steps on one batch of four features, for a checkpoint to interrupt."""
    x = torch.tensor(sample((6, 4)))
    for _ in range(steps):
        optimizer.zero_grad()
        (model(x) - x[:, :1].sin()).square().mean().backward()
        optimizer.step()
