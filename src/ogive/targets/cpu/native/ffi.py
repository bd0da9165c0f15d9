"""XLA's typed calling convention."""

from __future__ import annotations

from ogive.targets.cpu import records
from ogive.targets.cpu.native.machine import (
    call,
    offsets,
    on_stack,
    words,
)

HEADER = offsets(records.Header)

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
