"""A path means one checkpoint: a trainer's folder is read as it lies, and no file hides another."""

import json
import re
import shutil

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, read_shapes, verify
from planner.model import Rules
from tests.checkpoint.stores import read, same_bits, small_model, snapshot, write
from tests.checkpoint.test_wholeness import CONFIG, llama, saved
from tests.checkpoint.trainers import Call, tensor, torch_save, unpack
from tests.support.engines import engine_folder, recording

HEAD = {"v_head.summary.weight": np.ones((1, 4), "float32")}


def merged(path, out, **options):
    convert(path, out, **options or {"merge": True})
    return read(out / "model.safetensors")


def pickled(model, path):
    return torch_save({name: tensor(array) for name, array in model.items()}, path)


@pytest.mark.parametrize(
    "case",
    ["dcp_safetensors", "dcp_no_collectives", "deepspeed_no_zero", "trainer_deepspeed"]
    + ["universal_zero2", "universal_zero3", "universal_tp2"],
)
def test_a_trainers_folder_merges_to_the_bit(case, tmp_path):
    found = merged(unpack(case, tmp_path), tmp_path / "out")
    assert same_bits(found, read(tmp_path / "expected.safetensors"))


@pytest.mark.parametrize("case", ["trainer_fsdp2", "trainer_bert"])
def test_trainers_sharded_folder_gives_the_models_own_names(case, tmp_path):
    folder, options = unpack(case, tmp_path), {"hf": True, "unchecked": case == "trainer_bert"}
    found = merged(folder, tmp_path / "out", config=tmp_path / "config.json", **options)
    assert same_bits(found, read(tmp_path / "expected.safetensors"))


@pytest.mark.parametrize(
    "case", ["dcp_bf16", "verl_fsdp2", "deepspeed_zero3", "hf_hsdp", "paddle_dist"]
)
@pytest.mark.parametrize("other", ["value_head.safetensors", "model.safetensors", "last.ckpt"])
def test_other_weights_never_hide_a_trainers_and_either_can_be_chosen(case, other, tmp_path):
    folder = unpack(case, tmp_path)
    (write if other.endswith("tensors") else lambda p, m: pickled(m, p))(folder / other, HEAD)
    with pytest.raises(PlanError, match="more than one set of weights") as caught:
        verify(folder)
    trainers, others = re.findall(rf"{re.escape(str(folder))}/[^ ;]+", str(caught.value))
    assert same_bits(merged(trainers, tmp_path / "a"), read(tmp_path / "expected.safetensors"))
    assert same_bits(merged(others, tmp_path / "b", merge=True, allow_partial=True), HEAD)


@pytest.mark.parametrize("below", ["dcp", "step-100", "checkpoint-100"])
def test_a_file_hides_no_trainers_folder_below_it(tmp_path, below):
    write(tmp_path / "run/model.safetensors", small_model())
    unpack("dcp_bf16", tmp_path).rename(tmp_path / "run" / below)
    if below == "checkpoint-100":  # as Trainer leaves its last model
        assert same_bits(merged(tmp_path / "run", tmp_path / "out"), small_model())
        return
    with pytest.raises(PlanError, match=rf"{below} and .*model\.safetensors"):
        verify(tmp_path / "run")


def test_a_file_hides_no_files_of_ranks(tmp_path):
    for name in ("model", "rank0", "rank1"):
        write(tmp_path / f"{name}.safetensors", {name: np.ones(2)})
    with pytest.raises(PlanError, match=r"model\.safetensors.*rank0.*--from"):
        verify(tmp_path)


def test_variants_of_one_file_are_one_model_unless_their_shapes_differ(tmp_path):
    model = small_model()
    write(tmp_path / "in/unet.safetensors", model)
    write(tmp_path / "in/unet.fp16.safetensors", {n: a.astype("f2") for n, a in model.items()})
    assert same_bits(merged(tmp_path / "in", tmp_path / "out"), model)
    pickled({"up.weight": np.vstack([model["up.weight"]] * 2)}, tmp_path / "in/unet.bin")
    with pytest.raises(PlanError, match="not one model"):
        verify(tmp_path / "in")


