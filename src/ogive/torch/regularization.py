"""A prior on the scales, and weight decay that leaves activations alone."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ogive.frameworks.torch import private
from ogive.layers.prior import scale_centre, scale_penalty
from ogive.torch.activations import Normalized
from ogive.torch.base import FormulaLayer
from ogive.torch.converting.fixed import FixedNorm


def scale_prior(
    model: nn.Module, *, strength: float, train_size: int, kind: str = "normal"
) -> Tensor:
    """The term to add to a mean loss for a Gaussian prior that holds the scales near 1.

    It is ½ · strength / train_size · Σ (raw scale − centre)² over the model's `Normalized`, batch,
    layer and group normalizations, where the centre is the raw value at which the scale is 1.
    `kind="none"` gives 0.
    """
    centres = {raw: centre for raw, centre in _scales(model) if raw is not None}  # tied ones once
    scales = ((_whole(raw), centre) for raw, centre in centres.items())
    penalty = scale_penalty(scales, strength, train_size, kind)
    return penalty if isinstance(penalty, Tensor) else torch.tensor(penalty)


def parameter_groups(model: nn.Module) -> list[dict[str, Any]]:
    """The model's parameters for an optimizer, with no weight decay on those of ogive's layers.

    Example:
        `torch.optim.AdamW(parameter_groups(model), weight_decay=0.05)`
    """
    layers = (module for module in model.modules() if isinstance(module, FormulaLayer))
    exempt = {parameter for layer in layers for parameter in layer.parameters()}
    return [
        {"params": [p for p in model.parameters() if p not in exempt]},
        {"params": [p for p in model.parameters() if p in exempt], "weight_decay": 0.0},
    ]


def _scales(model: nn.Module) -> Iterator[tuple[Tensor | None, float]]:
    for module in model.modules():
        if isinstance(module, Normalized):
            yield module.scale, scale_centre(module.spec)
        elif isinstance(module, private.BatchNorm | FixedNorm | nn.LayerNorm | nn.GroupNorm):
            yield module.weight, 1.0


def _whole(raw: Any) -> Tensor:
    """A plain tensor in at least single precision. A DTensor would spread to the user's loss."""
    whole = raw.full_tensor() if hasattr(raw, "full_tensor") else raw
    return whole.to(torch.promote_types(whole.dtype, torch.float32))
