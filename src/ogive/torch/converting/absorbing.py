"""How a layer takes over the activation that the model's own code calls after it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from ogive.frameworks.torch.private import tree_map_only

Rectifier = tuple[str, tuple[float, ...]]
"""A name in the catalogue, and the values of that formula's parameters."""

# torch's name, to ours and the defaults of its further arguments. Gates and squashing functions are
# left out, since a model relies on their range.
_FUNCTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    **{name: (name, {}) for name in ("relu", "relu6", "selu", "silu", "mish")},
    "hardswish": ("hard_swish", {}),
    "hardtanh": ("relu6", {"min_val": -1.0, "max_val": 1.0}),
    "gelu": ("gelu", {"approximate": "none"}),
    "leaky_relu": ("leaky_relu", {"negative_slope": 0.01}),
    "elu": ("elu", {"alpha": 1.0}),
    "celu": ("celu", {"alpha": 1.0}),
}
_CALLS = tuple(
    getattr(owner, name + ending)
    for owner in (nn.functional, torch, Tensor)
    for name in _FUNCTIONS
    for ending in ("", "_")
    if hasattr(owner, name + ending)
)


def name_of(function: Callable[..., Any]) -> str:
    """The same for a function, its method, its operator and its form in place."""
    return getattr(function, "__name__", "").strip("_")


def rectifier(function: Callable[..., Any], args: Any, kwargs: Any) -> Rectifier | None:
    """What a call of one of torch's functions computes, if that is ReLU or one of its kin."""
    if function not in _CALLS:
        return None
    name, defaults = _FUNCTIONS[name_of(function)]
    given = defaults | dict(zip(defaults, args[1:], strict=False)) | kwargs
    values = tuple(given[key] for key in defaults)
    if name == "gelu":
        return "gelu_tanh" if values == ("tanh",) else "gelu", ()
    if name == "relu6":
        return (name, ()) if values in ((), (0, 6)) else None
    return name, tuple(map(float, values))


class Activated:
    """A layer's output that has been through its activation already, so that the model's call of
    that activation must return it as it is.

    It is no tensor, since a mark on a tensor could be lost on the way, and nobody would notice.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _CALLS:
            return (args[0] if args else kwargs["input"]).tensor
        args, kwargs = tree_map_only(cls, lambda each: each.tensor, (args, kwargs or {}))
        return func(*args, **kwargs)

    def relu(self) -> Tensor:
        return self.tensor

    relu_ = relu

    def __getattr__(self, name: str) -> Any:  # for hooks that look at an activation's input
        return getattr(object.__getattribute__(self, "tensor"), name)

    def __repr__(self) -> str:
        return f"Activated({self.tensor!r})"


def handed_on(layer: nn.Module, y: Any) -> Any:
    """What a call of `layer` returns, after its hooks have seen the tensor itself."""
    return Activated(y) if layer.skips_next_call and not isinstance(y, Proxy) else y
