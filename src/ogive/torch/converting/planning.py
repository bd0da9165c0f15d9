"""Decides, from the steps of a model's runs, what to do around each norm."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, cast

import torch
from torch import nn

from ogive.frameworks.torch.private import have_hooks
from ogive.torch.converting.absorbing import Rectifier
from ogive.torch.converting.fixed import FixedNorm, Plan, relative
from ogive.torch.converting.watching import Call, Step, watch
from ogive.torch.unit import UNIT_CLASSES

_FEWEST_TO_CENTRE = 4  # input channels in a group. Fewer would lose too much of their rank.

# Functions whose result grows in step with their input, and those that mind neither its sign nor
# its size.
_PASSING = {
    *("add", "radd", "iadd", "cat", "concat", "stack", "chunk", "split", "getitem", "pad"),
    *("view", "reshape", "flatten", "squeeze", "unsqueeze", "permute", "transpose", "contiguous"),
    *(
        "reshape_as",
        "view_as",
        "clone",
        "to",
        "float",
        "mean",
        "sum",
        "amax",
        "max",
        "interpolate",
        "pixel_shuffle",
    ),
    *("dropout", "dropout1d", "dropout2d", "dropout3d", "expand", "expand_as", "repeat"),
    *(
        f"{adaptive}{kind}_pool{rank}d{more}"
        for adaptive in ("", "adaptive_")
        for kind in ("max", "avg")
        for rank in "123"
        for more in ("", "_with_indices")
    ),
}
_SCALING = {"mul", "rmul", "imul"}
_INDIFFERENT = {
    *("linear", "matmul", "layer_norm", "group_norm", "batch_norm", "lstm", "gru", "new_empty"),
    *(f"conv{transpose}{rank}d" for transpose in ("", "_transpose") for rank in "123"),
}


def is_layer(module: nn.Module) -> bool:
    """Whether a run records the module's call as one step."""
    return isinstance(module, FixedNorm) or type(module) in UNIT_CLASSES