def test_trainers_own_file_is_read_for_an_adapter_or_without_master_weights(tmp_path):
    folder = unpack("trainer_deepspeed", tmp_path)
    copy = read(folder / "model.safetensors")
    for path in folder.glob("*/*optim_states.pt"):
        path.rename(tmp_path / path.name)
    assert same_bits(merged(folder, tmp_path / "a"), copy)
    for path in tmp_path.glob("*optim_states.pt"):
        path.rename(folder / "global_step2" / path.name)
    (folder / "model.safetensors").unlink()
    adapter = {"base_model.model.fc.lora_A.weight": np.ones((2, 4))}
    write(folder / "adapter_model.safetensors", adapter)
    assert same_bits(merged(folder, tmp_path / "b"), adapter)


def test_what_trainers_save_beside_the_weights_is_no_rival(tmp_path):
    folder = unpack("dcp_bf16", tmp_path)
    for name in ("optimizer.pt", "optim_rank0.pt", "rng_state_0.pth"):
        pickled(HEAD, folder / name)
    for name in ("data.pt", "loader_rank_0.pt"):
        torch_save({"seen": tensor(np.ones(3, "float32")), "args": Call("a.B")}, folder / name)
    (folder / "tokenizer.bin").write_bytes(b"no pickle")
    assert same_bits(merged(folder, tmp_path / "out"), read(tmp_path / "expected.safetensors"))


def test_a_snapshot_in_several_formats_is_read_unless_they_differ(tmp_path):
    folder, model = tmp_path / "in", small_model()
    write(folder / "model.safetensors", half := {n: a.astype("f2") for n, a in model.items()})
    pickled(model, folder / "pytorch_model.bin")
    (folder / "consolidated.00.pth").write_text("version https://git-lfs.github.com/spec/v1")
    (folder / "latest").write_text("global_step5")  # uploaded without its step
    assert same_bits(merged(folder, tmp_path / "a"), half)
    pickled({f"module.{n}": a for n, a in small_model(1).items()}, folder / "pytorch_model.bin")
    with pytest.raises(PlanError, match=r"model\.safetensors and .*pytorch_model\.bin are not one"):
        verify(folder)
    assert same_bits(merged(folder / "model.safetensors", tmp_path / "b"), half)


def test_a_stale_file_does_not_hide_an_index(tmp_path):
    write(tmp_path / "model.safetensors", small_model(1))
    write(part := tmp_path / "model-00001-of-00001.safetensors", small_model())
    index = {"weight_map": dict.fromkeys(small_model(), part.name)}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(PlanError, match="not one model"):
        verify(tmp_path)


def test_a_small_file_hides_no_whole_model(tmp_path):
    write(tmp_path / "value_head.safetensors", HEAD)
    pickled(small_model(), tmp_path / "pytorch_model.bin")
    with pytest.raises(PlanError, match=r"value_head.* and .*pytorch_model"):
        read_shapes(tmp_path)
    write(tmp_path / "model.safetensors", small_model())
    assert "value_head.safetensors" in verify(tmp_path).notes[0]
    write(tmp_path / "adapter_model.safetensors", {"up.lora_A.weight": np.ones((2, 4))})
    with pytest.raises(PlanError, match="is an adapter"):
        verify(tmp_path)


def test_trainers_copy_beside_deepspeeds_step(tmp_path):
    folder = unpack("trainer_deepspeed", tmp_path)
    copy = read(file := folder / "model.safetensors")
    write(file, {name: np.zeros(0, array.dtype) for name, array in copy.items()})
    assert same_bits(merged(folder, tmp_path / "a"), read(tmp_path / "expected.safetensors"))
    with pytest.raises(CheckpointError, match="empty placeholder"):
        verify(file)
    write(file, {name: -array for name, array in copy.items()})
    with pytest.raises(PlanError, match="not one model"):
        verify(folder)
    next(folder.glob("*/*rank_1_*optim*")).unlink()
    with pytest.raises(CheckpointError, match=r"rank 1's file.*or give .*model\.safetensors"):
        verify(folder)


@pytest.mark.parametrize(("tracker", "step"), [("10\n", "iter_0000010"), ("release", "release")])
def test_megatrons_run_gives_its_last_iteration(tmp_path, tracker, step):
    name, run = "megatron-llama-tp2", tmp_path / "run"
    shutil.copytree(engine_folder(name) / "dist_ckpt", run / step)
    (run / "iter_0000020").mkdir()  # a save that never finished
    options = {"merge": True, "source": "megatron", "config": engine_folder(name) / "hf"}
    with pytest.raises(PlanError, match=f"such as .*{step}"):
        convert(run, tmp_path / "out", **options)
    (run / "latest_checkpointed_iteration.txt").write_text(tracker)
    assert same_bits(merged(run, tmp_path / "out", **options), recording(name)[2])
    (run / "latest_checkpointed_iteration.txt").write_text("30")
    with pytest.raises(CheckpointError, match="iter_0000030 as its last step"):
        convert(run, tmp_path / "other", **options)


