"""The examples in the docs run, and what the docs state about the package is so."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import ogive as og
from tools import gallery

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.fixture(autouse=True)
def as_a_user_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    torch.manual_seed(0)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("page", [p for p in PAGES if BLOCK.search(read(p))], ids=lambda p: p.name)
def test_python_blocks_run(page):
    text, namespace = read(page), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        above = "\n" * text.count("\n", 0, block.start(1))  # so that tracebacks name the right line
        exec(compile(above + block[1], str(page), "exec"), namespace)


def test_links_lead_to_files():
    links = [(p, link) for p in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", read(p))]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_links_lead_to_headings():
    def anchors(page):
        headings = re.findall(r"^#+ (.+)", read(page), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]

    links = [(p, *link) for p in PAGES for link in re.findall(r"\]\(([\w./-]*)#(.+?)\)", read(p))]
    assert links
    for page, name, anchor in links:
        assert anchor in anchors(page.parent / name if name else page), page.name


def test_the_gallery_is_up_to_date():
    assert read(ROOT / "docs/gallery.md") == gallery.page(), "run `make gallery`"


def test_the_calls_in_the_migration_table_agree():
    lines = read(ROOT / "docs/migrating.md").splitlines()
    rows = [re.findall(r"`(.+?)`", line) for line in lines if line.startswith("| `og.")]
    assert len(rows) >= 30
    x = np.random.default_rng(0).normal(0, 3, (3, 8)).astype(np.float32)
    for ours, *theirs in rows:
        expected = eval(ours, {"og": og, "x": x})
        for call in theirs:
            array = torch.tensor(x) if call.startswith("F.") else x
            got = eval(call, {"F": torch.nn.functional, "nn": jax.nn, "x": array})
            np.testing.assert_allclose(got, expected, atol=1e-5, rtol=1e-5, err_msg=call)


def test_the_example_of_an_own_activation_learns_its_knees(capsys):
    runpy.run_path(str(ROOT / "examples/own_activation.py"))["main"]("root.png")
    assert "0.25, 0.5 and 2: 0.25, 0.50, 2.00" in capsys.readouterr().out
    assert Path("root.png").read_bytes().startswith(b"\x89PNG")


def test_the_pasted_activation_agrees_with_its_source_and_learns(capsys):
    runpy.run_path(str(ROOT / "examples/pasted_activation.py"))["main"]()
    out = capsys.readouterr().out
    assert all(float(each) < 1e-5 for each in re.search(r"s (\S+), .* (\S+)", out).groups())
    assert "from 0.5, 1 and 3: 0.50, 1.00, 3.00" in out


def test_the_sparse_autoencoder_finds_the_directions(capsys):
    runpy.run_path(str(ROOT / "examples/sparse_autoencoder.py"))["main"]()
    assert int(re.search(r"found (\d+) of 48", capsys.readouterr().out)[1]) >= 44


def test_the_spiking_network_learns_the_order_of_its_inputs(capsys):
    runpy.run_path(str(ROOT / "examples/spiking_network.py"))["main"]()
    before, after = map(int, re.findall(r"(\d+)%", capsys.readouterr().out))
    assert before < 75 < 95 < after


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_private_network_learns_within_its_budget(capsys):
    runpy.run_path(str(ROOT / "examples/private_training.py"))["main"]()
    accuracy, epsilon = re.search(r"(\d+)%.* = (\S+)", capsys.readouterr().out).groups()
    assert int(accuracy) > 70
    assert float(epsilon) <= 3
