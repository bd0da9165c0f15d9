"""Between float32 and the 16 bits of float16 or bfloat16.

Where the processor has no instruction for float16, LLVM calls a helper that not every C runtime
has. So there it is done on integers, with no subnormal float32, which XLA would flush to 0.
"""

from __future__ import annotations

from llvmlite import ir

from ogive.targets.cpu import jit
from ogive.targets.cpu.lanes import FLOATS, INT32, Lanes, Value

STORED = ir.IntType(16)

_DROPPED_BITS = 13  # of float32's fraction, that float16 lacks
_REBIAS = (127 - 15) << 23
_LEAST_NORMAL = _REBIAS + (1 << 23)  # 2⁻¹⁴, as the bits of a float32
_TOO_LARGE = _REBIAS + (31 << 23)  # 2¹⁶
_INFINITY, _NAN, _SIGN = 0x7C00, 0x7E00, 0x8000


class Halves:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes, self.builder = lanes, lanes.builder
        self.words, self.floats = lanes.vector(INT32), lanes.vector(FLOATS[32])

    def widened(self, stored: Value, dtype: str) -> Value:
        builder = self.builder
        if dtype == "float16" and jit.CONVERTS_FLOAT16:
            half = builder.bitcast(stored, self.lanes.vector(ir.HalfType()))
            return builder.fpext(half, self.floats)
        words = builder.zext(stored, self.words)
        words = self._from_float16(words) if dtype == "float16" else self._do("shl", words, 16)
        return builder.bitcast(words, self.floats)

    def narrowed(self, value: Value, dtype: str) -> Value:
        """The nearest, and the even one on a tie."""
        builder, stored = self.builder, self.lanes.vector(STORED)
        if dtype == "float16" and jit.CONVERTS_FLOAT16:
            return builder.bitcast(builder.fptrunc(value, self.lanes.vector(ir.HalfType())), stored)
        words = builder.bitcast(value, self.words)
        if dtype == "float16":
            result, nan = self._to_float16(words), _NAN
        else:
            result, nan = self._shortened(words, 16), 0x7FC0
        is_number = builder.fcmp_ordered("==", value, value)
        return builder.trunc(builder.select(is_number, result, self._constant(nan)), stored)

    def _from_float16(self, half: Value) -> Value:
        do, select = self._do, self.builder.select
        normal = do("add", do("shl", do("and_", half, _SIGN - 1), _DROPPED_BITS), _REBIAS)
        # A subnormal is what its bits would mean after a leading 1, less that 1.
        small = self._plus(do("add", normal, 1 << 23), -(2.0**-14))
        finite = select(self._is_below(normal, _LEAST_NORMAL), small, normal)
        size = select(self._is_below(normal, _TOO_LARGE), finite, do("add", normal, _REBIAS))
        return self.builder.or_(size, do("shl", do("and_", half, _SIGN), 16))

    def _to_float16(self, words: Value) -> Value:
        do, select = self._do, self.builder.select
        size = do("and_", words, 0x7FFFFFFF)
        normal = self._shortened(do("sub", size, _REBIAS), _DROPPED_BITS)
        # The last place of 0.5 is that of float16's subnormals, so the addition does the rounding.
        small = do("and_", self._plus(size, 0.5), 0xFFFF)
        finite = select(self._is_below(size, _LEAST_NORMAL), small, normal)
        result = select(self._is_below(size, _TOO_LARGE), finite, self._constant(_INFINITY))
        return self.builder.or_(result, do("and_", do("lshr", words, 16), _SIGN))

    def _shortened(self, words: Value, bits: int) -> Value:
        odd = self._do("and_", self._do("lshr", words, bits), 1)
        rounded = self.builder.add(self._do("add", words, (1 << bits - 1) - 1), odd)
        return self._do("lshr", rounded, bits)

    def _plus(self, words: Value, number: float) -> Value:
        value = self.builder.bitcast(words, self.floats)
        total = self.builder.fadd(value, self.lanes.constant(number, self.floats))
        return self.builder.bitcast(total, self.words)

    def _is_below(self, words: Value, limit: int) -> Value:
        return self.builder.icmp_signed("<", words, self._constant(limit))

    def _do(self, instruction: str, words: Value, number: int) -> Value:
        return getattr(self.builder, instruction)(words, self._constant(number))

    def _constant(self, number: int) -> Value:
        return self.lanes.constant(number, self.words)
