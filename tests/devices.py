"""A device that enforces the rules of one that we do not have.

Its tensors are meta tensors, whose storages hold values on the CPU. Every operation on them goes
through `StrictDevice`, which also counts their memory.
"""

import contextlib
import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ogive.frameworks.torch import conversions, operator

aten = torch.ops.aten
CPU, DEVICE = torch.device("cpu"), torch.device("meta")


def values(tensor):
    """The CPU tensor behind one on the device."""
    if not tensor.is_meta:
        return tensor
    place = tensor.untyped_storage().values, tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(*place)


class StrictDevice(TorchDispatchMode):
    """Like CUDA in a graph's capture, it takes nothing from the host and cannot be waited for.

    Like Apple's MPS, if `is_apple`, it has no float64, not even at one end of a copy. It then
    allows copies, and lists the size of each in `copies`.
    """

    def __init__(self, *, is_apple=False):
        super().__init__()
        self.is_apple, self.copies, self.bytes, self.peak = is_apple, [], 0, 0

    @contextlib.contextmanager
    def active(self):
        def has_float64(device):
            return device == CPU or not self.is_apple

        with mock.patch.object(conversions, "has_float64", has_float64), self:
            yield self

    def holding(self, tensor):
        """A tensor on the device that shares the memory of this one."""
        source = tensor.untyped_storage()
        with torch._C._DisableTorchDispatch():
            storage = torch.UntypedStorage(source.nbytes(), device=DEVICE)
            place = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
            result = torch.empty(0, dtype=tensor.dtype, device=DEVICE).set_(*place)
        result.untyped_storage().values = source
        self._count(source.nbytes())
        weakref.finalize(result.untyped_storage(), self._count, -source.nbytes())
        return result

    def read(self, tensor):
        with torch._C._DisableTorchDispatch():
            return values(tensor)

    def _count(self, change):
        self.bytes += change
        self.peak = max(self.peak, self.bytes)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.ogive.run.default:
            with self:
                return operator._compute(*args)
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        tensors = [each for each in tree_leaves((args, kwargs)) if torch.is_tensor(each)]
        target = kwargs.get("device") or (DEVICE if any(t.is_meta for t in tensors) else CPU)
        if func.is_view or not (target == DEVICE or any(each.is_meta for each in tensors)):
            return func(*args, **kwargs)
        if target == CPU or any(not each.is_meta for each in tensors):
            assert self.is_apple, f"{func} copies between the host and the device"
            assert func in (aten._to_copy.default, aten.copy_.default), f"{func} mixes devices"
            self.copies.append(args[0].numel())
        assert func is not aten._local_scalar_dense.default, "it waits for the device"
        on_cpu, settings = tree_map_only(torch.Tensor, values, (args, kwargs))
        result = func(*on_cpu, **settings | ({"device": CPU} if "device" in kwargs else {}))
        dtypes = {each.dtype for each in (*tensors, *tree_leaves(result))}
        assert not (self.is_apple and torch.float64 in dtypes), f"{func} has float64"
        if func._schema.is_mutable:
            return args[0]
        return result if target == CPU else tree_map_only(torch.Tensor, self.holding, result)
