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
from ogive.frameworks.torch.kernels import has_kernels
from ogive.frameworks.torch.private import is_eager
from ogive.torch.activations import Activation, Gated
from ogive.torch.base import is_fx_leaf, record_fx_leaf
from ogive.torch.plain import RReLU

Converter = Callable[[Any], nn.Module | None]


_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_DENSE = (Tensor, nn.Parameter)


class _Swapped(nn.Module):
    """Goes before one of our layers. It has the attributes of the module that it stands for, and
    leaves to that module's `forward` whatever our kernels cannot take, or are no faster at."""

    _original: Any
    _arrays: Callable[[], dict[str, Tensor]]
    _settings: frozenset[str] = frozenset()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, *others = *args, *kwargs.values()
        if not others and _is_for_kernels(x) and self._gains(x):
            return super().forward(x)
        if not others and is_fx_leaf(self, x):
            return record_fx_leaf(self, x)
        return self._original.forward(self, *args, **kwargs)

    def _gains(self, x: Tensor) -> bool:
        if any(type(each) not in _DENSE for each in self._arrays().values()):
            return True  # Opacus's expanded weights, which torch's prelu does not take
        name = self._original.__name__
        can_gain = name in _CHAINS or (x.is_cpu and x.dtype.itemsize > 2)
        return can_gain and x.numel() >= _FEWEST_FOR.get(name, _FEWEST_ENTRIES)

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
    """Older pickles name this class."""


class InPlaceActivation(Activation):
    """Pickles of the first release name this class."""

    inplace = True


class InPlaceRReLU(RReLU):
    """Pickles of the first release name this class."""

    inplace = True


class _Traced(nn.Module):
    """Goes before the class of a module whose code `swap` has read."""

    _original: Any
    _runner: Any

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and _is_for_kernels(args[0])
        is_large = is_usual and args[0].numel() >= _FEWEST_ENTRIES
        y = self._runner(self, *args) if is_large else None
        return self._original.forward(self, *args, **kwargs) if y is None else y

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name != "training" and name in vars(self):  # the code was read with the old value
            vars(self)["_runner"] = copy.copy(self._runner)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (self._original,), self.__getstate__()

    def __prepare_scriptable__(self) -> nn.Module:
        plain = copy.copy(self)
        plain.__class__ = self._original
        del plain._runner
        return plain


@cache
def _traced(kind: Any) -> type[nn.Module]:
    return type(kind.__name__, (_Traced, kind), {"_original": kind})


def _blank(kind: Any) -> nn.Module:
    return object.__new__(_traced(kind))


def _is_for_kernels(x: Any) -> bool:
    """A compiler or an exporter gets the original code, which it can fuse with its neighbours."""
    if torch.compiler.is_compiling() or type(x) not in _DENSE or not is_eager():
        return False
    is_dense = x.dtype in _FLOATS and x.layout is torch.strided and not x.is_nested
    return is_dense and has_kernels(x.device)


class Swaps(dict[str, str]):
    """For each replaced module's path, a line such as "GELU() -> Activation(gelu)".

    Attributes:
        left: For the path of each activation or unknown layer that stays as it was, the reason.
    """

    def __init__(self) -> None:
        super().__init__()
        self.left: dict[str, str] = {}

    def __str__(self) -> str:
        lines = {**self, **{path: f"left, because {why}" for path, why in self.left.items()}}
        return "\n".join(f"{path}: {line}" for path, line in lines.items())


def swap(model: nn.Module, *, keep_inplace: bool = True) -> Swaps:
    """Give a model's activation modules ogive's kernels, in place, wherever that is a gain.

    It knows the modules of torch.nn, Transformers and timm, and reads the code of any other that is
    a chain of elementwise operations. The model keeps its parameters, as the same objects under the
    same names, and gains none. A new module has the old one's attributes, and runs the old code on
    small tensors and on what ogive does not compute, such as integers and nested tensors.

    `torch.compile(model, backend="ogive")` also reaches function calls, gates and norms.

    Args:
        model: The model to change.
        keep_inplace: Whether a module with `inplace=True` must go on overwriting its input, and so
            stays. Turn it off if the model never reads that input again.

    Returns:
        A dictionary of what was replaced, whose attribute `left` says what was not, and why.
    """
    if _converter(model) or _is_torchs_activation(model):
        raise ValueError(
            f"swap replaces the modules inside a model, but {model} is itself an activation. "
            "Wrap it in torch.nn.Sequential."
        )
    replacement = cache(_replacement)  # a module used in several places stays one module
    report = Swaps()
    for path, old in list(model.named_modules(remove_duplicate=False)):
        new = replacement(old, keep_inplace)
        if isinstance(new, str):
            report.left[path] = new
        elif new is not None:
            if new is not old:
                model.set_submodule(path, new)
            after = "one formula" if new is old else new
            report[path] = f"{type(old).__name__}({old.extra_repr()}) -> {after}"
    return report


