"""From LLVM code to the address of a function in this process, through the cache on disk."""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from ogive.graph.walk import digest
from ogive.targets import cache

FEATURES = llvm.get_host_cpu_features()
VECTOR_BITS = 512 if FEATURES.get("avx512f") else 256 if FEATURES.get("avx") else 128
_PROCESSOR = (llvm.get_process_triple(), llvm.get_host_cpu_name(), FEATURES.flatten())
_OWN_SOURCE = Path(__file__).read_text(encoding="utf-8")  # the compiler's settings

_addresses: dict[str, int] = {}
_lock: Any = threading.RLock()
if os.name == "posix":  # a child must not inherit a compiler that another thread is using
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock._at_fork_reinit
    )


def load(identity: str, source: Callable[[], tuple[str, str]], *, keep: bool = True) -> int:
    """The address of a function. `source` gives a module and the function's name in it, and is
    called only if nothing has been compiled for this `identity`. `keep` stores the code on disk."""
    name = "ogive_" + digest((identity, _PROCESSOR, llvmlite.__version__, _OWN_SOURCE))
    with _lock:
        if name not in _addresses:
            build = functools.partial(_compile, source, name)
            code = cache.cached(f"{name}.o", build) if keep else build()
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[name] = engine.get_function_address(name)
        return _addresses[name]


def _machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = _PROCESSOR
    target = llvm.Target.from_triple(triple)
    reloc = "static" if target.name.startswith("x86") else "default"  # as Numba's own JIT has it
    return target.create_target_machine(
        cpu, features, reloc=reloc, codemodel="jitdefault", jit=True
    )


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    if FEATURES.get("f16c") is False and sys.platform == "linux":
        llvm.load_library_permanently("libgcc_s.so.1")  # float16 conversions for old processors
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


def optimized(text: str, entry: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != entry:
            value.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    # The code is in vectors already.
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def _compile(source: Callable[[], tuple[str, str]], name: str) -> bytes:
    text, entry = source()
    machine = _machine()
    module = optimized(text, entry, machine)
    module.get_function(entry).name = name
    return machine.emit_object(module)
