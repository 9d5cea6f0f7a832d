"""Checkpoints of torch, DeepSpeed and Paddle merge to the bit, and damaged ones are refused."""

import json
import os
import shutil
import zipfile

import numpy as np
import pytest

from planner.checkpoint.budget import Budget
from planner.checkpoint.chunks.contents import Contents
from planner.checkpoint.formats import torch_distributed
from tests.checkpoint import stores, trainers
from tests.checkpoint.trainers import Call, tensor, torch_save, unpack

CASES = ["bin_tied", "dcp_bf16", "dcp_fsdp2", "dcp_fsdp2_tp", "dcp_hsdp", "dcp_optimizer"]
CASES += ["deepspeed_zero2", "deepspeed_zero3", "hf_fsdp2_tp", "hf_hsdp", "paddle_dist"]
CASES += ["paddle_pdparams", "verl_fsdp2", "verl_fsdp2_tp", "verl_fsdp2_tp_odd"]
ZERO2 = "global_step1/zero_pp_rank_{}_mp_rank_00_optim_states.pt"
ZERO3 = "global_step1/bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
ZERO_MODEL = "global_step1/mp_rank_00_model_states.pt"
VERL = "model_world_size_6_rank_{}.pt"
SIX = np.arange(6, dtype="float32")


@pytest.fixture
def merged(tmp_path):
    def merge(path, *options):
        assert stores.reshard("convert", path, tmp_path / "out", "--merge", *options) == 0
        return stores.read(tmp_path / "out/model.safetensors")

    return merge


@pytest.fixture
def refused(tmp_path, capsys):
    def check(path, *words):
        assert stores.reshard("convert", path, tmp_path / "out", "--merge") in (1, 2)
        error = capsys.readouterr().err
        assert all(word in error for word in words), error
        assert not (tmp_path / "out").exists()

    return check


@pytest.mark.parametrize("case", CASES)
def test_a_recorded_case_merges_to_the_bit(case, tmp_path, merged):
    found = merged(unpack(case, tmp_path))
    assert stores.same_bits(found, stores.read(tmp_path / "expected.safetensors"))


def test_the_values_that_are_not_tensors_are_kept(tmp_path):
    torch_distributed.read(str(unpack("dcp_optimizer", tmp_path)), contents := Contents(Budget()))
    contents.inputs.close()
    assert contents.values == json.loads((tmp_path / "about.json").read_text())["non_tensor_values"]


def test_megatrons_torch_dist_has_its_layers_stacked(tmp_path, merged):
    found = merged(unpack("megatron_torch_dist", tmp_path))["decoder.layers.mlp.linear_fc2.weight"]
    model = stores.read(tmp_path / "hf.safetensors")
    layers = [model[name] for name in sorted(model) if "down_proj" in name]
    assert np.array_equal(found, np.stack(layers))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("dcp_fsdp2", "__5_0.distcp"),
        ("dcp_hsdp", ".metadata"),
        ("deepspeed_zero2", ZERO2.format(2)),
        ("deepspeed_zero2", ZERO_MODEL),
        ("deepspeed_zero3", ZERO3.format(0)),
        ("deepspeed_zero3", "global_step1/zero_pp_rank_0_mp_rank_00_model_states.pt"),
        ("hf_fsdp2_tp", "shard-00002-model-00001-of-00001.safetensors"),
        ("paddle_dist", "3_0.distcp"),
        ("paddle_dist", "0.metadata"),
        ("verl_fsdp2", VERL.format(5)),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "truncated"])
def test_a_lost_or_cut_file_is_named(case, name, fault, tmp_path, refused):
    path = unpack(case, tmp_path) / name
    path.unlink() if fault == "missing" else os.truncate(path, path.stat().st_size * 2 // 3)
    refused(tmp_path / "in", path.name, fault)


@pytest.mark.parametrize(
    ("case", "pattern", "words"),
    [
        ("verl_fsdp2_tp", VERL, "tensor '"),
        ("deepspeed_zero2", ZERO2, "not rank 1's file"),
        ("deepspeed_zero3", ZERO3, "not rank 1's file"),
    ],
)
def test_one_ranks_file_in_anothers_place(case, pattern, words, tmp_path, refused):
    folder = unpack(case, tmp_path)
    shutil.copy(folder / pattern.format(0), folder / pattern.format(1))
    refused(folder, words)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("verl_fsdp2", VERL.format(0)),
        ("dcp_bf16", "__0_0.distcp"),
        ("paddle_dist", "0_0.distcp"),
        ("deepspeed_zero3", ZERO3.format(0)),
    ],
)
def test_one_ranks_file_is_not_taken_for_the_model(case, name, tmp_path, refused):
    refused(unpack(case, tmp_path) / name, "folder")


