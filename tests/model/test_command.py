import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from planner.cli import run
from tests.model import models
from tests.support.data import ROOT

MODEL = {"w": np.arange(24, dtype="float32").reshape(4, 6), "b": np.arange(3, dtype="int8")}
LINE = ["--src", "a.toml", "--dst", "b.json"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shapes = {name: {"shape": a.shape, "dtype": a.dtype.name} for name, a in MODEL.items()}
    (tmp_path / "shapes.json").write_text(json.dumps(shapes), "utf-8-sig")
    (tmp_path / "a.toml").write_text('mesh = "x=1"\n[tensors]\n"*" = "R"\n')
    (tmp_path / "b.json").write_text('{"mesh": "dp=2,tp=2", "tensors": {"w": "R,S(1)", "*": "R"}}')


def test_headers_and_shapes_give_the_same_report(tmp_path, capsys):
    save_file(MODEL, "model.safetensors")
    data = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "cut.safetensors").write_bytes(data[:-99])
    (tmp_path / "header.json").write_bytes(data[8:-99])
    reports = []
    for model in ("shapes.json", "model.safetensors", "cut.safetensors", "header.json"):
        assert run(["model", model, *LINE, "--format", "json", "--topology", "h100"]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    report = reports[0]
    assert reports == [report] * 4
    assert [rank["received_bytes"] for rank in report["ranks"]] == [0, 51, 51, 51]
    assert (report["total_bytes"], report["floor_bytes"]) == (153, 99)
    assert [(t["name"], t["moved_bytes"]) for t in report["costliest"]] == [("w", 144), ("b", 9)]
    assert report["gather_then_broadcast"]["total_bytes"] == 3 * 99
    assert report["estimated_seconds"] > 0


def test_the_text_has_every_figure_and_names_stay_text(tmp_path, capsys):
    (tmp_path / "odd.json").write_text('{"\\u001b[2J\\ud800": {"shape": [8], "dtype": "BF16"}}')
    assert run(["model", "odd.json", *LINE, "--topology", "h100:2", "--all-ranks"]) == 0
    text = capsys.readouterr().out
    for label in ("busiest rank", "floor", "busiest link", "out of a node", "memory", "broadcast"):
        assert label in text
    assert "\x1b" not in text and r"\x1b[2J" in text


def test_lists_are_written_once_and_the_stored_sample_still_runs(tmp_path, capsys):
    assert run(["model", "shapes.json", *LINE, "--lists", "out"]) == 0
    assert run(["model", "shapes.json", *LINE, "--lists", "out"]) == 2
    assert "out is in use" in capsys.readouterr().err
    assert not list(tmp_path.glob(".*"))
    for folder in (tmp_path / "out", ROOT / "tests/data/formats/lists-v1"):
        files = {r: json.loads((folder / f"rank-0000{r}.json").read_text()) for r in range(4)}
        for rank, arrays in models.run_lists(files, {0: MODEL}).items():
            np.testing.assert_array_equal(arrays["w"], np.hsplit(MODEL["w"], 2)[rank % 2])
            np.testing.assert_array_equal(arrays["b"], MODEL["b"])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("{}", "no tensors"),
        ("[1]", "a model is a dict"),
        ('{"w": ', "not valid JSON"),
        ('{"w": {"shape": [4, 4]}}', "tensor 'w': the entry lacks the key 'dtype'"),
        ('{"w": {"shape": [4, -1], "dtype": "f32"}}', "tensor 'w': the length of a dim"),
        ('{"w": {"shape": [4], "dtype": "f32"}}', "b.json: [tensors] 'w', for tensor 'w'"),
        ('{"w": {"shape": [4, 4], "dtype": ["f32"]}}', "unknown dtype"),
        ('{"w": {"shape": [4, 4], "dtype": {"names": ["a"], "formats": 1}}}', "unknown dtype"),
    ],
)
def test_a_bad_model_is_one_line(text, reason, tmp_path, capsys):
    (tmp_path / "bad.json").write_text(text)
    assert run(["model", "bad.json", *LINE]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert reason in line


def test_a_config_alone_gives_the_plan_of_the_files(tmp_path, capsys):
    config = {"model_type": "gpt2", "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 4}
    (tmp_path / "gpt").mkdir()
    for name in ("gpt/config.json", "other.json"):
        (tmp_path / name).write_text(json.dumps(config | {"vocab_size": 10, "dtype": "float16"}))
    line = ["--src", "gpt2:pp=2", "--dst", "auto:tp=2@2-3", "--format", "json"]
    reports = []
    for model in ("gpt/config.json", "gpt", "other.json"):
        assert run(["model", model, *line]) == 0
        reports.append(json.loads(capsys.readouterr().out))
    assert reports == [reports[0]] * 3
    assert reports[0]["model_bytes"] == 2 * (10 * 8 + 4 * 8 + 2 * 8 + 2 * (12 * 8 * 8 + 13 * 8))
    (tmp_path / "gpt/pytorch_model.bin").write_bytes(b"")
    assert run(["model", "gpt", *line]) != 0  # its tensors may not be the config's
