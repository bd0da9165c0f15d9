"""The layer that takes a BatchNorm's place, and the plan that its checkpoints carry."""

import dataclasses
import functools
import json
from typing import Any

import torch
from torch import Tensor, nn

import ogive
from ogive import math
from ogive.formulas import Formula
from ogive.frameworks.torch.private import have_hooks
from ogive.layers import build
from ogive.layers.storage import raw_scale
from ogive.torch import per_sample
from ogive.torch.base import FormulaLayer, is_fx_leaf, record_fx_leaf
from ogive.torch.converting.absorbing import Rectifier, handed_on

_PLAN_LENGTH = 256  # plans are padded to a multiple, so that all but rare ones have one shape
_SOFTPLUS_OFFSET = raw_scale(1.0) - 1  # a weight of 1 then means a scale of 1, as it did before


@dataclasses.dataclass(frozen=True)
class Plan:
    """What was done around one norm. Checkpoints depend on these fields.

    Paths start at the norm, and each leading dot goes up to a parent.
    """

    activation: Rectifier | None = None
    """The activation that the norm has taken over, and normalizes."""
    slot: str | None = None
    """Where that activation stood in a `Sequential`. An `nn.Identity` stands there now."""
    units: tuple[tuple[str, bool], ...] = ()
    """The layers that got unit weights, and whether each is centred."""
    feeder: str | None = None
    """The layer whose output goes to the norm and nowhere else."""
    reader: str | None = None
    """The layer that alone reads the normalized activation."""

    def as_tensor(self) -> Tensor:
        """A tensor is what every format of checkpoint can hold."""
        fields = {name: value for name, value in vars(self).items() if value}
        text = json.dumps(fields, separators=(",", ":")).encode()
        return torch.tensor([*text, *b" " * (-len(text) % _PLAN_LENGTH)], device="cpu")

    @classmethod
    def from_tensor(cls, stored: Tensor) -> "Plan":
        fields = json.loads(bytes(map(round, stored.tolist())))  # an average may have made floats
        return cls(**{name: _tuples(value) for name, value in fields.items()})


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def relative(path: str, start: str) -> str:
    """The way from the module at `start` to the one at `path`."""
    names, here, ups = path.split("."), start.split("."), 0
    while names[: len(here) - ups] != here[: len(here) - ups]:
        ups += 1
    return "." * ups + ".".join(names[len(here) - ups :])


def absolute(path: str, start: str) -> str:
    """The reverse of `relative`."""
    here, ups = start.split("."), len(path) - len(path.lstrip("."))
    return ".".join([*here[: len(here) - ups], path[ups:]]) if ups <= len(here) else path


class _OneKernel(Formula[...]):
    def __init__(self, name: str | None) -> None:
        self._recipe = (name,)
        whole = None if name is None else ogive.normalized(name)
        own = {} if name is None else ogive.get(name).defaults

        def body(
            x: Any, /, weight: Any, bias: Any, mean: Any, var: Any, eps: Any, **own: Any
        ) -> Any:
            z = (x - mean) * math.precise(1 / math.sqrt(var + eps))
            if whole is None:
                return weight * z + bias
            scale = math.precise(math.softplus(weight + _SOFTPLUS_OFFSET))
            return whole(z, bias=bias, scale=scale, **own)

        defaults = {"weight": 1.0, "bias": 0.0, "mean": 0.0, "var": 1.0, "eps": 1e-5, **own}
        super().__init__(f"fixed_{name or 'norm'}", body, defaults)

    def __reduce__(self) -> tuple[Any, ...]:
        return _one_kernel, self._recipe  # so that a pickled layer holds no graph of ours


@functools.cache
def _one_kernel(name: str | None) -> Formula[...]:
    return _OneKernel(name)


def keywords(activation: Rectifier) -> dict[str, float]:
    """The parameters of the activation's formula, by name."""
    return dict(zip(ogive.get(activation[0]).defaults, activation[1], strict=True))


