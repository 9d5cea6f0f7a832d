"""`convert` follows stored forms both ways, as vLLM, Megatron and plain numpy have them."""

import json
import os
import random
import shutil

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, read_shapes, verify
from planner.model import Rules
from tests.checkpoint import stores
from tests.checkpoint.stores import read, read_ranks, same_bits, write
from tests.checkpoint.test_damage import mutated
from tests.support.data import ROOT
from tests.support.engines import engine_folder, recording

SAMPLE = ROOT / "tests/data/formats/checkpoint-v2"
A = np.arange(24, dtype="float32").reshape(4, 6)
MODEL = {"a": A, "b": A + 100, "n": np.arange(3, dtype="float32")}
TURNED = {
    "mesh": "tp=2",
    "tensors": {"n": "R", "*": "S(0)"},
    "stored": {"ab": {"of": ["a", "b"], "parts": [1, 1], "transpose": True}},
}
TURNED_RANKS = {
    rank: {"ab": np.vstack([A[rows], A[rows] + 100]).T, "n": MODEL["n"]}
    for rank, rows in enumerate([slice(0, 2), slice(2, 4)])
}


def merged(path, out, **options):
    convert(path, out, merge=True, **options)
    return read(out / "model.safetensors")


def same_ranks(folder, expected):
    found = read_ranks(folder)
    return found.keys() == expected.keys() and all(same_bits(found[r], expected[r]) for r in found)


@pytest.mark.parametrize(
    "name",
    ["megatron-llama-tied-tp2-pp2", "megatron-qwen3moe-tp2-ep2", "vllm-llama-tp4-kv2"]
    + ["vllm-llama-fp8-tp2", "vllm-mixtral-tp2-ep2"],
)
def test_an_engines_ranks_are_written_and_read(tmp_path, name):
    rules, _, model, ranks = recording(name)
    ranks = {r: {n: a for n, a in held.items() if ".attn." not in n} for r, held in ranks.items()}
    folder = engine_folder(name)
    theirs = {"source": rules, "config": folder / "hf/config.json"}
    assert same_bits(merged(folder / "ranks", tmp_path / "a", **theirs), model)
    first = folder / "hf", {}
    if name.startswith("megatron"):
        first = folder / "dist_ckpt", theirs | {"source": "megatron"}
    convert(first[0], ours := tmp_path / "ours", to=rules, **first[1])
    assert same_ranks(ours, ranks)
    assert same_bits(merged(ours, tmp_path / "b"), model)
    assert same_bits(load_sharded(folder / "hf", rules, rank=1), ranks[1])


def test_megatron_goes_to_vllm_and_back(tmp_path):
    rules, _, _, ranks = recording("megatron-llama-tp4-kv2")
    folder = engine_folder("megatron-llama-tp4-kv2")
    config = folder / "hf/config.json"
    convert(folder / "ranks", tmp_path / "v", source=rules, config=config, to="vllm:pp=2,tp=2")
    (tmp_path / "v/manifest.json").unlink()
    convert(tmp_path / "v", tmp_path / "m", source="vllm:pp=2,tp=2", to=rules)
    assert same_ranks(tmp_path / "m", ranks)


@pytest.mark.parametrize("max_memory", [2**10, 2**30], ids=["tiny slabs", "whole"])
def test_transposed_flat_and_cast_arrays_become_each_other(tmp_path, max_memory):
    shapes = {name: array.shape for name, array in MODEL.items()}
    stored = {"flat": {"of": "*", "flat": "dp"}}
    flat = Rules(
        {"mesh": "dp=4", "tensors": {"*": "R"}, "stored": stored, "shapes": shapes}
        | {"cast": {"*": "float16"}}
    )
    for rank, held in TURNED_RANKS.items():
        write(tmp_path / "in" / f"rank{rank}.safetensors", held)
    options = {"max_memory": max_memory}
    convert(tmp_path / "in", tmp_path / "flat", source=Rules(TURNED), to=flat, **options)
    buffer = np.concatenate([*(array.ravel() for array in MODEL.values()), [0]]).astype("f2")
    assert same_ranks(
        tmp_path / "flat", {r: {"flat": it} for r, it in enumerate(np.split(buffer, 4))}
    )
    convert(tmp_path / "flat", tmp_path / "a", to=Rules(TURNED), dtype="fp32", **options)
    (tmp_path / "flat/manifest.json").unlink()
    convert(
        tmp_path / "flat", tmp_path / "b", source=flat, to=Rules(TURNED), dtype="fp32", **options
    )
    assert same_ranks(tmp_path / "a", TURNED_RANKS) and same_ranks(tmp_path / "b", TURNED_RANKS)


