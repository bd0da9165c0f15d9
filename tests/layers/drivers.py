"""One interface over the four adapters, on float32 NumPy arrays, so that a test is written once."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx

import ogive.equinox
import ogive.flax
import ogive.linen
import ogive.torch

HOLD_PARAMETERS = ("Activation", "Gated", "Normalized", "BiasReluNorm", "BiasSELUNorm")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


class Torch:
    module = ogive.torch
    default_axis = 1
    uniform = staticmethod(lambda tensor: torch.nn.init.uniform_(tensor, 0, 0.01))

    def __init__(self, kind, *args, **options):
        torch.manual_seed(0)
        self.layer = getattr(self.module, kind)(*args, **options)

    @property
    def params(self):
        return {name: p.detach().numpy() for name, p in self.layer.named_parameters()}

    def load(self, **params):
        self.layer.load_state_dict({n: torch.tensor(np.float32(p)) for n, p in params.items()})
        return self

    def __call__(self, *inputs):
        y = self.layer(*map(torch.tensor, inputs))
        return (torch.stack(y) if isinstance(y, tuple) else y).detach().numpy()

    def gradients(self, x):
        """Of the sum of the outputs, in the input ("x") and in each parameter."""
        leaves = {"x": torch.tensor(x, requires_grad=True), **dict(self.layer.named_parameters())}
        grads = torch.autograd.grad(self.layer(leaves["x"]).sum(), list(leaves.values()))
        return {name: grad.numpy() for name, grad in zip(leaves, grads, strict=True)}


class Jax:
    default_axis = -1
    uniform = staticmethod(jax.nn.initializers.uniform(0.01))
    params: ClassVar[dict]

    def load(self, **params):
        shapes = {name: np.shape(p) for name, p in params.items()}
        assert shapes == {name: p.shape for name, p in self.params.items()}
        self.params = {name: jnp.asarray(p, jnp.float32) for name, p in params.items()}
        return self

    def __call__(self, *inputs):
        return np.asarray(jax.jit(self.apply)(self.params, *inputs))

    def gradients(self, x):
        total = jax.grad(lambda params, x: self.apply(params, x).sum(), argnums=(0, 1))
        params, x = jax.jit(total)(self.params, x)
        return jax.tree.map(np.asarray, {"x": x, **params})


class Nnx(Jax):
    module = ogive.flax

    def __init__(self, kind, *args, **options):
        self.layer = getattr(self.module, kind)(*args, **options, rngs=nnx.Rngs(0))
        self.params = nnx.to_pure_dict(nnx.state(self.layer, nnx.Param))

    def apply(self, params, *inputs):
        graph, _, rest = nnx.split(self.layer, nnx.Param, ...)
        return nnx.merge(graph, params, rest)(*inputs)


class Linen(Jax):
    module = ogive.linen

    def __init__(self, kind, *args, **options):
        self.layer = layer = getattr(self.module, kind)(*args, **options)
        self.params = {}
        if kind in HOLD_PARAMETERS:
            channels = (layer.features or 1) * (2 if kind == "Gated" else 1)
            x = np.zeros((channels,) * 2, np.float32)
            count = len(ogive.get(layer.f).inputs) if kind == "Activation" else 1
            self.params = layer.lazy_init(jax.random.key(0), *[x] * count).get("params", {})

    def apply(self, params, *inputs):
        return self.layer.apply({"params": params}, *inputs)


class Equinox(Jax):
    module = ogive.equinox
    default_axis = 0

    def __init__(self, kind, *args, **options):
        if kind in HOLD_PARAMETERS:
            options |= {"key": jax.random.key(0), "dtype": jnp.float32}
        self.layer = getattr(self.module, kind)(*args, **options)
        self.params = getattr(self.layer, "params", {})

    def apply(self, params, *inputs):
        layer = eqx.tree_at(lambda m: m.params, self.layer, params) if params else self.layer
        return layer(*inputs)
