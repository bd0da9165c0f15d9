"""Memory, atomics and C calls for code that Numba compiles, and the compiler's entry point."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.types.misc import CPointer
from numba.extending import intrinsic

WORD = ir.IntType(64)


def offsets(record: Any) -> Any:
    """A record whose fields hold their own positions."""
    return record(*range(len(record._fields)))


def _primitive(arity: int, emit: Callable[..., Any], result: Any = types.int64) -> Any:
    """A function of integers for compiled code, from `emit(builder, *arguments)`."""

    def typed() -> Any:
        return result(*[types.int64] * arity), lambda _, builder, __, args: emit(builder, *args)

    # Numba reads the number of arguments from the signature.
    signatures = {
        1: lambda _, a: typed(),
        2: lambda _, a, b: typed(),
        5: lambda _, f, a, b, c, d: typed(),
    }
    return intrinsic(signatures[arity])


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, WORD.as_pointer())


def _call(builder: Any, function: Any, *args: Any) -> Any:
    signature = ir.FunctionType(WORD, [WORD] * len(args))
    return builder.call(builder.inttoptr(function, signature.as_pointer()), args)


words = _primitive(1, _word, CPointer(types.int64))
doubles = _primitive(
    1, lambda b, at: b.inttoptr(at, ir.DoubleType().as_pointer()), CPointer(types.float64)
)
octets = _primitive(
    1, lambda b, at: b.inttoptr(at, ir.IntType(8).as_pointer()), CPointer(types.uint8)
)
on_stack = _primitive(1, lambda b, count: b.ptrtoint(b.alloca(WORD, size=count), WORD))
# A C function of up to four integers or pointers. It ignores those that it does not take.
call = _primitive(5, _call)

# Each returns what was at the address before.
atomic_read = _primitive(1, lambda b, at: b.load_atomic(_word(b, at), "seq_cst", 8))
atomic_add = _primitive(2, lambda b, at, n: b.atomic_rmw("add", _word(b, at), n, "seq_cst"))
atomic_swap = _primitive(2, lambda b, at, n: b.atomic_rmw("xchg", _word(b, at), n, "seq_cst"))


def llvm_source(function: Callable[..., int]) -> tuple[str, str]:
    """The module that Numba makes of `function`, and the name of its C entry point."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    # NUMBA_DISABLE_JIT is for debugging a user's own functions. Ours cannot run as Python.
    was_disabled, numba.config.DISABLE_JIT = numba.config.DISABLE_JIT, False
    try:
        compiled = numba.cfunc(signature, error_model="numpy")(function)
    finally:
        numba.config.DISABLE_JIT = was_disabled
    return compiled.inspect_llvm(), compiled.native_name
