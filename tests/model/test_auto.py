"""`auto`, tp_plans, and models from a config alone. with_transformers.py has the real models."""

import json

import numpy as np
import pytest

from planner import PlanError
from planner.model import Rules, plan_model, shard_state
from planner.model.check import Disagreement, findings, judged
from planner.model.families import read_config
from planner.model.from_config import config_specs
from planner.model.logical import logical

LLAMA = {"model_type": "llama", "vocab_size": 10, "hidden_size": 8, "intermediate_size": 12}
LLAMA |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
GPT2 = {"model_type": "gpt2", "n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 4}
GPT2 |= {"vocab_size": 10}
MOE = LLAMA | {"model_type": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 4}
DEEPSEEK = MOE | {"model_type": "deepseek_v3", "n_routed_experts": 4, "first_k_dense_replace": 1}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
PLAN = {"layers.*.self_attn.q_proj": "colwise", "layers.*.mlp.down_proj": "rowwise"}


def random_state(config):
    rng = np.random.default_rng(0)
    return {n: rng.integers(1, 9, it[0]).astype("f4") for n, it in config_specs(config).items()}


@pytest.mark.parametrize(
    ("config", "rules"),
    [
        (LLAMA, "auto:pp=2,tp=4"),
        (LLAMA | {"model_type": "phi3"}, "auto:tp=2"),
        (GPT2, "auto:pp=2,tp=2"),
        (MOE, "auto:dp=2,tp=2,ep=2"),
        (LLAMA, PLAN | {"embed_tokens": "embedding_rowwise"}),
    ],
)
def test_a_rank_can_merge_its_own_lora(config, rules):
    rng, wrapped, merged = np.random.default_rng(1), {}, {}
    for name, weight in random_state(config).items():
        if weight.ndim == 2:
            module = "base_model.model." + name.removesuffix(".weight")
            embedding = any(word in name for word in ("embed", "wte", "wpe"))
            turned = embedding or config is GPT2
            outputs, inputs = weight.T.shape if turned else weight.shape
            a, b = rng.integers(9, size=(3, inputs)), rng.integers(9, size=(outputs, 3))
            form = "lora_embedding_{}.default" if embedding else "lora_{}.default.weight"
            keys = [f"{module}.{it}" for it in ("base_layer.weight", *map(form.format, "AB"))]
            wrapped |= dict(zip(keys, (weight, a, b)))
            merged[f"{module}.weight"] = weight + ((b @ a).T if turned else b @ a), keys, turned
    rules = Rules(rules, sizes="tp=2") if type(rules) is dict else Rules.load(rules, config=config)
    found = shard_state(wrapped, rules)
    for rank, shards in shard_state({n: it[0] for n, it in merged.items()}, rules).items():
        assert len(found[rank]) == 3 * len(shards)
        for name, expected in shards.items():
            weight, a, b = (found[rank][key] for key in merged[name][1])
            assert np.array_equal(weight + ((b @ a).T if merged[name][2] else b @ a), expected)


def test_fp8_mlps_are_dealt_in_whole_blocks_with_their_scales():
    config = LLAMA | FP8 | {"head_dim": 4, "dtype": "bfloat16"}
    specs, state = config_specs(config), random_state(config)
    up, down = (f"model.layers.0.mlp.{it}_proj.weight" for it in ("up", "down"))
    assert [specs[it][1].name for it in (up, f"{up}_scale_inv", "lm_head.weight")] == [
        "float8_e4m3fn",
        "float32",
        "bfloat16",
    ]
    last = shard_state(state, Rules.load("auto:tp=2", config=config), rank=1)
    assert np.array_equal(last[up], state[up][8:])
    assert np.array_equal(last[f"{up}_scale_inv"], state[f"{up}_scale_inv"][2:])
    assert np.array_equal(last[f"{down}_scale_inv"], state[f"{down}_scale_inv"][:, 2:])
    with pytest.raises(PlanError, match="block of 4"):
        config["head_dim"] = 6
        Rules.load("auto:tp=2", config=config).layouts(config_specs(config))


def test_ep_groups_the_ranks_of_a_stage():
    state = random_state(DEEPSEEK)
    ranks = shard_state(state, Rules.load("auto:pp=2,dp=2,tp=4,ep=4", config=DEEPSEEK))
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    assert [rank for rank in ranks if name in ranks[rank]] == [12, 13]
    assert np.array_equal(ranks[13][name], state[name][2:])


def test_stacked_experts_are_where_their_slices_would_be():
    stack = np.arange(4 * 8 * 8).reshape(4, 8, 8)
    name = "model.layers.0.mlp.experts.gate_up_proj"
    ranks = shard_state({name: stack}, Rules.load("auto:dp=2,tp=2,ep=2", config=MOE))
    assert np.array_equal(ranks[3][name], stack[2:, [2, 3, 6, 7]])


def test_deepseeks_extra_layer_is_on_the_last_stage():
    rules = Rules.load("auto:pp=2,tp=2", config=DEEPSEEK)
    for name, rows in (("eh_proj", 10), ("embed_tokens", 5), ("self_attn.o_proj", 10)):
        layout = rules.layout(f"model.layers.2.{name}.weight", (10, 16))
        assert (layout.mesh.process_ids, layout.local_shape(2)[0]) == ((2, 3), rows)


def test_auto_refuses_what_it_does_not_know(tmp_path):
    with pytest.raises(PlanError, match="'novel' model is not of a known family") as caught:
        Rules.load("auto:tp=2", config={"model_type": "novel"})
    example = [line for line in str(caught.value).splitlines() if line.startswith("    ")]
    (tmp_path / "mine.toml").write_text("\n".join(example))
    assert Rules.load(tmp_path / "mine.toml").layout("a.q_proj.weight", (64, 8)).nbytes
    with pytest.raises(PlanError, match=r"config\.json, and there is none"):
        Rules.load("auto:tp=2")
    with pytest.raises(PlanError, match=r"no pattern .* matches"):
        Rules.load("auto:tp=2", config=LLAMA).layout("model.layers.0.other_norm.weight", (8,))


def test_a_files_own_rules_come_before_its_familys():
    document = {"mesh": "pp=1,dp=1,tp=2", "family": True, "tensors": {"*.up_proj.*": "R,R"}}
    found = Rules(document, config=LLAMA).layouts(config_specs(LLAMA))
    shapes = [found[f"model.layers.0.mlp.{it}_proj.weight"].local_shape(0) for it in ("up", "gate")]
    assert shapes == [(12, 8), (6, 8)]


def test_a_tp_plan_from_a_file_leaves_towers_whole(tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN))
    rules = Rules.load(f"{tmp_path}/plan.json:tp=2@4-5")
    shapes = {
        "language_model.model.layers.11.self_attn.q_proj.weight": (4, 8),
        "layers.0.mlp.down_proj.weight": (8, 4),
        "vision_tower.encoder.layers.0.self_attn.q_proj.weight": (8, 8),
        "model.layers.0.mlp.up_proj.weight": (8, 8),
    }
    assert {name: rules.layout(name, (8, 8)).local_shape(5) for name in shapes} == shapes


