"""One interface over the array libraries, for the `lib` fixture.

A test hands NumPy arrays to `lib.run(fn, ...)` and gets NumPy arrays back. Inside `fn` they are the
library's own arrays, and `lib.grad` and `lib.xp` (its NumPy-like namespace) work on them.

Abilities, for `@pytest.mark.needs(...)`:
    native      calls go the way users' calls do (not down one target picked by the test)
    autodiff    `lib.grad` works
"""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch


def is_array(value):
    return isinstance(value, np.ndarray)


class NumPy:
    name = "numpy"
    abilities = frozenset({"native"})
    xp = np

    def active(self):
        return contextlib.nullcontext()

    def array(self, values):
        """The library's own array with the values and dtype of a NumPy array."""
        return np.array(values)

    def numpy(self, array):
        return np.asarray(array)

    def run(self, fn, *args, **kwargs):
        """Call fn with every NumPy array, however nested, converted on the way in and out."""
        args, kwargs = jax.tree.map(lambda v: self.array(v) if is_array(v) else v, (args, kwargs))
        return jax.tree.map(self.numpy, fn(*args, **kwargs))


class Torch(NumPy):
    abilities = frozenset({"native", "autodiff"})
    xp = torch

    def __init__(self, name, device):
        self.name, self.device = name, device

    def array(self, values):
        values = np.array(values)
        if values.dtype == jnp.bfloat16:  # torch cannot read it from NumPy
            return self.array(values.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(values).to(self.device)

    def numpy(self, array):
        assert array.device.type == self.device
        if array.dtype == torch.bfloat16:
            return self.numpy(array.detach().view(torch.int16)).view(jnp.bfloat16)
        return array.detach().cpu().numpy()

    def grad(self, fn, argnum=0):
        """The gradient of fn(*args).sum() in one argument, as a function that can be nested."""

        def gradient(*args, **kwargs):
            args = list(args)
            if not args[argnum].requires_grad:
                args[argnum] = args[argnum].detach().requires_grad_()
            total = fn(*args, **kwargs).sum()
            if not total.requires_grad:
                return torch.zeros_like(args[argnum])
            return torch.autograd.grad(
                total, args[argnum], create_graph=True, materialize_grads=True
            )[0]

        return gradient


class Jax(NumPy):
    abilities = frozenset({"native", "autodiff"})
    xp = jnp

    def __init__(self, name, device):
        self.name, self.device = name, device

    @contextlib.contextmanager
    def active(self):
        with jax.default_device(self.device), jax.enable_x64():
            yield

    def array(self, values):
        return jnp.array(values)

    def numpy(self, array):
        assert array.devices() == {self.device}
        return np.asarray(array)

    def run(self, fn, *args, **kwargs):
        """Under jit, with arrays traced and all else static; in 32-bit mode if none is wider."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = {index: leaf for index, leaf in enumerate(leaves) if is_array(leaf)}

        def call(traced):
            args, kwargs = tree.unflatten(traced.get(*pair) for pair in enumerate(leaves))
            return fn(*args, **kwargs)

        with jax.enable_x64(any(array.itemsize == 8 for array in arrays.values())):
            return jax.tree.map(self.numpy, jax.jit(call)(arrays))

    def grad(self, fn, argnum=0):
        return jax.grad(lambda *args, **kwargs: fn(*args, **kwargs).sum(), argnum)


@functools.cache
def available():
    libraries = [NumPy(), Torch("torch", "cpu"), Jax("jax", jax.devices("cpu")[0])]
    if torch.cuda.is_available():
        libraries.append(Torch("torch-cuda", "cuda"))
    if jax.default_backend() == "gpu":
        libraries.append(Jax("jax-cuda", jax.devices()[0]))
    return libraries
