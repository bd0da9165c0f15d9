"""LLVM instructions on vectors: each lowered operation, and control flow."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from ogive.lowering.passes import Dialect
from ogive.targets.cpu import jit

Value = Any

DIALECT = Dialect(frozenset())

BIT, BYTE, INT32, INT64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()
FLOATS = {32: ir.FloatType(), 64: ir.DoubleType()}
_FRACTION_BITS = {32: 23, 64: 52}
_BIAS = {32: 127, 64: 1023}
_HEADROOM = 64  # powers of two, which is more than the subnormals span

# Fused multiply-adds are allowed; reordering and assumptions about NaN or inf are not.
_ARITHMETIC = {
    "add": "fadd",
    "sub": "fsub",
    "mul": "fmul",
    "div": "fdiv",
    "fmod": "frem",
    "neg": "fneg",
}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_LOGIC = {"and": "and_", "or": "or_", "not": "not_"}
_INTRINSICS = {
    "abs": "fabs",
    "sqrt": "sqrt",
    "round": "rint",
    "floor": "floor",
    "libm_sin": "sin",
    "libm_cos": "cos",
}


class Lanes:
    """Emits code on vectors of `count` floats of `bits` bits."""

    def __init__(self, builder: ir.IRBuilder, bits: int, count: int) -> None:
        self.builder, self.bits, self.count = builder, bits, count
        self.floats = self.vector(FLOATS[bits])
        self.integers = self.vector(ir.IntType(bits))

    def vector(self, element: ir.Type) -> ir.VectorType:
        return ir.VectorType(element, self.count)

    def constant(self, value: float, vector: ir.VectorType | None = None) -> Value:
        vector = vector or self.floats
        text = str(int(value)) if isinstance(vector.element, ir.IntType) else None
        if text is None:
            with np.errstate(over="ignore"):
                exact = np.float32(value) if vector.element == FLOATS[32] else value
            text = "0x" + struct.pack(">d", exact).hex()
        result = ir.FormattedConstant(INT32, "")  # llvmlite would spell out every lane
        result.type, result.constant = vector, f"splat ({vector.element} {text})"
        return result

    def splat(self, scalar: Value) -> Value:
        vector = self.vector(scalar.type)
        first = self.builder.insert_element(vector(ir.Undefined), scalar, INT32(0))
        return self.pick(first, first, [0] * self.count)

    def pick(self, a: Value, b: Value, lanes: Sequence[int]) -> Value:
        """These lanes of `a` followed by `b`."""
        if list(lanes) == list(range(a.type.count)):
            return a
        return self.builder.shuffle_vector(a, b, ir.VectorType(INT32, len(lanes))(list(lanes)))

    def indices(self, element: ir.Type) -> Value:
        return self.vector(element)(list(range(self.count)))

    def call(self, name: str, result: ir.Type, *args: Value) -> Value:
        module = self.builder.module
        signature = ir.FunctionType(result, [arg.type for arg in args])
        function = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(function, args)

    def operation(self, op: str, *args: Value) -> Value:
        builder = self.builder
        if op in _ARITHMETIC:
            return getattr(builder, _ARITHMETIC[op])(*args, flags=["contract"])
        if op in _COMPARISONS:
            return builder.fcmp_ordered(_COMPARISONS[op], *args)
        if op == "not":
            return builder.xor(args[0], self.constant(1, args[0].type))
        if op in _LOGIC:
            return getattr(builder, _LOGIC[op])(*args)
        if op == "select":
            return builder.select(*args)
        if op == "exponent":
            return self._exponent(*args)
        return self.intrinsic(_INTRINSICS[op], *args)

    def nan_unless(self, test: Value) -> Value:
        """0 where `test` holds and NaN elsewhere, which is what a comparison leaves in a lane."""
        bits = self.builder.sext(self.operation("not", test), self.integers)
        return self.builder.bitcast(bits, self.floats)

    def intrinsic(self, name: str, value: Value) -> Value:
        return self.call(f"llvm.{name}.{mangle(value.type)}", value.type, value)

    def any(self, mask: Value) -> Value:
        return self.call(f"llvm.vector.reduce.or.{mangle(mask.type)}", BIT, mask)

    def fold(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all lanes pairwise, leaving the result in each."""
        distance = self.count // 2
        while distance:
            partner = self.pick(value, value, [i ^ distance for i in range(self.count)])
            value = combine(value, partner)
            distance //= 2
        return value

    def fold_each(self, values: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
        """Lane i of the result combines all lanes of `values[i]`, pairwise."""
        halves = [range(first, 2 * self.count, 2) for first in (0, 1)]
        while len(values) > 1:
            pairs = zip(values[::2], values[1::2], strict=True)
            values = [combine(*(self.pick(a, b, half) for half in halves)) for a, b in pairs]
        return values[0]

    def first(self, count: Value) -> Value:
        """A mask of this many lanes, or of all if there are fewer."""
        limit = self.builder.trunc(smaller(self.builder, count, INT64(self.count)), INT32)
        return self.builder.icmp_signed("<", self.indices(INT32), self.splat(limit))

    def convert(self, value: Value, element: ir.Type) -> Value:
        sizes = [_size(each) for each in (value.type.element, element)]
        if sizes[0] == sizes[1]:
            return value
        cast = self.builder.fpext if sizes[0] < sizes[1] else self.builder.fptrunc
        return cast(value, self.vector(element))

    def ldexp(self, x: Value, n: Value, *, reach: str) -> Value:
        """x · 2ⁿ, by two factors, to reach subnormals. A shorter `reach` spares some steps."""
        if jit.VECTOR_BITS == 512:
            return self._scalef(x, n)
        builder, bias, fraction = self.builder, _BIAS[self.bits], _FRACTION_BITS[self.bits]

        def in_low_bits(offset: int) -> Value:
            total = builder.fadd(n, self.constant(1.5 * 2**fraction + offset))
            return builder.bitcast(total, self.integers)

        def power(biased: Value) -> Value:
            shifted = builder.shl(biased, self.constant(fraction, self.integers))
            return builder.bitcast(shifted, self.floats)

        if reach == "normal":
            return builder.fmul(x, power(in_low_bits(bias)))
        if reach == "small":
            factors = power(in_low_bits(bias + _HEADROOM)), self.constant(2.0**-_HEADROOM)
        else:
            both = in_low_bits(2 * bias)
            half = builder.lshr(both, self.constant(1, self.integers))
            factors = power(half), power(builder.sub(both, half))
        return builder.fmul(builder.fmul(x, factors[0]), factors[1])

    def _scalef(self, x: Value, n: Value) -> Value:
        """AVX-512's own x · 2ⁿ, one register at a time."""
        count, pick = x.type.count, self.pick
        if count * self.bits > 512:
            halves = (range(count // 2), range(count // 2, count))
            low, high = (self._scalef(pick(x, x, half), pick(n, n, half)) for half in halves)
            return pick(low, high, range(count))
        name = f"llvm.x86.avx512.mask.scalef.{'ps' if self.bits == 32 else 'pd'}.512"
        return self.call(name, x.type, x, n, x, ir.IntType(count)(-1), INT32(4))

    def _exponent(self, x: Value) -> Value:
        builder = self.builder
        shift = self.constant(_FRACTION_BITS[self.bits], self.integers)
        biased = builder.lshr(builder.bitcast(x, self.integers), shift)
        exponent = builder.sub(biased, self.constant(_BIAS[self.bits], self.integers))
        return builder.sitofp(builder.trunc(exponent, self.vector(INT32)), self.floats)


def smaller(builder: ir.IRBuilder, a: Value, b: Value) -> Value:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def on_stack(builder: ir.IRBuilder, kind: ir.Type, count: int) -> Value:
    with builder.goto_entry_block():
        memory = builder.alloca(kind, size=count)
    memory.type, memory.align = POINTER, 64
    return memory


def _size(element: ir.Type) -> int:
    return int(element.intrinsic_name[1:])


def mangle(vector: ir.VectorType) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


class Cell:
    """A mutable value. LLVM keeps it in a register."""

    def __init__(self, builder: ir.IRBuilder, start: Value) -> None:
        self._builder, self._type = builder, start.type
        with builder.goto_entry_block():
            self._slot = builder.alloca(start.type)
        self.set(start)

    def get(self) -> Value:
        return self._builder.load(self._slot, typ=self._type)

    def set(self, value: Value) -> None:
        self._builder.store(value, self._slot)


@contextlib.contextmanager
def repeat(builder: ir.IRBuilder, test: Callable[[], Value]) -> Iterator[None]:
    """`while test():`"""
    head, body, after = (builder.append_basic_block() for _ in range(3))
    builder.branch(head)
    builder.position_at_end(head)
    builder.cbranch(test(), body, after)
    builder.position_at_end(body)
    yield
    builder.branch(head)
    builder.position_at_end(after)


@contextlib.contextmanager
def count_to(
    builder: ir.IRBuilder, stop: Value, step: int | Value = 1, start: Value | None = None
) -> Iterator[Value]:
    """`for index in range(start, stop, step):`"""
    index = Cell(builder, start or INT64(0))
    with repeat(builder, lambda: builder.icmp_signed("<", index.get(), stop)):
        yield index.get()
        index.set(builder.add(index.get(), INT64(step) if isinstance(step, int) else step))