def test_verls_run_gives_its_actor_and_that_ones_config(tmp_path):
    (step := tmp_path / "run/global_step_4").mkdir(parents=True)
    actor = unpack("verl_fsdp2", tmp_path).rename(step / "actor")
    (actor / "huggingface").mkdir()
    (actor / "config.json").rename(actor / "huggingface/config.json")
    torch_save({"steps": 3}, step / "data.pt")
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("4")
    for number, path in enumerate([step, step.parent]):
        found = merged(path, out := tmp_path / f"out{number}")
        assert same_bits(found, read(tmp_path / "expected.safetensors"))
        assert (out / "config.json").exists()
    shutil.copytree(actor, step / "critic")
    with pytest.raises(PlanError, match=r"actor and .*critic"):
        verify(step)


@pytest.mark.parametrize(
    ("model", "config", "words"),
    [
        ({}, None, "no tensors"),
        (HEAD, CONFIG, "none of its tensors"),
        (HEAD, CONFIG | {"model_type": "novel"}, "none of its tensors"),
        ({f"optimizer.{n}.exp_avg": a for n, a in llama().items()}, CONFIG, "only an optimizer's"),
    ],
)
def test_no_result_is_empty_or_without_its_model(tmp_path, sharded, model, config, words):
    before = snapshot(sharded)
    with pytest.raises(CheckpointError, match=words):
        convert(saved(tmp_path / "bad", model, config), sharded, merge=True, force=True)
    assert snapshot(sharded) == before
    if model:
        found = merged(tmp_path / "bad", tmp_path / "out", merge=True, allow_partial=True)
        assert same_bits(found, model)


def test_rules_that_drop_everything_write_nothing(tmp_path, plain):
    with pytest.raises(PlanError, match="no tensor"):
        convert(
            plain, tmp_path / "o", to=Rules({"mesh": "x=2", "tensors": {"*": "R"}, "drop": "*"})
        )
    assert not (tmp_path / "o").exists()


def test_a_flat_parameter_is_refused_and_rules_take_it_apart(tmp_path):
    folder, model = unpack("fsdp1_local", tmp_path), read(tmp_path / "expected.safetensors")
    with pytest.raises(CheckpointError, match="flat parameter of FSDP1"):
        verify(folder)
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [f"mlp.{x}_proj" for x in ("gate", "up")]
    layer += ["mlp.down_proj", "input_layernorm", "post_attention_layernorm"]
    order = ["model.embed_tokens", *(f"model.layers.0.{it}" for it in layer), "model.norm"]
    shapes = {f"{it}.weight": model[f"{it}.weight"].shape for it in (*order, "lm_head")}
    stored = {"_flat_param": {"of": "*", "flat": "x"}}
    rules = Rules({"mesh": "x=1", "tensors": {"*": "R"}, "stored": stored, "shapes": shapes})
    assert same_bits(merged(folder, tmp_path / "out", merge=True, source=rules), model)


@pytest.mark.parametrize("below", ["", "items", "100/items"])
def test_orbax_is_refused_by_name(tmp_path, below):
    (tmp_path / below).mkdir(parents=True, exist_ok=True)
    (tmp_path / below / "_METADATA").write_text("{}")
    with pytest.raises(PlanError, match="is an Orbax checkpoint"):
        load_sharded(tmp_path, {}, rank=0)


@pytest.mark.parametrize(
    ("case", "pattern"),
    [
        ("dcp_no_collectives", "__1.metadata"),
        ("dcp_no_collectives", "__0_0.distcp"),
        ("universal_zero2", "*/zero/model.embed_tokens.weight/fp32.pt"),
    ],
)
def test_a_lost_file_is_named(case, pattern, tmp_path):
    (lost := next(unpack(case, tmp_path).glob(pattern))).unlink()
    with pytest.raises(CheckpointError, match=f"{lost.name},? is missing"):
        verify(tmp_path / "in")


def test_zero_without_its_master_weights_is_not_taken_for_no_zero(tmp_path):
    for path in unpack("deepspeed_zero2", tmp_path).glob("*/*optim_states.pt"):
        path.unlink()
    with pytest.raises(CheckpointError, match="master weights are missing"):
        verify(tmp_path / "in")
