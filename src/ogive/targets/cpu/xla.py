"""A plan as a C function with the signature of an XLA FFI handler."""

from __future__ import annotations

from llvmlite import ir

from ogive.targets.cpu import jit, runtime
from ogive.targets.cpu.lanes import INT64
from ogive.targets.cpu.plan import Plan


class Handler:
    """`address` is valid for as long as this object lives."""

    def __init__(self, plan: Plan) -> None:
        self.outputs = plan.outputs
        self._parts = (plan.code, runtime.team_for(plan.cost), b"ogive: out of memory")
        addresses = map(runtime.address_of, self._parts)
        self._context = runtime.pack(runtime.native_function("driver", "run"), *addresses)

        # XLA passes a handler nothing of our own, so a stub supplies the context.
        module = ir.Module()
        stub = ir.Function(module, ir.FunctionType(INT64, [INT64]), "stub")
        builder = ir.IRBuilder(stub.append_basic_block())
        signature = ir.FunctionType(INT64, [INT64, INT64]).as_pointer()
        generic = builder.inttoptr(INT64(runtime.native_function("ffi", "xla_handler")), signature)
        builder.ret(builder.call(generic, [stub.args[0], INT64(runtime.address_of(self._context))]))
        self.address = jit.load(str(module), lambda: (str(module), "stub"), keep=False)
