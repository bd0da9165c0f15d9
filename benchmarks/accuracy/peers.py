"""The built-ins of torch and jax.nn that have the same definition and defaults as one of ours."""

from functools import partial

import jax
import jax.numpy as jnp
import torch
import torch.nn.functional as F

from . import norms

TORCH = {
    "celu": F.celu,
    "elu": F.elu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "hard_shrink": F.hardshrink,
    "hard_sigmoid": F.hardsigmoid,
    "hard_swish": F.hardswish,
    "hard_tanh": F.hardtanh,
    "leaky_relu": F.leaky_relu,
    "log_sigmoid": F.logsigmoid,
    "mish": F.mish,
    "prelu": lambda x: F.prelu(x, x.new_tensor([0.25])),
    "relu": F.relu,
    "relu6": F.relu6,
    "selu": F.selu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "soft_shrink": F.softshrink,
    "softplus": F.softplus,
    "softsign": F.softsign,
    "tanh": torch.tanh,
    "tanh_shrink": F.tanhshrink,
    "threshold": partial(F.threshold, threshold=0.0, value=0.0),
}

JAX = {
    "celu": jax.nn.celu,
    "elu": jax.nn.elu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_swish": jax.nn.hard_swish,
    "hard_tanh": jax.nn.hard_tanh,
    "leaky_relu": jax.nn.leaky_relu,
    "log_sigmoid": jax.nn.log_sigmoid,
    "mish": jax.nn.mish,
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "selu": jax.nn.selu,
    "sigmoid": jax.nn.sigmoid,
    "silu": jax.nn.silu,
    "softplus": jax.nn.softplus,
    "softsign": jax.nn.soft_sign,
    "sparse_plus": jax.nn.sparse_plus,
    "sparse_sigmoid": jax.nn.sparse_sigmoid,
    "squareplus": jax.nn.squareplus,
    "tanh": jnp.tanh,
}

TORCH_NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "rms_norm": lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6),
}
JAX_NORMS = {"layer_norm": jax.nn.standardize}


def torch_derivatives(f, x):
    """The value and two derivatives of an elementwise f at a NumPy array, by torch's autograd."""
    x = torch.tensor(x, requires_grad=True)
    results = [f(x)]
    for _ in range(2):
        total = results[-1].sum().requires_grad_()  # a constant slope has no graph
        try:
            results += torch.autograd.grad(total, x, create_graph=True, materialize_grads=True)
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            break  # torch's hardsigmoid has no second derivative
    return [result.detach().numpy() for result in results]


def jax_derivatives(f, x):
    """The same by jax.grad, under jit and JAX's default promotion rules."""
    first = jax.grad(lambda x: f(x).sum())
    second = jax.grad(lambda x: first(x).sum())
    with jax.enable_x64(x.itemsize == 8), jax.numpy_dtype_promotion("standard"):
        return jax.device_get(jax.jit(lambda x: [f(x), first(x), second(x)])(x))


def torch_row_derivatives(f, x):
    """`norms.derivatives` at a NumPy array, by torch's autograd."""

    def grad(function):
        return lambda x: torch.autograd.grad(function(x).sum(), x, create_graph=True)[0]

    results = norms.derivatives(grad, f, torch.tensor(x, requires_grad=True))
    return [result.detach().numpy() for result in results]


def jax_row_derivatives(f, x):
    """The same by jax.grad."""

    def grad(function):
        return jax.grad(lambda x: function(x).sum())

    with jax.enable_x64(x.itemsize == 8), jax.numpy_dtype_promotion("standard"):
        return jax.device_get(jax.jit(partial(norms.derivatives, grad, f))(x))
