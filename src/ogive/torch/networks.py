"""Skip connections and whole networks that keep each activation's input standard normal."""

from typing import Any

import torch
from torch import Tensor, nn

from ogive.layers import recipe
from ogive.layers.arguments import Function
from ogive.layers.recipe import residual
from ogive.statistics.tailor import DEFAULT_ZETA
from ogive.torch import shortcuts, stack
from ogive.torch.activations import Normalized
from ogive.torch.base import Device
from ogive.torch.unit import (  # noqa: F401 (pickles look for these here)
    UnitConv1d,
    UnitConv2d,
    UnitConv3d,
    UnitLinear,
    _keep_off_fast_path,
)

torch.fx.wrap("residual")  # which looks at shapes that torch.fx does not know


class Residual(nn.Module):
    """√(1 − share) · x + √share · branch(x): a skip connection that keeps the variance at 1.

    Use `share=0.5` for a few blocks, and 1 / blocks for many. If the branch changes the shape,
    `shortcut(x)` takes the place of x, such as a strided 1 × 1 unit convolution. Further arguments
    of a call go to the branch.
    """

    def __init__(
        self,
        branch: nn.Module,
        share: float = recipe.DEFAULT_SHARE,
        *,
        shortcut: nn.Module | None = None,
    ) -> None:
        super().__init__()
        self.branch, self.share = branch, recipe.checked_share(share)
        self.shortcut = shortcut

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "shortcut"):  # a pickle from before the keyword
            self.shortcut = None

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        skipped = x if self.shortcut is None else self.shortcut(x)
        added = self.branch(x, *args, **kwargs)
        y = shortcuts.residual(skipped, added, self.share)
        return residual(skipped, added, self.share) if y is None else y

    def extra_repr(self) -> str:
        return f"share={self.share:g}"


class MLP(nn.Module):
    """A plain network that trains at any depth and batch size, on standardized inputs.

    `.hidden` is `depth` pairs of `UnitLinear` and `Normalized`, tailored to that depth, and
    `.head` a linear layer that starts at zero. Train it with Adam at a rate of 0.003 to 0.01, or
    up to a few dozen layers with SGD at 0.03 to 0.1.

    Args:
        in_features, out_features: The lengths of the input's and the output's last axis.
        width, depth: The size and the number of the hidden layers.
        f: An elementwise formula, or anything that `ogive.get` makes one of.
        zeta: How much the gradients' variance grows through the stack (`ogive.tailor`).
        dropout: The share of each hidden layer's outputs that training sets to zero. The others
            are divided by √(1 − dropout), so the variance stays 1.
        device, dtype: Those of the parameters.
        **params: Values of `f`'s parameters.
    """

    dropout = 0.0  # also for pickles from before the keyword

    def __init__(
        self,
        in_features: int,
        out_features: int,
        width: int,
        depth: int,
        *,
        f: Function = recipe.DEFAULT_ACTIVATION,
        zeta: float = DEFAULT_ZETA,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **params: Any,
    ) -> None:
        super().__init__()
        start = recipe.stack(in_features, out_features, width, depth, f, zeta, params)
        self.dropout = recipe.checked_dropout(dropout)
        where: dict[str, Any] = {"device": device, "dtype": dtype}
        self.hidden = nn.Sequential()
        layers = [(in_features, start.first_norm)] + [(width, start.other_norm)] * (depth - 1)
        for inputs, norm in layers:
            self.hidden.append(UnitLinear(inputs, width, init_norm=norm, **where))
            self.hidden.append(Normalized(f, width, axis=-1, **start.activation, **where))
        for later in list(self.hidden)[3::2]:  # equal specs take time to compare
            later.spec = self.hidden[1].spec
        self.head = ZeroLinear(width, out_features, **where)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(stack.run_together(self.hidden, x, self.dropout if self.training else 0))

    def extra_repr(self) -> str:
        return f"dropout={self.dropout:g}" if self.dropout else ""


class ZeroLinear(nn.Linear):
    """A class of its own, so that `reset_parameters` restores the start."""

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
