"""Files from two saves, and bits that flipped in a zip, never make a model."""

import io
import json
import os
import shutil
import struct
import zipfile

import numpy as np
import pytest

from placements import Layout, ProcessMesh, Shard
from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, save_sharded, verify
from planner.model import Rules
from planner.model.from_config import config_specs
from tests.checkpoint import stores
from tests.checkpoint.stores import read, same_bits, small_model, small_rules, small_shards, write
from tests.checkpoint.test_stored_forms import MODEL, TURNED
from tests.checkpoint.trainers import Call, Storage, rezipped, tensor, torch_save, unpack
from tests.support.data import ROOT

WHOLE = np.arange(64 * 512, dtype="float32").reshape(64, 512)


def rows(ranks):
    return {"w": Layout(ProcessMesh.from_shape([ranks]), [Shard(0)], shape=WHOLE.shape)}


def save_rank(kind, folder, rank, extra):
    shards = small_shards(small_model(), rank, 2)
    if kind == "metadata":
        write(folder / f"rank{rank}.safetensors", shards, {k: str(v) for k, v in extra.items()})
        return
    if kind == "tensor":
        extra = {name: tensor(np.array(value, "float32")) for name, value in extra.items()}
    state = {name: tensor(shard.copy()) for name, shard in shards.items()}
    torch_save(state | extra, folder / f"rank{rank}.pt")


@pytest.mark.parametrize("kind", ["value", "tensor", "metadata"])
@pytest.mark.parametrize("name", ["step", "trainer.global_step", "iteration"])
def test_ranks_of_different_steps_are_refused(tmp_path, kind, name):
    options = {"merge": True, "source": small_rules(tmp_path, 2), "only": ["*weight", "norm"]}
    for rank in range(2):
        save_rank(kind, tmp_path / "in", rank, {name: 100 + rank})
    with pytest.raises(CheckpointError, match=r"rank0.* and .*rank1.* different saves.*100.*101"):
        convert(tmp_path / "in", tmp_path / "out", **options)
    for rank in range(2):  # these are a rank's own
        save_rank(kind, tmp_path / "in", rank, {name: 100, "dataloader.step": rank, "rank": rank})
    convert(tmp_path / "in", tmp_path / "out", **options)
    assert same_bits(read(tmp_path / "out/model.safetensors"), small_model())


@pytest.mark.parametrize("kind", ["extra_state", "optim"])
def test_verls_other_files_show_a_rank_from_another_step(tmp_path, kind):
    folder = unpack("verl_fsdp2", tmp_path)
    for rank in range(6):
        step = 7 if rank == 4 else 9
        adam = {"state": {0: {"step": tensor(np.array(step, "float32"))}}}
        state = adam if kind == "optim" else {"lr_scheduler": {"last_epoch": step}}
        torch_save(state, folder / f"{kind}_world_size_6_rank_{rank}.pt")
    with pytest.raises(CheckpointError, match=r"rank_4\.pt are from different saves"):
        verify(folder)


@pytest.mark.parametrize("case", ["deepspeed_zero2", "deepspeed_zero3"])
def test_zero_ranks_with_different_adam_steps_are_refused(case, tmp_path):
    path, out = next(unpack(case, tmp_path).glob("*/*rank_1_*optim_states.pt")), io.BytesIO()
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(out, "w") as new:
        for it in old.infolist():
            is_step = "/data/" in it.filename and it.file_size == 4
            new.writestr(it.filename, struct.pack("<f", 77) if is_step else old.read(it))
    path.write_bytes(out.getvalue())
    with pytest.raises(CheckpointError, match=r"different saves.*step.* 77"):
        verify(tmp_path / "in")


def without_id(path):
    """Rewrite a rank's file as the first releases wrote them."""
    write(path, read(path))


@pytest.mark.parametrize("has_ids", [True, False])
def test_a_rank_file_from_another_save_is_never_loaded(tmp_path, monkeypatch, has_ids):
    for name, whole in (("a", WHOLE), ("b", -WHOLE)):
        shards = {rank: {"w": part} for rank, part in enumerate(np.split(whole, 2))}
        save_sharded(tmp_path / name, shards, rows(2))
    for path in () if has_ids else tmp_path.glob("*/rank*"):
        without_id(path)
    assert same_bits(load_sharded(tmp_path / "a", rows(8), rank=5), {"w": WHOLE[40:48]})
    shutil.copy(tmp_path / "b/rank-00001.safetensors", tmp_path / "a")
    if has_ids:
        monkeypatch.setattr(os, "preadv", lambda *_: pytest.fail("data was read"))
    with pytest.raises(CheckpointError, match=r"rank-00001.*checksum"):
        load_sharded(tmp_path / "a", rows(8), rank=5)


