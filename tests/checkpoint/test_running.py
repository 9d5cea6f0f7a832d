"""Running ranks save their shards, and load only what they need."""

import importlib.util
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from placements import Layout, ProcessMesh, Shard
from planner import PlanError
from planner.checkpoint import CheckpointError, load_sharded, save_sharded
from tests.checkpoint import stores
from tests.support.data import ROOT
from tests.support.launch import launch

WHOLE = np.arange(512 * 4096, dtype="float32").reshape(512, 4096)


def cut(dim, ranks):
    return {"w": Layout(ProcessMesh.from_shape([ranks]), [Shard(dim)], shape=WHOLE.shape)}


@pytest.fixture
def by_rows(tmp_path):
    shards = {rank: {"w": rows} for rank, rows in enumerate(np.split(WHOLE, 2))}
    save_sharded(tmp_path / "rows", shards, cut(0, 2))
    return tmp_path / "rows"


def check_saved_by_two_ranks(folder):
    model = stores.small_model()
    model["norm"] = model["norm"].astype("bfloat16")
    held = stores.read_ranks(folder / "saved")
    assert all(stores.same_bits(held[r], stores.small_shards(model, r, 2)) for r in range(2))
    assert os.listdir(folder) == ["saved"]


def test_mpi_ranks_save_together(tmp_path):
    launch(2, "tests.checkpoint.ranks", tmp_path)
    check_saved_by_two_ranks(tmp_path)


@pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs torch")
def test_torch_ranks_save_together(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        "-m",
        "tests.checkpoint.ranks",
        tmp_path,
        "torch",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    check_saved_by_two_ranks(tmp_path)


@pytest.mark.parametrize("dim", [0, 1])
def test_a_rank_reads_only_its_own_part(by_rows, monkeypatch, dim):
    counts, real = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *args: counts.append(real(*args)) or counts[-1])
    if dim == 0:
        (by_rows / "rank-00000.safetensors").unlink()
    found = load_sharded(by_rows, cut(dim, 8), rank=5)
    assert stores.same_bits(found, {"w": np.split(WHOLE, 8, dim)[5]})
    assert sum(counts) == WHOLE.nbytes // 8
    assert found["w"].flags.writeable and load_sharded(by_rows, cut(dim, 8), rank=8) == {}


def test_checksums_cover_shards_that_are_read_whole(by_rows):
    stores.flip_last_bit(by_rows / "rank-00001.safetensors")
    assert stores.same_bits(load_sharded(by_rows, cut(0, 4), rank=2), {"w": WHOLE[256:384]})
    for layouts, rank, check_all in [(cut(0, 2), 1, False), (cut(0, 4), 2, True)]:
        with pytest.raises(CheckpointError, match=r"'w' in .*rank-00001.* checksum"):
            load_sharded(by_rows, layouts, rank=rank, check_all=check_all)


def test_bad_arguments_are_named(tmp_path, by_rows):
    mesh = ProcessMesh([0])
    one = {"w": Layout(mesh, shape=(2,))}
    good = np.zeros(2, "float32")
    for words, shards, layouts in [
        ("float64", {0: {"w": np.zeros(2)}}, one),
        ("pass its to_local", {0: {"w": SimpleNamespace(to_local=None)}}, one),
        ("has no shard", {0: {}}, one),
        ("no layout puts it there", {0: {"w": good, "x": good}}, one),
        ("without it", {"w": good}, one),
        ("needs a Layout", {0: {"w": good}}, {"w": "R"}),
        ("cannot store", {}, {"w": Layout(mesh, shape=(2,), dtype="complex128")}),
        ("name is text", {}, {"__metadata__": one["w"]}),
    ]:
        with pytest.raises(PlanError, match=words):
            save_sharded(tmp_path / "out", shards, layouts)
    assert os.listdir(tmp_path) == ["rows"]
    with pytest.raises(PlanError, match="nothing is cast"):
        load_sharded(by_rows, one, rank=0)
    with pytest.raises(CheckpointError, match="'x' is not in"):
        load_sharded(by_rows, {"x": one["w"]}, rank=0)
