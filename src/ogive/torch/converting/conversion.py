"""Takes BatchNorm out of a model."""

import contextlib
import copy
import dataclasses
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ogive.frameworks.torch.private import BatchNorm
from ogive.torch.converting.calibrating import calibrate
from ogive.torch.converting.fixed import FixedNorm, Plan, absolute
from ogive.torch.converting.planning import Planner, children, is_layer
from ogive.torch.converting.watching import Call, Snapshot, Step, trial, watch
from ogive.torch.unit import UNIT_CLASSES, as_plain, as_unit, orthogonal_rows

_STOCK = (nn.BatchNorm1d.forward, nn.SyncBatchNorm.forward)
_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)


@dataclasses.dataclass(frozen=True)
class Conversion:
    """What `convert` did. Both dictionaries go from a module's path to a line of text."""

    changed: dict[str, str]
    left: dict[str, str]
    """What it could not do, and why."""

    def __str__(self) -> str:
        lines = [f"{path}: {text}" for path, text in self.changed.items()]
        lines += [f"{path}: LEFT, as {text}" for path, text in self.left.items()]
        return "\n".join(lines) or "The model has no BatchNorm."


def convert(model: nn.Module, /, *inputs: Any, **keyword_inputs: Any) -> Conversion:
    """Replace, in place, each BatchNorm with a layer that uses no batch statistics.

    A trained BatchNorm keeps its running statistics, so the model computes what it did in
    evaluation. One that has never seen data is calibrated on the inputs. The layer before it gets
    new weights of unit norm, and an activation behind it is normalized.

    If it raises an error, the model and the random state are as they were.

    Args:
        model: The model to change. Its parameters stay the same objects under the same names.
        *inputs, **keyword_inputs: The arguments of one call, with a batch of typical data.
    """
    _check(model, inputs, keyword_inputs)
    root: Any = model.module if isinstance(model, _WRAPPERS) else model
    with torch.inference_mode(False), torch.no_grad(), _all_or_nothing(model) as weights:
        report = _convert(Call(root, inputs, keyword_inputs), weights)
        if isinstance(model, nn.parallel.DistributedDataParallel):
            _copy_first_rank(root, model.process_group)
    if root is model:
        return report
    changed, left = ({f"module.{k}": v for k, v in each.items()} for each in vars(report).values())
    return Conversion(changed, left)


def _check(model: nn.Module, inputs: Any, keyword_inputs: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}.")
    if not inputs and not keyword_inputs:
        raise TypeError("convert has to run the model. Pass a batch: convert(model, batch).")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} has no shape yet, as its module is lazy. Call `model.eval()(batch)` first."
            )
        if tensor.is_meta or hasattr(tensor, "device_mesh"):
            raise ValueError(
                f"{name} is on the meta device or sharded, but convert needs its values. Convert "
                "the model while it is whole and on a real device."
            )


@contextlib.contextmanager
def _all_or_nothing(model: nn.Module) -> Iterator[dict[Tensor, Tensor]]:
    """Gives a place for the old values of the parameters that are written over."""
    snapshot, state, weights = Snapshot(model), torch.get_rng_state(), dict[Tensor, Tensor]()
    try:
        yield weights
    except BaseException:
        snapshot.restore()
        torch.set_rng_state(state)
        for parameter, value in weights.items():
            parameter.copy_(value)
        raise


