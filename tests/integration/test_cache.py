"""The kernel cache on disk, as fresh processes meet it."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ogive as og
from ogive.targets import cache
from tests.integration.processes import finish, run, start

CODE = """if True:
    import numpy as np, ogive as og

    @og.activation
    def line(x):
        return {slope} * x + 0.5

    print(line(np.ones(3, np.float32))[0])
"""


@pytest.fixture
def folder(tmp_path):
    """A cache that has what every kernel needs and takes seconds to compile."""
    og.relu(np.ones(3, np.float32))
    return shutil.copytree(
        cache.directory(),
        tmp_path / "cache",
        ignore=lambda _, names: [n for n in names if not n.endswith(".o")],
    )


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.slow
def test_writers_at_once_then_a_reader_then_damage_then_an_edit(folder):
    before = stamps(folder)
    writers = [start("-c", CODE.format(slope=7), OGIVE_CACHE_DIR=folder) for _ in range(2)]
    assert [float(finish(writer)) for writer in writers] == [7.5] * 2
    written = stamps(folder)
    (entry,) = written.keys() - before.keys()

    assert float(run("-c", CODE.format(slope=7), OGIVE_CACHE_DIR=folder)) == 7.5
    assert stamps(folder) == written

    sound = entry.read_bytes()
    entry.write_bytes(sound[: len(sound) // 2])
    assert float(run("-c", CODE.format(slope=7), OGIVE_CACHE_DIR=folder)) == 7.5
    assert len(entry.read_bytes()) == len(sound)

    assert float(run("-c", CODE.format(slope=9), OGIVE_CACHE_DIR=folder)) == 9.5


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-1], lambda b: b + b"\0", lambda b: b[:-1] + b"?", bytes.swapcase],
)
def test_a_damaged_entry_is_built_again(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("OGIVE_CACHE_DIR", str(tmp_path))
    cache.cached("entry", lambda: b"first")
    (tmp_path / "entry").write_bytes(damage((tmp_path / "entry").read_bytes()))
    assert cache.cached("entry", lambda: b"second") == b"second"
    assert cache.cached("entry", lambda: b"third") == b"second"


def test_readers_never_see_half_an_entry(tmp_path, monkeypatch):
    monkeypatch.setenv("OGIVE_CACHE_DIR", str(tmp_path / "new"))
    content = os.urandom(2**16)
    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(lambda i: cache.cached(str(i // 8), lambda: content), range(80)))
    assert results == {content}
    assert len(list((tmp_path / "new").iterdir())) == 10


@pytest.mark.parametrize("home", ["unwritable", "unknown"])
def test_kernels_run_without_a_usable_home(home, tmp_path, monkeypatch):
    og.relu(np.ones(3))
    for name in ("OGIVE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    if home == "unwritable":  # under a file, because root ignores permissions
        monkeypatch.setenv("HOME", str(tmp_path / "file" / "home"))
    else:  # as for a container's user who has no account
        monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    shift = len(home)
    assert og.activation(lambda x: 0.625 * x + shift)(np.ones(2)).tolist() == [0.625 + shift] * 2
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.slow
def test_jax_runs_our_kernels_from_its_persistent_compilation_cache(tmp_path):
    code = """if True:
        import jax, ogive as og
        hits = []
        jax.monitoring.register_event_listener(lambda event, **_: hits.append(event))
        x = jax.numpy.linspace(-2, 2, 64)
        hits.clear()
        print(jax.jit(jax.grad(lambda x: og.mish(x).sum()))(x).sum())
        print("/jax/compilation_cache/cache_hits" in hits)
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_PLATFORMS": "cpu",
    }
    first, second = (run("-c", code, **settings).split() for _ in range(2))
    assert (first[1], second[1]) == ("False", "True")
    assert first[0] == second[0]
    assert float(first[0]) == pytest.approx(og.mish.derivative()(np.linspace(-2, 2, 64)).sum())
