"""Doing what a command's error says to do gives the result that was wanted."""

import json

import pytest

from planner.cli import run


def error_of(words, capsys):
    assert run(words) == 2
    return capsys.readouterr().err


@pytest.mark.parametrize("stages", [2, 3, 4])
def test_the_example_meshes_fit_the_pipeline(stages, capsys):
    words = ["pipeline", "--layers", f"2x{stages}", "--shape", "8,8", "--format", "json"]
    example = error_of([*words, "--mesh", "tp=2"], capsys).partition("as in ")[2]
    assert run([*words, *example.split()]) == 0
    assert len(json.loads(capsys.readouterr().out)["boundaries"]) == stages - 1


@pytest.mark.parametrize(("fixed", "total"), [("1.5\n2.5\n", 4), ("1, 5\n2, 5\n", 13)])
def test_both_readings_of_a_comma_in_a_costs_file(fixed, total, tmp_path, capsys):
    (costs := tmp_path / "costs").write_text("1,5\n2,5\n")
    words = ["pipeline", "--costs", str(costs), "--pp", "2", "--format", "json"]
    assert "put a space after a comma" in error_of(words, capsys)
    costs.write_text(fixed)
    assert run(words) == 0
    assert sum(json.loads(capsys.readouterr().out)["stage_costs"]) == total
