"""A kernel's inputs and outputs: where their elements are, and vectors of them in and out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from ogive.targets.cpu import halves
from ogive.targets.cpu.lanes import (
    BIT,
    BYTE,
    FLOATS,
    INT32,
    INT64,
    POINTER,
    Lanes,
    Value,
    mangle,
    smaller,
)
from ogive.targets.geometry import ITEM_SIZES, PACKED, PER_BYTE

# Elements up to this far apart are read as whole vectors and picked out, which beats gathering.
LARGEST_STEP = 4
STRIDED = -1
CACHE_LINE = 64

_STORED = {
    "float16": halves.STORED,
    "bfloat16": halves.STORED,
    "float32": FLOATS[32],
    "float64": FLOATS[64],
    PACKED: BYTE,
}


class Operand(NamedTuple):
    dtype: str
    step: int  # in elements from one column to the next, or STRIDED
    summed: bool = False  # an output that is a float64 total, which the kernel adds to
    per_row: bool = False  # whether it has one value for each row of a program with rows
    shared: bool = False  # whether all the rows of a tile have the same one, except in ACROSS
    # Its place among `step` adjacent operands that interleave with no gap. They move as one.
    interleaved_at: int | None = None


class Spot(NamedTuple):
    """A vector's place in the tile. The mask is None if all its lanes hold data."""

    row: Value
    column: Value
    mask: Value | None = None


