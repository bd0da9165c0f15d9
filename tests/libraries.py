"""One interface over the array libraries, for the `lib` fixture.

A test hands NumPy arrays to `lib.run(fn, ...)` and gets NumPy arrays back. Inside `fn` they are the
library's own arrays, and `lib.grad` and `lib.xp` (its NumPy-like namespace) work on them.
NumPy has no `grad`: `@pytest.mark.needs("autodiff")` leaves it out.
"""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

from ogive.frameworks.torch import kernels
from ogive.frameworks.torch.repeating import Site


def is_array(value):
    return isinstance(value, np.ndarray)


def without_repeats():
    """So that no launch from before a patch is used under it, and none from under it afterwards."""
    return mock.patch.object(Site, "prepare", lambda site, values: site._find(values))


class NumPy:
    name = "numpy"
    abilities = frozenset()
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
    abilities = frozenset({"autodiff"})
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
        """Like jax.grad of fn(*args).sum(): in one argument or a tuple of them, and nestable."""

        def gradient(*args, **kwargs):
            args, indices = list(args), np.ravel(argnum)
            for index in indices:
                if not args[index].requires_grad:
                    args[index] = args[index].detach().requires_grad_()
            total = fn(*args, **kwargs).sum().requires_grad_()  # a constant has no graph
            results = torch.autograd.grad(
                total, [args[i] for i in indices], create_graph=True, materialize_grads=True
            )
            return results if isinstance(argnum, tuple) else results[0]

        return gradient


class Jax(NumPy):
    abilities = frozenset({"autodiff"})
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


class TorchOperations(Torch):
    """torch with no kernels, as on a device that has none."""

    @contextlib.contextmanager
    def active(self):
        with without_repeats(), mock.patch.object(kernels, "look_up", return_value=None):
            yield


class JaxOperations(Jax):
    """JAX with no kernels, as on a GPU, over several devices and in an export."""

    @contextlib.contextmanager
    def active(self):
        no_kernels = mock.patch("ogive.frameworks.jax.kernels.is_suitable", return_value=False)
        with super().active(), no_kernels:
            yield


def other_paths():
    """What `@pytest.mark.every_path` adds: ways to compute that plain CPU arrays do not take."""
    return [TorchOperations("torch-ops", "cpu"), JaxOperations("jax-ops", jax.devices("cpu")[0])]


@functools.cache
def available():
    libraries = [NumPy(), Torch("torch", "cpu"), Jax("jax", jax.devices("cpu")[0])]
    if torch.cuda.is_available():
        libraries.append(Torch("torch-cuda", "cuda"))
    if jax.default_backend() == "gpu":
        libraries.append(Jax("jax-cuda", jax.devices()[0]))
    return libraries
