"""NumPy arrays, through the CPU kernels, and plain numbers, through NumPy's scalar operations."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ogive.frameworks.adapter import Adapter
from ogive.frameworks.errors import unsupported_dtype
from ogive.graph.program import ROW, Program, ProgramFamily
from ogive.targets import availability, geometry
from ogive.targets.geometry import FLOAT_SIZES, NUMBER, Layout

if TYPE_CHECKING:
    from numpy.typing import NDArray


def refuse_masked(values: Sequence[Any], name: str) -> None:
    for value in values:
        if _is_masked(value):
            raise TypeError(
                f"{name} would count masked entries in its statistics. Pass a plain array, such as "
                "x.filled(0) or x.compressed()."
            )


def _is_masked(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray) and hasattr(value, "mask")  # np.ma loads slowly
    return is_array and isinstance(value, np.ma.MaskedArray)


class _NotReady(Exception):
    """A value must be converted before a kernel can read it."""


def _signature(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.dtype, value.shape, value.strides
    if type(value) is float:
        return None
    raise _NotReady


def run(program: Program, values: Sequence[Any]) -> Sequence[Any]:
    """The general way, for numbers and for anything that NumPy can make an array of."""
    ready: list[Any] = [
        float(v) if type(v) in (float, int, bool) else _as_float_array(v) for v in values
    ]
    lead = next((value for value in ready if not isinstance(value, float)), None)
    masks = [np.ma.getmaskarray(v) for v in values if _is_masked(v)]
    mask: Any = functools.reduce(np.logical_or, masks) if masks else None
    if mask is not None and program.has_rows:  # only those that leave out −inf get here
        ready[0] = np.where(mask, np.array(-np.inf, ready[0].dtype), ready[0])
    if isinstance(ready[0], float) and lead is not None and lead.itemsize < 4:
        # The number takes the arrays' dtype only in the result, as half precision may not hold it.
        results = run(program, [np.float32(ready[0]), *values[1:]])
        with np.errstate(over="ignore"):
            return [result.astype(lead.dtype) for result in results]
    if isinstance(ready[0], float):
        ready[0] = np.asarray(ready[0], np.float64 if lead is None else lead.dtype)
    if lead is None and "expect" not in program.operations:  # not worth compiling for
        from ogive.targets import arrays  # here, to keep `import ogive` quick

        with np.errstate(all="ignore"):
            results = arrays.evaluate(program, ready, arrays.Namespace())
    else:
        results = program.memo[_PLANNED](*map(_signature, ready))(ready)
    if lead is None:
        return [float(result) for result in results]
    if mask is not None:
        mask = mask.all(-1, keepdims=True) if ROW in program.shaped_as else mask
        return [np.ma.array(r, mask=np.broadcast_to(mask, r.shape).copy()) for r in results]
    if isinstance(values[0], np.ndarray):  # keep a subclass
        return [values[0].__array_wrap__(result, None, False) for result in results]
    return [result[()] for result in results]


def _as_float_array(value: Any) -> NDArray[Any]:
    array = np.asarray(value)
    if array.dtype.kind in "biu":
        return array.astype(np.float64)
    if array.dtype.name not in FLOAT_SIZES:
        raise unsupported_dtype(array.dtype)
    if not _is_readable(array.dtype, array.strides):
        return array.astype(array.dtype.newbyteorder("="))
    return array


def _is_readable(dtype: np.dtype[Any], strides: Sequence[int]) -> bool:
    is_aligned = not any(stride % dtype.itemsize for stride in strides)
    return dtype.name in FLOAT_SIZES and dtype.isnative and is_aligned


class _Call:
    """A plan for arrays of these dtypes, shapes and strides, and how to make its outputs."""

    def __init__(self, program: Program, *signature: Any) -> None:
        from ogive.targets.cpu import call, runtime

        layouts = [NUMBER if each is None else _layout(*each) for each in signature]
        planned = call.Call(program, layouts)
        self.outputs = _allocations(planned.plan.outputs, signature)
        self.run = planned.run_remembering if planned.can_remember else planned.run
        self.team = runtime.team_for(planned.plan.cost)

    def __call__(self, values: Sequence[Any]) -> list[NDArray[Any]]:
        outputs = [np.ndarray(*output) for output in self.outputs]
        arguments = [v if type(v) is float else v.ctypes.data for v in (*values, *outputs)]
        self.run(arguments, self.team)
        return outputs


class _ArrayCall:
    """The same without kernels."""

    def __init__(self, program: Program, *signature: Any) -> None:
        layouts = [NUMBER if each is None else _layout(*each) for each in signature]
        full = geometry.broadcast([layout.shape for layout in layouts])
        self.program = program
        self.outputs = _allocations(geometry.output_layouts(program, layouts, full), signature)

    def __call__(self, values: Sequence[Any]) -> list[NDArray[Any]]:
        from ogive.targets import arrays, blocks

        outputs = [np.ndarray(*output) for output in self.outputs]
        with np.errstate(all="ignore"):
            blocks.evaluate_into(outputs, self.program, values, arrays.Namespace())
        return outputs


_PLANNED = _Call if availability.KERNELS_ARE_ON else _ArrayCall


def _allocations(outputs: Sequence[Layout], signature: Any) -> list[Any]:
    """The arguments of `np.ndarray` for each output."""
    return [
        (out.shape, signature[0][0], None, 0, (*(s * FLOAT_SIZES[out.dtype] for s in out.strides),))
        for out in outputs
    ]


def _layout(dtype: np.dtype[Any], shape: tuple[int, ...], strides: tuple[int, ...]) -> Layout:
    if not _is_readable(dtype, strides):
        raise _NotReady
    return Layout(dtype.name, shape, tuple(stride // dtype.itemsize for stride in strides))


class NumPyAdapter(Adapter):
    def asarray(self, value: Any) -> Any:
        return np.asanyarray(value)

    def moveaxis(self, array: Any, source: Any, destination: Any) -> Any:
        return np.moveaxis(array, source, destination)

    def call(
        self, family: ProgramFamily, signature: Hashable, values: Sequence[Any]
    ) -> Sequence[Any]:
        program, first = family.program(signature), values[0]
        if type(first) is np.ndarray and first.ndim:
            try:
                return program.memo[_PLANNED](*map(_signature, values))(values)
            except _NotReady:
                pass
        return run(program, values)

    def promote(self, x: Any, other: Any) -> Any:
        return x.astype(np.result_type(x, other), copy=False)

    def is_concrete(self, value: Any) -> bool:
        return True

    def can_pair_halves(self, packed: Any) -> bool:
        """A result is masked if either of its halves is, which is the rule for two arrays."""
        return not _is_masked(packed)


ADAPTER = NumPyAdapter()