class Planner:
    """Only the `fresh` norms get new layers around them. A link counts if every call shows it."""

    def __init__(self, model: nn.Module, steps: list[Step], fresh: Collection[nn.Module]) -> None:
        self.fresh = fresh
        self.paths = {module: path for path, module in model.named_modules()}
        everywhere = [module for _, module in model.named_modules(remove_duplicate=False)]
        self.places = Counter(everywhere)
        self.holders = Counter(p for module in self.paths for p in module.parameters(recurse=False))
        self.calls: dict[Any, list[Step]] = defaultdict(list)
        self.read_directly = {s.layer for s in steps if s.name == "parameter" and s.readers}
        self.behind_norm: set[Step] = set()
        for step in steps:
            if step.name == "layer":
                self.calls[step.layer].append(step)
            if isinstance(step.layer, FixedNorm) or self.behind_norm.intersection(step.inputs):
                self.behind_norm.add(step)
        self.units: dict[Any, list[Any]] = defaultdict(list)
        for layer in list(self.calls):
            if type(layer) in UNIT_CLASSES:
                self.units[self._served_norm(layer)].append(layer)

    def plan(self, norm: FixedNorm) -> Plan:
        calls = self.calls[norm]

        def way(module: Any) -> Any:
            return None if module is None else relative(self.paths[module], self.paths[norm])

        is_plain = norm.own_code is None
        feeder = _agreed(calls, self._feeder) if is_plain else None
        units = tuple((way(layer), self._is_centred(layer)) for layer in self.units[norm])
        activation = _agreed(calls, self._activation) if is_plain and norm in self.fresh else None
        if activation is None:
            return Plan(units=units, feeder=way(feeder))
        slot, reader = _agreed(calls, self._slot), _agreed(calls, self._reader)
        return Plan(activation, slot, units, way(feeder), way(reader))

    def _is_private(self, layer: Any) -> bool:
        """Whether the weights serve this layer's calls alone."""
        weight = dict(layer.named_parameters(recurse=False)).get("weight")
        is_plain = type(weight) is nn.Parameter and "forward" not in vars(layer)
        is_untied = all(self.holders[each] == 1 for each in layer.parameters())
        return is_plain and is_untied and layer not in self.read_directly

    def _served_norm(self, layer: Any) -> nn.Module | None:
        """The first norm that a layer's output reaches, if the layer should get unit weights."""
        weight = layer.weight
        if not self._is_private(layer) or not weight.requires_grad or weight[0].numel() < 2:
            return None
        ends = [[*_ends(call, _PASSING)] for call in self.calls[layer]]
        norms = [[end.layer for end in each if isinstance(end.layer, FixedNorm)] for each in ends]
        if not all(norms) or any(norm not in self.fresh for each in norms for norm in each):
            return None
        if all(end.name == "layer" for each in ends for end in each) and weight.any():
            return norms[0][0]
        return None  # something else relies on its scale, or it was meant to start at zero

    def _is_centred(self, layer: Any) -> bool:
        """Not on the model's input, whose mean may be what matters."""
        is_deep = all(call in self.behind_norm for call in self.calls[layer])
        return is_deep and layer.weight.shape[1] >= _FEWEST_TO_CENTRE

    def _feeder(self, call: Step) -> nn.Module | None:
        layer = call.inputs[0].layer if call.inputs else None
        if type(layer) not in UNIT_CLASSES or not self._is_private(layer):
            return None
        for each in self.calls[layer]:
            if [reader.layer for reader in each.readers] != [call.layer] or not _has_batch(each):
                return None
        return layer

    def _activation(self, call: Step) -> Rectifier | None:
        norm: Any = call.layer
        if norm.after():
            end, activation = call, _activation_of(norm)
        elif len(call.readers) == 1 and not call.is_handed_out:
            end = call.readers[0]
            wrappers = end.inside[len(call.inside) :]
            is_next = len(wrappers) < 2 and not any(map(children, wrappers))
            activation = end.activation if is_next else None
        else:
            return None
        # Normalized values can be negative, which an output, a root or a logarithm may not be.
        for each in _ends(end, _PASSING | _SCALING):
            if not (each.name == "layer" or each.activation or each.name in _INDIFFERENT):
                return None
        return activation

    def _slot(self, call: Step) -> str | None:
        """Where the activation is, if it is the next module of a `Sequential`."""
        parent, norm = call.inside[-1], cast(FixedNorm, call.layer)
        if not is_sequence(parent) or self.places[norm] > 1 or hasattr(norm, "act"):
            return None
        slots = children(parent)
        names = [name for name, module in slots.items() if type(module) is not nn.Identity]
        name = names[[slots[each] for each in names].index(norm) + 1]
        is_torchs = type(slots[name]).__module__ == nn.ReLU.__module__
        return f".{name}" if is_torchs and not have_hooks([slots[name]]) else None

    def _reader(self, call: Step) -> nn.Module | None:
        def result(call: Step) -> Step:
            return call if hasattr(call.layer, "act") else call.readers[0]

        readers = result(call).readers
        layer = readers[0].layer if len(readers) == 1 else None
        if type(layer) not in UNIT_CLASSES or not self._is_private(layer):
            return None
        is_its_own = len(self.calls[layer]) == len(self.calls[call.layer])
        return layer if is_its_own and _has_batch(readers[0]) else None


def is_sequence(module: nn.Module) -> bool:
    """Whether a call runs the module's children in their order."""
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Unlike `named_children`, it lists a module under each of its names."""
    found = module.named_modules(remove_duplicate=False)
    return {name: child for name, child in found if name and "." not in name}


def _agreed(calls: Iterable[Step], find: Callable[[Step], Any]) -> Any:
    found = {find(call) for call in calls}
    return found.pop() if len(found) == 1 else None


def _has_batch(call: Step) -> bool:
    """Whether a layer's channels were on axis 1, as a norm's are."""
    return call.rank == call.layer.weight.ndim  # type: ignore[union-attr]


def _ends(start: Step, passing: Collection[str]) -> Iterator[Step]:
    """The nearest steps behind `start` that are not one of the `passing` functions."""
    queue, seen = [start], {start}
    for step in queue:
        for reader in step.readers:
            if reader not in seen:
                seen.add(reader)
                if reader.name in passing:
                    queue.append(reader)
                else:
                    yield reader


def _activation_of(norm: Any) -> Rectifier | None:
    """What the `act` of a fused layer computes."""
    if not hasattr(norm, "act") or have_hooks([norm.act]):
        return None
    blank = torch.zeros(1, norm.num_features, 1, 1).to(norm.mean)
    steps = watch(Call(norm.act, (blank,), {}), is_layer, training=False)
    steps = [step for step in steps if step.inside]
    return steps[0].activation if len(steps) == 1 else None