@pytest.mark.parametrize(
    ("case", "name", "old", "new", "words"),
    [
        ("dcp_bf16", ".metadata", b"__1_0.distcp", b"../_0.distcp", "outside its folder"),
        ("dcp_bf16", ".metadata", b"\x08bfloat16", b"\x07float16", "F16"),
        ("paddle_dist", "0.metadata", b"1_0.distcp", b"/_0.distcp", "outside its folder"),
        ("paddle_dist", "1_0.distcp", b"\x02f4", b"\x02i4", "the metadata says F32"),
        ("paddle_pdparams", "model_state.pdparams", b"\x02f4", b"\x02f8", "elements of F64"),
        ("paddle_pdparams", "model_state.pdparams", b"\x8c\x01<", b"\x8c\x01>", "'>f4'"),
        ("verl_fsdp2", VERL.format(1), b"\nShard\n", b"\nPartial\n", "placed as"),
        ("verl_fsdp2", VERL.format(1), b"K\x07K\x10\x86", b"K\x06K\x10\x86", "shard of [6, 16]"),
        (
            "deepspeed_zero2",
            ZERO_MODEL,
            b"\r\0\0\0mp_world_size",
            b"\x0b\0\0\0num_experts",
            "expert",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_edited_pickle_is_refused(case, name, old, new, words, tmp_path, refused):
    trainers.replace_in_pickle(unpack(case, tmp_path) / name, old, new)
    refused(tmp_path / "in", words)


@pytest.mark.parametrize("name", ["mp_rank_01_model_states.pt", "layer_01-model_states.pt"])
def test_zero_with_model_parallelism_is_refused(name, tmp_path, refused):
    (unpack("deepspeed_zero2", tmp_path) / "global_step1" / name).touch()
    refused(tmp_path / "in", name, "ds_to_universal.py")


def test_paths_stay_inside_the_folder(tmp_path, refused):
    folder = unpack("deepspeed_zero2", tmp_path)
    (folder / "global_step1").rename(tmp_path / "elsewhere")
    (folder / "latest").write_text("../elsewhere")
    refused(folder, "outside its folder")
    (folder / "latest").write_text("link")
    (folder / "link").symlink_to(tmp_path / "elsewhere")
    refused(folder, "outside its folder")


@pytest.mark.parametrize("stage", [1, 3])
def test_zero_with_frozen_parameters_buffers_and_sub_groups(stage, tmp_path, merged):
    def flat(*numbers):
        return tensor(np.array(numbers, "float32"))

    if stage == 1:  # a = 1 2 3 and b = 4 5, with one element between them
        key, buffers = "single_partition_of_fp32_groups", [[flat(1, 2, 3, 0)], [flat(4, 5)]]
        frozen = [flat(6, 7, 8)]
    else:
        key, buffers = "fp32_flat_groups", [[flat(1, 2), flat(4)], [flat(3, 0), flat(5)]]
        frozen = [flat(6, 7), flat(8, 0)]
    for rank in range(2):
        state = {"zero_stage": stage, "partition_count": 2, key: buffers[rank]}
        state["param_alignment_paddings"] = [[1, 0]]
        torch_save({"optimizer_state_dict": state}, tmp_path / ZERO2.format(rank))
    for rank, fragment in enumerate(frozen):
        state = {
            "module": {"a": flat(), "mean": flat(9)},
            "buffer_names": ["mean"],
            "param_shapes": [{"a": (3,), "b": (1, 2)}],
            "frozen_param_shapes": {"frozen": (3,)},
            "frozen_param_fragments": {"frozen": fragment},
            "shared_params": {"tied": "frozen"},
        }
        name = f"zero_pp_rank_{rank}_" * (stage == 3) + "mp_rank_00_model_states.pt"
        torch_save(state, tmp_path / "global_step1" / name)
    found = {name: it.tolist() for name, it in merged(tmp_path / "global_step1").items()}
    assert found.pop("frozen") == found.pop("tied") == [6, 7, 8]
    assert found == {"a": [1, 2, 3], "b": [[4, 5]], "mean": [9]}


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (tensor(SIX, 1), "outside its storage"),
        (tensor(SIX, 0, (2, 3), (4, 1)), "outside its storage"),
        (tensor(SIX, 5, (6,), (-1,)), "should be a count"),
        (tensor(SIX, 0, (2, 3), (1,)), "strides [1]"),
        (tensor(SIX, 0, (2**40,), (0,)), "swells"),
        (tensor(SIX, 0, None, None, {"neg": True}), "resolve_neg"),
        (Call("torch._utils._rebuild_qtensor"), "never run"),
        (Call("torch._utils._rebuild_tensor_v2", Call("harm.do"), 0, (), ()), "harm.do"),
        (Call("models.Net", tensor(SIX)), "state_dict()"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_tensor_is_refused(value, words, tmp_path, refused):
    refused(torch_save({"w": value}, tmp_path / "in/model.pt"), words)


def test_an_unknown_object_beside_the_tensors_is_named(tmp_path, merged, capsys):
    state = {"model": {"w": tensor(SIX, 1, (2, 2), (1, 3))}, "trainer_args": Call("harm.do")}
    assert merged(torch_save(state, tmp_path / "in/a.pt"))["model.w"].tolist() == [[1, 4], [2, 5]]
    assert "trainer_args" in "".join(capsys.readouterr())


def test_a_compressed_or_altered_zip_is_refused(tmp_path, refused):
    path = torch_save({"weight": tensor(SIX)}, tmp_path / "in/model.pt")
    raw = path.read_bytes()
    path.write_bytes(trainers.rezipped(raw, compression=zipfile.ZIP_DEFLATED))
    refused(path, "compressed")
    path.write_bytes(raw.replace(b"weight", b"height"))
    refused(path, "checksum")


@pytest.mark.parametrize("dtype", ["int32", "uint32", "float32"])
def test_a_dtype_that_is_named_beside_the_storage(dtype, tmp_path, merged):
    view = trainers.Storage(SIX), 0, (6,), (1,), False, {}, trainers.stand_in(f"torch.{dtype}")
    path = torch_save({"w": Call("torch._utils._rebuild_tensor_v3", *view)}, tmp_path / "in/a.pt")
    assert stores.same_bits(merged(path), {"w": SIX.view(dtype)})


def test_a_zip_with_64_bit_fields(tmp_path, merged, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 30)
    path = torch_save({"w": tensor(SIX)}, tmp_path / "in/model.pt")
    assert b"PK\x06\x06" in path.read_bytes()
    assert merged(path)["w"].tolist() == SIX.tolist()


def test_parts_with_an_index(tmp_path, merged, refused):
    files = {name: f"pytorch_model-0000{n}-of-00002.bin" for n, name in enumerate("ab", 1)}
    (folder := tmp_path / "in").mkdir()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    torch_save({"a": tensor(SIX)}, folder / files["a"])
    refused(folder, files["b"], "missing")
    torch_save({"b": tensor(-SIX)}, folder / files["b"])
    assert stores.same_bits(merged(folder), {"a": SIX, "b": -SIX})


def test_plain_per_rank_files_need_rules(tmp_path, merged, refused):
    model = stores.small_model()
    for rank in range(2):
        shards = stores.small_shards(model, rank, 2)
        state = {name: tensor(shard.copy()) for name, shard in shards.items()}
        torch_save(state, tmp_path / f"in/rank_{rank}.pt")
    refused(tmp_path / "in", "--from")
    assert stores.same_bits(
        merged(tmp_path / "in", "--from", stores.small_rules(tmp_path, 2)), model
    )


@pytest.mark.parametrize("share", [False, True])
def test_long_chunk_lists_are_read_exactly(share, tmp_path):
    """Across frames, batches of 1,000, every size of integer, and references into the memo."""

    def stretch(number, rank):
        return 37 * rank << 14 * number, 1 + rank

    (tmp_path / ".metadata").write_bytes(trainers.dcp_metadata(3, 400, stretch, share))
    for rank in range(400):
        (tmp_path / f"__{rank}_0.distcp").touch()
    torch_distributed.read(str(tmp_path), contents := Contents(Budget(), need_data=False))
    contents.inputs.close()
    for number in range(3):
        assert [
            (
                os.path.basename(contents.inputs.paths[it.file]),
                it.start,
                it.shape,
                it.offset,
                it.length,
            )
            for it in contents.tensors[f"t{number}"]
        ] == [(f"__{r}_0.distcp", (2 * r, 0), (2, 3), *stretch(number, r)) for r in range(400)]