def test_format_version_2_is_still_read_and_written(tmp_path):
    assert same_bits(merged(SAMPLE, tmp_path / "merged"), MODEL) and same_ranks(
        SAMPLE, TURNED_RANKS
    )
    assert read_shapes(SAMPLE)["a"] == ((4, 6), np.float32)
    convert(tmp_path / "merged", tmp_path / "again", to=Rules(TURNED))
    assert stores.same_checkpoint(tmp_path / "again", SAMPLE)


def test_damage_to_stored_arrays_is_named(tmp_path, fails):
    folder = shutil.copytree(SAMPLE, tmp_path / "in")
    file = folder / "rank-00001.safetensors"
    write(file, TURNED_RANKS[1] | {"ab": TURNED_RANKS[0]["ab"]})
    fails(1, ["'ab'", file.name, "checksum"], "convert", folder, tmp_path / "out", "--merge")
    file.unlink()
    fails(1, [file.name, "missing"], "verify", folder)
    (folder / "manifest.json").unlink()
    with pytest.raises(CheckpointError, match="rank 1's file is missing"):
        verify(folder, source=Rules(TURNED))
    write(file, TURNED_RANKS[1] | {"n": np.zeros(3, "float32")})
    with pytest.raises(CheckpointError, match="replicas of tensor 'n' disagree"):
        convert(folder, tmp_path / "out", source=Rules(TURNED), to=Rules(TURNED))


def test_a_head_that_is_not_its_embedding_is_never_dropped_as_tied(tmp_path):
    rules, config, model, ranks = recording("vllm-qwen2-tied-tp2")
    (file := tmp_path / "config.json").write_text(json.dumps(config))
    for change in (0, 1):
        for rank, held in (ranks | {"whole": model}).items():
            embedding = held["model.embed_tokens.weight"]
            head = {"lm_head.weight": (embedding + change).astype(embedding.dtype)}
            name = "whole.safetensors" if rank == "whole" else f"in/rank{rank}.safetensors"
            write(tmp_path / name, held | head)
        if not change:
            assert verify(tmp_path / "in", source=rules, config=file).tensors == len(model)
    with pytest.raises(CheckpointError, match="disagree"):
        verify(tmp_path / "in", source=rules, config=file)
    with pytest.raises(CheckpointError, match="they differ"):
        convert(tmp_path / "whole.safetensors", tmp_path / "out", to=rules)


@pytest.mark.parametrize("output", [{"merge": True}, {"format": "dcp"}])
def test_what_the_rules_of_the_input_drop_is_named(tmp_path, output):
    for rank, held in TURNED_RANKS.items():
        write(tmp_path / f"in/rank{rank}.safetensors", held | {"draft": A})
    rules = Rules(TURNED | {"drop": ["draft"]})
    summary = convert(tmp_path / "in", tmp_path / "out", source=rules, **output)
    assert read_shapes(tmp_path / "out").keys() == MODEL.keys()
    assert "left out what the rules of --from drop: 'draft'" in summary.notes


def test_a_rank_file_that_is_refused_is_not_left_open(tmp_path):
    (tmp_path / "rank0.pt").write_bytes(b"not a pickle")
    rules, before = Rules(TURNED), set(os.listdir("/dev/fd"))
    with pytest.raises(CheckpointError, match="not a file of torch"):
        verify(tmp_path, source=rules)
    assert set(os.listdir("/dev/fd")) <= before


def test_only_our_errors_come_from_a_mangled_manifest(tmp_path):
    folder, rng = shutil.copytree(SAMPLE, tmp_path / "in"), random.Random(0)
    document, refused = json.loads((SAMPLE / "manifest.json").read_text()), 0
    for _ in range(100):
        key = rng.choice(["arrays", "arrays", "tensors"])
        changed = document | {key: mutated(document[key], rng)}
        (folder / "manifest.json").write_text(json.dumps(changed))
        try:
            verify(folder)
        except PlanError:
            refused += 1
    assert refused > 75
