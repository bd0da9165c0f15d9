"""XLA's typed calling convention."""

from __future__ import annotations

from ogive.targets.cpu import records
from ogive.targets.cpu.native.machine import (
    call,
    offsets,
    on_stack,
    words,
)

HEADER, CONTEXT = offsets(records.Header), offsets(records.XlaContext)

# Word offsets in the structs of XLA's xla/ffi/api/c_api.h. Each struct begins with its size.
FRAME_EXTENSION, FRAME_API, FRAME_ARGS, FRAME_RESULTS = 1, 2, 5, 10
LIST_LENGTH, LIST_ITEMS, LIST_BYTES = 2, 4, 40
EXTENSION_TYPE, EXTENSION_METADATA, METADATA_TYPE = 1, 3, 1
METADATA_VERSION, API_VERSION, API_ERROR_CREATE, BUFFER_DATA = 1, 4, 6, 3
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
            run, team = context[CONTEXT.run], context[CONTEXT.team]
            if call(run, context[CONTEXT.plan], address, team, 0) == 0:
                return 0
            message, code = context[CONTEXT.out_of_memory], RESOURCE_EXHAUSTED
    address = on_stack(4)
    error = words(address)
    error[0], error[1], error[2], error[3] = 28, 0, message, code
    return call(api[API_ERROR_CREATE], address, 0, 0, 0)
