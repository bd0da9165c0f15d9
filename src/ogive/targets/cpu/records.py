"""The rows of 64-bit integers in which a plan is handed to the driver."""

from __future__ import annotations

from typing import NamedTuple

HUGE_BYTES = 4 << 20  # from which new memory asks for huge pages


class Header(NamedTuple):
    """Followed by the stages."""

    stages: int
    inputs: int
    outputs: int
    scratch_bytes: int
    # Functions. The driver has no symbols to link, so it loads without Numba.
    work: int
    malloc: int
    free: int
    madvise: int


class Stage(NamedTuple):
    """One kernel over all its tiles. Followed by the outer loops' sizes, then the operands.

    The columns fall into groups, and a task is one part of a group's tiles. Each part has
    its own totals, and parts depend on shapes alone, so sums do not depend on the thread count.

    A stage without a kernel is a *fork*. A `Branch` for each part follows it, then their stages.
    """

    length: int  # of this record with what follows it
    kernel: int
    cost: int  # roughly, in vector operations
    operands: int = 0
    outer_loops: int = 0
    rows: int = 1
    columns: int = 1
    tile_rows: int = 1
    tile_columns: int = 1
    tiles: int = 1  # in one group, over all the outer loops
    parts: int = 1
    groups: int = 1
    totals_offset: int = 0  # in scratch, in bytes
    totals_size: int = 0  # for one part, in float64s
    streams: int = 0  # 1 if its arrays are too large for the cache to be of any use


class Branch(NamedTuple):
    """Stages that one thread runs in turn, while others run the fork's other branches."""

    start: int  # in words, from that of the fork
    stages: int


class Slot(NamedTuple):
    """Where an operand is. Followed by its strides in the outer loops. All are in bytes."""

    place: int
    position: int  # among the arguments, or in scratch
    offset: int
    fresh_bytes: int  # if it is a large, new output
    part_stride: int
    row_stride: int
    column_stride: int


class Team(NamedTuple):
    """The threads at a caller's disposal."""

    start: int  # a function like GOMP_parallel(work, job, threads, flags)
    threads: int
    grain: int  # the least cost that is worth a thread
    chunks: int  # for each thread; more let the early ones make up for the late
    least_chunk: int = 1  # the least cost that is worth one more
    pool: int = 0  # the address of our own pool, which takes the place of the flags
    rank: int = 0  # a function like omp_get_thread_num; without one, the order of arrival


class XlaContext(NamedTuple):
    """What a handler needs beyond XLA's own arguments."""

    run: int
    plan: int
    team: int  # whose pool borrows threads
    schedule: int  # as a `Loan` has it
    # Messages.
    out_of_memory: int
    unknown_layout: int


class Loan(NamedTuple):
    """What takes the place of a pool's address, for one call that borrows threads."""

    pool: int
    schedule: int  # a function (task, argument, lender) that gives 0 if task(argument) will run
    lender: int


class Pool(NamedTuple):
    """The functions that a pool calls, then what its threads share."""

    helper: int
    create: int
    lock: int
    unlock: int
    wait: int
    broadcast: int
    pause: int
    save_rounding: int
    set_rounding: int
    rounding: int  # room for a floating-point environment
    mutex: int
    condition: int
    needed: int  # 0 sends helpers away at once. Calls that borrow threads count themselves here.
    busy: int = 0
    helpers: int = 0
    round: int = 0
    function: int = 0
    job: int = 0
    seats: int = 0
    active: int = 0
    sleepers: int = 0
