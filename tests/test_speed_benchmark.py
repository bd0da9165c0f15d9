"""The benchmark runs, covers the catalogue and refuses a wrong peer. No time is asserted."""

import json

import pytest

import ogive as og
from benchmarks.speed import __main__ as command
from benchmarks.speed import cases, measure, textbook


@pytest.fixture(autouse=True)
def tiny_arrays(monkeypatch):
    monkeypatch.setitem(cases.SIZES, "0.5M", ((8, 32), (2, 4, 3, 3)))


def test_it_prints_and_stores_a_row_for_each_interface_and_pass(tmp_path, capsys):
    filters = "--device cpu --suite elementwise --function silu --size 0.5M --no-compiled-peers"
    interfaces = ["--interface", "numpy", "torch", "jax"]
    command.main([*filters.split(), *interfaces, "--seconds=0", f"--json={tmp_path / 'out.json'}"])
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert [row["interface"] for row in rows] == ["numpy", "torch", "torch", "jax", "jax"]
    assert set(rows[0]["peers"]) == {"SciPy", "textbook", "numexpr"}
    assert capsys.readouterr().out.count("| silu |") == len(rows)


def test_the_speed_up_is_over_the_fastest_peer(monkeypatch):
    times = {"numpy": 2.0, "SciPy": 9.0, "textbook": 6.0, "numexpr": 8.0, "copy": 1.0}
    monkeypatch.setattr(measure.timing, "interleave", lambda *_: times)
    choice = {"libraries": ["numpy"], "device": "cpu"}
    case = next(cases.grid("elementwise", "function", ["silu"], ["0.5M"], **choice))
    (row,) = measure.measure(case, seconds=0)
    assert (row["fastest_peer"], row["speedup"]) == ("textbook", 3)


def test_every_function_has_a_case_and_every_formula_a_peer():
    assert {case.function for case in cases.select(command.parse(["--device=cpu", "--full"]))} == {
        *og.names(),
        *cases.BLOCKS,
    }
    assert sorted(textbook.ELEMENTWISE) == cases.FORMULAS


@pytest.mark.parametrize("library", ["torch", "jax"])
def test_a_block_with_two_results_agrees_with_its_peer(library):
    choice = {"libraries": [library], "passes": [True], "compiled": False}
    (case,) = cases.grid("blocks", "block", ["spiking_step"], ["0.5M"], device="cpu", **choice)
    assert measure.check(case, measure.build(case)) == 8 * 32


def test_a_peer_that_computes_something_else_is_refused(monkeypatch):
    monkeypatch.setitem(textbook.ELEMENTWISE, "silu", textbook.ELEMENTWISE["quick_gelu"])
    case = next(cases.grid("elementwise", "function", ["silu"], ["0.5M"], device="cpu"))
    with pytest.raises(measure.DisagreementError, match="textbook"):
        measure.measure(case, seconds=0)