@pytest.mark.parametrize("has_ids", [True, False])
def test_the_same_for_stored_forms(tmp_path, has_ids):
    for name, sign in (("a", 1), ("b", -1)):
        model = {name: sign * array for name, array in MODEL.items()}
        convert(write(tmp_path / "in.safetensors", model), tmp_path / name, to=Rules(TURNED))
    shutil.copy(tmp_path / "b/rank-00001.safetensors", tmp_path / "a")
    for path in () if has_ids else tmp_path.glob("a/rank*"):
        without_id(path)
    layouts = {"a": Layout(ProcessMesh.from_shape([4]), [Shard(0)], shape=(4, 6))}
    with pytest.raises(CheckpointError, match=r"rank-00001.*checksum"):
        load_sharded(tmp_path / "a", layouts, rank=3)


def test_stored_ids_are_still_those_that_we_work_out(tmp_path):
    sample = ROOT / "tests/data/formats/checkpoint-v2-ids"
    convert(sample, tmp_path / "again", to=Rules(TURNED))
    assert stores.snapshot(tmp_path / "again") == stores.snapshot(sample)


def test_the_recorded_flipped_bit_is_found(tmp_path, fails):
    folder, words = unpack("bitflip", tmp_path), ["'lm_head.weight'", "pytorch_model.bin", "CRC"]
    fails(1, words, "verify", folder)
    fails(1, words, "convert", folder, tmp_path / "out", "--to", "llama-tp:tp=2")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("dcp_fsdp2_tp", "__1_0.distcp"),
        ("verl_fsdp2_tp", "*rank_1.pt"),
        ("deepspeed_zero2", "*/*rank_1_*optim*"),
        ("deepspeed_zero3", "*/*rank_1_*optim*"),
        ("universal_zero3", "*/zero/model.embed_tokens.weight/fp32.pt"),
    ],
)
def test_a_flipped_bit_inside_a_trainers_zip_is_found(case, pattern, tmp_path):
    path = next(unpack(case, tmp_path).glob(pattern))
    assert verify(tmp_path / "in").checksums
    raw = bytearray(path.read_bytes())
    weights = (
        a.tobytes() for n, a in read(tmp_path / "expected.safetensors").items() if a.ndim > 1
    )
    starts = (raw.find(data[at : at + 8]) for data in weights for at in range(0, len(data) - 8, 64))
    raw[next(at for at in starts if at > 0)] ^= 1
    path.write_bytes(raw)
    with pytest.raises(CheckpointError, match=f"{path.name} fails its checksum"):
        convert(tmp_path / "in", tmp_path / "out", merge=True)


@pytest.mark.parametrize("max_memory", [2**10, 2**30], ids=["tiny slabs", "whole"])
@pytest.mark.parametrize("flipped", [0, 100, 199, 250, 399])
def test_views_that_are_read_in_any_order_check_their_whole_storage(tmp_path, flipped, max_memory):
    flat = np.arange(400, dtype="float32") + 0.5
    storage, places = Storage(flat), [(200, (10, 10), (1, 10)), (100, (100,), (1,))]
    views = [Call("torch._utils._rebuild_tensor_v2", storage, *it, False, {}) for it in places]
    path = torch_save(dict(zip("ab", views)), tmp_path / "in/rank0.pt")
    rules = Rules({"mesh": "x=1", "tensors": {"*": "R"}})
    options = {"merge": True, "source": rules, "max_memory": max_memory}
    convert(path.parent, tmp_path / "out", **options)
    expected = {"a": flat[200:300].reshape(10, 10).T, "b": flat[100:200]}
    assert same_bits(read(tmp_path / "out/model.safetensors"), expected)
    path.write_bytes(path.read_bytes().replace(flat[flipped].tobytes(), b"oops"))
    with pytest.raises(CheckpointError, match="CRC"):
        convert(path.parent, tmp_path / "other", **options)


def test_a_zip_with_no_crcs_is_read_and_said_to_have_none(tmp_path):
    path = torch_save({"w": tensor(WHOLE)}, tmp_path / "model.pt")
    crc = struct.pack("<I", zipfile.crc32(WHOLE.tobytes()))
    path.write_bytes(rezipped(path.read_bytes()).replace(crc, bytes(4)))
    assert not verify(path).checksums


def test_what_a_memory_limit_writes_it_reads(tmp_path):
    config = {"hidden_size": 8, "moe_intermediate_size": 8, "num_experts": 48, "head_dim": 1}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "vocab_size": 64}
    config |= {"model_type": "qwen3_moe", "num_hidden_layers": 1, "intermediate_size": 8}
    model = {name: np.zeros(*spec) for name, spec in config_specs(config).items()}
    write(tmp_path / "in/model.safetensors", model)
    (tmp_path / "in/config.json").write_text(json.dumps(config))
    convert(tmp_path / "in", tmp_path / "out", to="vllm:tp=8", max_memory="1MiB")
    assert verify(tmp_path / "out", max_memory="1MiB").tensors == len(model)
    for to in ("vllm:replicas=16,tp=8", "auto:dp=16,tp=8"):
        with pytest.raises(PlanError, match="reading the output again needs"):
            convert(tmp_path / "in", tmp_path / "wide", to=to, max_memory="1MiB")
