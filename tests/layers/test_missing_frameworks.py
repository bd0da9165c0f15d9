import importlib
import sys

import pytest


@pytest.mark.parametrize(
    ("adapter", "extra"),
    [("torch", "torch"), ("flax", "flax"), ("linen", "flax"), ("equinox", "equinox")],
)
def test_the_error_names_the_extra(monkeypatch, adapter, extra):
    monkeypatch.delitem(sys.modules, f"ogive.{adapter}", raising=False)
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ImportError, match=rf"ogive\[{extra}\]"):
        importlib.import_module(f"ogive.{adapter}")


@pytest.mark.parametrize("code", ["from jax import gone", "import jax.gone", "(1).gone"])
def test_a_broken_extra_is_not_called_missing(monkeypatch, tmp_path, code):
    (tmp_path / "equinox.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    for module in "ogive.equinox", "equinox":
        monkeypatch.delitem(sys.modules, module, raising=False)
    with pytest.raises(ImportError, match=r"are installed, but do not import .*gone"):
        importlib.import_module("ogive.equinox")
