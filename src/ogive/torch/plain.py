"""Layers that hold no parameters."""

import torch
from torch import Tensor, nn

from ogive import k_sparse, maxout, prelu
from ogive.layers import plain
from ogive.layers.arguments import integer
from ogive.torch.base import is_fx_leaf, overwrite, record_fx_leaf


class RReLU(nn.Module):
    """`prelu` with a uniform random slope for each element, and the mean slope in evaluation."""

    inplace = False  # also for pickles from before the keyword

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__()
        self.lower, self.upper = plain.slope_range(lower, upper)
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        if is_fx_leaf(self, x):
            return record_fx_leaf(self, x)
        return overwrite(x, self._compute) if self.inplace else self._compute(x)

    def extra_repr(self) -> str:
        return f"lower={self.lower}, upper={self.upper}" + (
            ", inplace=True" if self.inplace else ""
        )

    def _compute(self, x: Tensor) -> Tensor:
        if not self.training:
            return prelu(x, alpha=(self.lower + self.upper) / 2)
        slopes = torch.empty_like(x, dtype=torch.promote_types(x.dtype, torch.float32))
        return prelu(x, alpha=slopes.uniform_(self.lower, self.upper))


class Maxout(nn.Module):
    """The maximum of each run of `pieces` channels, or with None of the axis, which is dropped."""

    def __init__(self, pieces: int | None = None, *, axis: int = 1) -> None:
        super().__init__()
        self.pieces = plain.maxout_pieces(pieces)
        self.axis = integer("axis", axis)

    def forward(self, x: Tensor) -> Tensor:
        if is_fx_leaf(self, x):
            return record_fx_leaf(self, x)
        return maxout(x, pieces=self.pieces, axis=self.axis)

    def extra_repr(self) -> str:
        return f"pieces={self.pieces}, axis={self.axis}"


class KSparse(nn.Module):
    """Keeps the `k` largest channels and zeroes the rest. Ties go to the lowest indices."""

    def __init__(self, k: int, *, axis: int = 1) -> None:
        super().__init__()
        self.k = plain.kept_count(k)
        self.axis = integer("axis", axis)

    def forward(self, x: Tensor) -> Tensor:
        if is_fx_leaf(self, x):
            return record_fx_leaf(self, x)
        return k_sparse(x, k=self.k, axis=self.axis)

    def extra_repr(self) -> str:
        return f"k={self.k}, axis={self.axis}"
