"""The package as users install it, run from outside the checkout."""

import inspect
import os
import pydoc
import shutil
import subprocess
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import ogive as og
from tests.integration.processes import ROOT, run

MAIN_JOB = """if True:
    import sys, torch, ogive, ogive.torch as ogt
    assert ogive.__file__.startswith(sys.argv[1])
    torch.manual_seed(0)
    layer = ogt.BiasSELUNorm(4, bias_init=torch.nn.init.normal_)
    y = layer(torch.randn(50_000, 4))
    assert y.mean(0).abs().max() < 0.03 and (y.std(0) - 1).abs().max() < 0.03
    y[0].sum().backward()
    assert layer.bias.grad.all()
    assert "torch._dynamo" not in sys.modules, "eager use must not load the compiler"
"""
BARE = """if True:
    import importlib, numpy as np, ogive as og
    y = og.normalized("silu")(np.random.default_rng(0).normal(size=50_000), bias=0.5)
    assert abs(y.mean()) < 0.03 and abs(y.std() - 1) < 0.03
    for adapter in ("torch", "flax", "linen", "equinox"):
        try:
            importlib.import_module("ogive." + adapter)
        except ImportError as error:
            print(str(error).split()[-1])
"""


def install(source, target):
    options = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--no-cache-dir"]
    run("-m", "pip", "install", *options, "--target", target, source, cwd=target.parent)
    return target


def contents(target):
    files = (path for path in (target / "ogive").rglob("*") if path.is_file())
    return {path.relative_to(target): path.read_bytes() for path in files if path.suffix != ".pyc"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A repository of the working files, which need not be committed or in a repository."""
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    alone = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for command in ("init -q", "add .", "commit -qm source"):
        subprocess.run([*git, *command.split()], cwd=folder, env=alone, check=True)
    return folder


@pytest.fixture(scope="module")
def installed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    return install(*folder.glob("*.whl"), folder / "site")


def test_the_wheel_runs_the_main_job(installed):
    run("-c", MAIN_JOB, installed, cwd=installed.parent, PYTHONPATH=installed)


def test_a_git_url_installs_the_same_files_and_those_are_all(source, installed, tmp_path):
    from_git = install(f"git+{source.as_uri()}", tmp_path / "site")
    assert contents(from_git) == contents(installed) == contents(source / "src")
    assert (from_git / "ogive" / "py.typed").exists()


def test_without_extras_numpy_works_and_adapters_name_theirs(installed, tmp_path):
    (ours,) = metadata.distributions(path=[str(installed)])
    for required in map(Requirement, ours.requires):
        if required.marker is None:
            other = metadata.distribution(required.name)
            for top in {file.parts[0] for file in other.files} - {".."}:
                (tmp_path / top).symlink_to(other.locate_file(top))
    # -S hides site-packages, so only the declared dependencies can be imported.
    said = run(
        "-S", "-c", BARE, cwd=installed.parent, PYTHONPATH=f"{installed}{os.pathsep}{tmp_path}"
    )
    assert said.split() == [f"ogive[{extra}]." for extra in ("torch", "flax", "flax", "equinox")]


def test_import_loads_only_numpy_and_the_standard_library():
    code = """if True:
        import sys, numpy
        before = set(sys.modules)
        import ogive
        loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*loaded - sys.stdlib_module_names - {"_missing_stdlib_info"})  # of Python 3.15
    """
    assert run("-c", code).split() == ["ogive"]


def test_editors_see_signatures_and_docstrings():
    assert str(inspect.signature(og.prelu)) == "(x, alpha=0.25)"
    assert all(inspect.getdoc(og.get(name)) for name in og.names())
    assert "Hendrycks" in pydoc.render_doc(og.gelu)
