"""Megatron's two formats and its saved args, in plain numpy. with_megatron.py has the real one."""

import itertools
import json
import shutil

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, verify
from planner.model import Rules
from tests.checkpoint.stores import read, same_bits, write
from tests.checkpoint.trainers import instance, tensor, torch_save
from tests.model.engine_oracle import (
    interleaved,
    layer_of,
    megatron_layer,
    megatron_ranks,
    tiny_model,
)
from tests.support.engines import engine_folder, recording

MOMENTS = np.ones(3, "float32")
THOROUGH = pytest.mark.thorough


def converted(folder, config, source="megatron", **options):
    (folder.parent / "config.json").write_text(json.dumps(config))
    out = folder.parent / "out"
    options |= {"config": folder.parent / "config.json", "force": True}
    convert(folder, out, hf=True, source=source, **options)
    return read(out / "model.safetensors")


def save_ranks(folder, whole, config, *, pp=1, vpp=1, tp=1, ep=1, etp=None, **args):
    """Write what the fewest ranks that run at these degrees would, with --ckpt-format torch."""
    etp, each = etp or tp, config["num_hidden_layers"] // (pp * vpp)
    args |= {"tensor_model_parallel_size": tp, "pipeline_model_parallel_size": pp}
    args |= {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    args |= {"virtual_pipeline_model_parallel_size": vpp if vpp > 1 else None}
    ends = megatron_ranks(whole, config, pp=pp, tp=tp)
    for stage, rank in itertools.product(range(pp), range(max(tp, ep * etp))):
        t, e = rank % tp, rank // etp % ep
        chunks = [{} for _ in range(vpp)]
        for name, array in ends[stage * tp + t].items():
            if ".layers." not in name:
                chunks[0 if name.startswith("embedding") else -1][name] = array
        for chunk, n in itertools.product(range(vpp), range(each)):
            own = layer_of(whole, (chunk * pp + stage) * each + n)
            experts = megatron_layer(own, config, ep, e, etp, rank % etp)
            for name, array in megatron_layer(own, config, ep, e, tp, t).items():
                name_in_file = f"decoder.layers.{n}.{name}"
                chunks[chunk][name_in_file] = experts[name] if "experts" in name else array
        saved = {"args": instance("megatron.Namespace", **args), "iteration": 10}
        saved["optimizer"] = [{"exp_avg": tensor(MOMENTS + rank)}]
        for number, chunk in enumerate(chunks):
            arrays = {name: tensor(array.copy()) for name, array in chunk.items()}
            saved[f"model{number}" if vpp > 1 else "model"] = arrays
        numbers = [f"{t:02d}"] + [f"{n:03d}" for n, size in [(stage, pp), (e, ep)] if size > 1]
        torch_save(saved, folder / f"mp_rank_{'_'.join(numbers)}/model_optim_rng.pt")
    return folder


@pytest.mark.parametrize(
    ("family", "degrees"),
    [
        ("llama", {}),
        pytest.param("llama", {"pp": 2}, marks=THOROUGH),
        pytest.param("qwen2", {"pp": 2, "vpp": 2, "tp": 2}, marks=THOROUGH),
        pytest.param("mixtral", {"tp": 2, "ep": 2}, marks=THOROUGH),
        pytest.param("qwen3_moe", {"tp": 2, "ep": 4, "etp": 1}, marks=THOROUGH),
        ("qwen3_moe", {"pp": 2, "vpp": 2, "tp": 2, "ep": 2, "etp": 1}),
    ],
)
def test_each_ranks_file_is_read_at_the_degrees_given_or_saved(tmp_path, family, degrees):
    whole, config = tiny_model(family, layers=4 if "vpp" in degrees else 2, tied=family == "qwen2")
    folder = save_ranks(tmp_path / "iter", whole, config, **degrees)
    assert same_bits(converted(folder, config), whole)
    sizes = ",".join(f"{name}={size}" for name, size in degrees.items())
    assert same_bits(converted(folder, config, f"megatron:{sizes or 'tp=1'}"), whole)


@THOROUGH
def test_a_runs_folder_and_a_pattern_lead_to_the_same_files(tmp_path):
    whole, config = tiny_model("qwen3_moe")
    folder = save_ranks(tmp_path / "run/iter_0000010", whole, config, tp=2, ep=2, etp=1)
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("10")
    assert same_bits(converted(tmp_path / "run", config), whole)
    files = "mp_rank_{tp}_{ep}/model_optim_rng.pt"
    assert same_bits(converted(folder, config, "megatron:tp=2,ep=2", source_files=files), whole)


def test_other_degrees_and_a_lost_rank_are_refused(tmp_path):
    whole, config = tiny_model("llama", layers=4)
    folder = save_ranks(tmp_path / "iter", whole, config, pp=2, vpp=2)
    with pytest.raises(CheckpointError, match="saved with pp=2,ep=1,tp=1"):
        converted(folder, config, "megatron:tp=2")
    with pytest.raises(CheckpointError, match="with vpp=1 there is no array 'model0"):
        converted(folder, config, "megatron:pp=2,vpp=1")
    shutil.rmtree(folder / "mp_rank_00_001")
    with pytest.raises(CheckpointError, match="rank 1's file is missing"):
        converted(folder, config)


def test_rotary_interleaved_is_followed_and_cannot_be_overruled(tmp_path):
    whole, config = tiny_model("llama")
    paired = whole | {k: interleaved(v, len(v) // 4) for k, v in whole.items() if ".q_" in k}
    paired |= {k: interleaved(v, len(v) // 4) for k, v in whole.items() if ".k_" in k}
    folder = save_ranks(tmp_path / "iter", paired, config, tp=2, rotary_interleaved=True)
    assert same_bits(converted(folder, config), whole)
    with pytest.raises(CheckpointError, match="rotary_interleaved in the run's args is True"):
        converted(folder, config, "megatron:tp=2,rotary_interleaved=0")


def test_numbered_layers_may_be_dense_and_sparse(tmp_path):
    whole, config = tiny_model("qwen3_moe", mlp_only_layers=[0])
    arrays = {"chained_1.optimizer.state.exp_avg.decoder.weight": MOMENTS}
    ends = {"embedding.word_embeddings": "model.embed_tokens", "output_layer": "lm_head"}
    for name, logical in (ends | {"decoder.final_layernorm": "model.norm"}).items():
        arrays[f"{name}.weight"] = whole[f"{logical}.weight"]
    for layer, experts in enumerate([0, 4]):
        own = megatron_layer(
            layer_of(whole, layer), config | {"num_local_experts": experts}, 1, 0, 1, 0
        )
        for fc in ("linear_fc1.weight", "linear_fc2.weight") if experts else ():
            stack = [own.pop(f"mlp.experts.local_experts.{e}.{fc}") for e in range(experts)]
            own[f"mlp.experts.experts.{fc}"] = np.stack(stack)
        if not experts:  # Transformer Engine fuses this norm only into a dense layer
            own["mlp.linear_fc1.layer_norm_weight"] = own.pop("pre_mlp_layernorm.weight")
        arrays |= {f"decoder.layers.{layer}.{name}": array for name, array in own.items()}
    write(tmp_path / "iter/model.safetensors", arrays)
    assert same_bits(converted(tmp_path / "iter", config), whole)


def torch_dist(folder, **args):
    shutil.copytree(engine_folder("megatron-llama-tp2") / "dist_ckpt", folder)
    saved = instance("megatron.Namespace", vocab_size=1, **args)
    return torch_save({"args": saved}, folder / "common.pt").parent


def test_what_does_not_bear_on_a_torch_dist_folder_is_passed_over(tmp_path):
    _, config, whole, _ = recording("megatron-llama-tp2")
    args = {"moe_mlp_glu_interleave_size": 32, "expert_tensor_parallel_size": 2}
    args |= {"virtual_pipeline_model_parallel_size": 2, "softmax_scale": None, "swiglu": True}
    folder = torch_dist(tmp_path / "iter", **args)
    for source in ("megatron", "megatron:pp=2,vpp=2,tp=2,ep=2,etp=1"):
        assert same_bits(converted(folder, config, source), whole)


@pytest.mark.parametrize(
    "args",
    [
        {"num_attention_heads": 16},
        {"num_query_groups": 1, "group_query_attention": True},
        {"num_layers": 40},
        {"untie_embeddings_and_output_weights": False},
        {"rotary_base": 123},
        {"apply_layernorm_1p": True},
        {"rotary_percent": 0.5},
        {"no_rope_freq": [0, 1]},
    ],
    ids=lambda args: next(iter(args)),
)
def test_args_that_contradict_the_config_or_the_rules_are_refused_by_name(tmp_path, args):
    config = engine_folder("megatron-llama-tp2") / "hf"
    with pytest.raises(CheckpointError, match=f"{next(iter(args))} in the run's args is"):
        verify(torch_dist(tmp_path / "iter", **args), source="megatron", config=config)


@pytest.mark.parametrize(
    ("config", "name", "right", "wrong"),
    [
        ({"model_type": "mixtral"}, "moe_router_pre_softmax", False, True),
        ({"model_type": "qwen3_moe"}, "moe_router_pre_softmax", True, False),
        (
            {"model_type": "qwen3_moe", "norm_topk_prob": True},
            "moe_router_pre_softmax",
            False,
            True,
        ),
        ({"model_type": "qwen3_moe"}, "moe_router_topk_scaling_factor", 1.0, 2.5),
        (
            {"model_type": "deepseek_v3", "routed_scaling_factor": 2.5},
            "moe_router_topk_scaling_factor",
            2.5,
            1.0,
        ),
        ({"model_type": "deepseek_v3", "n_group": 8}, "moe_router_num_groups", 8, 4),
    ],
)
def test_the_router_must_weigh_its_experts_as_the_config_does(config, name, right, wrong):
    rules = Rules.load("megatron", config=config)
    rules.for_args({name: right})
    with pytest.raises(PlanError, match=f"{name} in the run's args is {wrong}"):
        rules.for_args({name: wrong})


def test_a_default_number_of_groups_means_nothing_without_its_flag(tmp_path):
    whole, config = tiny_model("llama", kv_heads=8)
    args = {"num_attention_heads": 8, "num_query_groups": 1, "group_query_attention": False}
    assert same_bits(converted(save_ranks(tmp_path / "a", whole, config, **args), config), whole)


def test_live_experts_whose_gate_and_up_take_turns_are_refused(tmp_path):
    whole, config = tiny_model("mixtral")
    with pytest.raises(CheckpointError, match="moe_mlp_glu_interleave_size"):
        converted(save_ranks(tmp_path / "a", whole, config, moe_mlp_glu_interleave_size=4), config)
    with pytest.raises(PlanError, match="moe_mlp_glu_interleave_size"):
        Rules.load("megatron:ep=2", config=config).for_args({"moe_mlp_glu_interleave_size": 4})
