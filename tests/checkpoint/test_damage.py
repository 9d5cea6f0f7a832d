"""Damaged, unfinished or misleading input is refused, with the tensor and the file named."""

import json
import os
import pickle
import random

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, verify
from tests.checkpoint import stores
from tests.checkpoint.stores import read, reshard, small_model, small_rules, write

RANK_1 = "rank-00001.safetensors"


def rewrite(path, **changes):
    tensors = read(path) | {name.replace("_", "."): array for name, array in changes.items()}
    write(path, {name: array for name, array in tensors.items() if array is not None})


DAMAGE = {
    "missing": (os.unlink, ["missing", "up.weight"]),
    "truncated": (lambda path: os.truncate(path, path.stat().st_size - 1), ["truncated", "norm"]),
    "absent tensor": (lambda path: rewrite(path, up_weight=None), ["gap", "up.weight"]),
    "narrow": (lambda path: rewrite(path, up_weight=np.zeros((3, 3), "f4")), ["up.weight"]),
    "other dtype": (lambda path: rewrite(path, norm=np.zeros(4, "i4")), ["norm", "I32"]),
    "replica": (lambda path: rewrite(path, norm=np.zeros(4, "f4")), ["norm"]),
    "cut header": (lambda path: os.truncate(path, 20), ["truncated"]),
    "emptied": (lambda path: os.truncate(path, 0), ["truncated"]),
    "longer": (lambda path: path.write_bytes(path.read_bytes() + b"x"), ["after its last"]),
}


@pytest.mark.parametrize("kind", DAMAGE)
@pytest.mark.parametrize("ours", [True, False])
def test_damage_stops_both_commands(tmp_path, sharded, fails, kind, ours):
    rules = [] if ours else ["--from", small_rules(tmp_path, 2)]
    if not ours:
        (sharded / "manifest.json").unlink()
    assert reshard("verify", sharded, *rules) == 0
    damage, words = DAMAGE[kind]
    damage(sharded / RANK_1)
    words = [*words, "rank 1" if (kind, ours) == ("missing", False) else RANK_1]
    before = stores.snapshot(tmp_path)
    fails(1, words, "verify", sharded, *rules)
    fails(1, words, "convert", sharded, tmp_path / "out", "--merge", *rules)
    assert stores.snapshot(tmp_path) == before


def test_every_changed_byte_of_a_shard_file_is_caught(sharded):
    path = sharded / RANK_1
    good = path.read_bytes()
    key = good.index(b"reshard_save_id")  # under another name, the id is only a note
    for at in (*range(key), *range(key + 15, len(good))):
        path.write_bytes(good[:at] + bytes([good[at] ^ 0x10]) + good[at + 1 :])
        with pytest.raises(PlanError, match=RANK_1):
            verify(sharded)


def test_swapped_files_fail_their_checksums(tmp_path, fails):
    write(tmp_path / "in.safetensors", {"up.weight": np.arange(8.0)})
    convert(tmp_path / "in.safetensors", out := tmp_path / "out", to=small_rules(tmp_path, 2))
    (out / RANK_1).write_bytes((out / "rank-00000.safetensors").read_bytes())
    fails(1, ["another rank", RANK_1], "verify", out)
    write(out / RANK_1, stores.read(out / RANK_1))  # with no id
    fails(1, ["checksum", "up.weight", RANK_1], "verify", out)


def test_shards_that_leave_a_gap_are_refused(tmp_path, fails):
    for rank, rows in enumerate([3, 2, 3]):
        write(tmp_path / "in" / f"r{rank}.safetensors", {"up.weight": np.zeros((rows, 4))})
    rules = small_rules(tmp_path, 3)
    fails(1, ["up.weight", "r1.safetensors"], "verify", tmp_path / "in", "--from", rules)
    fails(2, ["r2.safetensors"], "verify", tmp_path / "in", "--from", small_rules(tmp_path, 2))


def test_an_input_that_changes_meanwhile_is_refused(tmp_path, plain):
    def replace(done, total):
        os.replace(write(tmp_path / "new", small_model(1)), plain)

    with pytest.raises(CheckpointError, match="changed while"):
        convert(plain, tmp_path / "out", merge=True, progress=replace)
    assert not (tmp_path / "out").exists()


def indexed(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weights}))
    return folder


def test_an_index_must_match_its_files(tmp_path, fails):
    folder = indexed(tmp_path / "hf", {"a": "1.safetensors", "b": "2.safetensors"})
    write(folder / "1.safetensors", {"a": np.zeros(2)})
    fails(1, ["'b'", "2.safetensors", "missing"], "verify", folder)
    write(folder / "2.safetensors", {"c": np.zeros(2)})
    fails(1, ["'b'", "2.safetensors"], "verify", folder)
    write(folder / "2.safetensors", {"a": np.ones(2), "b": np.zeros(2)})
    fails(1, ["'a'", "disagree", "1.safetensors", "2.safetensors"], "verify", folder)
    write(folder / "2.safetensors", {"a": np.zeros(2), "b": np.zeros(2), "unlisted": np.ones(1)})
    assert verify(folder).tensors == 3


@pytest.mark.parametrize("how", ["dots", "absolute", "link", "linked folder", "backslash"])
def test_names_cannot_lead_outside(tmp_path, plain, sharded, fails, how):
    (sharded / "link").symlink_to(plain)
    (sharded / "folder").symlink_to(plain.parent)
    name = {
        "dots": "../in/model.safetensors",
        "absolute": str(plain),
        "link": "link",
        "linked folder": "folder/model.safetensors",
        "backslash": "..\\in\\model.safetensors",
    }[how]
    manifest = json.loads((sharded / "manifest.json").read_text())
    manifest["files"]["1"] = name
    (sharded / "manifest.json").write_text(json.dumps(manifest))
    fails(2, ["outside"], "verify", sharded)
    (sharded / "manifest.json").unlink()
    fails(2, ["outside"], "verify", indexed(sharded, {"norm": name}))