def _convert(call: Call, weights: dict[Tensor, Tensor]) -> Conversion:
    model = call.model
    paths = {module: path for path, module in model.named_modules()}
    left = {path: why for module, path in paths.items() if (why := _obstacle(module))}
    norms: list[Any] = [m for m in paths if isinstance(m, BatchNorm) and paths[m] not in left]
    before = {module: _title(module) for module in paths}
    unmeasured = {norm for norm in norms if not _has_statistics(norm)}
    fresh = {norm for norm in unmeasured if _is_untrained(norm)}
    untracked = {norm for norm in norms if norm.running_mean is None} - fresh
    for norm in norms:
        FixedNorm.take_over(norm, _typical_tensor(norm, call), not _is_understood(norm))

    runs = _runs(call)
    steps = [step for run in runs.values() for step in run]
    planner = Planner(model, steps, fresh)
    changed = {}
    for norm, plan in [(norm, planner.plan(norm)) for norm in norms]:
        path = paths[norm]
        _follow(model, path, plan)
        for way, _ in plan.units:
            layer = model.get_submodule(absolute(way, path))
            _draw(layer, weights)
            changed[paths[layer]] = f"{before[layer]} -> {_title(layer)}, with new weights"
        if plan.slot:
            changed[absolute(plan.slot, path)] = f"{_title(norm.displaced[0])} -> Identity()"
        how = "calibrated" if norm in unmeasured else "with its running statistics"
        changed[path] = f"{before[norm]} -> {_title(norm)}, {how}"

    waiting = set(unmeasured)
    for training in runs:  # a norm that only training reaches comes last
        if not training or waiting:
            waiting -= calibrate(call, waiting, untracked, training)
    for norm in filter(waiting.__contains__, norms):
        changed[paths[norm]] = f"{before[norm]} -> {_title(norm)}"
        left[paths[norm]] = "the batch never reached it, so it is fixed but not calibrated"
    for step in steps:
        if step.name == "batch_norm" and (path := paths.get(step.inside[-1])) is not None:
            left.setdefault(path, "its own code calls batch_norm, which may use batch statistics")
    if norms:
        model.register_load_state_dict_pre_hook(_fit_to_checkpoint)
    _warn_of_statistics(left, {paths[norm] for norm in norms})
    return Conversion(changed, left)


def _runs(call: Call) -> dict[bool, list[Step]]:
    """The steps in evaluation, and in training if the inputs serve for that too."""
    runs = {False: watch(call, is_layer, training=False)}
    with contextlib.suppress(Exception):  # a detector wants targets in training
        runs[True] = watch(call, is_layer, training=True)
    return runs


def _obstacle(module: Any) -> str | None:
    """Why a module that is some kind of BatchNorm cannot be converted."""
    if isinstance(module, torch.jit.ScriptModule):
        return "it is TorchScript" if "BatchNorm" in module.original_name else None
    if not isinstance(module, BatchNorm):
        return _ALREADY_FIXED if "FrozenBatchNorm" in type(module).__name__ else None
    if "forward" in vars(module) or nn.utils.parametrize.is_parametrized(module):
        return "its forward is patched or its weights are parametrized. Convert before that"
    if not type(module).__module__.startswith("torch.nn.") and hasattr(module, "zero_point"):
        return _ALREADY_FIXED
    if taken := [name for name in ("mean", "var", "plan", "spec") if hasattr(module, name)]:
        return f"it has an attribute `{taken[0]}` of its own"
    return None


_ALREADY_FIXED = "its statistics are fixed already"


def _warn_of_statistics(left: Mapping[str, str], converted: Collection[str]) -> None:
    paths = [path for path, why in left.items() if path not in converted and why != _ALREADY_FIXED]
    if paths:
        warnings.warn(
            f"convert left batch normalization in {len(paths)} of the model's modules, so samples "
            f"may still depend on each other. It left {paths[0]!r}, as {left[paths[0]]}.",
            stacklevel=4,
        )


def _has_statistics(norm: Any) -> bool:
    """Whether it has seen data, and kept what it measured."""
    if norm.running_mean is None:
        return False
    signs = norm.num_batches_tracked, norm.running_mean, norm.running_var - 1
    return any(sign is not None and sign.any() for sign in signs)


def _is_untrained(norm: Any) -> bool:
    """Of a norm without statistics. If they were only reset, the weights around it must stay."""
    if norm.bias is None:
        return norm.running_mean is not None
    return bool((norm.bias == norm.bias[0]).all())


