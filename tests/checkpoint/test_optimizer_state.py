"""An optimizer's state is read, follows its parameters, or is said to be lost."""

import json

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert
from tests.checkpoint import stores, trainers
from tests.checkpoint.unpickled import dcp_load, torch_load
from tests.support.engines import engine_folder

MOMENTS, LOST = ("exp_avg", "exp_avg_sq"), "training cannot resume from the output"


def merged(path, out, **options):
    convert(path, out, merge=True, **options)
    return stores.read(out / "model.safetensors")


def test_zeros_moments_are_those_of_ds_to_universal(tmp_path):
    path = trainers.unpack("resumed/universal-moments", tmp_path)
    expected = stores.read(tmp_path / "expected.safetensors")
    expected = {f"optimizer.state.{n}" if "exp_avg" in n else n: it for n, it in expected.items()}
    convert(path, tmp_path / "dcp", format="dcp")
    tensors, values = dcp_load(tmp_path / "dcp")
    for found in (tensors, merged(path, tmp_path / "merged", optimizer=True)):
        steps = [found.pop(name) for name in list(found) if name.endswith(".step")]
        assert stores.same_bits(found, expected) and set(map(float, steps)) == {2}
    assert "model.norm.weight" in values["optimizer.param_groups.1.params"]


def test_verls_moments_are_the_same_under_fsdp1_as_under_fsdp2(tmp_path):
    """Both runs had the same model and data. Under FSDP2 a rank's file has rows of each moment."""
    path = trainers.unpack("resumed/fsdp2-replicas", tmp_path / "2")
    names = [
        n for n in torch_load((path / "model_world_size_4_rank_0.pt").read_bytes()) if "." in n
    ]
    ranks = [torch_load((path / f"optim_world_size_4_rank_{n}.pt").read_bytes()) for n in (0, 1)]
    second = merged(path, tmp_path / "second", optimizer=True)
    first = merged(
        trainers.unpack("resumed/fsdp1", tmp_path / "1"), tmp_path / "first", optimizer=True
    )
    for number, name in enumerate(names):
        for key in MOMENTS:
            shards = [it["state"][number][key]["_local_tensor"].array() for it in ranks]
            whole, own = np.concatenate(shards), f"optimizer.state.{name}.{key}"
            assert np.array_equal(second[own], whole)
            assert np.abs(first[own] - whole).max() <= 1e-2 * np.abs(whole).max() + 1e-8, own


@pytest.mark.parametrize(
    ("case", "rules"),
    [
        ("deepspeed_zero3", "llama-tp:tp=2,pp=2"),
        ("deepspeed_zero2", "llama-fsdp:dp=5"),
        ("resumed/fsdp1", "uneven"),
        ("dcp_optimizer", "auto:tp=2"),
    ],
)
def test_moments_are_cut_as_their_parameters_are(tmp_path, case, rules):
    path = trainers.unpack(case, tmp_path)
    if rules == "uneven":  # 17 rows as 6, 6, 5 would be by default
        (rules := tmp_path / "rules.toml").write_text(
            'mesh = "tp=3"\n[tensors]\n"*.up_proj.weight" = { layout = "S(0)", block = 8 }\n'
            '"*.weight" = "R"\n"*.bias" = "R"\n'
        )
    assert LOST not in str(convert(path, tmp_path / "out", to=rules).notes)
    whole = merged(path, tmp_path / "whole", optimizer=True)
    whole = {name.partition("state.")[2]: it for name, it in whole.items() if "exp_avg" in name}
    assert whole
    joined = merged(tmp_path / "out", tmp_path / "joined")
    assert stores.same_bits(
        {n.partition("state.")[2]: it for n, it in joined.items() if "exp_avg" in n}, whole
    )
    for tensors in stores.read_ranks(tmp_path / "out").values():
        moments = {name: it for name, it in tensors.items() if name.endswith(".exp_avg")}
        assert moments
        for name, moment in moments.items():
            own = name.partition("state.")[2].removesuffix(".exp_avg")
            (weight,) = (it for key, it in tensors.items() if key.endswith(own))
            assert moment.shape == weight.shape and name.replace("exp_avg", "step") in tensors


