"""What an earlier release stored still loads and computes the same, and its examples still run."""

import io
import json
import pickle
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from numpy.testing import assert_allclose

from ogive.torch import BiasReluNorm, stored_initializer
from tests.compatibility import subjects
from tests.compatibility.observe import observe, train
from tests.test_docs import as_a_user_would  # noqa: F401

FOLDER = Path(__file__).parent / "v1"
with zipfile.ZipFile(FOLDER / "objects.zip") as archive:
    FILES = {name: archive.read(name) for name in archive.namelist()}
RECORDS = json.loads(FILES["records.json"])


def assert_same(got, expected):
    assert list(got) == list(expected)
    for name, array in got.items():
        stored = torch.tensor(expected[name]).numpy()
        assert_allclose(array, stored, 1e-4, 1e-5, equal_nan=False, err_msg=name, strict=True)


@pytest.mark.parametrize("name", RECORDS["pickles"])
@pytest.mark.sampled(2)
def test_a_pickle_gives_its_output_and_gradients(name):
    record = RECORDS["pickles"][name]
    assert_same(observe(pickle.loads(FILES[f"{name}.pickle"]), record["shape"]), record["results"])


@pytest.mark.skipif(sys.version_info[:2] != (3, 14), reason="a lambda is stored as bytecode")
def test_a_pickled_layer_keeps_its_initializer():
    layer = pickle.loads((FOLDER / "lambda-3.14.pickle").read_bytes())
    layer.bias.data.zero_()
    layer.reset_parameters()
    assert layer.bias.tolist() == [0.25] * 4


@pytest.mark.skipif(sys.version_info[:2] == (3, 12), reason="its bytecode starts as that of 3.11")
def test_a_layer_from_python_3_11_loads_and_does_not_run_its_bytecode():
    layer = pickle.loads(pickle.dumps(pickle.loads(FILES["lambda.pickle"])))
    assert layer.bias.tolist() == [0.25] * 4
    with pytest.raises(RuntimeError, match="another version of Python"):
        layer.reset_parameters()


def test_only_bytecode_is_tied_to_a_version_of_python(monkeypatch):
    starts = torch.nn.init.ones_, lambda tensor: tensor.fill_(0.25)
    stored = pickle.dumps([BiasReluNorm(4, bias_init=each) for each in starts])
    monkeypatch.setattr(stored_initializer, "_PYTHON", (4, 0))
    by_name, by_value = pickle.loads(stored)
    by_name.bias.data.zero_()
    by_name.reset_parameters()
    assert by_name.bias.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="another version of Python"):
        by_value.reset_parameters()


@pytest.mark.parametrize("name", RECORDS["checkpoints"])
def test_training_resumes_from_a_checkpoint(name):
    """Adam's state goes by the order of the parameters, and not by their names."""
    model, saved = subjects.trainable()[name], torch.load(io.BytesIO(FILES[f"{name}.pt"]))
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    train(model, optimizer, 2)
    state = {key: value.numpy() for key, value in model.state_dict().items()}
    assert_same(state, RECORDS["checkpoints"][name])


@pytest.mark.parametrize("page", sorted(FOLDER.glob("examples/*")), ids=lambda page: page.stem)
@pytest.mark.sampled(3)
def test_the_examples_of_the_docs_run(page):
    exec(compile(page.read_text("utf-8"), str(page), "exec"), {"__name__": "__main__"})
