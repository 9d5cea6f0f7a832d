"""The `torchtitan` rules, against what torchtitan's own adapter makes of its checkpoints."""

import json

import numpy as np
import pytest

from planner.checkpoint import CheckpointError, convert, load_sharded
from tests.checkpoint.stores import read, read_ranks, same_bits, write
from tests.checkpoint.trainers import tensor, torch_save, unpack


@pytest.mark.parametrize(
    ("case", "rules"), [("torchtitan", "torchtitan"), ("torchtitan_fused", "torchtitan:fused=1")]
)
def test_a_checkpoint_is_read_and_its_tensors_are_written(tmp_path, case, rules):
    folder = unpack(case, tmp_path)
    expected = read(tmp_path / "expected.safetensors")
    convert(folder, hf := tmp_path / "hf", hf=True, source="torchtitan")
    assert same_bits(read(hf / "model.safetensors"), expected)
    convert(folder, tmp_path / "theirs", merge=True, allow_partial=True)
    theirs = read(tmp_path / "theirs/model.safetensors")
    convert(hf, tmp_path / "ours", to=rules)
    assert same_bits(read_ranks(tmp_path / "ours")[0], theirs)
    assert same_bits(load_sharded(hf, rules, rank=0), theirs)
    convert(tmp_path / "ours", tmp_path / "again", merge=True)
    assert same_bits(read(tmp_path / "again/model.safetensors"), expected)


@pytest.mark.parametrize(("tp", "embedding_dim"), [(1, 0), (2, 0), (2, 1)])
def test_metas_consolidated_files(tmp_path, tp, embedding_dim):
    folder = unpack("torchtitan", tmp_path)
    convert(folder, tmp_path / "theirs", merge=True, allow_partial=True)
    for rank in range(tp):
        own = {"rope.freqs": np.ones(4, "float32")}
        for name, array in read(tmp_path / "theirs/model.safetensors").items():
            dim = embedding_dim if "embeddings" in name else int(".wo." in name or ".w2." in name)
            own[name] = array if "norm" in name else np.split(array, tp, dim)[rank].copy()
        saved = {name: tensor(array) for name, array in own.items()}
        torch_save(saved, tmp_path / f"meta/consolidated.{rank:02d}.pth")
    options = {"hf": True, "config": folder}
    rules = f"torchtitan:tp={tp}"
    if embedding_dim:
        with pytest.raises(CheckpointError, match="tok_embeddings"):
            convert(tmp_path / "meta", tmp_path / "hf", source=rules, **options)
        rules += ",embedding_by_columns=1"
    convert(tmp_path / "meta", tmp_path / "hf", source=rules, **options)
    expected = read(tmp_path / "expected.safetensors")
    assert same_bits(read(tmp_path / "hf/model.safetensors"), expected)


def test_rules_that_only_rename_are_refused(tmp_path, fails):
    write(tmp_path / "in/model.safetensors", {"attention.wq.weight": np.ones((4, 4), "float32")})
    stored = {"attention.wq.weight": "self_attn.q_proj.weight"}
    rules = tmp_path / "rename.json"
    rules.write_text(json.dumps({"mesh": "rank=1", "tensors": {"*": "R"}, "stored": stored}))
    command = "convert", tmp_path / "in", tmp_path / "out", "--merge", "--from", rules
    fails(1, ["'attention.wq.weight'", "torchtitan", "[rope]"], *command)
