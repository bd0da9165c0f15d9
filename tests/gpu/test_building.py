"""The kernels through Triton's real compiler and launcher, which need no GPU."""

import json

import pytest
import torch

from tests.integration import processes

pytest.importorskip("triton", reason="Triton exists only for Linux")


def run(module, *arguments, folder):
    settings = {"TRITON_INTERPRET": 0, "TRITON_CACHE_DIR": folder, "OGIVE_KERNELS": 1}
    return processes.run("-m", f"tests.gpu.{module}", *arguments, **settings)


def test_kernels_build_for_sm_90(tmp_path):
    report = json.loads(run("build_for_hopper", folder=tmp_path))
    assert not any(each["atomics"] for each in report.values())
    assert [name for name, each in report.items() if not each["wide_stores"]] == ["columns"]
    # A backward pass is the moments, the main pass and the last sum of parameter gradients.
    launches = {name: each["launches"] for name, each in report.items() if each["launches"] > 1}
    assert launches == {"huge": 2, "rows": 3, "images": 3, "norm": 3, "columns": 2, "inference": 2}
    # An H100 issues about 35 instructions in the time that it takes to copy a bfloat16.
    assert 10 < report["flat"]["instructions"] < 28


@pytest.mark.slow
def test_the_whole_catalogue_builds(tmp_path):
    report = json.loads(run("build_for_hopper", "catalogue", folder=tmp_path))
    assert not any(each["atomics"] for each in report.values())
    assert 10 < report["gelu"]["instructions"] < 35


@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver is tested")
def test_the_real_launcher_against_a_mock_of_the_driver(tmp_path):
    assert run("mock_driver", tmp_path, folder=tmp_path) == "all checks passed\n"
