"""The control flow around kernels: stages, tiles, threads, totals and XLA's calling convention.

Numba compiles it once for all formulas. It touches no Python object and no Numba runtime, so later
processes load the machine code alone. Addresses are plain integers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

from ogive.targets.cpu import records
from ogive.targets.planner import Place


def _offsets(record: Any) -> Any:
    return record(*range(len(record._fields)))


HEADER, STAGE = _offsets(records.Header), _offsets(records.Stage)
SLOT, TEAM = _offsets(records.Slot), _offsets(records.Team)
POINTER, VALUE = int(Place.POINTER), int(Place.VALUE)

# A job is one stage under way. It lies at the start of the call's own memory, before the scratch.
JOB_STAGE, JOB_ARGUMENTS, JOB_TEAM, JOB_CHUNKS, JOB_NEXT = range(5)
JOB_BYTES = 64
MAX_THREADS = 256
PAGE = 4096
MADV_HUGEPAGE = 14


def _pointer_to(element: Any) -> Any:
    @intrinsic
    def view(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

        return CPointer(element)(types.int64), emit

    return view


words, doubles = _pointer_to(types.int64), _pointer_to(types.float64)
WORD = ir.IntType(64)


@intrinsic
def call(_: Any, function: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Call a C function of up to four integers or pointers. It ignores those it does not take."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pointer = builder.inttoptr(args[0], ir.FunctionType(WORD, [WORD] * 4).as_pointer())
        return builder.call(pointer, args[1:])

    return types.int64(*[types.int64] * 5), emit


@intrinsic
def take_ticket(_: Any, counter: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(
            "add", builder.inttoptr(args[0], WORD.as_pointer()), WORD(1), "monotonic"
        )

    return types.int64(types.int64), emit


@intrinsic
def on_stack(_: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(builder.alloca(WORD, size=args[0]), WORD)

    return types.int64(types.int64), emit


def run(plan: int, arguments: int, team_address: int) -> int:
    """Run every stage of a plan. Returns 1 if memory ran out."""
    header, team = words(plan), words(team_address)
    memory = call(header[HEADER.malloc], header[HEADER.scratch_bytes] + 2 * JOB_BYTES, 0, 0, 0)
    if memory == 0:
        return 1
    job_address = (memory + JOB_BYTES - 1) & -JOB_BYTES
    job = words(job_address)
    job[JOB_ARGUMENTS], job[JOB_TEAM] = arguments, team_address
    address = plan + 8 * len(HEADER)
    for _ in range(header[HEADER.stages]):
        stage = words(address)
        outer = stage[STAGE.outer_loops]
        for k in range(stage[STAGE.operands]):
            slot = words(address + 8 * (len(STAGE) + outer + k * (len(SLOT) + outer)))
            if slot[SLOT.fresh_bytes] and header[HEADER.madvise]:
                # With huge pages, writing to new memory takes 512 times fewer page faults.
                first = (words(arguments)[slot[SLOT.position]] + PAGE - 1) & -PAGE
                call(
                    header[HEADER.madvise],
                    first,
                    slot[SLOT.fresh_bytes] - 2 * PAGE,
                    MADV_HUGEPAGE,
                    0,
                )

        parts, size = stage[STAGE.parts], stage[STAGE.totals_size]
        totals = doubles(job_address + JOB_BYTES + stage[STAGE.totals_offset])
        for i in range(parts * size):
            totals[i] = 0.0

        tasks = parts * stage[STAGE.groups]
        threads = min(team[TEAM.threads], tasks, stage[STAGE.cost] // team[TEAM.grain], MAX_THREADS)
        job[JOB_STAGE], job[JOB_NEXT] = address, 0
        job[JOB_CHUNKS] = min(threads * team[TEAM.chunks], tasks) if threads > 1 else 1
        if threads > 1:
            # OpenMP ends the threads that a smaller team leaves out, so it always gets them all.
            members = threads if team[TEAM.create] else team[TEAM.threads]
            call(team[TEAM.start], header[HEADER.work], job_address, members, 0)
        else:
            call(header[HEADER.work], job_address, 0, 0, 0)

        for part in range(1, parts if size else 0):
            for i in range(size):
                totals[i] += totals[part * size + i]
        address += 8 * stage[STAGE.length]
    call(header[HEADER.free], memory, 0, 0, 0)
    return 0


def work(job_address: int) -> int:
    """What each thread does: take chunks of tasks until none is left."""
    job = words(job_address)
    stage, arguments = words(job[JOB_STAGE]), job[JOB_ARGUMENTS]
    count, outer = stage[STAGE.operands], stage[STAGE.outer_loops]
    rows, tile_rows = stage[STAGE.rows], stage[STAGE.tile_rows]
    columns, tile_columns = stage[STAGE.columns], stage[STAGE.tile_columns]
    tiles, parts, groups = stage[STAGE.tiles], stage[STAGE.parts], stage[STAGE.groups]
    slots = job[JOB_STAGE] + 8 * (len(STAGE) + outer)
    tiles_in_rows = (rows + tile_rows - 1) // tile_rows
    tiles_across = (columns + tile_columns - 1) // tile_columns // groups
    table_address = on_stack(3 * count)
    table = words(table_address)

    task = last = 0
    while True:
        if task == last:
            chunk = take_ticket(job_address + 8 * JOB_NEXT)
            if chunk >= job[JOB_CHUNKS]:
                return 0
            task = parts * groups * chunk // job[JOB_CHUNKS]
            last = parts * groups * (chunk + 1) // job[JOB_CHUNKS]
        part = task // groups
        for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
            column = (task % groups + tile % tiles_across) * tile_columns
            row = tile // tiles_across % tiles_in_rows * tile_rows
            for k in range(count):
                slot = words(slots + 8 * k * (len(SLOT) + outer))
                if slot[SLOT.place] == POINTER:
                    address = words(arguments)[slot[SLOT.position]]
                elif slot[SLOT.place] == VALUE:
                    address = arguments + 8 * slot[SLOT.position]
                else:
                    address = job_address + JOB_BYTES + slot[SLOT.position]
                address += slot[SLOT.offset]
                rest = tile // tiles_across // tiles_in_rows
                for level in range(outer):  # innermost first
                    size = stage[len(STAGE) + level]
                    address += rest % size * slot[len(SLOT) + level]
                    rest //= size
                address += part * slot[SLOT.part_stride] + row * slot[SLOT.row_stride]
                table[3 * k] = address + column * slot[SLOT.column_stride]
                table[3 * k + 1], table[3 * k + 2] = slot[SLOT.row_stride], slot[SLOT.column_stride]
            height, width = min(tile_rows, rows - row), min(tile_columns, columns - column)
            call(stage[STAGE.kernel], table_address, height, width, 0)
        task += 1


def own_team(function: int, job: int, threads: int, flags: int) -> int:
    """Threads that live for one stage: none is left to spin, or to be lost in a fork."""
    team = words(words(job)[JOB_TEAM])
    handles = on_stack(threads)
    started = 0
    for _ in range(threads - 1):
        if call(team[TEAM.create], handles + 8 * started, 0, function, job) & 0xFFFFFFFF == 0:
            started += 1
    call(function, job, 0, 0, 0)
    for i in range(started):
        call(team[TEAM.join], words(handles)[i], 0, 0, 0)
    return 0


# Word offsets in the structs of XLA's xla/ffi/api/c_api.h.
FRAME_EXTENSION, FRAME_API, FRAME_ARGS, FRAME_RESULTS = 1, 2, 9, 14
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_TYPE = 1, 3, 1
METADATA_VERSION, API_ERROR_CREATE, BUFFER_DATA = 1, 6, 3
FFI_VERSION = 1 << 32  # major 0, minor 1
RESOURCE_EXHAUSTED = 8


def xla_handler(frame_address: int, context_address: int) -> int:
    """An XLA FFI handler. The context holds `run`, the plan, the team and an error message."""
    frame, context = words(frame_address), words(context_address)
    extension = frame[FRAME_EXTENSION]
    if extension and words(extension)[EXTENSION_TYPE] & 0xFFFFFFFF == METADATA_TYPE:
        version = words(words(extension)[EXTENSION_METADATA] + 8 * METADATA_VERSION)
        version[0], version[1], version[2] = 24, 0, FFI_VERSION
        return 0
    inputs, outputs = words(context[1])[HEADER.inputs], words(context[1])[HEADER.outputs]
    address = on_stack(inputs + outputs + 4)
    arguments = words(address)
    for i in range(inputs + outputs):
        buffer = (
            words(frame[FRAME_ARGS])[i] if i < inputs else words(frame[FRAME_RESULTS])[i - inputs]
        )
        arguments[i] = words(buffer)[BUFFER_DATA]
    if call(context[0], context[1], address, context[2], 0) == 0:
        return 0
    arguments[0], arguments[1], arguments[2], arguments[3] = 28, 0, context[3], RESOURCE_EXHAUSTED
    return call(words(frame[FRAME_API])[API_ERROR_CREATE], address, 0, 0, 0)


def llvm_source(function: Callable[..., int]) -> tuple[str, str]:
    """The module that Numba makes of `function`, and the name of its C entry point."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    compiled = numba.cfunc(signature, error_model="numpy")(function)
    return compiled.inspect_llvm(), compiled.native_name
