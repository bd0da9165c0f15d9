"""Measures the fixed statistics of norms, each on what the ones before it let through."""

from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ogive.torch.converting.absorbing import name_of
from ogive.torch.converting.fixed import FixedNorm
from ogive.torch.converting.watching import Call, trial

_FEWEST_VALUES = 16  # in a channel. With fewer, the gains would be mostly noise.
_LEAST_VARIANCE = 1e-3  # as a share of the layer's typical one

Measurement = tuple[int, Tensor, Tensor]  # a count, and each channel's mean and variance


def calibrate(
    call: Call, norms: Collection[FixedNorm], exact: Collection[FixedNorm], training: bool
) -> set[FixedNorm]:
    """Run the model, and return the norms that it reached. Those in `exact` get the batch's own
    statistics, however poor."""
    found = _measure(call, norms, exact, training)
    if any(len(each) > 1 for each in found.values()):
        # A norm's later calls changed what its first one gives, so measure the others again.
        _measure(call, [norm for norm in found if len(found[norm]) == 1], exact, training)
    return set(found)


def _measure(
    call: Call, norms: Collection[FixedNorm], exact: Collection[FixedNorm], training: bool
) -> dict[FixedNorm, list[Measurement]]:
    found: dict[FixedNorm, list[Measurement]] = defaultdict(list)
    paths = {module: path for path, module in call.model.named_modules()}

    def update(norm: FixedNorm, args: Any, kwargs: Any) -> None:
        if norm.own_code is None:
            inputs = [*args, *kwargs.values()]
        else:  # which may reshape its input first
            with _NormInputs() as spy:
                norm.without_plan(*args, **kwargs)
            inputs = spy.inputs
        for x in filter(torch.numel, inputs):
            wide = x.to(torch.promote_types(x.dtype, torch.float32))
            var, mean = torch.var_mean(wide, [0, *range(2, x.ndim)], correction=0)
            found[norm].append((x.numel() // len(mean), mean, var))
            _fix(norm, _pooled(found[norm]), norm in exact)
            if not (norm.mean.isfinite().all() and norm.var.isfinite().all()):
                raise ValueError(
                    f"The statistics of the input of {paths[norm]!r} are not finite in "
                    f"{norm.var.dtype}. Check the batch for NaN, and standardize it."
                )

    with trial(call.model, training):
        for norm in norms:
            norm.register_forward_pre_hook(update, with_kwargs=True)
        call()
    return found


def _pooled(measurements: list[Measurement]) -> Measurement:
    total = sum(count for count, _, _ in measurements)
    mean = sum(count / total * mean for count, mean, _ in measurements)
    var = sum(count / total * (var + (own - mean) ** 2) for count, own, var in measurements)
    return total, mean, var  # type: ignore[return-value]


def _fix(norm: FixedNorm, measurement: Measurement, is_exact: bool) -> None:
    count, mean, var = measurement
    if not is_exact or count == 1:
        mean, var = _cautious(measurement, norm.eps, are_alike=bool(norm.plan.units))
    norm.mean.copy_(mean)
    norm.var.copy_(var)


def _cautious(measurement: Measurement, eps: float, are_alike: bool) -> tuple[Tensor, Tensor]:
    """A channel that hardly varied in this batch may in the next, so it must get no huge gain.

    Behind unit weights the channels are alike, and can stand in for each other.
    """
    count, mean, var = measurement
    if count < _FEWEST_VALUES and are_alike:
        mean, var = torch.zeros_like(mean), (var + mean**2).mean().expand_as(var)
    elif count < _FEWEST_VALUES:
        var = var.clamp(min=var.median())
    is_constant = var <= (1e-5 * mean) ** 2 + (eps if are_alike else eps**2)
    if not are_alike or is_constant.all():
        return mean, var.masked_fill(is_constant, 1.0)
    typical = var[~is_constant].mean()
    return mean, torch.where(is_constant, typical, var).clamp(min=_LEAST_VARIANCE * typical)


class _NormInputs(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) == "batch_norm":
            self.inputs.append(args[0])
        return func(*args, **(kwargs or {}))