def _replacement(old: nn.Module, keep_inplace: bool) -> nn.Module | str | None:
    """The new module, or why there is none; or None for what is plainly no activation of theirs."""
    convert, home = _converter(old), type(old).__module__.partition(".")[0]
    if _is_torchs_activation(old) and not convert:
        return "torch's own is as fast, and keeps no more"
    is_leaf = next(old.children(), None) is None
    if not convert and (home in ("torch", "ogive") or isinstance(old, _Traced) or not is_leaf):
        return None
    if "forward" in vars(old):
        return "its forward is patched"
    if not convert:
        return _read(old)
    if getattr(old, "inplace", False) and (keep_inplace or isinstance(old, _KEEP_THEIR_OUTPUT)):
        return "it works in place, which takes less memory"
    if any(hooks for name, hooks in vars(old).items() if name.endswith("_hooks")):
        warnings.warn(
            f"swap left {old} in place, because its hooks would be lost. Swap before adding them.",
            stacklevel=3,
        )
        return "its hooks would be lost"
    new = convert(old)
    if new is None:
        return "with these settings it is another function than ours"
    own = {name: value for name, value in vars(old).items() if name not in vars(nn.Module())}
    vars(new).update(own, _original=type(old), _settings=_SETTINGS.intersection(own))
    for name, blank in vars(nn.Module()).items():  # its parameters, buffers and submodules
        if isinstance(blank, dict | set):
            vars(new)[name].update(vars(old).get(name, blank))
    if "inplace" in own:
        vars(new)["inplace"] = False
    return new.train(old.training)


def _read(module: nn.Module) -> nn.Module | str:
    from ogive.torch.backend import modules  # which loads torch's compiler

    kind: Any = type(module)
    try:
        modules.read(module, kind)
    except modules.Refused as reason:
        return str(reason)
    vars(module)["_runner"] = modules.Runner(kind)
    module.__class__ = _traced(kind)
    return module


def _is_torchs_activation(module: nn.Module) -> bool:
    is_there = type(module).__module__ == nn.ReLU.__module__
    return is_there and not isinstance(module, nn.MultiheadAttention)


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


_KEEP_THEIR_OUTPUT = (nn.ELU, nn.SELU, nn.CELU)  # in place. The next layer keeps it anyway.
# The modules below that torch computes with several operations. It has one good kernel for each of
# the others, which ours beats only on a CPU, and not in half precision.
_LONG_CHAINS = ("AccurateGELUActivation", "FastGELUActivation", "NewGELUActivation")
_CHAINS = frozenset(
    {
        *_LONG_CHAINS,
        *("HardMish", "LaplaceActivation", "QuickGELU", "QuickGELUActivation"),
        *("ReLUSquaredActivation", "Softsign"),
    }
)
# With fewer entries, the time of a call of ours outweighs its gain.
_FEWEST_ENTRIES = 1 << 16
_FEWEST_FOR = dict.fromkeys(_LONG_CHAINS, 1 << 11) | dict.fromkeys(
    ("GLU", "PReLU", "SiLU", "SiLUActivation", "Swish"), 1 << 20
)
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
        "LogSigmoid": _fixed("log_sigmoid"),
        "Mish": _fixed("mish"),
        "PReLU": _prelu,
        "SELU": _fixed("selu"),
        "SiLU": _fixed("silu"),
        "Softplus": _softplus,
        "Softsign": _fixed("softsign"),
        "Tanhshrink": _fixed("tanh_shrink"),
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
        "Mish": _fixed("mish"),
        "PReLU": _prelu,
        "QuickGELU": _fixed("quick_gelu"),
        "Swish": _fixed("silu"),
    },
}
