"""What nobody holds is freed, and what somebody holds keeps working."""

import gc
import os
import weakref

import numpy as np
import pytest

import ogive as og
from ogive.graph import program
from ogive.targets import cache
from ogive.targets.cpu import jit


def line(slope):
    return og.activation(lambda x, a=1.0: slope * x + a)


def forget():
    program._programs._newest.clear()
    for _ in range(2):  # a kernel's graph is let go by the first collection
        gc.collect()


@pytest.mark.slow
def test_a_dropped_formula_takes_its_programs_and_kernels_along():
    og.relu(np.ones(2))  # the parts that all kernels share
    forget()
    before = len(jit._loaded), len(program._programs), len(program._families)
    f = line(3.0625)
    assert f(np.ones(2))[0] == 4.0625
    assert f.derivative()(1.0) == 3.0625
    assert og.moments(f) == pytest.approx((1, 3.0625))
    assert og.normalized(f)(1.0) == pytest.approx(1)
    assert og.gated(f)(1.0, 2.0) == 8.125
    assert len(jit._loaded) > before[0]
    alive = weakref.ref(f)
    del f
    forget()
    assert alive() is None
    assert (len(jit._loaded), len(program._programs), len(program._families)) == before


@pytest.mark.slow
def test_a_formula_outlives_an_equal_one_and_the_freeing_of_other_kernels():
    first, second = line(5.0625), line(5.0625)
    assert first(np.ones(2))[0] == line(6.0625)(np.ones(2))[0] - 1
    del first
    forget()
    line(7.0625)(np.ones(2))  # closes the discarded engines
    assert second(np.ones(2))[0] == second(np.ones(50))[0] == 6.0625
    assert second.derivative()(0.0) == 5.0625
    assert program.ProgramFamily.find(second.key) is second._family


@pytest.mark.slow
def test_a_search_holds_a_bounded_number_of_programs():
    before = len(program._programs)
    for i in range(400):
        assert line(i + 0.5)(1.0) == i + 1.5
    gc.collect()
    assert len(program._programs) <= before + 128


@pytest.mark.slow
def test_xla_lends_a_handler_only_when_no_executable_holds_it(monkeypatch):
    jax = pytest.importorskip("jax")
    from ogive.frameworks.jax import kernels

    monkeypatch.setattr(kernels, "_MOST_PERMANENT", 0)
    monkeypatch.setattr(kernels, "_vacant", [])
    x = jax.numpy.ones(1 << 16, "float32")
    kept = jax.jit(line(8.0625)).lower(x).compile()
    before = len(kernels._handlers)
    for slope in (9.0625, 10.0625, 11.0625):
        jax.clear_caches()
        forget()
        assert jax.jit(line(slope))(x)[0] == slope + 1
        assert kept(x)[0] == 9.0625
    assert len(kernels._handlers) == before + 1


def test_the_cache_on_disk_drops_its_oldest_entries_and_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setenv("OGIVE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    monkeypatch.setattr(cache, "_TRIM_ODDS", 1)
    (tmp_path / "ogive_notes.o").write_bytes(bytes(5000))
    names = [f"ogive_{i:032}.o" for i in range(6)]
    for age, name in enumerate(names):
        cache.cached(name, lambda: bytes(1000))
        os.utime(tmp_path / name, (age, age))
    assert sorted(path.name for path in tmp_path.iterdir()) == [*names[3:], "ogive_notes.o"]
