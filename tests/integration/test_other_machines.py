"""What differs on other machines, as far as this one can show it."""

import compileall
import ctypes
import enum
import math
import os
import re
import shutil
import threading
import time
from functools import partial

import jax
import numpy as np
import pytest

import ogive as og
from ogive.frameworks.jax import kernels
from ogive.graph.node import var
from ogive.graph.program import program
from ogive.targets.cpu import processors, runtime, xla
from ogive.targets.cpu.call import Call
from ogive.targets.cpu.plan import Plan
from ogive.targets.cpu.records import Team
from ogive.targets.geometry import dense
from tests.integration.processes import ROOT, run

V1 = {"cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "8000 1000"}, 2),
        ("0::/pod/job", {"other/cpu.max": "1000 1000"}, math.inf),
        ("2:cpu,cpuacct:/docker/1\n0::/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "50000"}, 0.5),
        ("2:cpu,cpuacct:/", V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_a_quota_is_found(groups, files, expected, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert processors.quota(tmp_path) == expected


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="quotas are Linux's")
@pytest.mark.parametrize(("quota", "threads"), [(0.5, 1), (2.5, 3), (math.inf, 64)])
def test_the_pool_keeps_to_the_quota(quota, threads, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(processors, "quota", lambda _: quota)
    assert Team(*memoryview(runtime.team_for(10**9)).cast("q")).threads == threads


def test_the_pools_threads_work_and_wake_again():
    x = np.linspace(-4, 4, 2**24, dtype=np.float32)  # a call outlasts a time slice
    call = Call(og.gelu._family.program(()), [dense("float32", x.shape, [0])])

    def share_of_others(threads, y):
        """Of the processor time. A busy machine may not get round to a helper in every call."""
        own, total = time.thread_time(), time.process_time()
        while time.thread_time() - own < 0.1:
            call.run([x.ctypes.data, y.ctypes.data], runtime.own_team(threads))
        return 1 - (time.thread_time() - own) / (time.process_time() - total)

    alone, together = np.zeros((2, len(x)), np.float32)
    share_of_others(1, alone)
    for _ in range(2):
        assert any(share_of_others(3, together) > 0.1 for _ in range(50))
        time.sleep(0.05)  # long enough for them to go to sleep
    assert np.array_equal(alone, together)


@pytest.mark.slow
def test_a_frozen_application_with_numba_turned_off(tmp_path):
    """Bytecode alone, a cold cache, and the setting with which users debug their own Numba code."""
    package = shutil.copytree(
        ROOT / "src/ogive", tmp_path / "ogive", ignore=shutil.ignore_patterns("__pycache__")
    )
    compileall.compile_dir(package, legacy=True, quiet=1)
    for path in package.rglob("*.py"):
        path.unlink()
    code = """if True:
        import numba, numpy as np, ogive as og
        print(og.__file__[-4:], og.relu(np.array([-1.0, 2.0])), numba.config.DISABLE_JIT)
    """
    settings = {"NUMBA_DISABLE_JIT": 1, "OGIVE_CACHE_DIR": tmp_path / "cache", "OGIVE_KERNELS": 1}
    assert run("-c", code, cwd=tmp_path, **settings) == ".pyc [0. 2.] 1\n"


def test_the_drivers_key_holds_all_that_it_imports(monkeypatch):
    texts = [path.read_text("utf-8") for path in ROOT.glob("src/ogive/targets/cpu/native/*.py")]
    imported = {line for text in texts for line in re.findall("from ogive.(.*)", text)}
    assert {line for line in imported if "native.machine import" not in line} == {
        "targets.cpu import records",
        "targets.geometry import PER_BYTE",
        "targets.planner import Place",
    }
    keys = {runtime.identity("driver", "run"), runtime.identity("pool", "run")}
    monkeypatch.setattr(runtime, "Place", enum.IntEnum("Place", "POINTER VALUE SCRATCH BITS"))
    keys.add(runtime.identity("driver", "run"))
    monkeypatch.setattr(runtime, "PER_BYTE", 8)
    assert len(keys | {runtime.identity("driver", "run")}) == 4


class Xla:
    """Calls a handler that doubles two numbers, with the structs of XLA's c_api.h."""

    def __init__(self, version=(0, 3)):
        self.held, self.errors = [], []
        self.handler = xla.Handler()
        self.handler.assign(Plan(program(1, [2 * var(0)]), [dense("float64", (2,), [0])]))
        self.create = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_char_p))(self.error)
        packed = version[0] | version[1] << 32
        self.api = self.struct(56, 0, 24, 0, packed, 0, runtime.address_of(self.create))

    def error(self, fields):
        self.errors.append(fields[2].decode())
        return 1

    def struct(self, *words):
        self.held.append((ctypes.c_int64 * len(words))(*words))
        return ctypes.addressof(self.held[-1])

    def call(self, frame):
        return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self.handler.address)(frame)

    def version(self, size=36):
        metadata = self.struct(size, 0, 0, 0, 0)
        answer = self.held[-1]
        self.call(self.struct(168, self.struct(32, 1, 0, metadata), self.api))
        return answer[3] & 0xFFFFFFFF, answer[3] >> 32

    def doubled(self, frame=168, arguments=40, count=1, buffer=48, x=(1.0, 2.0)):
        x, y = np.array(x), np.zeros(len(x))
        given, wanted = (self.struct(self.struct(buffer, 0, 12, a.ctypes.data)) for a in (x, y))
        lists = arguments, 0, count, 0, given, 40, 0, 1, 0, wanted
        self.call(self.struct(frame, 0, self.api, 0, 3, *lists))
        return y.tolist()


def test_the_handler_declares_any_minor_version_but_no_other_major_one():
    assert Xla((0, 17)).version() == (0, 17)
    assert Xla((1, 0)).version() == (0, 3)
    small = Xla()
    assert (small.version(size=16), len(small.errors)) == ((0, 0), 1)


@pytest.mark.parametrize("change", [{"frame": 64}, {"arguments": 48}, {"count": 2}, {"buffer": 24}])
def test_the_handler_refuses_structs_of_other_sizes(change):
    caller = Xla()
    assert (caller.doubled(), caller.errors) == ([2, 4], [])
    assert caller.doubled(**change) == [0, 0]
    assert "layout that is not known" in caller.errors[0]


class Lender(Xla):
    """The same, for a call that is worth several threads."""

    def __init__(self, schedule, size):
        super().__init__()
        self.handler.assign(Plan(program(1, [2 * var(0)]), [dense("float64", (1 << 20,), [0])]))
        self.destroyed, on_words = (
            [],
            ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64)),
        )
        task = ctypes.CFUNCTYPE(None, ctypes.c_int64)
        self.held += [
            on_words(lambda fields: self.destroyed.append(fields[2]) or 0),
            on_words(lambda fields: schedule(partial(task(fields[3]), fields[4]))),
        ]
        destroy, schedule_at = map(runtime.address_of, self.held[-2:])
        self.api = self.struct(size, *[0] * 7, destroy, *[0] * 8, schedule_at)


