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
