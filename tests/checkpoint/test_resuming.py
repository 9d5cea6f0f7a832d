"""What `--as` writes, beside what real trainers wrote. .ci/checks/trainers has them load it.

In resumed.tar.xz, `in` is a run on 4 ranks, and `on-3` what its trainer saved after resuming on 3.
"""

import json

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, verify
from planner.checkpoint.output.trainers import dcp_files, rank_saves
from planner.files import recording_inputs
from tests.checkpoint import stores, trainers
from tests.checkpoint.unpickled import dcp_key_paths, dcp_load, torch_load
from tests.support.engines import engine_folder

MODEL_STATES = "global_step2/mp_rank_00_model_states.pt"
ZERO = ["stage-1-bf16", "stage-2-by-turns", "stage-2-aligned", "stage-3", "stage-3-sub-groups"]
VERL = ["fsdp1", "fsdp2-tied", "fsdp2-replicas"]


def saved_in(folder):
    files = sorted(folder.rglob("*.pt"))
    assert files
    found = {str(it.relative_to(folder)): torch_load(it.read_bytes()) for it in files}
    for saved in found.values():
        # DeepSpeed's own map of its buffers is wrong under this setting, and it never loads that.
        if saved.get("ds_config", {}).get("zero_optimization", {}).get("round_robin_gradients"):
            saved.get("optimizer_state_dict", {}).pop("param_slice_mappings", None)
    return found


@pytest.mark.parametrize("case", ZERO + VERL)
def test_a_run_for_other_ranks_is_what_its_trainer_saves_on_them(tmp_path, case):
    path, out = trainers.unpack(f"resumed/{case}", tmp_path), tmp_path / "out"
    target = "deepspeed:dp=3" if case in ZERO else "verl:dp=3,fsdp_size=3"
    assert convert(path, out, format=target).notes == ()
    assert saved_in(out) == saved_in(tmp_path / "on-3")
    if case in ZERO:
        assert (out / "latest").read_text() == "global_step2"
    else:
        assert json.loads((out / "fsdp_config.json").read_text())["world_size"] == 3
        assert (out / "huggingface/config.json").exists()


@pytest.mark.parametrize("case", ["stage-2-by-turns", "stage-3", "fsdp1"])
def test_a_way_through_more_ranks_than_are_written_at_once_loses_nothing(
    tmp_path, case, monkeypatch
):
    monkeypatch.setattr(rank_saves, "_MOST_OPEN", 3)
    path, name = (
        trainers.unpack(f"resumed/{case}", tmp_path),
        "deepspeed" if case in ZERO else "verl",
    )
    convert(path, tmp_path / "wide", format=f"{name}:dp=7")
    convert(tmp_path / "wide", tmp_path / "out", format=f"{name}:dp=3")
    assert saved_in(tmp_path / "out") == saved_in(tmp_path / "on-3")


def test_trainers_own_files_go_along_and_new_ranks_take_old_random_states_in_turn(tmp_path):
    path, out = trainers.unpack("trainer_deepspeed", tmp_path), tmp_path / "out"
    for rank in range(2):
        (path / f"rng_state_{rank}.pth").write_text(f"of {rank}")
    convert(path, out, format="deepspeed:dp=3")
    assert [(out / f"rng_state_{n}.pth").read_text() for n in range(3)] == ["of 0", "of 1", "of 0"]
    for name in ("config.json", "trainer_state.json", "scheduler.pt"):
        assert (out / name).read_bytes() == (path / name).read_bytes()


def test_an_unknown_object_is_copied_and_never_run(tmp_path):
    path, ran = trainers.unpack("resumed/stage-1-bf16", tmp_path), tmp_path / "ran"
    call = b"cos\nmkdir\nX%s%s\x85R" % (len(bytes(ran)).to_bytes(4, "little"), bytes(ran))
    key = b"X\x0a\0\0\0ds_version"
    trainers.replace_in_pickle(path / MODEL_STATES, key, b"X\x03\0\0\0odd" + call + key)
    convert(path, tmp_path / "out", format="deepspeed:dp=2")
    copied = torch_load((tmp_path / "out" / MODEL_STATES).read_bytes())["odd"]
    assert (copied["(class)"], copied["(args)"], ran.exists()) == ("os.mkdir", (str(ran),), False)


@pytest.mark.parametrize("version", ["0.13.5", "0.21.0"])
def test_a_version_of_deepspeed_that_was_not_tried_is_refused_by_name(tmp_path, version):
    path = trainers.unpack("resumed/stage-1-bf16", tmp_path)
    trainers.replace_in_pickle(path / MODEL_STATES, b"0.20.4", version.encode())
    with pytest.raises(PlanError, match=f"DeepSpeed '{version}'.*0.14 to 0.20"):
        convert(path, tmp_path / "out", format="deepspeed:dp=2")


