"""The module that holds the parameters of a spec."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ogive.frameworks.torch.private import own_parameters
from ogive.layers import arguments
from ogive.layers.arguments import Traced, Trainable
from ogive.layers.build import Built
from ogive.torch import per_sample, recomputing, shortcuts
from ogive.torch.stored_initializer import StoredInitializer

Device = torch.device | str | int | None
_Initializer = StoredInitializer  # the name in pickles of format 1


def mark(value: Any) -> Any:
    """A start as it is, or marked if it is a parameter that trains."""
    if isinstance(value, nn.Parameter) and value.requires_grad:
        return Trainable(value, Traced(value) if value.is_meta else value.detach())
    return value


def mark_all(params: dict[str, Any]) -> dict[str, Any]:
    """`mark` for each of a formula's parameters."""
    return {name: mark(value) for name, value in params.items()}


class FormulaLayer(nn.Module):
    """Learned values are parameters, and fixed per-channel values buffers, under their names."""

    def __init__(self, built: Built, device: Device, dtype: torch.dtype | None) -> None:
        super().__init__()
        self.spec, starts = built
        fixed = {name: np.array(values) for name, values in self.spec.fixed_per_channel}
        self._starts = {name: _kept(start) for name, start in (starts | fixed).items()}
        arguments.check_names_are_free(
            self.spec.activation, self._starts, lambda name: hasattr(self, name)
        )
        for name, shape in self.spec.learned:
            if isinstance(starts[name], Trainable):
                self.register_parameter(name, starts[name].parameter)
            else:
                empty = torch.empty(shape, device=device, dtype=dtype)
                self.register_parameter(name, nn.Parameter(empty))
        for name, values in fixed.items():
            self.register_buffer(name, torch.empty(values.shape, device=device, dtype=dtype))
        self._reset(name for name in self._starts if not isinstance(starts.get(name), Trainable))

    @property
    def features(self) -> int | None:
        """The number of channels, or None if they share all parameters."""
        return self.spec.features

    @property
    def groups(self) -> int | None:
        """The number of values of a parameter that is not shared, or None for one a channel."""
        return self.spec.groups

    @property
    def axis(self) -> Any:
        """The input's channel axis."""
        return self.spec.axis

    def reset_parameters(self) -> None:
        """Set every parameter to its start again, drawing anew from an initializer."""
        self._reset(self._starts)

    def values_in_use(self) -> dict[str, Any]:
        """Each parameter as the activation sees it: after softplus, and inside its domain."""
        return self.spec.in_use(self._arrays())

    def extra_repr(self) -> str:
        return self.spec.describe()

    @torch.no_grad()
    def _reset(self, names: Iterable[str]) -> None:
        for name in names:
            tensor, start = getattr(self, name), self._starts[name]
            if callable(start):
                start(tensor)
            elif start is not None:
                copy_into(tensor, torch.tensor(start, dtype=tensor.dtype, device=tensor.device))

    def _compute(self, x: Tensor, others: tuple[Any, ...]) -> Any:
        y = None if others else shortcuts.applied(self.spec, x, self._at_hand())
        if y is None:
            return self._in_general(x, others)
        if y.numel() >= recomputing.FEWEST_ENTRIES:
            recomputing.remember(y, self.spec, x, self._arrays())
        return y

    def _in_general(self, x: Tensor, others: tuple[Any, ...]) -> Any:
        arrays = self._arrays()
        if arrays and per_sample.is_asked_of(arrays):
            return per_sample.call(self.spec.apply, arrays, x, *others)
        if arrays and (others or self.spec.function.outputs) and per_sample.is_replayed(self):
            raise ValueError(
                "Opacus replays a layer on its first input alone, and for one output, so it cannot "
                "train the parameters of a layer with more. Use grad_sample_mode='ew', or give a "
                "Gated layer one packed array."
            )
        y = self.spec.apply(x, arrays, others)
        recomputing.remember(y, self.spec, x, arrays)
        return y

    def _at_hand(self) -> Mapping[str, Any]:
        """Those of `_arrays` that take no time to find."""
        return own_parameters(self)

    def _arrays(self) -> dict[str, Tensor]:
        held = own_parameters(self)
        return {name: held[name] if name in held else getattr(self, name) for name in self._starts}


def _kept(start: Any) -> Any:
    """What `reset_parameters` needs of a start. A parameter on the meta device has no values."""
    if isinstance(start, Trainable):
        return None if isinstance(start.array, Traced) else np.array(start.array.tolist())
    return StoredInitializer(start) if callable(start) else start


def overwrite(x: Tensor, compute: Callable[[Tensor], Tensor]) -> Tensor:
    """Write `compute(x)` over x, as a built-in with `inplace=True` does."""
    # A backward pass needs the input as it was.
    y = compute(x.clone() if torch.is_grad_enabled() else x)
    if not isinstance(x, Proxy) and y.shape != x.shape:
        raise ValueError(
            f"`inplace` cannot write an output of shape {tuple(y.shape)} over an input of shape "
            f"{tuple(x.shape)}. Leave it out."
        )
    return x.copy_(y)


def is_fx_leaf(layer: nn.Module, x: Any) -> bool:
    """Whether torch.fx is tracing a model that holds `layer`. It has no shapes to look at."""
    return isinstance(x, Proxy) and getattr(x.tracer, "root", layer) is not layer


def record_fx_leaf(layer: nn.Module, *inputs: Any) -> Any:
    """Record the call as one node, as torch.fx does for the layers of torch.nn."""
    tracer = inputs[0].tracer
    return tracer.create_proxy("call_module", tracer.path_of_module(layer), inputs, {})


def copy_into(tensor: Any, source: Tensor) -> None:
    """`tensor.copy_(source)`, also where FSDP2 has sharded `tensor`: a process takes its part."""
    if hasattr(tensor, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        whole = source.expand(tensor.shape).contiguous()
        source = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
    tensor.copy_(source)