class Array:
    """An operand inside a kernel. Lanes that are masked read as 0."""

    def __init__(
        self, lanes: Lanes, operand: Operand, table: Value, earlier: Sequence[Array]
    ) -> None:
        self.lanes, self.builder = lanes, lanes.builder
        self.dtype, self.step, self.summed, self.per_row, self.shared, self.interleaved_at = operand
        self._before = earlier[-1] if self.interleaved_at else None
        self._woven: Value = None  # what this operand and those before it are about to store
        index = len(earlier) - (self.interleaved_at or 0)
        self.element = _STORED[self.dtype]
        self.base, self.row_stride, self.column_stride = (
            self.builder.load(
                self.builder.gep(table, [INT64(3 * index + i)], source_etype=INT64), typ=kind
            )
            for i, kind in enumerate((POINTER, INT64, INT64))
        )
        if self.shared:
            self.row_stride = INT64(0)
        if self.step != STRIDED:
            self.column_stride = INT64(self.step * ITEM_SIZES[self.dtype])

    def pointer(self, spot: Spot) -> Value:
        builder = self.builder
        start = builder.gep(self.base, [builder.mul(spot.row, self.row_stride)], source_etype=BYTE)
        return builder.gep(start, [builder.mul(spot.column, self.column_stride)], source_etype=BYTE)

    def load(self, spot: Spot) -> Value:
        return self._decode(self.load_stored(spot))

    def store(self, value: Value, spot: Spot) -> None:
        self.store_stored(self._encode(value), spot)

    def store_final(self, value: Value, spot: Spot) -> None:
        """`store`, past the caches if the stage streams and the vector is whole cache lines."""
        builder, stored = self.builder, self._encode(value)
        if self.step != 1 or spot.mask or self.lanes.count * ITEM_SIZES[self.dtype] % CACHE_LINE:
            self.store_stored(stored, spot)
            return
        pointer, streams = self.pointer(spot), builder.function.args[3]
        within = builder.and_(builder.ptrtoint(pointer, INT64), INT64(CACHE_LINE - 1))
        with builder.if_else(builder.icmp_unsigned("<", within, streams)) as (past, through):
            with past:
                self._keep_apart()
                store = builder.store(stored, pointer, align=CACHE_LINE)
                store.set_metadata("nontemporal", builder.module.add_metadata([INT32(1)]))
                self._keep_apart()
            with through:
                builder.store(stored, pointer, align=1)

    def _keep_apart(self) -> None:
        """An empty instruction, or LLVM would merge the two kinds of store."""
        self.builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], True)

    def add(self, value: Value, spot: Spot) -> None:
        """Add to float64 totals. Where the columns share one, the first lane holds their sum."""
        wide = self.lanes.convert(value, FLOATS[64])
        self.store_stored(self.builder.fadd(self.load_stored(spot), wide), spot)

    def load_down(self, first: Spot, height: Value) -> Value:
        """A row in each lane. The last of `height` rows fills the lanes that are left."""
        builder = self.builder
        value = self.lanes.vector(self.element)(ir.Undefined)
        for lane in range(self.lanes.count):
            row = builder.add(
                first.row, smaller(builder, INT64(lane), builder.sub(height, INT64(1)))
            )
            element = builder.load(self.pointer(first._replace(row=row)), typ=self.element, align=1)
            value = builder.insert_element(value, element, INT32(lane))
        return self._decode(value)

    def prefetch(self, spot: Spot, ahead: int = 0) -> None:
        """Ask the cache for this place, or some bytes on. It may lie outside the array."""
        pointer = self.builder.gep(self.pointer(spot), [INT64(ahead)], source_etype=BYTE)
        self.lanes.call("llvm.prefetch.p0", ir.VoidType(), pointer, *map(INT32, (0, 3, 1)))

    def load_stored(self, spot: Spot) -> Value:
        lanes, builder = self.lanes, self.builder
        if self.step == 0:
            return lanes.splat(builder.load(self.pointer(spot), typ=self.element, align=1))
        if self.step == STRIDED and spot.mask is None:
            return self._one_by_one(spot)
        step = max(self.step, 1)
        vector = ir.VectorType(self.element, lanes.count * step)
        if self._is_dense(spot):
            value = builder.load(self.pointer(spot), typ=vector, align=1)
        else:
            name, *where = self._masked("load", "gather", vector, spot)
            value = lanes.call(name, vector, *where, vector(None))
        return lanes.pick(value, value, range(self.interleaved_at or 0, vector.count, step))

    def store_stored(self, value: Value, spot: Spot) -> None:
        builder = self.builder
        if self.step == 0:
            builder.store(builder.extract_element(value, INT32(0)), self.pointer(spot), align=1)
            return
        value = self._repeated(value)
        if self._before:
            value = builder.select(self._own_lanes(), value, self._before._woven)
        if self.interleaved_at is not None and self.interleaved_at < self.step - 1:
            self._woven = value
        elif self._is_dense(spot):
            builder.store(value, self.pointer(spot), align=1)
        else:
            name, *where = self._masked("store", "scatter", value.type, spot)
            self.lanes.call(name, ir.VoidType(), value, *where)

    def _one_by_one(self, spot: Spot) -> Value:
        """Plain loads, which the processor prefetches for, unlike a gather."""
        builder, pointer = self.builder, self.pointer(spot)
        value = self.lanes.vector(self.element)(ir.Undefined)
        for lane in range(self.lanes.count):
            element = builder.load(pointer, typ=self.element, align=1)
            value = builder.insert_element(value, element, INT32(lane))
            pointer = builder.gep(pointer, [self.column_stride], source_etype=BYTE)
        return value

    def _is_dense(self, spot: Spot) -> bool:
        return spot.mask is None and (self.step == 1 or self.interleaved_at is not None)

    def _repeated(self, value: Value) -> Value:
        """Each lane `step` times."""
        step = max(self.step, 1)
        return self.lanes.pick(value, value, [i // step for i in range(self.lanes.count * step)])

    def _own_lanes(self) -> Value:
        """Which of the elements that a vector spans belong to this operand."""
        own = [
            int(i == (self.interleaved_at or 0)) for i in range(max(self.step, 1))
        ] * self.lanes.count
        return ir.VectorType(BIT, len(own))(own)

    def _masked(self, dense: str, sparse: str, vector: ir.VectorType, spot: Spot) -> list[Any]:
        lanes, builder = self.lanes, self.builder
        mask = self._repeated(spot.mask or lanes.constant(1, lanes.vector(BIT)))
        if self.interleaved_at is None:
            mask = builder.and_(mask, self._own_lanes())
        if self.step != STRIDED:
            # Zen 5 does not prefetch for masked accesses, which makes memory three times as slow.
            for line in range(0, vector.count * ITEM_SIZES[self.dtype], CACHE_LINE):
                self.prefetch(spot, line + 2 * CACHE_LINE)
            return [f"llvm.masked.{dense}.{mangle(vector)}.p0", self.pointer(spot), INT32(1), mask]
        offsets = builder.mul(lanes.splat(self.column_stride), lanes.indices(INT64))
        addresses = builder.add(lanes.splat(builder.ptrtoint(self.pointer(spot), INT64)), offsets)
        name = f"llvm.masked.{sparse}.{mangle(vector)}.v{lanes.count}p0"
        return [name, builder.inttoptr(addresses, lanes.vector(POINTER)), INT32(1), mask]

    def _decode(self, value: Value) -> Value:
        lanes = self.lanes
        if self.element == halves.STORED:
            value = halves.Halves(lanes).widened(value, self.dtype)
        return lanes.convert(value, FLOATS[lanes.bits])

    def _encode(self, value: Value) -> Value:
        if self.element != halves.STORED:
            return self.lanes.convert(value, self.element)
        single = self.lanes.convert(value, FLOATS[32])
        return halves.Halves(self.lanes).narrowed(single, self.dtype)


class PackedArray(Array):
    """Numbers from 0 to 3, four in a byte. Its addresses count elements.

    A vector has whole bytes' worth of lanes. One that is stored also starts on a byte.
    """

    _GROUP = 8  # lanes, whose bits fit one word wherever in a byte they start

    def load(self, spot: Spot) -> Value:
        lanes, builder = self.lanes, self.builder
        words = lanes.vector(INT32)
        bits, places = self._adjacent(spot) if self.step == 1 else self._gathered(spot)
        shifted = builder.lshr(bits, builder.add(places, places))
        return builder.sitofp(builder.and_(shifted, lanes.constant(3, words)), lanes.floats)

    def store(self, value: Value, spot: Spot) -> None:
        lanes, builder = self.lanes, self.builder
        halves = ir.VectorType(ir.IntType(16), 2 * lanes.count)
        signs = builder.icmp_signed("<", builder.bitcast(self._spread(value), halves), halves(None))
        packed = builder.bitcast(signs, ir.VectorType(BYTE, lanes.count // PER_BYTE))
        pointer = self._bytes(spot)[0]
        if spot.mask is None:
            builder.store(packed, pointer, align=1)
        else:
            mask = lanes.pick(spot.mask, spot.mask, range(0, lanes.count, PER_BYTE))
            name = f"llvm.masked.store.{mangle(packed.type)}.p0"
            lanes.call(name, ir.VoidType(), packed, pointer, INT32(1), mask)

    store_final = store

    def _spread(self, value: Value) -> Value:
        """Each of a number's bits all over a half word. One instruction collects their signs.

        This is done to the constants under the selects, which then become bitwise operations.
        """
        lanes, builder, words = self.lanes, self.builder, self.lanes.vector(INT32)
        if isinstance(value, ir.SelectInstr):
            return builder.select(value.cond, self._spread(value.lhs), self._spread(value.rhs))
        number = builder.fptosi(value, words)
        low, high = (builder.and_(number, lanes.constant(bit, words)) for bit in (1, 2))
        return builder.or_(
            builder.mul(low, lanes.constant(0xFFFF, words)),
            builder.mul(high, lanes.constant(-0x8000, words)),
        )

    def _bytes(self, spot: Spot) -> tuple[Value, Value]:
        """The byte in which a vector of adjacent elements starts, and its place in that byte."""
        builder, per_byte = self.builder, INT64(PER_BYTE)
        row = builder.ptrtoint(self.pointer(Spot(spot.row, INT64(0))), INT64)
        start = builder.inttoptr(builder.udiv(row, per_byte), POINTER)
        pointer = builder.gep(start, [builder.udiv(spot.column, per_byte)], source_etype=BYTE)
        return pointer, builder.trunc(builder.urem(row, per_byte), INT32)

    def _adjacent(self, spot: Spot) -> tuple[Value, Value]:
        """A word for each lane, and the place of the lane's element in it."""
        lanes, builder, words = self.lanes, self.builder, self.lanes.vector(INT32)
        pointer, first = self._bytes(spot)
        bits = words(ir.Undefined)
        for lane in range(0, lanes.count, self._GROUP):
            at = builder.gep(pointer, [INT64(lane // PER_BYTE)], source_etype=BYTE)
            word = lanes.splat(builder.load(at, typ=INT32, align=1))
            bits = lanes.pick(
                word, bits, [i + lanes.count * (i < lane) for i in range(lanes.count)]
            )
        places = words([i % self._GROUP for i in range(lanes.count)])
        return bits, builder.add(places, lanes.splat(first))

    def _gathered(self, spot: Spot) -> tuple[Value, Value]:
        lanes, builder = self.lanes, self.builder
        offsets = builder.mul(lanes.splat(self.column_stride), lanes.indices(INT64))
        elements = builder.add(lanes.splat(builder.ptrtoint(self.pointer(spot), INT64)), offsets)
        per_byte, vector = lanes.constant(PER_BYTE, elements.type), lanes.vector(BYTE)
        addresses = builder.inttoptr(builder.udiv(elements, per_byte), lanes.vector(POINTER))
        mask = spot.mask or lanes.constant(1, lanes.vector(BIT))
        name = f"llvm.masked.gather.{mangle(vector)}.v{lanes.count}p0"
        bits = lanes.call(name, vector, addresses, INT32(1), mask, vector(None))
        places = builder.urem(elements, per_byte)
        return builder.zext(bits, lanes.vector(INT32)), builder.trunc(places, lanes.vector(INT32))
