"""pandas and xarray objects, which align their arguments and label the results as for a ufunc."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from ogive.frameworks import numpy as numpy_adapter
from ogive.frameworks.adapter import Adapter
from ogive.graph.program import ProgramFamily


def has_labels(value: Any) -> bool:
    kind = type(value)  # since a proxy of torch.fx claims every attribute
    return hasattr(kind, "attrs") and hasattr(kind, "__array_ufunc__")


def _operand(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, list | tuple) else value


def _handles_ufuncs(value: Any) -> bool:
    """Whether it has labels, or is one of the columns in which pandas marks missing values."""
    return has_labels(value) or (hasattr(type(value), "isna") and hasattr(value, "_mask"))


class _Ufunc:
    """A program as a function of its arrays, with what `__array_ufunc__` reads of a real ufunc."""

    __name__ = "ogive"
    signature = None

    def __init__(self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]) -> None:
        self._family, self._signature, self._values = family, signature, values
        self.nin = sum(not isinstance(value, int | float) for value in values)
        self.nout = len(family.program(signature).outputs)

    def __call__(self, *arrays: Any) -> Any:
        rest = iter(arrays)
        values = [v if isinstance(v, int | float) else next(rest) for v in self._values]
        adapter = ADAPTER if any(map(_handles_ufuncs, values)) else numpy_adapter.ADAPTER
        results = adapter.call(self._family, self._signature, values)
        return tuple(results) if self.nout > 1 else results[0]


def aligned(mask: Any, x: Any) -> Any:
    """A mask with its entries and axes in the order of x's, if both have labels."""
    if not (has_labels(mask) and has_labels(x)):
        return mask
    if hasattr(x, "dims"):
        shared = [name for name in mask.dims if name in mask.indexes and name in x.indexes]
        other = {n: x.indexes[n] for n in shared if not mask.indexes[n].equals(x.indexes[n])}
        return mask.sel(other).variable.set_dims(x.dims).transpose(*x.dims).values
    for axis, (own, wanted) in enumerate(zip(mask.axes, x.axes[-mask.ndim :], strict=True)):
        mask = mask if own.equals(wanted) else mask.loc(axis=axis)[wanted]
    return np.asarray(mask)


def relabelled(x: Any, result: Any, axes: Sequence[int] = ()) -> Any:
    """`result` with x's labels, if it has any, except on `axes`, which it drops or regroups."""
    if not has_labels(x):
        return result
    changed = {axis % x.ndim for axis in axes}
    kept = [i for i in range(x.ndim) if i not in changed or np.ndim(result) == x.ndim]
    if hasattr(x, "dims"):
        gone = {x.dims[i] for i in changed}
        stale = [name for name, coord in x.coords.items() if gone.intersection(coord.dims)]
        return type(x)(
            result, x.drop_vars(stale).coords, [x.dims[i] for i in kept], x.name, x.attrs
        )
    pandas, labels = sys.modules["pandas"], [None if i in changed else x.axes[i] for i in kept]
    if len(labels) == 1:
        return pandas.Series(result, *labels, name=x.name if x.ndim == 1 else None)
    return pandas.DataFrame(result, *labels) if labels else result


class LabelledAdapter(Adapter):
    def moveaxis(self, array: Any, source: Any, destination: Any) -> Any:
        return np.moveaxis(array, source, destination)

    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]
    ) -> Sequence[Any]:
        ufunc = _Ufunc(family, signature, values)
        arrays = [_operand(value) for value in values if not isinstance(value, int | float)]
        for array in filter(_handles_ufuncs, arrays):
            results = array.__array_ufunc__(ufunc, "__call__", *arrays)
            if results is not NotImplemented:
                return results if ufunc.nout > 1 else (results,)
        kinds = " and ".join(dict.fromkeys(type(array).__name__ for array in arrays))
        raise TypeError(f"{kinds} cannot be aligned with each other. Convert them to one library.")

    def asarray(self, value: Any) -> Any:
        if hasattr(value, "data_vars"):
            raise TypeError("a Dataset has no axis to work along. Pass one of its variables.")
        return np.asarray(value)

    def promote(self, x: Any, other: Any) -> Any:
        if isinstance(x.dtype, np.dtype) and isinstance(other.dtype, np.dtype):
            return x.astype(np.result_type(x.dtype, other.dtype))
        return x

    def is_concrete(self, value: Any) -> bool:
        """Aligning fills gaps with NaN, so a NaN in a result says nothing about the arguments."""
        return False

    def can_pair_halves(self, packed: Any) -> bool:
        """As two labelled arrays, they align with the parameters."""
        return False


ADAPTER = LabelledAdapter()