def test_a_mesh_of_an_unknown_torch_is_refused(tmp_path):
    path = trainers.unpack("resumed/fsdp1", tmp_path)
    trainers.replace_in_pickle(path / "model_world_size_4_rank_1.pt", b"_thread_id", b"_novel_key")
    with pytest.raises(PlanError, match=r"_novel_key.*version of torch"):
        convert(path, tmp_path / "out", format="verl:dp=2")
    assert not (tmp_path / "out").exists()


def test_a_run_that_saved_only_its_configs_path_has_to_say_how_it_was_cut(tmp_path):
    path = trainers.unpack("resumed/stage-2-by-turns", tmp_path)
    trainers.replace_in_pickle(path / MODEL_STATES, b"ds_config", b"unknown_1")
    with pytest.raises(PlanError, match="deepspeed:dp=3,round_robin_gradients="):
        convert(path, tmp_path / "out", format="deepspeed:dp=3")
    convert(path, tmp_path / "out", format="deepspeed:dp=3,round_robin_gradients=1")
    found, expected = (saved_in(tmp_path / it) for it in ("out", "on-3"))
    assert all(found[name] == it for name, it in expected.items() if "optim" in name)


@pytest.mark.parametrize(
    ("case", "arguments", "words"),
    [
        ("deepspeed_zero2", ["--as", "zero"], ["dcp, megatron, deepspeed:dp=N, verl:dp=N"]),
        ("deepspeed_zero2", ["--as", "deepspeed"], ["number of ranks", "deepspeed:dp=4"]),
        ("deepspeed_zero2", ["--as", "deepspeed:dp=0"], ["number of ranks"]),
        ("deepspeed_zero2", ["--as", "deepspeed:dp=2,tp=2"], ["no setting 'tp'"]),
        ("deepspeed_zero2", ["--as", "deepspeed:dp=two"], ["dp=two"]),
        ("deepspeed_zero2", ["--as", "megatron:tp=2"], ["needs no degrees"]),
        ("deepspeed_zero2", ["--as", "dcp", "--merge"], ["give one of"]),
        ("deepspeed_zero2", ["--as", "deepspeed:dp=2", "--dtype", "bf16"], ["only the number"]),
        ("deepspeed_zero2", ["--as", "verl:dp=2"], ["verl's FSDP", "--hf"]),
        (
            "resumed/stage-2-by-turns",
            ["--as", "deepspeed:dp=3,round_robin_gradients=0"],
            ["has round_robin_gradients=1"],
        ),
        (
            "resumed/stage-2-aligned",
            ["--as", "deepspeed:dp=3,round_robin_gradients=1"],
            ["has round_robin_gradients=0"],
        ),
        ("deepspeed_no_zero", ["--as", "deepspeed:dp=2"], ["any number of ranks loads it"]),
        ("verl_fsdp2", ["--as", "deepspeed:dp=2"], ["ZeRO checkpoint", "--hf"]),
        ("verl_fsdp2_tp", ["--as", "verl:dp=2"], ["--as verl"]),
        ("resumed/fsdp2-replicas", ["--as", "verl:dp=3"], ["verl:dp=3,fsdp_size=3"]),
        ("megatron_torch_dist", ["--as", "megatron"], ["--config"]),
    ],
)
def test_what_cannot_be_written_is_refused(tmp_path, fails, case, arguments, words):
    fails(2, words, "convert", trainers.unpack(case, tmp_path), tmp_path / "out", *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("kind", ["optim", "extra_state"])
def test_a_lost_file_of_verls_is_an_error(tmp_path, kind):
    path = trainers.unpack("resumed/fsdp1", tmp_path)
    (path / f"{kind}_world_size_4_rank_3.pt").unlink()
    with pytest.raises(CheckpointError, match=f"{kind}_world_size_4_rank_3.pt,? is missing"):
        convert(path, tmp_path / "out", format="verl:dp=2")


def test_a_flipped_bit_in_a_moment_is_found(tmp_path):
    path = trainers.unpack("resumed/fsdp1", tmp_path)
    raw = (file := path / "optim_world_size_4_rank_2.pt").read_bytes()
    moment = torch_load(raw)["state"][1]["exp_avg_sq"].data
    file.write_bytes(raw.replace(moment, bytes([moment[0] ^ 1]) + moment[1:]))
    with pytest.raises(CheckpointError, match="checksum"):
        convert(path, tmp_path / "out", format="verl:dp=2")
    assert not (tmp_path / "out").exists()
    with pytest.raises(CheckpointError, match="checksum"):
        verify(path)


def test_force_replaces_a_step_whole_and_does_not_mix_two_of_verls(tmp_path):
    path, out = trainers.unpack("resumed/stage-3", tmp_path / "zero"), tmp_path / "out"
    convert(path, out, format="deepspeed:dp=5")
    (out / "notes.txt").write_text("mine")
    convert(path, out, format="deepspeed:dp=3", force=True)
    assert saved_in(out) == saved_in(tmp_path / "zero/on-3") and (out / "notes.txt").exists()
    path, out = trainers.unpack("resumed/fsdp1", tmp_path / "verl"), tmp_path / "actor"
    convert(path, out, format="verl:dp=2")
    with pytest.raises(PlanError, match="model_world_size_2"):
        convert(path, out, format="verl:dp=3", force=True)


def test_the_command_replaces_a_run_that_has_other_files_beside_it(tmp_path):
    path, out = trainers.unpack("resumed/stage-3", tmp_path), tmp_path / "out"
    convert(path, out, format="deepspeed:dp=2")
    (out / "notes.txt").write_text("mine")
    with recording_inputs():  # as every command does
        convert(path, out, format="deepspeed:dp=3", force=True)
    assert saved_in(out) == saved_in(tmp_path / "on-3") and (out / "notes.txt").exists()


def test_force_does_not_leave_megatrons_files_to_describe_another_format(tmp_path):
    path, out = engine_folder("megatron-mixtral-ep2") / "hf", tmp_path / "out"
    convert(path, out, format="megatron")
    convert(path, out, format="megatron", force=True)
    with pytest.raises(PlanError, match=r"has common\.pt, metadata\.json, which"):
        convert(path, out, format="dcp", force=True)
    for name in ("common.pt", "metadata.json"):
        (out / name).unlink()
    convert(path, out, format="dcp", force=True)
    assert "lm_head.weight" in dcp_load(out)[0]


@pytest.mark.parametrize(
    ("case", "target", "names"),
    [
        ("trainer_deepspeed", "deepspeed", ["global_step2/loader_0.json", "train_args.yaml"]),
        ("resumed/fsdp1", "verl", ["ema.json"]),
    ],
)
def test_a_scripts_own_files_are_not_lost_in_silence(tmp_path, monkeypatch, case, target, names):
    path = trainers.unpack(case, tmp_path)
    monkeypatch.chdir(tmp_path)
    assert convert(path.name, "plain", format=f"{target}:dp=3").notes == ()
    for name in names:
        (path / name).write_text("{}")
    (note,) = convert(path.name, "out", format=f"{target}:dp=3").notes
    assert all(name in note for name in names) and note.count("'") == 2 * len(names)


def test_verls_data_loader_is_not_lost_in_silence(tmp_path):
    trainers.unpack("resumed/fsdp1", tmp_path / "step").rename(tmp_path / "step/actor")
    (tmp_path / "step/data.pt").touch()
    (note,) = convert(tmp_path / "step/actor", tmp_path / "out", format="verl:dp=2").notes
    assert "step/data.pt" in note


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(dcp_files, "CHUNK_BYTES", 700)
    monkeypatch.setattr(dcp_files, "FILE_BYTES", 30000)


def test_dcp_keeps_the_names_and_the_values_of_a_trainers_state(tmp_path, small_chunks):
    path, out = trainers.unpack("dcp_optimizer", tmp_path), tmp_path / "out"
    assert convert(path, out, format="dcp").files > 1
    (tensors, values), expected = dcp_load(out), dcp_load(path)
    assert stores.same_bits(tensors, expected[0]) and values == expected[1] and values
    convert(out, tmp_path / "merged", merge=True)
    assert stores.same_bits(stores.read(tmp_path / "merged/model.safetensors"), tensors)


def test_dcp_keeps_how_the_state_dict_was_nested(tmp_path):
    path = trainers.unpack("dcp_optimizer", tmp_path)
    convert(path, tmp_path / "out", format="dcp")
    saved = dcp_key_paths(path)
    assert dcp_key_paths(tmp_path / "out") == saved
    top = max(saved.values(), key=len)[0]
    convert(path, tmp_path / "bare", format="dcp", strip_prefix=top)
    found = dcp_key_paths(tmp_path / "bare")
    bare = {name: keys for name, keys in found.items() if name not in saved}
    assert bare and all((top, *keys) == saved[f"{top}.{name}"] for name, keys in bare.items())


def test_dcp_nests_zeros_optimizer_as_torch_does(tmp_path):
    convert(trainers.unpack("resumed/stage-3", tmp_path), tmp_path / "out", format="dcp")
    paths = dcp_key_paths(tmp_path / "out")
    assert paths["optimizer.param_groups.0.lr"] == ("optimizer", "param_groups", 0, "lr")
    assert "optimizer" not in paths
    moments = [keys for name, keys in paths.items() if name.endswith(".exp_avg")]
    assert moments and all(it[:2] == ("optimizer", "state") and it[2] in paths for it in moments)


def test_dcp_of_a_saved_model_has_the_keys_of_its_state_dict(tmp_path, small_chunks):
    path = engine_folder("vllm-mixtral-tp2") / "hf"
    convert(path, tmp_path / "out", format="dcp")
    found, saved = dcp_load(tmp_path / "out")[0], stores.read(path / "model.safetensors")
    stack, old = found["model.layers.1.mlp.experts.gate_up_proj"], "model.layers.1.block_sparse_moe"
    parts = [saved[f"{old}.experts.2.{name}.weight"] for name in ("w1", "w3")]
    assert np.array_equal(stack[2], np.concatenate(parts))
    assert np.array_equal(found["model.layers.1.mlp.gate.weight"], saved[f"{old}.gate.weight"])
    assert not any("block_sparse_moe" in name for name in found)
    convert(path, tmp_path / "kept", format="dcp:keep_names=1")
    assert stores.same_bits(dcp_load(tmp_path / "kept")[0], saved)


def test_dcp_gives_a_tied_head_its_key(tmp_path):
    path = engine_folder("vllm-qwen2-tied-tp2") / "hf"
    convert(path, tmp_path / "out", format="dcp")
    saved = stores.read(path / "model.safetensors")
    head = {"lm_head.weight": saved["model.embed_tokens.weight"]}
    assert stores.same_bits(dcp_load(tmp_path / "out")[0], saved | head)


@pytest.mark.parametrize("case", ["llama-tied-tp2-pp2", "mixtral-ep2", "qwen3moe-tp2-ep2"])
def test_megatron_has_all_that_megatron_saves_of_that_model(tmp_path, case):
    folder, out = engine_folder(f"megatron-{case}"), tmp_path / "out"
    convert(folder / "hf", out, format="megatron")
    (tensors, values), (expected, objects) = dcp_load(out), dcp_load(folder / "dist_ckpt")
    rows = json.loads((folder / "hf/config.json").read_text())["vocab_size"]
    for name, array in expected.items():
        is_padded = name.startswith(("embedding.", "output_layer."))
        assert np.array_equal(tensors[name], array[:rows] if is_padded else array), name
    assert objects.keys() <= values.keys()
    backends = (
        json.loads((it / "metadata.json").read_text()) for it in (out, folder / "dist_ckpt")
    )
    assert next(backends) == next(backends)
    convert(out, tmp_path / "hf", hf=True, source="megatron")
    found, saved = (stores.read(it / "hf/model.safetensors") for it in (tmp_path, folder))
    assert stores.same_bits(found, saved)


def test_megatrons_interleaved_order_is_never_guessed(tmp_path):
    path, out = engine_folder("megatron-mixtral-ep2") / "hf", tmp_path / "out"
    convert(path, out, format="megatron:rotary_interleaved=1")
    convert(out, tmp_path / "hf", hf=True, source="megatron")
    found, saved = (stores.read(it / "model.safetensors") for it in (tmp_path / "hf", path))
    assert stores.same_bits(found, saved)
    with pytest.raises(PlanError, match="rotary_interleaved=1 if the new run has it"):
        convert(out, tmp_path / "again", format="megatron", source="megatron")
    convert(path, tmp_path / "plain", format="megatron")
    for setting, twin in enumerate([tmp_path / "plain", out]):
        again = tmp_path / f"again-{setting}"
        convert(out, again, format=f"megatron:rotary_interleaved={setting}", source="megatron")
        assert stores.same_bits(dcp_load(again)[0], dcp_load(twin)[0])
    assert not stores.same_bits(dcp_load(out)[0], dcp_load(tmp_path / "plain")[0])


def test_megatron_refuses_quantised_weights(tmp_path):
    with pytest.raises(PlanError, match=r"quantised|scale"):
        convert(engine_folder("vllm-llama-fp8-tp2") / "hf", tmp_path / "out", format="megatron")