def test_the_moments_of_a_stack_of_experts_are_taken_apart_with_it(tmp_path):
    model = engine_folder("vllm-qwen3moe-tp2") / "hf"
    convert(model, tmp_path / "stacked", format="dcp")
    state = {}
    for name, weight in dcp_load(tmp_path / "stacked")[0].items():
        state[f"model.{name}"] = weight
        state[f"optimizer.state.{name}.exp_avg"] = -weight.astype("float32")
        state[f"optimizer.state.{name}.step"] = np.array(7, "float32")
    path = stores.write(tmp_path / "in/model.safetensors", state)
    assert convert(path, tmp_path / "out", to="auto:tp=2", config=model).notes == ()
    for tensors in stores.read_ranks(tmp_path / "out").values():
        weights = {name: it for name, it in tensors.items() if not name.startswith("optimizer.")}
        assert weights.keys() == stores.read(model / "model.safetensors").keys()
        for name, weight in weights.items():
            assert np.array_equal(tensors[f"optimizer.state.{name}.exp_avg"], -weight), name
            assert tensors[f"optimizer.state.{name}.step"] == 7


@pytest.mark.parametrize(
    ("case", "options", "advice"),
    [
        ("deepspeed_zero2", {"merge": True}, "--optimizer"),
        ("resumed/fsdp1", {"merge": True}, "--optimizer"),
        ("deepspeed_zero2", {"hf": True}, ""),
        ("deepspeed_zero2", {"to": "vllm:tp=1"}, ""),
        ("deepspeed_zero2", {"format": "megatron"}, ""),
        ("deepspeed_zero2", {"format": "dcp", "optimizer": False}, ""),
        ("dcp_optimizer", {"hf": True}, ""),
        ("dcp_optimizer", {"merge": True, "optimizer": False}, ""),
        ("dcp_optimizer", {"merge": True, "drop": "*exp_avg_sq"}, ""),
        ("universal_zero2", {"format": "dcp"}, ""),
        ("trainer_fsdp2", {"format": "dcp"}, ""),
    ],
)
def test_an_output_that_loses_the_state_says_so_once(tmp_path, case, options, advice):
    path = trainers.unpack(case, tmp_path)
    (note,) = (it for it in convert(path, tmp_path / "out", **options).notes if LOST in it)
    assert advice in note if advice else note.endswith(LOST)
    if not advice and "optimizer" not in options:
        with pytest.raises(PlanError, match="--optimizer cannot keep"):
            convert(path, tmp_path / "never", **options, optimizer=True)


def test_nothing_is_said_where_there_is_nothing_to_lose(tmp_path):
    for case in ("dcp_optimizer", "verl_fsdp2"):
        path = trainers.unpack(case, tmp_path / case)
        assert LOST not in str(convert(path, tmp_path / case / "out", merge=True).notes)
    with pytest.raises(PlanError, match="no optimizer's tensors"):
        convert(path, tmp_path / "never", merge=True, optimizer=True)


def test_flat_parameters_of_another_wrapping_are_not_guessed_at(tmp_path):
    path = trainers.unpack("resumed/fsdp1", tmp_path)
    (path / "huggingface/config.json").unlink()
    for file in path.glob("model_*.pt"):  # the second layer now seems to be a part of the root
        file.write_bytes(
            trainers.rezipped(file.read_bytes(), lambda it: it.replace(b"s.1.", b"s.b."))
        )
    with pytest.raises(PlanError, match="default wrapping"):
        convert(path, tmp_path / "out", format="verl:dp=2")
    assert any(
        LOST in it and "default wrapping" in it
        for it in convert(path, tmp_path / "out", format="dcp").notes
    )


def test_the_weights_can_be_had_when_the_optimizers_files_are_damaged(tmp_path):
    path = trainers.unpack("resumed/fsdp1", tmp_path)
    (path / "optim_world_size_4_rank_1.pt").write_bytes(b"")
    with pytest.raises(CheckpointError, match=r"rank_1\.pt.*--no-optimizer"):
        convert(path, tmp_path / "out", format="dcp")
    convert(path, tmp_path / "out", format="dcp", optimizer=False)
    assert "model.norm.weight" in dcp_load(tmp_path / "out")[0]


def test_a_cast_leaves_the_moments_alone_and_the_groups_are_kept(tmp_path):
    path = trainers.unpack("deepspeed_zero2", tmp_path)
    found = merged(path, tmp_path / "out", optimizer=True, dtype="bf16")
    assert {it.itemsize for name, it in found.items() if "optimizer" in name} == {4}
    assert found["model.norm.weight"].itemsize == 2
    values = json.loads((tmp_path / "out/values.json").read_text())["values"]
    assert values["optimizer.param_groups.1.lr"] > 0
