"""No output replaces an input or another output, and outputs appear whole and together."""

import errno
import json
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from planner import PlanError, Topology
from planner.checkpoint import convert, verify
from planner.cli import run
from planner.outputs import Outputs
from planner.units import byte_count

RULES = ["--src", "a.toml", "--dst", "b.toml", "--topology", "net.toml"]
MODEL = ["model", "m.json", *RULES]
PLAN = [
    "plan",
    "--mesh",
    "x=2",
    "--shape",
    "4",
    "--src",
    "S(0)",
    "--dst",
    "R",
    "--topology",
    "net.toml",
]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.json").write_text('{"w": {"shape": [4], "dtype": "float32"}}')
    Path("a.toml").write_text('mesh = "x=2"\n[tensors]\n"*" = "S(0)"\n')
    Path("b.toml").write_text('mesh = "x=2"\n[tensors]\n"*" = "R"\n')
    Path("net.toml").write_text(Topology.preset("h100").to_toml())
    Path("page.html").write_text("an earlier page")
    os.mkdir("hf")
    save_file({"w": np.arange(4, dtype="float32")}, "hf/w.safetensors")
    Path("hf/m.safetensors.index.json").write_text('{"weight_map": {"w": "w.safetensors"}}')
    Path("hf/config.json").write_text("{}")


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(words, reason, capsys):
    before = everything()
    assert run(words) == 2
    assert reason in capsys.readouterr().err
    assert everything() == before


@pytest.mark.parametrize("link", [None, os.symlink, os.link])
@pytest.mark.parametrize(
    ("words", "victim"),
    [(MODEL, name) for name in ("m.json", "a.toml", "b.toml", "net.toml")]
    + [(PLAN, "net.toml")]
    + [
        (["model", "hf", *RULES], f"hf/{name}")
        for name in ("w.safetensors", "m.safetensors.index.json", "config.json")
    ],
)
def test_a_page_never_replaces_an_input(words, victim, link, capsys):
    if link:
        link(victim, "other.html")
    refused([*words, "--html", "other.html" if link else victim], "replace the input", capsys)


def test_a_log_never_replaces_the_script_or_its_arguments(capsys):
    Path("rank-00000.log").write_text("an earlier log")
    os.symlink("m.json", "rank-00001.log")
    for script in (["m.json"], ["a.toml", "m.json"]):
        refused(["launch", "-n", "2", "--log-dir", ".", *script], "replace the input", capsys)


@pytest.mark.parametrize(
    ("lists", "html", "reason"),
    [
        ("new/lists", "missing/page.html", "No such file"),
        ("out", "out", "replace the output"),
        ("out", "out/rank-00001.json", "replace the output"),
        ("hf", "page.html", "in use"),
        ("m.json", "page.html", "in use"),
        ("out", "/dev/full", "cannot write --html"),
    ],
)
def test_one_bad_output_stops_them_all(lists, html, reason, capsys):
    refused([*MODEL, "--lists", lists, "--html", html], reason, capsys)


@pytest.mark.parametrize("call", ["fsync", "replace"])
@pytest.mark.parametrize("words", [PLAN, [*MODEL, "--lists", "empty"]])
def test_a_failure_at_the_page_leaves_everything_as_it_was(words, call, monkeypatch, capsys):
    os.mkdir("empty")
    real = getattr(os, call)

    def fail_on_the_page(file, *rest):
        if os.stat(file).st_size > 1500:  # the lists are shorter
            raise OSError(errno.ENOSPC, "No space left on device")
        real(file, *rest)

    monkeypatch.setattr(os, call, fail_on_the_page)
    refused([*words, "--html", "page.html"], "No space left", capsys)


def test_a_page_may_go_among_the_lists_or_through_a_link():
    assert run([*MODEL, "--lists", "out", "--html", "out/page.html"]) == 0
    assert sorted(os.listdir("out")) == ["page.html", "rank-00000.json", "rank-00001.json"]
    assert json.loads(Path("out/rank-00001.json").read_text())["rank"] == 1
    os.symlink("page.html", "link.html")
    os.chmod("page.html", 0o600)
    assert run([*PLAN, "--html", "link.html"]) == 0
    assert os.path.islink("link.html") and "</html>" in Path("page.html").read_text()
    assert stat.S_IMODE(os.stat("page.html").st_mode) == 0o600


def test_a_pipe_is_written_and_not_replaced():
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    with Outputs() as outputs:
        outputs.file("pipe", "--html", "page")
    assert os.read(reader, 9) == b"page"
    os.close(reader)


def test_sizes_may_be_text():
    assert convert("hf", "out", merge=True, max_memory="1GiB").nbytes == 16
    assert verify("out", max_memory="64 MB").nbytes == 16
    assert [byte_count(size, "n") for size in ("2KiB", 2048.0, np.int64(2048))] == [2048] * 3
    for size in ("lots", -1, 1.5, True, None, float("inf")):
        with pytest.raises(PlanError, match="max_memory"):
            byte_count(size, "max_memory")