def _typical_tensor(norm: nn.Module, call: Call) -> Tensor:
    """One with the dtype and the device that a norm's statistics should have."""
    found = (*norm.parameters(), *call.model.parameters(), *call.args, *call.kwargs.values())
    floats = (each for each in found if isinstance(each, Tensor) and each.is_floating_point())
    return next(floats, torch.empty(0))


def _is_understood(norm: Any) -> bool:
    """Whether it is a batch normalization and then at most its children `drop` and `act`."""
    names = set(children(norm))
    if type(norm).forward in _STOCK:
        return not names
    if "act" not in names or not names <= {"drop", "act"} or norm.running_mean is None:
        return False
    twin = copy.deepcopy(norm, {id(getattr(norm, "process_group", None)): None}).float().eval()
    count, agreed = norm.num_features, []
    with trial(twin, training=False):
        for tensor in (*twin.parameters(), twin.running_mean, twin.running_var):
            tensor.uniform_(0.5, 2)
        for rank in range(2, 6):
            x = 4 * torch.randn((2, count, 2, 3, 2)[:rank]).to(twin.running_mean)
            values = twin.running_mean, twin.running_var, twin.weight, twin.bias
            with contextlib.suppress(Exception):  # it takes only some ranks
                expected = twin.act(nn.functional.batch_norm(x, *values, eps=twin.eps))
                agreed.append(torch.equal(twin.forward(x), expected))
    return bool(agreed) and all(agreed)


def _title(module: nn.Module) -> str:
    is_shown = is_layer(module) or type(module) in UNIT_CLASSES.values()
    details = getattr(module, "num_features", "") if isinstance(module, BatchNorm) else ""
    return f"{type(module).__name__}({module.extra_repr() if is_shown else details})"


def _draw(layer: Any, weights: dict[Tensor, Tensor]) -> None:
    for parameter in layer.parameters():
        weights[parameter] = parameter.clone()
        parameter.zero_()
    rows = orthogonal_rows(layer, "cpu").flatten(1)  # one generator, which a failure can restore
    layer.weight.copy_(nn.functional.normalize(rows).view(layer.weight.shape))


def _undo(model: nn.Module, path: str) -> None:
    """Put back the classes and modules that the plan of the norm at `path` has changed."""
    norm: Any = model.get_submodule(path)
    for way, _ in norm.plan.units:
        as_plain(model.get_submodule(absolute(way, path)))
    if norm.plan.slot:
        model.set_submodule(absolute(norm.plan.slot, path), *norm.displaced)
    norm.displaced = ()
    norm.follow(Plan())


def _follow(model: nn.Module, path: str, plan: Plan) -> None:
    norm: Any = model.get_submodule(path)
    for way, centre in plan.units:
        as_unit(model.get_submodule(absolute(way, path)), centre)
    if plan.slot:
        slot = absolute(plan.slot, path)
        norm.displaced = (model.get_submodule(slot),)
        model.set_submodule(slot, nn.Identity().train(norm.training))
    norm.follow(plan)


def _fit_to_checkpoint(model: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """Take on the checkpoint's plans. Its model may have been trained where this one was fresh."""
    plans = {}
    for path, norm in model.named_modules():
        key = prefix + f"{path}._extra_state".lstrip(".")
        is_stored = isinstance(norm, FixedNorm) and key in state
        if is_stored and (plan := Plan.from_tensor(state[key])) != norm.plan:
            plans[path] = plan
    if not plans:
        return
    try:
        with _all_or_nothing(model):
            for path in plans:
                _undo(model, path)
            for path, plan in plans.items():
                _follow(model, path, plan)
    except (AttributeError, TypeError) as error:
        raise ValueError(
            f"The layers around {path} are not those that the checkpoint was made with ({error}). "
            "Load it straight after `convert`, into the same architecture."
        ) from error


def _copy_first_rank(model: nn.Module, group: Any) -> None:
    """The wrapper did this when it was made, and will not again."""
    state = [{name: value.cpu() for name, value in model.state_dict().items()}]
    torch.distributed.broadcast_object_list(state, group=group, group_src=0)
    model.load_state_dict(state[0])