class FixedNorm(FormulaLayer):
    """What `convert` turns a BatchNorm into: weight · z + bias, with z = (x − mean) / √(var + eps).

    `mean` and `var` never change. They are parameters without gradients, since Opacus refuses
    buffers and some kinds of data parallelism do not copy them. If the layer has taken over an
    activation, it computes `Normalized` of z, and the scale is a softplus of `weight`.
    """

    weight: Any
    bias: Any
    mean: nn.Parameter
    var: nn.Parameter
    eps: float
    num_features: int
    plan: Plan
    skips_next_call: bool
    displaced: tuple[nn.Module, ...]
    """The module that stood in the plan's slot. In a tuple, it is no child."""
    own_code: type | None
    """The BatchNorm's class, if its `forward` does more than we know, and so has to run."""

    def __init__(self) -> None:
        raise TypeError("Only ogive.torch.convert makes a FixedNorm, from a BatchNorm.")

    @classmethod
    def take_over(cls, norm: Any, like: Tensor, has_own_code: bool) -> None:
        """Change the object itself, which so keeps its parameters, hooks and places in a model."""
        blanks = torch.zeros(norm.num_features).to(like), torch.ones(norm.num_features).to(like)
        stored = norm.running_mean, norm.running_var
        for name in ("running_mean", "running_var", "num_batches_tracked"):
            delattr(norm, name)
        for name, value, blank in zip(("mean", "var"), stored, blanks, strict=True):
            value = blank if value is None else value.detach().clone()
            norm.register_parameter(name, nn.Parameter(value, requires_grad=False))
        if hasattr(norm, "process_group"):  # which cannot be copied or pickled
            norm.process_group = None
        norm.own_code, norm.displaced = type(norm) if has_own_code else None, ()
        norm.__class__ = cls
        norm.follow(Plan())

    def follow(self, plan: Plan) -> None:
        """Do this layer's own part of a plan."""
        self._starts = {
            name: start
            for name, start in {"weight": 1.0, "bias": 0.0, "mean": None, "var": None}.items()
            if getattr(self, name) is not None
        }
        f = _one_kernel(plan.activation and plan.activation[0])
        values = {"eps": self.eps, **(keywords(plan.activation) if plan.activation else {})}
        options = build.Options(f, self.num_features, 1, [*self._starts], None, None, values)
        self.spec, self.plan = build.activation(options)[0], plan
        self.skips_next_call = bool(plan.activation) and not (plan.slot or hasattr(self, "act"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        y = super().__call__(*args, **kwargs)
        is_tracked = not torch.compiler.is_compiling() and type(y) is Tensor and y.requires_grad
        if is_tracked and have_hooks([self]):
            y = y.clone()  # behind a backward hook, as Opacus sets, `y += x` would be an error
        return handed_on(self, y)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x, *others = *args, *kwargs.values()
        if is_fx_leaf(self, x) and not others:
            return record_fx_leaf(self, x)
        if self.plan.activation is None:
            return self.without_plan(*args, **kwargs)
        y = self._compute(x, ())
        return self.drop(y) if hasattr(self, "drop") else y  # type: ignore[operator]

    def without_plan(self, *args: Any, **kwargs: Any) -> Any:
        """What the BatchNorm computed in evaluation, by the same operations."""
        arrays = self._arrays()
        if self.own_code is not None:
            return self._as_original(self.own_code, arrays).forward(*args, **kwargs)
        (x,) = *args, *kwargs.values()
        if per_sample.is_asked_of(arrays):
            y = self._compute(x, ())
        else:
            learned = arrays.get("weight"), arrays.get("bias")
            y = nn.functional.batch_norm(x, arrays["mean"], arrays["var"], *learned, eps=self.eps)
        for child in self.after():
            y = child(y)
        return y

    def after(self) -> list[nn.Module]:
        """The modules that a fused layer, such as timm's, holds and applies to its result."""
        return [getattr(self, name) for name in ("drop", "act") if hasattr(self, name)]

    def scale(self) -> Tensor:
        """The factor on z, in float64."""
        weight = (torch.ones_like(self.var) if self.weight is None else self.weight).double()
        return nn.functional.softplus(weight + _SOFTPLUS_OFFSET) if self.plan.activation else weight

    def get_extra_state(self) -> Tensor:
        return self.plan.as_tensor()

    def set_extra_state(self, state: Tensor) -> None:
        if Plan.from_tensor(state) != self.plan:
            raise ValueError(
                "This checkpoint needs other layers around a FixedNorm than the model has. Load it "
                "into the whole model that you gave to `convert`, which then changes to fit."
            )

    def extra_repr(self) -> str:
        taken = self.plan.activation
        return f"{self.num_features}, eps={self.eps}" + (
            f", normalized {taken[0]}" if taken else ""
        )

    def _arrays(self) -> dict[str, Tensor]:
        arrays = super()._arrays()
        for name in ("mean", "var"):  # fixed even after `model.requires_grad_()`
            if arrays[name].requires_grad:
                arrays[name] = arrays[name].detach()
        return arrays

    _at_hand = _arrays

    def _as_original(self, kind: type, arrays: dict[str, Tensor]) -> Any:
        original: Any = object.__new__(kind)
        statistics = {"running_mean": arrays["mean"], "running_var": arrays["var"]}
        vars(original).update(vars(self), **statistics, num_batches_tracked=None, training=False)
        return original
