"""What the backend does with a model, for a user to read."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

if TYPE_CHECKING:
    from ogive.torch.backend.regions import Partition

_graphs: ContextVar[list[Summary] | None] = ContextVar("graphs", default=None)


@dataclass(frozen=True)
class Summary:
    """Of one graph."""

    fused: Mapping[str, int] = field(default_factory=dict)
    left: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Report:
    """What `explain` found. Print it.

    Attributes:
        graphs: How many graphs ran. Dynamo ends one wherever it cannot follow the code.
        fused: For each sequence of operations that became one formula, how often it ran.
        left: The same for elementwise operations and norms that torch ran, with the reason.
        eager_bytes: What the model keeps for its backward pass, parameters and buffers aside.
        compiled_bytes: The same for the compiled model.
    """

    graphs: int
    fused: Mapping[str, int]
    left: Mapping[str, int]
    eager_bytes: int
    compiled_bytes: int

    def __str__(self) -> str:
        lines = [
            f"Kept for the backward pass: {self.compiled_bytes / 1e6:.1f} MB, "
            f"against {self.eager_bytes / 1e6:.1f} MB in eager mode.",
            f"Graphs: {self.graphs}",
        ]
        for title, counts in (("Fused:", self.fused), ("Left to torch:", self.left)):
            lines += [title, *(f"{n:6} × {what}" for what, n in counts.items())] if counts else []
        return "\n".join(lines)


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """What `torch.compile(model, backend="ogive")` fuses and saves in `model(*args, **kwargs)`.

    It calls the model twice, as it is and compiled. The random state and a module's buffers are
    put back afterwards.
    """
    from ogive.torch.backend.compiler import compile_graph

    eager, graphs = kept_bytes(model, lambda: model(*args, **kwargs)), list[Summary]()
    compiled = torch.compile(model, backend=compile_graph)
    token = _graphs.set(graphs)
    try:
        ours = kept_bytes(model, lambda: compiled(*args, **kwargs))
    finally:
        _graphs.reset(token)
    fused, left = collections.Counter[str](), collections.Counter[str]()
    for graph in graphs:
        fused.update(graph.fused)
        left.update(graph.left)
    return Report(len(graphs), dict(fused.most_common()), dict(left.most_common()), eager, ours)


def kept_bytes(model: Any, call: Callable[[], Any]) -> int:
    """The memory that autograd holds after `call`, beyond the model's own."""
    storages = set()

    @torch.compiler.disable
    def pack(tensor: Tensor) -> Tensor:
        if type(tensor) is Tensor and tensor.layout is torch.strided:
            storages.add(tensor.untyped_storage())
        return tensor.detach()

    with _state_restored(model), torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        call()
    own = (*model.parameters(), *model.buffers()) if isinstance(model, nn.Module) else ()
    storages -= {each.untyped_storage() for each in own if each.layout is torch.strided}
    return sum(storage.nbytes() for storage in storages)


@contextlib.contextmanager
def _state_restored(model: Any) -> Iterator[None]:
    buffers = (
        [(each, each.clone()) for each in model.buffers()] if isinstance(model, nn.Module) else []
    )
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized())):
            yield
    finally:
        for buffer, before in buffers:
            buffer.data.copy_(before)


def summarize(partition: Partition, losses: Sequence[fx.Node]) -> Summary:
    from ogive.torch.backend.effects import plain_name

    groups = [region.members for region in reversed(partition.regions)] + [(n,) for n in losses]
    fused = (" ".join(map(plain_name, members)) for members in groups)
    left = (f"{plain_name(node)}: {why}" for node, why in reversed(partition.left.items()) if why)
    return Summary(collections.Counter(fused), collections.Counter(left))


def note(summary: Summary) -> None:
    """Tell `explain`, if it is running, of a graph that runs."""
    if (graphs := _graphs.get()) is not None:
        graphs.append(summary)