def test_a_tp_plan_for_stacked_experts_cuts_those_in_the_files():
    plan = {"layers.*.mlp.experts.gate_up_proj": "packed_colwise"}
    rules = Rules(plan | {"layers.*.mlp.experts.down_proj": "rowwise"}, sizes="tp=2")
    names = [f"model.layers.0.block_sparse_moe.experts.3.w{n}.weight" for n in (1, 2, 3)]
    assert [rules.layout(it, (8, 8)).local_shape(0) for it in names] == [(4, 8), (8, 4), (4, 8)]


@pytest.mark.parametrize("style", ["grouped_gemm", "unit_colwise", "local", "colwize"])
def test_a_style_that_cannot_be_followed_is_named(style):
    with pytest.raises(PlanError, match=f"'layers.0.x' the style '{style}'"):
        Rules(PLAN | {"layers.0.x": style}, sizes="tp=2")


def test_a_bare_tp_plan_needs_its_ranks():
    with pytest.raises(PlanError, match="how many ranks"):
        shard_state(random_state(LLAMA), PLAN)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "novel"}, "'novel' model is not of a known"),
        ({"intermediate_size": None}, "lacks a size"),
        ({"num_hidden_layers": None}, "num_hidden_layers .* null"),
        ({"num_hidden_layers": 10**9}, "the limit"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
        ({"model_type": "novel", "text_config": LLAMA}, "'novel' model is not of a known"),
    ],
)
def test_a_config_that_does_not_give_the_tensors(change, words):
    with pytest.raises(PlanError, match=words):
        config_specs(LLAMA | change)


def test_plan_model_takes_a_config(tmp_path):
    (path := tmp_path / "tiny.json").write_text(json.dumps(LLAMA | {"torch_dtype": "float16"}))
    src, dst = (Rules.load(it, config=path) for it in ("auto:pp=2", "auto:tp=2"))
    layer = 2 * 8 * 8 + 2 * 4 * 8 + 3 * 12 * 8 + 2 * 8
    assert plan_model(path, src, dst).model_bytes == 2 * (2 * layer + 2 * 10 * 8 + 8)
    assert plan_model(LLAMA, src, dst).model_bytes == 4 * (2 * layer + 2 * 10 * 8 + 8)


def test_rules_with_no_config_take_the_one_that_is_planned():
    src, dst = Rules.load("llama-tp"), Rules.load("llama-tp:pp=2")
    tied = plan_model(LLAMA | {"tie_word_embeddings": True}, src, dst)
    assert tied.tensors["model.embed_tokens.weight"].dst.mesh.process_ids == (0, 1)
    untied = plan_model(LLAMA, src, dst)
    assert untied.tensors["model.embed_tokens.weight"].dst.mesh.process_ids == (0,)
    with pytest.raises(PlanError, match="would cut inside a head"):
        plan_model(LLAMA, src, Rules.load("llama-tp:tp=4,heads=4,kv_heads=4"))


def test_stacked_experts_need_both_stacks():
    specs = {name: it for name, it in config_specs(MOE).items() if ".experts." not in name}
    for layer in range(2):
        for name, shape in (("gate_up_proj", (4, 8, 8)), ("down_proj", (4, 8, 4))):
            specs[f"model.layers.{layer}.mlp.experts.{name}"] = shape, np.dtype("f4")
    judged(findings(logical(specs, MOE), read_config(MOE)), allow_partial=False)
    del specs["model.layers.1.mlp.experts.down_proj"]
    with pytest.raises(
        Disagreement, match=r"layers\.1\.mlp\.experts\.0\.down_proj\.weight' is missing"
    ):
        judged(findings(logical(specs, MOE), read_config(MOE)), allow_partial=False)
