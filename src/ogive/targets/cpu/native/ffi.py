"""XLA's typed calling convention."""

from __future__ import annotations

from numba.extending import register_jitable

from ogive.targets.cpu import records
from ogive.targets.cpu.native.machine import (
    atomic_add,
    call,
    offsets,
    on_stack,
    words,
)

HEADER, CONTEXT = offsets(records.Header), offsets(records.XlaContext)
TEAM, LOAN, POOL = offsets(records.Team), offsets(records.Loan), offsets(records.Pool)

# Word offsets in the structs of XLA's xla/ffi/api/c_api.h. Each struct begins with its size.
FRAME_EXTENSION, FRAME_API, FRAME_CONTEXT, FRAME_ARGS, FRAME_RESULTS = 1, 2, 3, 5, 10
LIST_LENGTH, LIST_ITEMS, LIST_BYTES = 2, 4, 40
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_TYPE = 1, 3, 1
METADATA_VERSION, BUFFER_DATA = 1, 3
API_VERSION, API_ERROR_CREATE, API_ERROR_DESTROY, API_SCHEDULE = 4, 6, 8, 17
KNOWN_VERSION = 3 << 32  # major 0, minor 3
RESOURCE_EXHAUSTED, FAILED_PRECONDITION = 8, 9


def xla_handler(frame_address: int, context_address: int) -> int:
    """An XLA FFI handler. It reads no field that a struct is too small to hold."""
    frame, context = words(frame_address), words(context_address)
    api, extension = words(frame[FRAME_API]), frame[FRAME_EXTENSION]
    message, code = context[CONTEXT.unknown_layout], FAILED_PRECONDITION
    if extension and words(extension)[EXTENSION_TYPE] & 0xFFFFFFFF == METADATA_TYPE:
        if words(extension)[0] > 8 * EXTENSION_METADATA:
            metadata = words(extension)[EXTENSION_METADATA]
            if words(metadata)[0] > 8 * (METADATA_VERSION + 2):
                # XLA retires old minor versions, though only a new major one may move a field.
                is_known = api[API_VERSION] & 0xFFFFFFFF == 0
                version = words(metadata + 8 * METADATA_VERSION)
                version[0], version[1] = 24, 0
                version[2] = api[API_VERSION] if is_known else KNOWN_VERSION
                return 0
    elif frame[0] > 8 * (FRAME_RESULTS + LIST_ITEMS):
        plan = words(context[CONTEXT.plan])
        inputs, count = plan[HEADER.inputs], plan[HEADER.inputs] + plan[HEADER.outputs]
        address = on_stack(count)
        fits = frame[FRAME_ARGS] == LIST_BYTES and frame[FRAME_RESULTS] >= LIST_BYTES
        fits &= frame[FRAME_ARGS + LIST_LENGTH] == inputs
        fits &= frame[FRAME_RESULTS + LIST_LENGTH] == count - inputs
        for i in range(count if fits else 0):
            start, place = (FRAME_ARGS, i) if i < inputs else (FRAME_RESULTS, i - inputs)
            buffer = words(words(frame[start + LIST_ITEMS])[place])
            fits &= buffer[0] > 8 * BUFFER_DATA
            words(address)[i] = buffer[BUFFER_DATA] if fits else 0
        if fits:
            if _run_on_its_threads(frame_address, context_address, address) == 0:
                return 0
            message, code = context[CONTEXT.out_of_memory], RESOURCE_EXHAUSTED
    address = on_stack(4)
    error = words(address)
    error[0], error[1], error[2], error[3] = 28, 0, message, code
    return call(api[API_ERROR_CREATE], address, 0, 0, 0)


@register_jitable(error_model="numpy")
def _run_on_its_threads(frame_address: int, context_address: int, arguments: int) -> int:
    context, team_address, loan_address = (
        words(context_address),
        on_stack(len(TEAM)),
        on_stack(len(LOAN)),
    )
    team, loan = words(team_address), words(loan_address)
    for i in range(len(TEAM)):
        team[i] = words(context[CONTEXT.team])[i]
    pool, team[TEAM.pool] = team[TEAM.pool], loan_address
    loan[LOAN.pool], loan[LOAN.lender] = pool, frame_address
    loan[LOAN.schedule] = context[CONTEXT.schedule]
    if pool:
        atomic_add(pool + 8 * POOL.needed, 1)
    failed = call(context[CONTEXT.run], context[CONTEXT.plan], arguments, team_address, 0)
    if pool:
        atomic_add(pool + 8 * POOL.needed, -1)
    return failed


def schedule(task: int, argument: int, frame_address: int) -> int:
    """Have one of XLA's threads call task(argument). Returns 1 if it has none."""
    frame, address = words(frame_address), on_stack(5)
    api, fields = words(frame[FRAME_API]), words(address)
    if api[0] <= 8 * API_SCHEDULE:
        return 1
    fields[0], fields[1], fields[2] = 40, 0, frame[FRAME_CONTEXT]
    fields[3], fields[4] = task, argument
    error = call(api[API_SCHEDULE], address, 0, 0, 0)
    if error == 0:
        return 0
    fields[0], fields[2] = 24, error
    call(api[API_ERROR_DESTROY], address, 0, 0, 0)
    return 1
