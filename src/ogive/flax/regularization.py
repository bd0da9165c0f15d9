"""A prior on the scales, and weight decay that leaves activations alone."""

from typing import Any

from flax import nnx
from jax import Array

from ogive._jax_layers import penalty
from ogive.flax.activations import Normalized
from ogive.flax.base import FormulaLayer
from ogive.layers.prior import scale_centre

_NORMALIZED = (Normalized, nnx.BatchNorm, nnx.LayerNorm, nnx.GroupNorm)


def scale_prior(
    model: nnx.Module, *, strength: float, train_size: int, kind: str = "normal"
) -> Array:
    """The term to add to a mean loss for a Gaussian prior that holds the scales near 1.

    It is ½ · strength / train_size · Σ (raw scale − centre)² over the model's `Normalized`, batch,
    layer and group normalizations, where the centre is the raw value at which the scale is 1.
    `kind="none"` gives 0.
    """
    scales = {}  # by identity, so that a tied scale counts once
    for _, layer in nnx.iter_graph(model):
        if isinstance(layer, _NORMALIZED) and layer.scale is not None:
            centre = scale_centre(layer.spec) if isinstance(layer, Normalized) else 1.0
            scales[id(layer.scale)] = (layer.scale[...], centre)
    return penalty(scales.values(), strength, train_size, kind)


def weight_decay_mask(model: nnx.Module, wrt: Any = nnx.Param) -> nnx.State:
    """An Optax mask that is False on the parameters of ogive's activation layers.

    Example:
        `nnx.Optimizer(model, optax.adamw(1e-3, mask=weight_decay_mask(model)), wrt=nnx.Param)`
    """
    exempt = {path for path, node in nnx.iter_graph(model) if isinstance(node, FormulaLayer)}
    return nnx.map_state(lambda path, _: path[:-1] not in exempt, nnx.state(model, wrt))