def test_a_hugging_face_caches_own_links_work(tmp_path, plain, fails):
    repo = tmp_path / "models--a--b"
    write(repo / "blobs" / "f00d", small_model())
    indexed(repo / "blobs", {"norm": "1.safetensors"})
    (revision := repo / "snapshots" / "abc").mkdir(parents=True)
    (revision / "1.safetensors").symlink_to("../../blobs/f00d")
    (revision / "m.safetensors.index.json").symlink_to("../../blobs/model.safetensors.index.json")
    convert(revision, tmp_path / "out", merge=True)
    assert stores.same_bits(read(tmp_path / "out" / "model.safetensors"), small_model())
    (repo / "blobs" / "f00d").unlink()
    (repo / "blobs" / "f00d").symlink_to(plain)
    fails(2, ["outside"], "verify", revision)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["m.pt", "pytorch_model.bin", "__0_0.distcp", "m.safetensors"])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "in" / name).write_bytes(pickle.dumps(Trap()))
    for path in ("in", f"in/{name}"):
        with pytest.raises(PlanError, match="in/"):
            convert(path, "out", merge=True)
    assert os.listdir() == ["in"]


def test_other_things_that_are_not_checkpoints(tmp_path, sharded, fails):
    os.mkfifo(tmp_path / "pipe")
    fails(2, ["not a regular file"], "verify", tmp_path / "pipe")
    (tmp_path / "x").write_text("version https://git-lfs.github.com/spec/v1\n")
    fails(1, ["git lfs pull"], "verify", tmp_path / "x")
    (tmp_path / "x").write_bytes((2**40).to_bytes(8, "little") + b"{}")
    fails(1, ["limit"], "verify", tmp_path / "x")
    stores.write_raw(tmp_path / "x", b'{"a":' + b"[" * 10**5)
    fails(1, ["nested"], "verify", tmp_path / "x")
    manifest = sharded / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"version": 1', '"version": 3'))
    fails(2, ["version 3"], "verify", sharded)
    os.truncate(manifest, 10)
    fails(1, ["manifest.json", "JSON"], "verify", sharded)
    manifest.unlink()
    fails(2, ["not a finished"], "verify", sharded)
    (sharded / RANK_1).unlink()
    fails(2, ["not a finished"], "verify", sharded)


JUNK = [None, True, -1, 0, 3, 2**70, 1.5, "", "x", "\0", "\ud800", "F4", "S(9)", "P", [], {}]
JUNK += [[0], [2**40, 2**40], [[]], {"a": 1}, "x=4000000", ".", "a" * 5000]


def mutated(value, rng):
    if not isinstance(value, dict | list) or not value or rng.random() < 0.08:
        return rng.choice(JUNK)
    copy = value.copy()
    key = rng.choice(list(copy) if isinstance(copy, dict) else range(len(copy)))
    if (roll := rng.random()) < 0.1:
        del copy[key]
    elif roll < 0.2 and isinstance(copy, dict):
        copy[str(rng.choice(JUNK))] = copy.pop(key)
    else:
        copy[key] = mutated(copy[key], rng)
    return copy


@pytest.mark.parametrize("target", ["manifest", "header", "described", "index"])
def test_only_our_errors_come_from_mangled_json(tmp_path, sharded, target):
    rng = random.Random(target)
    rules = small_rules(tmp_path, 2)
    data = (sharded / RANK_1).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path, document = sharded / "manifest.json", json.loads(data[8:end])
    if target == "manifest":
        document = json.loads(path.read_text())
    elif target != "header":
        path.unlink()
    if target == "index":
        path = sharded / "model.safetensors.index.json"
        document = {"weight_map": dict.fromkeys(document, RANK_1)}
    refused = 0
    for _ in range(int(os.environ.get("RESHARD_TEST_MUTATIONS", 150))):
        if target in ("manifest", "index"):
            path.write_text(json.dumps(mutated(document, rng)))
        else:
            stores.write_raw(sharded / RANK_1, mutated(document, rng), data[end:])
        source = rules if target == "described" else None
        try:
            convert(sharded, tmp_path / "out", merge=True, source=source, force=True)
            load_sharded(sharded, rules, rank=1)
        except PlanError:
            refused += 1
    assert refused > 100


def test_one_rank_file_does_not_pass_for_the_model(tmp_path, sharded, fails, monkeypatch):
    fails(2, ["one rank's", "folder"], "convert", sharded / RANK_1, tmp_path / "out", "--merge")
    monkeypatch.chdir(sharded)
    fails(2, ["one rank's", "folder"], "verify", RANK_1)


@pytest.mark.parametrize(("tp", "lost"), [(1, "the tensors of stage 1"), (2, "'h.1.w'")])
def test_a_missing_file_is_blamed_on_a_tensor_of_its_own_stage(tmp_path, fails, tp, lost):
    for rank in range(2 * tp - 1):
        held = {f"h.{rank // tp}.w": np.ones(2)}
        stores.write(tmp_path / "theirs" / f"rank{rank}.safetensors", held)
    stages = {"axis": "pp", "layers": 2}
    document = {"mesh": f"pp=2,tp={tp}", "stages": stages, "tensors": {"*": "S(0)"}}
    (rules := tmp_path / "rules.json").write_text(json.dumps(document))
    fails(1, [f"rank {2 * tp - 1}'s file", lost], "verify", tmp_path / "theirs", "--from", rules)
