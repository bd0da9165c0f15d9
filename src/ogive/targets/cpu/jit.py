"""From LLVM code to the address of a function in this process, through the cache on disk."""

from __future__ import annotations

import functools
import gc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ogive.graph.walk import digest
from ogive.memo import Registry
from ogive.targets import cache

FEATURES = llvm.get_host_cpu_features()
VECTOR_BITS = 512 if FEATURES.get("avx512f") else 256 if FEATURES.get("avx") else 128
_PROCESSOR = (llvm.get_process_triple(), llvm.get_host_cpu_name(), FEATURES.flatten())
CONVERTS_FLOAT16 = FEATURES.get("f16c") or _PROCESSOR[0].startswith(("aarch64", "arm64"))
_OWN_CODE = cache.fingerprint(__name__)  # the compiler's settings

_COLLECT_EVERY = 1024  # functions
_loaded: Registry[Code] = Registry()
_discarded: list[llvm.ExecutionEngine] = []
_next_collection = _COLLECT_EVERY
_lock: Any = threading.RLock()
if os.name == "posix":  # a child must not inherit a compiler that another thread is using
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )


class Code:
    """A function in memory. Its `address` is valid for as long as this object lives."""

    def __init__(self, name: str, object_file: bytes) -> None:
        # An engine frees nothing until it is closed, so each function has its own.
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        engine.add_object_file(llvm.ObjectFileRef.from_data(object_file))
        engine.finalize_object()
        self.address: int = engine.get_function_address(name)
        # This may run in any thread and amid a fork, so the engine is closed later, under the lock.
        weakref.finalize(self, _discarded.append, engine)


def load(identity: str, source: Callable[[], tuple[str, str]], *, keep: bool = True) -> Code:
    """A compiled function. `source` gives a module and the function's name in it, and is called
    only if nothing has been compiled for this `identity`. `keep` stores the code on disk."""
    name = "ogive_" + digest((identity, _PROCESSOR, llvmlite.__version__, _OWN_CODE))

    def new() -> Code:
        _free_discarded()
        build = functools.partial(_compile, source, name)
        return Code(name, cache.cached(f"{name}.o", build) if keep else build())

    with _lock:
        return _loaded.intern(name, new)


def _free_discarded() -> None:
    # Python's collector counts objects. It does not know that a process runs out of memory maps.
    global _next_collection
    if len(_loaded) >= _next_collection:
        gc.collect()
        _next_collection = len(_loaded) + _COLLECT_EVERY
    while _discarded:
        _discarded.pop().close()


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = _PROCESSOR
    target = llvm.Target.from_triple(triple)
    reloc = "static" if target.name.startswith("x86") else "default"  # as Numba's own JIT has it
    return target.create_target_machine(
        cpu, features, reloc=reloc, codemodel="jitdefault", jit=True
    )


def _compile(source: Callable[[], tuple[str, str]], name: str) -> bytes:
    text, entry = source()
    # The shared context would keep all constants. Python's collector may free a context before its
    # module, which crashes, so nothing is left to it.
    with (
        _machine() as machine,
        llvm.create_context() as context,
        llvm.parse_assembly(text, context) as module,
    ):
        _optimize(module, entry, machine)
        module.get_function(entry).name = name
        return machine.emit_object(module)


def _optimize(module: llvm.ModuleRef, entry: str, machine: llvm.TargetMachine) -> None:
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != entry:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is in vectors already.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    with llvm.create_pass_builder(machine, options) as passes:
        manager = passes.getModulePassManager()
        manager.run(module, passes)
        # llvmlite's `close` does not reach this method, and would leave 50 KB behind.
        if dispose := getattr(llvm.newpassmanagers.NewPassManager, "_dispose", None):
            dispose(manager)
            manager.detach()
