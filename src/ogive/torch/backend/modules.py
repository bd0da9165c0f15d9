"""A module of elementwise operations through the backend, for `swap`.

torch.fx reads its code. That is quick, and the result holds for every shape.
"""

from __future__ import annotations

import copy
import functools
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from ogive.torch.backend import effects, examples, passes, private
from ogive.torch.backend.compiler import compile_graph
from ogive.torch.backend.examples import name_of
from ogive.torch.backend.steps import ELEMENTWISE

_RESHAPES = frozenset({"reshape", "view", "view_as", "reshape_as", "unsqueeze", "squeeze"})
_RESHAPES |= {"flatten", "unflatten", "contiguous", "transpose", "permute"}
_SIZES = frozenset({"getattr", "size", "dim", "numel"})
_LAYOUT = frozenset({"shape", "ndim", "dtype", "device"})
_FIXED = (bool, int, float, str, type(None), torch.dtype, torch.device)


class Refused(Exception):
    """Why a module is left as it is."""


def settings(module: nn.Module) -> dict[str, Any]:
    """Its attributes other than parameters, buffers and those of every module."""
    return {name: value for name, value in vars(module).items() if name not in _of_any_module()}


@functools.cache
def _of_any_module() -> frozenset[str]:
    return frozenset({*vars(nn.Module()), "_runner"})


def read(module: nn.Module, kind: type[nn.Module]) -> fx.GraphModule:
    """The graph of `kind.forward`, if that is a chain of elementwise operations on one input."""
    for name, value in settings(module).items():
        if not _is_fixed(value):
            raise Refused(f"its attribute {name} could change unnoticed")
    twin = object.__new__(kind)
    vars(twin).update({name: copy.copy(value) for name, value in vars(module).items()})
    before, tracer = settings(twin), fx.Tracer()
    tracer.proxy_buffer_attributes = True
    draws = random.getstate(), torch.get_rng_state()
    try:
        graph = tracer.trace(twin)
    except Exception as error:
        raise Refused(f"torch.fx cannot trace it ({type(error).__name__}: {error})") from error
    finally:
        has_drawn = random.getstate() != draws[0] or not torch.equal(
            torch.get_rng_state(), draws[1]
        )
        random.setstate(draws[0])
        torch.set_rng_state(draws[1])
    constants = {node.target for node in graph.nodes if node.op == "get_attr"}
    after = {name: value for name, value in settings(twin).items() if name not in constants}
    is_same = after.keys() == before.keys() and all(after[name] is before[name] for name in after)
    if has_drawn or not is_same or any(type(each) is fx.Proxy for each in twin.buffers()):
        raise Refused("it keeps state or draws random numbers")
    _require_elementwise(graph)
    return fx.GraphModule(twin, graph)


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    return isinstance(value, _FIXED) or (callable(value) and not hasattr(value, "__func__"))


def _require_elementwise(graph: fx.Graph) -> None:
    x, *others = graph.find_nodes(op="placeholder") or [None]
    (output,) = graph.find_nodes(op="output")
    if x is None or others or not isinstance(output.args[0], fx.Node):
        raise Refused("it does not take one tensor to one tensor")
    varying, count = {x}, 0
    for node in graph.nodes:
        name = effects.plain_name(node)
        if node.op.startswith("call_") and effects.is_in_place(node):
            raise Refused("it works in place")
        is_size = name in _SIZES and (name != "getattr" or node.args[1] in _LAYOUT)
        if node is not output and not is_size and varying.intersection(node.all_input_nodes):
            is_elementwise = name in ELEMENTWISE or (
                name in ("min", "max") and len(node.all_input_nodes) == 2
            )
            if node.op == "call_module" or not (is_elementwise or name in _RESHAPES):
                raise Refused(f"it is no elementwise function, as it uses {name_of(node)}")
            varying.add(node)
            count += is_elementwise
    if count < 2:
        raise Refused("it is one operation of torch's at most")


class Runner:
    """Runs a module's graph, with one compilation for each kind of call."""

    def __init__(self, kind: type[nn.Module]) -> None:
        self._kind = kind
        self._compiled: dict[Any, Callable[..., Tensor] | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self._kind,)

    def __call__(self, module: nn.Module, x: Tensor) -> Tensor | None:
        """`module(x)`, or None if its own code should compute that."""
        state = dict((*module.named_parameters(), *module.named_buffers()))
        tensors = x, *state.values()
        if not passes.is_plain(tensors):
            return None
        key = (
            module.training,
            torch.is_grad_enabled(),
            torch.is_autocast_enabled(x.device.type) and torch.get_autocast_dtype(x.device.type),
            x.device,
            examples.ranking(x.shape, x.stride()),
            *state,
            *[(each.dtype, each.ndim, each.requires_grad) for each in tensors],
        )
        if key not in self._compiled:
            self._compiled[key] = self._compile(module, list(state), tensors)
        run = self._compiled[key]
        return run(*tensors) if run else None

    def _compile(self, module: nn.Module, names: list[str], tensors: Sequence[Tensor]) -> Any:
        try:
            traced = read(module, self._kind)
        except Refused:  # in this mode it takes another way through its code
            return None
        graph = traced.graph
        inputs = graph.find_nodes(op="placeholder")
        for name in names:
            with graph.inserting_after(inputs[-1]):
                inputs.append(graph.placeholder(f"state{len(inputs)}"))
            for node in graph.find_nodes(op="get_attr"):
                if node.target == name:
                    node.replace_all_uses_with(inputs[-1])
                    graph.erase_node(node)
        with torch.no_grad():
            expected = self._kind.forward(module, tensors[0])
        with private.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            _Examples(traced).run(*map(mode.from_tensor, tensors))
        run = compile_graph(traced)
        with torch.no_grad():
            got = run(*tensors)
        # A test such as isinstance(x, Tensor) goes another way while the code is read.
        error, size = (
            (each.nan_to_num(0, 0, 0)).abs().max() for each in (got - expected, expected)
        )
        return run if error <= size * torch.finfo(got.dtype).eps ** 0.5 else None


class _Examples(fx.Interpreter):
    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        # A size is another one in the next call, so the backend must not see it.
        node.meta["example_value"] = value if isinstance(value, Tensor) else ...
        return value