@pytest.mark.parametrize(
    "way", ["at once", "in a thread", "after the call", "refused", "not known"]
)
def test_a_call_is_right_however_xla_lends_its_threads(way, monkeypatch):
    monkeypatch.setattr(runtime, "thread_limit", lambda: 3)
    threads = []

    def schedule(task):
        threads.append(threading.Thread(target=task))
        {"at once": task, "in a thread": threads[-1].start}.get(way, lambda: None)()
        return 77 if way == "refused" else 0

    caller, x = Lender(schedule, 136 if way == "not known" else 144), np.arange(2.0**20)
    for _ in range(2):  # the second call finds the pool as the first did
        assert caller.doubled(x=x) == (2 * x).tolist()
        assert len(threads) == {"refused": 1, "not known": 0}.get(way, 2)
        for thread in threads if way == "after the call" else ():
            thread.start()
        for thread in threads:
            if thread.ident:
                thread.join()
        threads.clear()
    assert caller.destroyed == [77, 77] * (way == "refused")


@pytest.mark.slow
@pytest.mark.skipif(processors.thread_limit() < 2, reason="it needs two processors")
def test_jax_kernels_start_no_threads():
    code = """
import jax, psutil, ogive as og
x = jax.numpy.linspace(-4, 4, 2**22)
run = jax.jit(og.gelu).lower(x).compile()
jax.jit(jax.nn.gelu)(x).block_until_ready()
before = psutil.Process().num_threads()
y = run(x).block_until_ready()
print(psutil.Process().num_threads() <= before, abs(y - jax.nn.gelu(x, False)).max() < 1e-5)
"""
    assert run("-c", code) == "True True\n"


def test_jax_warns_once_and_goes_on_if_xla_rejects_the_handler(monkeypatch):
    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
    def of_another_version(frame):
        metadata = ctypes.c_int64.from_address(frame[1] + 24).value
        ctypes.c_int32.from_address(metadata + 24).value = 99
        return 0

    def rejected(self, real=xla.Handler.__init__):
        real(self)
        self.address = runtime.address_of(of_another_version)

    monkeypatch.setattr(xla.Handler, "__init__", rejected)
    monkeypatch.setattr(kernels, "digest", lambda _: "rejected")
    monkeypatch.setattr(kernels.availability, "KERNELS_ARE_ON", True)
    monkeypatch.setattr(kernels, "_vacant", [])
    kernels._is_accepted.cache_clear()
    x = np.float32([0.5, 1, 2])
    try:
        with pytest.warns(RuntimeWarning, match="XLA rejects ogive's kernels") as said:
            got = [jax.jit(og.activation(lambda x: og.math.exp(x) / 7))(x[:n]) for n in (2, 3)]
    finally:
        kernels._is_accepted.cache_clear()
    assert len(said) == 1
    np.testing.assert_allclose(got[1], np.exp(x) / 7, rtol=1e-6)
