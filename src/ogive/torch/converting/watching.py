"""Runs a model without leaving a trace on it, and finds out where each layer's output goes."""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from ogive.frameworks.torch.private import tree_leaves, tree_map_only
from ogive.torch.converting.absorbing import Rectifier, name_of, rectifier

_TABLES = (dict, collections.OrderedDict, list, set)
_NO_VALUES = {"get", "size", "dim", "numel", "len", "stride", "is_contiguous", "is_floating_point"}


class Snapshot:
    """The classes, attributes and buffers of a model's modules. Parameters' values are not kept."""

    def __init__(self, model: nn.Module) -> None:
        self.modules = [(each, type(each), dict(vars(each))) for each in model.modules()]
        values = (value for _, _, attributes in self.modules for value in attributes.values())
        self.tables = [(each, copy.copy(each)) for each in values if type(each) in _TABLES]
        self.modes = [(each, each.training) for each in model.modules()]  # TorchScript hides it
        self.buffers = [(each, each.detach().clone()) for each in model.buffers()]

    @torch.no_grad()
    def restore(self) -> None:
        for module, kind, attributes in self.modules:
            object.__setattr__(module, "__class__", kind)
            vars(module).clear()
            vars(module).update(attributes)
        for module, mode in self.modes:
            module.training = mode
        for table, content in self.tables:
            table.clear()
            (table.extend if isinstance(table, list) else table.update)(content)
        for buffer, value in self.buffers:
            if buffer.layout is torch.strided and not torch.equal(buffer, value):
                buffer.resize_as_(value).copy_(value)


@contextlib.contextmanager
def trial(model: nn.Module, training: bool) -> Iterator[None]:
    """Whatever happens inside to the model's state, or to random generators, is undone."""
    snapshot, python, numpy = Snapshot(model), random.getstate(), np.random.get_state()  # noqa: NPY002
    devices = {each.device for each in model.parameters() if each.device.type != "cpu"}
    try:
        with (
            torch.random.fork_rng(devices, device_type=next((d.type for d in devices), "cuda")),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),  # compiled code would skip the hooks
        ):
            for module in model.modules():
                module.training = training
            yield
    finally:
        snapshot.restore()
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002


@dataclasses.dataclass(frozen=True)
class Call:
    """A model and its inputs."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        args, kwargs = tree_map_only(Tensor, torch.clone, (self.args, self.kwargs))
        return self.model(*args, **kwargs)  # which may write over its inputs


@dataclasses.dataclass(eq=False)
class Step:
    """One call of a function or of a watched layer, or a parameter."""

    name: str
    inputs: list[Step] = dataclasses.field(default_factory=list)
    layer: nn.Module | None = None
    inside: tuple[nn.Module, ...] = ()
    """The modules whose calls were under way."""
    activation: Rectifier | None = None
    rank: int = 0
    readers: list[Step] = dataclasses.field(default_factory=list)
    is_handed_out: bool = False
    """Whether another module returned the result, and so may be expected to."""


def watch(call: Call, is_layer: Callable[[nn.Module], bool], training: bool) -> list[Step]:
    """The steps of one call, in order. A result that outlives the call has a reader, "output"."""
    with trial(call.model, training):  # which also takes the hooks off
        watcher = _Watcher(is_layer)
        for module in call.model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(watcher.enter, with_kwargs=True)
                module.register_forward_hook(watcher.leave, always_call=True)
            if is_layer(module) and module.weight is not None:
                watcher.record(Step("parameter", layer=module), module.weight)
        with watcher:
            output = call()
        for step in list(watcher.makers.values()):
            if step.name != "parameter":
                step.readers.append(Step("output"))
        del output
    return watcher.steps


class _Watcher(TorchFunctionMode):
    def __init__(self, is_layer: Callable[[nn.Module], bool]) -> None:
        super().__init__()
        self.is_layer, self.steps = is_layer, list[Step]()
        self.makers = WeakTensorKeyDictionary()
        self.inside: list[nn.Module] = []
        self.open: Step | None = None  # a layer's call, in which nothing is recorded

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if self.open or (name_of(func) in _NO_VALUES and not isinstance(result, Tensor)):
            return result
        activation = rectifier(func, args, kwargs)
        read = args[:1] if name_of(func).endswith("_as") else (args, kwargs)  # not just a shape
        step = Step(name_of(func), self._sources(read), None, (*self.inside,), activation)
        if activation and args and result is args[0]:
            result = result.detach()  # so that we see if the model goes on with the old name
        self.record(step, result)
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self.open and self.is_layer(module):
            self.open = Step("layer", self._sources(args, kwargs), module, (*self.inside,))
        self.inside.append(module)

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        self.inside.pop()
        if self.open and self.open.layer is module:
            self.open.rank = getattr(output, "ndim", 0)
            self.record(self.open, output)
            self.open = None
        elif not self.open and type(module) is not nn.Identity:
            for step in self._sources(output):
                step.is_handed_out = True

    def record(self, step: Step, result: Any) -> None:
        self.steps.append(step)
        for source in step.inputs:
            source.readers.append(step)
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor):
                self.makers[tensor] = step

    def _sources(self, *trees: Any) -> list[Step]:
        tensors = (leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor))
        return [self.makers[tensor] for tensor in tensors if tensor in self.makers]
