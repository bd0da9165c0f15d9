"""Replace a model's activation modules with ogive's."""

import copy
import warnings
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from ogive import prelu
from ogive.formulas import Formula
from ogive.torch.activations import Activation, Gated
from ogive.torch.base import is_fx_leaf, record_fx_leaf
from ogive.torch.plain import RReLU

Converter = Callable[[Any], nn.Module | None]


_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE = (Tensor, nn.Parameter)


class _Swapped(nn.Module):
    """Goes before one of our layers. It has the attributes of the module that it stands for, and
    leaves to that module's `forward` whatever is not one dense floating-point tensor."""

    _original: Any
    _settings: frozenset[str] = frozenset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, *others = *args, *kwargs.values()
        if not others and _is_for_kernels(x):
            return super().forward(x)
        if not others and is_fx_leaf(self, x):
            return record_fx_leaf(self, x)
        return self._original.forward(self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in self._settings:  # the formula was chosen for the old value
            self._restore()

    def __prepare_scriptable__(self) -> nn.Module:
        return copy.copy(self)._restore()

    def _get_name(self) -> str:
        return type(self).__name__.removeprefix("Swapped")

    def _restore(self) -> nn.Module:
        """Turn into the original module again."""
        self.__class__ = self._original
        for name in ("_original", "_settings", "spec", "_starts"):
            vars(self).pop(name, None)
        return self


class SwappedActivation(_Swapped, Activation):
    """What `swap` makes of most modules."""


class SwappedGated(_Swapped, Gated):
    """What `swap` makes of `nn.GLU`."""


class SwappedRReLU(_Swapped, RReLU):
    """What `swap` makes of `nn.RReLU`."""


class InPlaceActivation(Activation):
    """Pickles of the first release name this class."""

    inplace = True


class InPlaceRReLU(RReLU):
    """Pickles of the first release name this class."""

    inplace = True


def _is_for_kernels(x: Any) -> bool:
    return (
        type(x) in _DENSE and x.dtype in _FLOATS and x.layout is torch.strided and not x.is_nested
    )


def swap(model: nn.Module, *, keep_inplace: bool = True) -> dict[str, str]:
    """Replace, in place, the activation modules of torch.nn, Transformers and timm with ogive's.

    The model keeps its parameters, as the same objects under the same names, and gains none.
    Subclasses, which may compute something else, and calls of plain functions stay as they are.
    So does a module with hooks, with a warning. A new module has the old one's attributes, and
    runs the old code on what ogive does not compute, such as integers and nested tensors.

    Args:
        model: The model to change.
        keep_inplace: Whether a module with `inplace=True` goes on overwriting its input, at the
            cost of two copies. Turn it off if the model never reads that input again.

    Returns:
        For each replaced module's path, a line such as "ReLU() -> Activation(relu)".
    """
    if _converter(model):
        raise ValueError(
            f"swap replaces the modules inside a model, but {model} is itself an activation. "
            "Wrap it in torch.nn.Sequential."
        )
    replacement = cache(_replacement)  # a module used in several places stays one module
    report = {}
    for path, old in list(model.named_modules(remove_duplicate=False)):
        if (new := replacement(old, keep_inplace)) is not None:
            model.set_submodule(path, new)
            report[path] = f"{type(old).__name__}({old.extra_repr()}) -> {new}"
    return report


def _replacement(old: nn.Module, keep_inplace: bool) -> nn.Module | None:
    convert = _converter(old)
    if convert is None:
        return None
    hooked = any(hooks for name, hooks in vars(old).items() if name.endswith("_hooks"))
    if hooked or "forward" in vars(old):
        warnings.warn(
            f"swap left {old} in place, because its hooks or its patched forward would be lost. "
            "Swap before attaching them.",
            stacklevel=3,
        )
        return None
    new = convert(old)
    if new is None:
        return None
    own = {name: value for name, value in vars(old).items() if name not in vars(nn.Module())}
    vars(new).update(own, _original=type(old), _settings=_SETTINGS.intersection(own))
    for name, blank in vars(nn.Module()).items():  # its parameters, buffers and submodules
        if isinstance(blank, dict | set):
            vars(new)[name].update(vars(old).get(name, blank))
    if not keep_inplace and "inplace" in own:
        vars(new)["inplace"] = False
    return new.train(old.training)


def _converter(module: nn.Module) -> Converter | None:
    """Classes are known by name, so that neither Transformers nor timm has to be imported."""
    kind = type(module)
    return _CONVERTERS.get(kind.__module__, {}).get(kind.__name__)


def _fixed(name: str, **attributes: str) -> Converter:
    """Convert to the formula `name`, with its parameters read from the old module's attributes."""
    return lambda old: SwappedActivation(
        name, learn=False, **{ours: getattr(old, theirs) for ours, theirs in attributes.items()}
    )


@cache
def _prelu_with_weight() -> Formula:
    """prelu under torch's name for the slope, so that the model's checkpoints still load."""
    return Formula("prelu", lambda x, weight: prelu(x, alpha=weight), {"weight": 0.25})


def _prelu(old: nn.PReLU) -> nn.Module:
    features = old.weight.numel() if old.weight.numel() > 1 else None
    return SwappedActivation(_prelu_with_weight(), features, learn=True, weight=old.init)


def _softplus(old: nn.Softplus) -> nn.Module | None:
    # Below torch's default, the switch to the identity shows in float32: another function.
    return SwappedActivation("softplus", beta=old.beta) if old.threshold >= 20 else None


def _relu6(old: nn.ReLU6) -> nn.Module | None:
    return SwappedActivation("relu6") if (old.min_val, old.max_val) == (0, 6) else None


# The attributes that the modules below compute with.
_SETTINGS = frozenset(
    {
        *("act", "alpha", "approximate", "beta", "dim", "lambd", "max_val", "min_val"),
        *("negative_slope", "precomputed_constant", "threshold", "value"),
    }
)
_CONVERTERS: dict[str, dict[str, Converter]] = {
    "torch.nn.modules.activation": {
        "CELU": _fixed("celu", alpha="alpha"),
        "ELU": _fixed("elu", alpha="alpha"),
        "GELU": lambda old: SwappedActivation("gelu_tanh" if old.approximate == "tanh" else "gelu"),
        "GLU": lambda old: SwappedGated("sigmoid", axis=old.dim),
        "Hardshrink": _fixed("hard_shrink", lambd="lambd"),
        "Hardsigmoid": _fixed("hard_sigmoid"),
        "Hardswish": _fixed("hard_swish"),
        "Hardtanh": _fixed("hard_tanh", low="min_val", high="max_val"),
        "LeakyReLU": _fixed("leaky_relu", alpha="negative_slope"),
        "LogSigmoid": _fixed("log_sigmoid"),
        "Mish": _fixed("mish"),
        "PReLU": _prelu,
        "RReLU": lambda old: SwappedRReLU(old.lower, old.upper),
        "ReLU": _fixed("relu"),
        "ReLU6": _relu6,
        "SELU": _fixed("selu"),
        "SiLU": _fixed("silu"),
        "Sigmoid": _fixed("sigmoid"),
        "Softplus": _softplus,
        "Softshrink": _fixed("soft_shrink", lambd="lambd"),
        "Softsign": _fixed("softsign"),
        "Tanh": _fixed("tanh"),
        "Tanhshrink": _fixed("tanh_shrink"),
        "Threshold": _fixed("threshold", at="threshold", value="value"),
    },
    "transformers.activations": {
        "AccurateGELUActivation": _fixed("gelu_tanh"),
        "FastGELUActivation": _fixed("gelu_tanh"),
        "GELUActivation": _fixed("gelu"),
        "GELUTanh": _fixed("gelu_tanh"),
        "LaplaceActivation": _fixed("laplace"),
        "MishActivation": _fixed("mish"),
        "NewGELUActivation": _fixed("gelu_tanh"),
        "PytorchGELUTanh": _fixed("gelu_tanh"),
        "QuickGELUActivation": _fixed("quick_gelu"),
        "ReLUSquaredActivation": _fixed("relu2"),
        "SiLUActivation": _fixed("silu"),
    },
    "timm.layers.activations": {
        "GELU": _fixed("gelu"),
        "GELUTanh": _fixed("gelu_tanh"),
        "HardMish": _fixed("hard_mish"),
        "HardSigmoid": _fixed("hard_sigmoid"),
        "HardSwish": _fixed("hard_swish"),
        "Mish": _fixed("mish"),
        "PReLU": _prelu,
        "QuickGELU": _fixed("quick_gelu"),
        "Sigmoid": _fixed("sigmoid"),
        "Swish": _fixed("silu"),
        "Tanh": _fixed("tanh"),
    },
}
