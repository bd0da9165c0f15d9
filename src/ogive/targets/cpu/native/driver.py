"""Runs a plan: its stages, their tiles, and the totals of their sums."""

from __future__ import annotations

from numba.extending import register_jitable

from ogive.targets.cpu import records
from ogive.targets.cpu.native.machine import (
    atomic_add,
    atomic_read,
    atomic_swap,
    call,
    doubles,
    offsets,
    on_stack,
    words,
)
from ogive.targets.geometry import PER_BYTE
from ogive.targets.planner import Place

HEADER, STAGE = offsets(records.Header), offsets(records.Stage)
SLOT, TEAM, BRANCH = offsets(records.Slot), offsets(records.Team), offsets(records.Branch)
POINTER, VALUE, BITS = int(Place.POINTER), int(Place.VALUE), int(Place.BITS)

# A job is one stage under way.
JOB_STAGE, JOB_CHUNKS, JOB_SHARE, JOB_CLAIMS, JOB_ARRIVED = range(5)
JOB_PLAN, JOB_ARGUMENTS, JOB_TEAM, JOB_SCRATCH = range(5, 9)
JOB_WORDS = 9
CACHE_LINE = 64
PAGE = 4096
MADV_HUGEPAGE = 14


def run(plan: int, arguments: int, team: int) -> int:
    """Run every stage of a plan. Returns 1 if memory ran out."""
    header = words(plan)
    memory = call(header[HEADER.malloc], header[HEADER.scratch_bytes] + CACHE_LINE, 0, 0, 0)
    if memory == 0:
        return 1
    if header[HEADER.scratch_bytes] >= records.HUGE_BYTES:
        _ask_for_huge_pages(plan, memory, header[HEADER.scratch_bytes])
    job_address = on_stack(JOB_WORDS)
    job = words(job_address)
    job[JOB_PLAN], job[JOB_ARGUMENTS], job[JOB_TEAM] = plan, arguments, team
    job[JOB_SCRATCH] = (memory + CACHE_LINE - 1) & -CACHE_LINE
    _in_turn(job_address, plan + 8 * len(HEADER), header[HEADER.stages], words(team)[TEAM.threads])
    call(header[HEADER.free], memory, 0, 0, 0)
    return 0


@register_jitable(error_model="numpy")
def _ask_for_huge_pages(plan: int, address: int, size: int) -> None:
    """With them, writing to new memory takes 512 times fewer page faults."""
    header, first = words(plan), (address + PAGE - 1) & -PAGE
    if header[HEADER.madvise]:
        call(header[HEADER.madvise], first, size - 2 * PAGE, MADV_HUGEPAGE, 0)


@register_jitable(error_model="numpy")
def _in_turn(job_address: int, address: int, stages: int, most_threads: int) -> None:
    job = words(job_address)
    header, team, arguments = words(job[JOB_PLAN]), words(job[JOB_TEAM]), job[JOB_ARGUMENTS]
    job[JOB_CLAIMS] = on_stack(most_threads * team[TEAM.chunks])
    for _ in range(stages):
        stage = words(address)
        outer = stage[STAGE.outer_loops]
        for k in range(stage[STAGE.operands]):
            slot = words(address + 8 * (len(STAGE) + outer + k * (len(SLOT) + outer)))
            if slot[SLOT.fresh_bytes]:
                array = words(arguments)[slot[SLOT.position]]
                _ask_for_huge_pages(job[JOB_PLAN], array, slot[SLOT.fresh_bytes])

        parts, size = stage[STAGE.parts], stage[STAGE.totals_size]
        totals = doubles(job[JOB_SCRATCH] + stage[STAGE.totals_offset])
        for i in range(parts * size):
            totals[i] = 0.0

        tasks = parts * stage[STAGE.groups]
        threads = min(most_threads, tasks, stage[STAGE.cost] // team[TEAM.grain])
        job[JOB_STAGE], job[JOB_ARRIVED] = address, 0
        job[JOB_CHUNKS] = job[JOB_SHARE] = 1
        if threads > 1:
            worthwhile = min(tasks, stage[STAGE.cost] // team[TEAM.least_chunk]) // threads
            job[JOB_SHARE] = max(1, min(team[TEAM.chunks], worthwhile))
            job[JOB_CHUNKS] = threads * job[JOB_SHARE]
        for chunk in range(job[JOB_CHUNKS]):
            words(job[JOB_CLAIMS])[chunk] = 0
        if threads > 1:
            # OpenMP ends the threads that a smaller team leaves out, so it always gets them all.
            members = threads if team[TEAM.pool] else team[TEAM.threads]
            call(team[TEAM.start], header[HEADER.work], job_address, members, team[TEAM.pool])
        else:
            call(header[HEADER.work], job_address, 0, 0, 0)

        for part in range(1, parts if size else 0):
            for i in range(size):
                totals[i] += totals[part * size + i]
        address += 8 * stage[STAGE.length]


@register_jitable(error_model="numpy")
def _run_branch(fork_job: int, index: int) -> None:
    """On this thread alone."""
    job_address, fork = on_stack(JOB_WORDS), words(fork_job)[JOB_STAGE]
    for i in range(JOB_PLAN, JOB_WORDS):
        words(job_address)[i] = words(fork_job)[i]
    branch = words(fork + 8 * (len(STAGE) + index * len(BRANCH)))
    _in_turn(job_address, fork + 8 * branch[BRANCH.start], branch[BRANCH.stages], 1)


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

    # A thread starts on the share that it had in the operations before, which is in its cache.
    team, chunks = words(job[JOB_TEAM]), job[JOB_CHUNKS]
    if team[TEAM.rank]:
        rank = call(team[TEAM.rank], 0, 0, 0, 0) & 0xFFFFFFFF
    else:
        rank = atomic_add(job_address + 8 * JOB_ARRIVED, 1)
    task = last = tried = 0
    while True:
        while task == last:
            if tried == chunks:
                return 0
            chunk = (rank * job[JOB_SHARE] + tried) % chunks
            tried += 1
            claim = job[JOB_CLAIMS] + 8 * chunk
            if not atomic_read(claim) and not atomic_swap(claim, 1):
                task = parts * groups * chunk // chunks
                last = parts * groups * (chunk + 1) // chunks
        if not stage[STAGE.kernel]:
            _run_branch(job_address, task)
            task += 1
            continue
        part = task // groups
        for tile in range(tiles * part // parts, tiles * (part + 1) // parts):
            column = (task % groups + tile % tiles_across) * tile_columns
            row = tile // tiles_across % tiles_in_rows * tile_rows
            for k in range(count):
                slot = words(slots + 8 * k * (len(SLOT) + outer))
                if slot[SLOT.place] == POINTER:
                    address = words(arguments)[slot[SLOT.position]]
                elif slot[SLOT.place] == BITS:
                    address = PER_BYTE * words(arguments)[slot[SLOT.position]]
                elif slot[SLOT.place] == VALUE:
                    address = arguments + 8 * slot[SLOT.position]
                else:
                    address = job[JOB_SCRATCH] + slot[SLOT.position]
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
            call(stage[STAGE.kernel], table_address, height, width, stage[STAGE.streams])
        task += 1
