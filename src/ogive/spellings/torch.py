"""Torch's spelling. The stand-ins are tensors, so torch itself takes each call apart into ATen."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from ogive.frameworks.torch import private
from ogive.frameworks.torch.private import tree_leaves, tree_map_only
from ogive.graph import ops
from ogive.graph.node import CONDITIONS, Node, number, refuse
from ogive.spellings import aten, custom
from ogive.spellings.operations import lacking
from ogive.spellings.probe import Length, Probe, ProbeArray, Shape, refuse_truncation

_CPU = torch.device("cpu")
_SIZES = frozenset({"shape", "size", "ndim", "dim", "ndimension", "numel", "nelement", "__len__"})
# The place of the argument that each converts to the result's dtype.
_CASTS = {"_to_copy": 0, "copy": 1, "fill": 1, "full_like": 1, "new_full": 2, "masked_fill": 2}
_COMPILED_BACKWARDS = ("torch::jit", "torch::autograd::CppNode")
_ABOUT_AUTOGRAD = frozenset(
    {"__set__", "backward", "grad", "detach_", "register_hook", "requires_grad_", "tolist"}
)


class Symbol(ProbeArray, Tensor):  # type: ignore[misc, override]
    """A tensor without data.

    Attributes:
        base: The tensor that holds the node, which for a view is another one.
        is_detached: Whether it came from `detach`.
        is_untracked: Whether it was made while gradients were off.
    """

    probe: TorchProbe
    base: Symbol
    node: Node
    is_detached: bool
    is_untracked: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        probe = next(each for each in tree_leaves((args, kwargs)) if type(each) is cls).probe
        with private.without_subclass_functions():
            return probe.call(func, args, dict(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        probe = next(each for each in tree_leaves((args, kwargs)) if type(each) is cls).probe
        with private.without_subclass_functions():
            return probe.dispatch(func, args, kwargs or {})

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return repr(self.base.node)


class TorchProbe(Probe):
    follows_autograd = True

    def __init__(self, rank: int, dtype: str) -> None:
        super().__init__(rank, dtype)
        self._symbols: list[Symbol] = []
        self._untracked: list[Symbol] = []  # each may yet turn out to be a Function's output

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        state = torch.get_rng_state()
        as_written = torch.jit.optimized_execution(False)
        with torch.inference_mode(False), torch.enable_grad(), _CPU, as_written:
            yield
        if not torch.equal(state, torch.get_rng_state()):
            lacking("torch's random numbers")

    def stand_in(self, node: Node, shape: Shape) -> Tensor:
        dtype = torch.bool if node.op in CONDITIONS else getattr(torch, self.dtype)
        with private.without_subclass_functions():
            # Autograd has to record it, and would allow no work in place on a leaf.
            return self._symbol(node, shape, dtype).requires_grad_(dtype != torch.bool).clone()

    def read(self, value: Any) -> tuple[Node, Shape]:
        with private.without_subclass_functions():
            self._settle()
            return self._node(value), tuple(getattr(value, "shape", ()))

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """A call from Python, before autograd sees it."""
        self._settle()
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        if name in _ABOUT_AUTOGRAD:
            lacking("assignment to a tensor's attribute" if name == "__set__" else name)
        if name in ("var", "std") and "keepdims" in kwargs and func is getattr(Tensor, name):
            raise TypeError(f"{name} differs between torch and NumPy. In torch, write keepdim")
        if name in _SIZES:
            size = func(*args, **kwargs)
            return Length(size) if isinstance(size, int) else torch.Size(map(Length, size))
        if name == "full_like" and type(args[-1]) is Symbol and len(args) == 2:
            return torch.zeros_like(args[0], **kwargs).clone().fill_(args[1])
        if name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs).clone()  # torch detaches what these return
        # These take numbers where a formula has parameters, or are made of less accurate steps.
        plain = {"clip": "clamp", "_threshold": "threshold"}.get(name, name).removesuffix("_")
        is_known = plain in aten.ACTIVATIONS or plain in aten.NORMS
        is_torchs = any(func is getattr(home, name, None) for home in (functional, torch, Tensor))
        if is_known and is_torchs and args and "out" not in kwargs:
            return self._by_name(plain, args, kwargs, in_place=name.endswith("_"))
        return func(*args, **kwargs)

    def _by_name(self, name: str, args: Any, kwargs: dict[str, Any], in_place: bool) -> Tensor:
        in_place = bool(kwargs.pop("inplace", in_place))
        if name in aten.NORMS:
            if len(args[1]) != 1:
                self.require_row(name, (), None)
            self.require_row(name, tuple(args[0].shape), -1)
            args = (args[0], *args[2:])
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        shape = max((tuple(each.shape) for each in tensors), key=lambda s: (len(s), s))
        nodes, named = tree_map_only(Tensor, self._node, (args, kwargs))
        node = aten.by_name(name, nodes, named)
        for each in tensors:
            each.expand(shape)  # raises if they do not broadcast
        result = self.stand_in(number(node), shape)
        result = result.to(args[0].dtype) if args[0].is_floating_point() else result
        return args[0].copy_(result) if in_place else result

    def dispatch(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """An ATen operator, below autograd."""
        name = aten.name_of(op)
        if name == "_local_scalar_dense":
            return float(args[0])
        if name in ("index", "index_put"):
            return self._masked(op, *args, **kwargs)
        if not aten.has(op):
            lacking(f"{op.namespace}.{op.overloadpacket.__name__}")
        target = kwargs.get("out", args[0] if private.schema(op).is_mutable else None)
        # The operator itself, on small tensors, gives the results' shapes and dtypes.
        dummies, settings = tree_map_only(Tensor, _dummy, (args, kwargs))
        self.require_axes_kept([tuple(a.shape) for a in args if isinstance(a, Tensor)])
        examples = op(*dummies, **settings)
        if name in aten.VIEWS or name == "detach":
            return self._view(name, args[0], examples)
        if name in _CASTS and examples.dtype in (torch.int32, torch.int64):
            source = args[_CASTS[name]]
            if source.is_floating_point() if isinstance(source, Tensor) else source % 1:
                refuse_truncation(f"the cast to {examples.dtype}")

        def require_row(dim: Any) -> None:
            self.require_row(name, tuple(args[0].shape), dim)

        operands = args, {key: value for key, value in kwargs.items() if key != "out"}
        positional, named = tree_map_only(Tensor, self._node, operands)
        nodes = aten.evaluate(op, positional, named, require_row)
        if target is not None:
            return self._write(name, target, self._result(name, nodes, examples).node)
        if isinstance(examples, Tensor):
            return self._result(name, nodes, examples)
        if name == "log_sigmoid_forward":  # the second is a buffer, whose shape is torch's matter
            examples = examples[0], examples[0]
        return tuple(self._result(name, *pair) for pair in zip(nodes, examples, strict=True))

    def _masked(
        self, op: Any, x: Symbol, indices: Any, value: Any = None, accumulate: bool = False
    ) -> Symbol:
        """`x[mask]`, or `x[mask] = value`."""
        if len(indices) != 1 or accumulate:
            lacking(op.overloadpacket.__name__)
        if value is None:
            return self._symbol(self._node(x), self.selection(indices[0], x), x.dtype)
        result = self._result("index_put", self.assigned(x, indices[0], value), x)
        return self._write("index_put", x, result.node) if private.schema(op).is_mutable else result

    def _result(self, name: str, node: Node, example: Tensor) -> Symbol:
        shape, dtype = tuple(example.shape), str(example.dtype).removeprefix("torch.")
        return self._symbol(self.checked(name, node, shape, dtype), shape, example.dtype)

    def _symbol(self, node: Node, shape: Shape, dtype: torch.dtype) -> Symbol:
        symbol: Any = private.tensor_without_data(Symbol, shape, dtype=dtype, device=_CPU)
        symbol.probe, symbol.base, symbol.node, symbol.is_detached = self, symbol, node, False
        symbol.is_untracked = not torch.is_grad_enabled()
        self._symbols.append(symbol)
        if symbol.is_untracked:
            self._untracked.append(symbol)
        return symbol

    def _view(self, name: str, source: Symbol, example: Tensor) -> Symbol:
        if name != "detach" and example.dtype != source.dtype:
            lacking("view with a dtype")
        view = self._result(name, source.base.node, example)
        view.base = source.base
        view.is_detached = source.is_detached or name == "detach"
        view.is_untracked |= source.is_untracked
        return view

    def _node(self, value: Any) -> Node:
        if type(value) is Symbol:
            if value.grad_fn and value.grad_fn.name().startswith(_COMPILED_BACKWARDS):
                refuse("it calls compiled code with a backward pass of its own. Pass the source")
            node = value.base.node
            is_cut = value.is_detached or (value.is_untracked and torch.is_grad_enabled())
            return ops.stop_gradient(node) if is_cut and value.is_floating_point() else node
        if getattr(value, "requires_grad", False):
            refuse(
                "it reads a tensor that is learned, which would become a constant. Make it a "
                "parameter of the formula, and pass it in the call or let a layer learn it"
            )
        if isinstance(value, Tensor):
            value = (value.double() if value.is_floating_point() else value).numpy(force=True)
        return self.constant(value)

    def _write(self, name: str, target: Symbol, node: Node) -> Symbol:
        if type(target) is not Symbol:
            refuse(f"{name} writes to a tensor from outside. Start from zeros_like(x), or a clone")
        base = target.base
        is_hidden = target.is_detached or target.is_untracked or not torch.is_grad_enabled()
        if target.numel() != base.numel() or (is_hidden and not base.is_untracked):
            refuse(
                f"{name} changes a tensor in place where autograd does not see all of it. Use the "
                "form that returns a new tensor"
            )
        base.node = node
        base.is_untracked = target.is_untracked = not torch.is_grad_enabled()
        return target

    def _settle(self) -> None:
        """Give the outputs of each `autograd.Function` that has returned their derivatives."""
        outputs: dict[Any, list[Symbol]] = {}
        if torch.is_grad_enabled():
            for symbol in self._untracked:
                if isinstance(symbol.grad_fn, BackwardCFunction):
                    outputs.setdefault(symbol.grad_fn, []).append(symbol)
            self._untracked = []
        for context, symbols in outputs.items():
            self._declare(context, symbols)

    def _declare(self, context: Any, outputs: list[Symbol]) -> None:
        name = type(context).__name__.removesuffix("Backward")
        values = [output.base.node for output in outputs]
        cotangents = [custom.placeholder() for _ in outputs]
        with torch.no_grad():
            given: list[Any] = [None] * len(private.outputs_of_function(context))
            for output, node in zip(outputs, cotangents, strict=True):
                given[output.output_nr] = self._symbol(node, tuple(output.shape), output.dtype)
            with private.with_subclass_functions():
                returned = context.apply(*given)
            returned = returned if isinstance(returned, tuple) else (returned,)
            wanted = [i for i, needed in enumerate(context.needs_input_grad) if needed]
            edges = [edge for edge in context.next_functions if edge[0] is not None]
            gradients = [
                (self._source(name, *edge), self._node(returned[i]))
                for i, edge in zip(wanted, edges, strict=True)
                if returned[i] is not None
            ]
        saved = [ops.stop_gradient(value) for value in values]  # torch detaches what it saves
        nodes = custom.with_backward(name, values, saved, cotangents, gradients)
        for output, node in zip(outputs, nodes, strict=True):
            output.base, output.node = output, node
            output.is_detached = output.is_untracked = False

    def _source(self, name: str, grad_fn: Any, output_nr: int) -> Node:
        for symbol in self._symbols:
            if symbol.grad_fn is grad_fn and symbol.output_nr == output_nr:
                return symbol.base.node
        refuse(f"an input of {name} is learned, or was changed in place. Pass it a parameter")


class NumbersProbe(TorchProbe):
    """For a function that passes a parameter where torch takes a number, as softplus's beta.

    Torch accepts a tensor there unless it tracks gradients, which only a Function needs here.
    """

    def stand_in(self, node: Node, shape: Shape) -> Tensor:
        if shape or node.op in CONDITIONS:
            return super().stand_in(node, shape)
        return self._symbol(node, shape, getattr(torch, self.dtype))

    def _settle(self) -> None:
        if self._untracked:
            raise TypeError(
                "a parameter stands where torch takes a number, beside an autograd.Function or "
                "no_grad. Use ogive's function for that step"
            )


def _dummy(tensor: Tensor) -> Tensor:
    return torch.ones(tuple(tensor.shape), dtype=tensor.dtype, device=_CPU)
