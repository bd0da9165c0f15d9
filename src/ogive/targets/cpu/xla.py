"""A plan as a C function with the signature of an XLA FFI handler."""

from __future__ import annotations

import ctypes
from typing import NamedTuple

from llvmlite import ir

from ogive.targets.cpu import jit, runtime
from ogive.targets.cpu.lanes import INT64
from ogive.targets.cpu.records import XlaContext

_MESSAGES = b"ogive: out of memory", b"ogive: XLA's call frame has a layout that is not known"


class Runnable(NamedTuple):
    """What a handler needs of a plan."""

    code: bytes
    cost: int
    kernels: object  # which keeps them alive


class Handler:
    """Runs the plan that it was last given. XLA never forgets an `address`, so hold it for good."""

    def __init__(self) -> None:
        self._context = (ctypes.c_int64 * len(XlaContext._fields))()
        self._context[-len(_MESSAGES) :] = list(map(runtime.address_of, _MESSAGES))
        self._held: object = None

        # XLA passes a handler nothing of our own, so a stub supplies the context.
        module = ir.Module()
        stub = ir.Function(module, ir.FunctionType(INT64, [INT64]), "stub")
        builder = ir.IRBuilder(stub.append_basic_block())
        signature = ir.FunctionType(INT64, [INT64, INT64]).as_pointer()
        generic = builder.inttoptr(INT64(runtime.native_function("ffi", "xla_handler")), signature)
        builder.ret(builder.call(generic, [stub.args[0], INT64(ctypes.addressof(self._context))]))
        self._stub = jit.load(str(module), lambda: (str(module), "stub"), keep=False)
        self.address = self._stub.address

    def assign(self, plan: Runnable) -> None:
        team = runtime.team_for(plan.cost, borrows=True)
        self._held = plan.code, plan.kernels, team
        context = XlaContext(
            runtime.native_function("driver", "run"),
            runtime.address_of(plan.code),
            runtime.address_of(team),
            runtime.native_function("ffi", "schedule"),
            *map(runtime.address_of, _MESSAGES),
        )
        self._context[:] = list(context)
