"""Families that only transformers describes, where one process and tiny files are not enough."""

import copy
import json
import socket

import pytest
import safetensors.torch
import torch
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from planner import PlanError
from planner.checkpoint import CheckpointError, convert
from planner.interop.torch import WeightSync, load
from planner.model.from_config import config_specs
from tests.checkpoint.stores import read, same_bits
from tests.checkpoint.trainers import unpack
from tests.families.every_family import assert_same, emptied
from tests.families.tiny import logits, tiny
from tests.interop.forking import forked

SAMPLE = """bert bloom cohere2 deepseek_v2 ernie4_5_moe falcon gemma3 gemma4 glm4_moe glm4v gpt_neox
    gpt_oss granitemoe jamba lfm2_moe llama4 llava mamba2 minimax mistral3 mixtral nemotron_h olmoe
    phimoe qwen2_5_vl qwen3_5_moe qwen3_next qwen3_vl_moe t5 whisper"""


@pytest.mark.parametrize("case", ["trainer_bert", "lfm2_moe", "qwen3_vl_moe_tie"])
def test_what_trainers_wrote_gets_the_names_of_save_pretrained(case, tmp_path):
    folder = unpack(case, tmp_path)
    config = tmp_path / "config.json" if case == "trainer_bert" else None
    convert(folder, tmp_path / "out", hf=True, config=config)
    assert same_bits(*(read(tmp_path / f"{it}.safetensors") for it in ("out/model", "expected")))


@pytest.mark.parametrize(("model_type", "gone"), [("gpt_neox", ".3."), ("qwen2_5_vl", "visual")])
def test_a_model_without_a_layer_or_its_tower_is_refused(model_type, gone, tmp_path):
    model = tiny(model_type)
    state = {name: it.clone() for name, it in model.state_dict().items() if gone not in name}
    model.config.save_pretrained(tmp_path / "in")
    safetensors.torch.save_file(state, tmp_path / "in/model.safetensors")
    with pytest.raises(CheckpointError, match="is missing"):
        convert(tmp_path / "in", tmp_path / "out", hf=True)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "llava", "gemma3"])
def test_a_layer_too_many_is_refused_under_its_name_in_memory(model_type, tmp_path):
    model = tiny(model_type)
    state = {name: it.clone() for name, it in model.state_dict().items()}
    last = model.config.get_text_config().num_hidden_layers - 1
    for name in [it for it in state if f"language_model.layers.{last}." in it]:
        state[name.replace(f".{last}.", f".{last + 1}.")] = state[name].clone()
    model.config.save_pretrained(tmp_path / "in")
    safetensors.torch.save_file(state, tmp_path / "in/model.safetensors")
    with pytest.raises(CheckpointError, match=f"says {last + 1} layers, and the files have"):
        convert(tmp_path / "in", tmp_path / "out", merge=True)


def test_a_class_that_would_not_load_its_own_files_is_never_written_wrong(tmp_path):
    model = tiny("shieldgemma2")
    state = {name: it.clone() for name, it in model.state_dict().items()}
    model.config.save_pretrained(tmp_path / "in")
    safetensors.torch.save_file(state, tmp_path / "in/model.safetensors")
    try:
        convert(tmp_path / "in", tmp_path / "out", hf=True)
    except PlanError as error:  # as under transformers 5.27
        assert "--unchecked" in str(error)
        convert(tmp_path / "in", tmp_path / "out", hf=True, unchecked=True)
    assert torch.equal(logits(type(model).from_pretrained(tmp_path / "out")), logits(model))


def test_no_code_of_the_model_runs_and_nothing_is_fetched(tmp_path, monkeypatch):
    attempts = []

    def refuse(*arguments, **_):
        attempts.append(arguments)
        raise OSError

    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    kernel = {"attn_implementation": "nobody/kernel", "_attn_implementation": "nobody/kernel"}
    path = tmp_path / "config.json"
    path.write_text(json.dumps(transformers.OlmoConfig().to_dict() | own | kernel))
    assert "model.layers.31.mlp.up_proj.weight" in config_specs(path)
    backbone = {"backbone": "nobody/backbone", "use_pretrained_backbone": True}
    for config in ({"model_type": "our_own"} | own, {"model_type": "dpt"} | backbone):
        path.write_text(json.dumps(config))
        with pytest.raises(PlanError, match="not of a known family"):
            config_specs(path)
    assert not attempts
    assert not (tmp_path / "ran").exists()


def sharded(model):
    scalars = {it for it in model.parameters() if not it.ndim}
    return fully_shard(model, ignored_params=scalars)


def whole(model):
    state = model.state_dict()
    return {n: it.full_tensor() if isinstance(it, DTensor) else it for n, it in state.items()}


def fill_on_two_ranks(rank, model, home):
    expected = model.state_dict()
    for folder in (home / "saved", home / "live"):
        load(folder, target := sharded(emptied(model)))
        assert_same(whole(target), expected)
    saved = safetensors.torch.load_file(home / "saved/model.safetensors")
    for source, is_sharded in ((saved, True), (sharded(copy.deepcopy(model)), False)):
        target = sharded(emptied(model)) if is_sharded else emptied(model)
        copies = {"mesh": "x=2", "tensors": {"*": "R"}}
        WeightSync(source, target, *((copies, None) if is_sharded else (None, copies)))()
        assert_same(whole(target), expected)


@pytest.mark.parametrize("model_type", SAMPLE.split())
def test_a_sharded_model_is_filled_from_either_naming(model_type, tmp_path):
    torch.set_num_threads(1)
    model = tiny(model_type)
    model.save_pretrained(tmp_path / "saved")
    model.config.save_pretrained(tmp_path / "live")
    torch.save(model.state_dict(), tmp_path / "live/pytorch_model.bin")
    assert forked(2, fill_on_two_ranks, model, tmp_path)
