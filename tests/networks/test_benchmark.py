import dataclasses
import gzip
import math
import re
import runpy
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.training import data, run, search
from benchmarks.training.cases import CASES, TABLES


def write_data(folder, rename=lambda name: name, pack=lambda raw: raw):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for prefix, count in (("train", 24), ("t10k", 5)):
        for kind, shape, top in (("images", (count, 28, 28), 256), ("labels", (count,), 10)):
            header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
            raw = header + random.integers(top, size=shape, dtype=np.uint8).tobytes()
            (folder / rename(f"{prefix}-{kind}-idx{len(shape)}-ubyte")).write_bytes(pack(raw))


@pytest.mark.parametrize(
    ("subfolder", "rename", "pack"),
    [
        (".", lambda name: name + ".gz", gzip.compress),
        (".", lambda name: name + ".gz", bytes),
        (".", lambda name: name.replace("-idx", ".idx"), bytes),
        ("FashionMNIST/raw", str, bytes),
    ],
)
def test_reads_the_data_as_people_have_it(tmp_path, subfolder, rename, pack):
    write_data(tmp_path / subfolder, rename, pack)
    splits = data.load(tmp_path)
    assert [tuple(split.images.shape) for split in splits] == [(n, 1, 28, 28) for n in (22, 2, 5)]
    assert splits.train.images.std().item() == pytest.approx(1)


def test_names_missing_and_damaged_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        data.load(tmp_path)
    write_data(tmp_path, pack=lambda raw: gzip.compress(raw)[:-20])
    with pytest.raises(ValueError, match="Download it again"):
        data.load(tmp_path)


def test_search_climbs_out_of_divergence_and_ignores_the_test_set():
    class Landscape:
        def result(self, job):
            peak = 80 if job.options["start"] == "zero branch" else 70
            accuracy = 10 if job.rate > 1e-3 else peak - abs(math.log(job.rate / 1e-4))
            return run.Result(accuracy, -accuracy, 0.0, 0.0)

    start, results = search.search(Landscape(), CASES["resnet-64"], "BatchNorm")
    assert (start.options["start"], start.rate, len(results)) == ("zero branch", 1e-4, 3)


@pytest.mark.parametrize("method", ["BatchNorm", "ogive"])
def test_a_stored_run_is_not_trained_again(tmp_path, monkeypatch, method):
    write_data(tmp_path)
    store = run.Store(tmp_path, tmp_path / "results")
    job = run.Run("resnet", method, {}, batch=2, steps=3, rate=1e-3, seed=0)
    first = store.result(job)
    assert first.test_loss == pytest.approx(math.log(10), abs=0.1)
    monkeypatch.delattr(run, "train")
    assert store.result(job) == first


@pytest.mark.slow
@pytest.mark.parametrize("method", ["LayerNorm", "ogive"])
def test_the_generated_table_can_be_learned(method):
    case = dataclasses.replace(TABLES[1], steps=60)
    result = run.train(case.run(method, case.starts[method][0]), data.table())
    assert result.test_accuracy > 55  # the largest class has under a third


@pytest.mark.slow
def test_the_demo_runs(tmp_path, monkeypatch, capsys, request):
    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--steps", "2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    assert len(re.findall(r"\d ms +[\d.]+ MB\n", capsys.readouterr().out)) == 8
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")
