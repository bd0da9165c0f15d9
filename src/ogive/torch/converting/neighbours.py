"""Finds, without running a model, the layers that a norm's constants can be merged into."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from ogive.frameworks.torch.private import have_hooks, own_parameters
from ogive.torch.base import FormulaLayer
from ogive.torch.converting.fixed import FixedNorm, absolute
from ogive.torch.converting.watching import trial
from ogive.torch.unit import UNIT_CLASSES

_NO_CHANGE = (nn.Identity, nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)  # in evaluation


class Neighbours(NamedTuple):
    feeder: Any
    """The plain layer whose output only the norm reads, or None."""
    reader: Any
    """The plain layer that reads only the norm's output, and alone does so, or None."""
    rank: int
    """The number of axes that the input must have for those two to be right, or 0 for any."""


def neighbours(model: nn.Module, norms: Sequence[Any]) -> dict[Any, Neighbours]:
    """A converted norm has them in its plan. For the others, torch.fx reads the model's code."""
    paths = {module: path for path, module in model.named_modules()}
    found = {
        norm: [_at(model, way, paths[norm]) for way in (norm.plan.feeder, norm.plan.reader)]
        for norm in norms
        if isinstance(norm, FixedNorm)
    }
    places: Counter[Any] = Counter(
        module for _, module in model.named_modules(remove_duplicate=False)
    )
    if len(found) < len(norms):
        for norm, pair in _traced(model):
            found.setdefault(norm, [each if places[each] == 1 else None for each in pair])
    return {norm: _checked(norm, *found.get(norm, (None, None))) for norm in norms}


def _at(model: nn.Module, way: str | None, start: str) -> nn.Module | None:
    with contextlib.suppress(AttributeError):  # the norm has been taken out of its model
        return None if way is None else model.get_submodule(absolute(way, start))
    return None


def _checked(norm: Any, feeder: Any, reader: Any) -> Neighbours:
    def fits(layer: Any, side: int) -> bool:
        if type(layer) not in UNIT_CLASSES or have_hooks([layer]) or "forward" in vars(layer):
            return False
        if type(own_parameters(layer).get("weight")) is not nn.Parameter:
            return False
        shape = layer.weight.shape
        count = shape[1] * getattr(layer, "groups", 1) if side else shape[0]
        return count == norm.features and norm.axis in (1, 1 - len(shape))

    pair = [layer if fits(layer, side) else None for side, layer in enumerate((feeder, reader))]
    is_assumed = norm.axis == 1 and not isinstance(norm, FixedNorm)
    return Neighbours(pair[0], pair[1], 2 * (is_assumed and nn.Linear in map(type, pair)))


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, module: nn.Module, path: str) -> bool:
        return isinstance(module, FormulaLayer) or super().is_leaf_module(module, path)


def _parts(model: nn.Module) -> Iterator[nn.Module]:
    """Those with code of their own. A model may take a `Sequential` apart, and read in between."""
    for child in model.children():
        if isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield from _parts(child)
        elif list(child.children()):
            yield child


def _traced(model: nn.Module) -> Iterator[tuple[Any, list[Any]]]:
    """The modules before and after each module, in the largest parts that torch.fx can trace."""
    try:
        with trial(model, training=False):
            graph = _Tracer().trace(model)
    except Exception:  # anything that a model may do with a stand-in for a tensor
        for part in _parts(model):
            yield from _traced(part)
        return
    calls = defaultdict(list)
    for node in graph.find_nodes(op="call_module"):
        calls[model.get_submodule(node.target)].append(node)
    read = {node.target.rpartition(".")[0] for node in graph.find_nodes(op="get_attr")}
    called_once = {
        nodes[0]: module
        for module, nodes in calls.items()
        if len(nodes) == 1 and nodes[0].target not in read
    }

    def next_to(node: fx.Node, is_forward: bool) -> Any:
        others = list(node.users) if is_forward else node.all_input_nodes
        if len(others) != 1 or not (is_forward or len(others[0].users) == 1):
            return None
        module = called_once.get(others[0])
        is_skipped = module is not None and type(module) in _NO_CHANGE and not have_hooks([module])
        return next_to(others[0], is_forward) if is_skipped else module

    for node, module in called_once.items():
        yield module, [next_to(node, False), next_to(node, True)]
