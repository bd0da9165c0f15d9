"""A user's names and text never reach generated code, nor the cache on disk."""

import numpy as np
import pytest

import ogive as og
from ogive.graph.walk import flatten
from ogive.targets.cpu import jit

# A name from a config file can be any text, including what LLVM or Python would act on.
NAMES = [
    "marker",
    'marker"\n} define void @marker() {',
    "marker'); raise SystemExit #",
    "../marker",
]


def named(name, shift):
    return og.Formula(name, lambda x, **params: params[name] * x + shift, {name: 2.0}, doc=name)


@pytest.mark.parametrize("name", NAMES)
def test_names_stay_out_of_the_kernel_and_the_cache(name, tmp_path, monkeypatch):
    sources, build = [], jit._compile
    monkeypatch.setattr(jit, "_compile", lambda f, n: sources.append(f()[0]) or build(f, n))
    og.relu(np.ones(2))  # the parts that all kernels share
    sources.clear()
    monkeypatch.setenv("OGIVE_CACHE_DIR", str(tmp_path / "cache"))
    shift = 1234.5 + NAMES.index(name)  # a kernel that no other test has compiled
    assert named(name, shift)(np.ones(2), **{name: 3.0}).tolist() == [3 + shift] * 2
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert sources
    assert {path.parent.name for path in files} == {"cache"}
    assert not any("marker" in text for text in (*sources, *(path.name for path in files)))
    assert not any(b"marker" in path.read_bytes() for path in files)


def test_programs_hold_no_names_so_no_target_can_see_one():
    programs = [named(name, 1)._family.program((name,)) for name in NAMES]
    assert all(each is programs[0] for each in programs)
    assert "marker" not in repr(flatten(programs[0].outputs))


@pytest.mark.parametrize("name", ["self", "output", "params", "args", "np", "exp", "α"])
def test_a_parameter_may_be_named_like_anything_of_ours(name):
    f = named(name, 1)
    assert f(2.0, **{name: 3.0}) == 7
    assert f.derivative(name)(2.0) == 2
    assert f.kinks(**{name: 3.0}) == ()
