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


@pytest.mark.skipif(
    list(sys.version_info[:2]) != RECORDS["python"], reason="a lambda is stored as bytecode"
)
def test_a_pickled_layer_keeps_its_initializer():
    layer = pickle.loads(FILES["lambda.pickle"])
    layer.bias.data.zero_()
    layer.reset_parameters()
    assert layer.bias.tolist() == [0.25] * 4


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
