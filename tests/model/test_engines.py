"""The shipped `vllm` and `megatron` against what the real systems held, and against an oracle."""

import numpy as np
import pytest

from planner import PlanError
from planner.backends import Emulator
from planner.model import Rules, plan_model, shard_state
from planner.model.stored.both_ways import read_stored
from tests.model.engine_oracle import megatron_ranks, megatron_whole, tiny_model, vllm_ranks
from tests.support.engines import ENGINES, recording
from tests.support.stored import assert_same, merged, specs_of


def loaded(ranks):
    """Leave out vLLM's attention scales, which no checkpoint fills."""
    return {r: {k: v for k, v in it.items() if ".attn." not in k} for r, it in ranks.items()}


@pytest.mark.parametrize("name", ENGINES)
def test_a_model_becomes_the_recorded_ranks_and_comes_back(name):
    text, config, whole, ranks = recording(name)
    rules = Rules.load(text, config=config)
    assert_same(shard_state(whole, rules), loaded(ranks))
    assert_same(merged(ranks, rules), whole)


@pytest.mark.parametrize("name", [name for name in ENGINES if "fp8" not in name])
def test_recorded_ranks_become_those_of_the_other_system(name):
    text, config, whole, ranks = recording(name)
    if name.startswith("vllm"):
        pp = config["num_hidden_layers"]
        other = f"megatron:pp={pp},tp=2,vocab_divisor=4"
        wanted = megatron_ranks(whole, config, pp=pp, tp=2, divisor=4)
    else:
        other, wanted = "vllm:pp=2,tp=4", vllm_ranks(whole, config, pp=2, tp=4)
    plan = plan_model(whole, Rules.load(text, config=config), Rules.load(other, config=config))
    assert_same(plan.run(Emulator(), loaded(ranks)), wanted)


@pytest.mark.parametrize(
    ("family", "pp", "tp", "ep", "sizes"),
    [
        ("llama", 3, 1, 0, {"layers": 4}),
        ("llama", 4, 8, 0, {"layers": 6, "vocab": 65}),
        ("qwen2", 3, 4, 0, {"layers": 5, "kv_heads": 1, "tied": True}),
        ("qwen3", 1, 2, 0, {"kv_heads": 8, "vocab": 128, "tied": True}),
        ("mixtral", 3, 2, 1, {"layers": 3, "experts": 5}),
        ("mixtral", 1, 4, 0, {"experts": 3}),
        ("qwen3_moe", 2, 4, 1, {"experts": 11}),
    ],
)
def test_vllm_at_other_sizes_and_degrees(family, pp, tp, ep, sizes):
    whole, config = tiny_model(family, **sizes)
    rules = Rules.load(f"vllm:tp={tp},pp={pp},expert_parallel={ep}", config=config)
    wanted = vllm_ranks(whole, config, pp=pp, tp=tp, expert_parallel=ep)
    assert_same(shard_state(whole, rules), wanted)
    assert_same(merged(wanted, rules), whole)


@pytest.mark.parametrize(
    ("family", "pp", "ep", "tp", "sizes"),
    [
        ("llama", 3, 1, 8, {"layers": 6, "vocab": 3}),
        ("qwen2", 3, 1, 4, {"layers": 3, "kv_heads": 1, "tied": True}),
        ("qwen3", 1, 1, 2, {"kv_heads": 4, "tied": True}),
        ("mixtral", 2, 3, 2, {"experts": 6}),
        ("qwen3_moe", 2, 4, 4, {"experts": 12}),
    ],
)
def test_megatron_at_other_sizes_and_degrees(family, pp, ep, tp, sizes):
    whole, config = tiny_model(family, **sizes)
    rules = Rules.load(f"megatron:tp={tp},ep={ep},pp={pp},vocab_divisor=3", config=config)
    wanted = megatron_ranks(whole, config, pp=pp, ep=ep, tp=tp, divisor=3)
    assert_same(shard_state(whole, rules), wanted)
    assert_same(merged(wanted, rules), whole)
    plain = Rules.load("megatron", config=config)
    assert_same(merged({0: megatron_whole(whole, config, rows=48)}, plain), whole)
    assert_same(shard_state(whole, plain, rank=0), megatron_whole(whole, config))


@pytest.mark.parametrize("name", ["megatron-qwen3moe-tp2-ep2", "megatron-llama-tp2-pp2"])
def test_without_a_config_layers_and_experts_are_counted_on_the_ranks(name):
    text, config, whole, ranks = recording(name)
    text += f",heads={config['num_attention_heads']},kv_heads={config['num_key_value_heads']}"
    with pytest.raises(PlanError, match="vocab=N"):
        merged(ranks, Rules.load(text))
    rules = Rules.load(f"{text},vocab={config['vocab_size']}")
    assert_same(merged(ranks, rules), whole)


@pytest.mark.parametrize("name", ["vllm-mixtral-tp2-ep2", "vllm-qwen3moe-tp2"])
def test_older_expert_names_of_vllm_are_read_and_on_request_written(name):
    text, config, whole, ranks = recording(name)
    old = {
        rank: {key.replace("routed_experts.", ""): array for key, array in arrays.items()}
        for rank, arrays in loaded(ranks).items()
    }
    assert_same(merged(old, Rules.load(text, config=config)), whole)
    assert_same(shard_state(whole, Rules.load(f"{text},old_expert_names=1", config=config)), old)


@pytest.mark.parametrize("expert_parallel", [0, 1])
def test_block_scales_are_fused_stacked_and_replicated_like_their_weights(expert_parallel):
    whole, config = tiny_model("qwen3_moe", experts=5, block=2)
    rules = Rules.load(f"vllm:tp=4,expert_parallel={expert_parallel}", config=config)
    wanted = vllm_ranks(whole, config, tp=4, expert_parallel=expert_parallel)
    assert "model.layers.0.mlp.experts.routed_experts.w13_weight_scale_inv" in wanted[0]
    assert_same(shard_state(whole, rules), wanted)
    assert_same(merged(wanted, rules), whole)


def test_a_tied_head_is_an_alias_whichever_of_the_two_a_model_has():
    text, config, whole, ranks = recording("vllm-qwen2-tied-tp2-pp2")
    rules, embedding = Rules.load(text, config=config), "model.embed_tokens.weight"
    both = whole | {"lm_head.weight": whole[embedding]}
    assert_same(shard_state(both, rules), loaded(ranks))
    assert_same(
        shard_state({k: v for k, v in both.items() if k != embedding}, rules), loaded(ranks)
    )
    for rank in (2, 3):
        ranks[rank]["lm_head.weight"] = ranks[rank][embedding]
    assert read_stored(specs_of(ranks), rules).aliases == {"lm_head.weight": embedding}
    assert_same(merged(ranks, rules), whole)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("megatron-llama-tp2", "megatron:tp=2", r"float32\[32, \d+\], and by the rules"),
        ("megatron-llama-tp2", "megatron:pp=2,vocab_divisor=16", "gives? that rank only"),
        ("megatron-llama-tp2", "vllm:tp=2", "no pattern in"),
        ("vllm-llama-tp2", "megatron:tp=2", r"no entry of \[stored\] names"),
        ("vllm-llama-tp2", "vllm:tp=4", "rank|heads"),
        ("vllm-llama-tp2-pp2", "vllm:tp=2", "not in the rules' mesh"),
        ("vllm-mixtral-tp2-ep2", "vllm:tp=2", "there are 5 experts|also needs"),
        ("vllm-mixtral-tp2", "vllm:tp=2,expert_parallel=1", "stacks 4 experts"),
    ],
)
def test_ranks_that_contradict_the_rules_are_refused(name, text, reason):
    _, config, _, ranks = recording(name)
    with pytest.raises(PlanError, match=reason):
        merged(ranks, Rules.load(text, config=config))


@pytest.mark.parametrize(
    ("text", "sizes", "reason"),
    [
        ("vllm:tp=3", {}, "3 ranks cannot share"),
        ("vllm:tp=2", {"heads": 6, "kv_heads": 3}, "only into equal shards"),
        ("megatron:tp=2", {"heads": 6, "kv_heads": 3}, "only into equal shards"),
        ("vllm:tp=4", {"block": 4}, "inside a block of 4"),
        ("megatron:tp=1", {"block": 8}, "after a length of 4, inside a block of 8"),
        ("megatron:ep=8", {"experts": 4}, "4 experts cannot be dealt to 8"),
    ],
)
def test_what_the_system_could_not_hold_is_refused(text, sizes, reason):
    whole, config = tiny_model("qwen3_moe", **sizes)
    with pytest.raises(PlanError, match=reason):
        shard_state(whole, Rules.load(text, config=config))


@pytest.mark.parametrize("lora", [6, None])
def test_latent_attention_and_shared_experts(lora):
    sizes = {"q_lora_rank": lora, "kv_lora_rank": 4, "first_k_dense_replace": 1, "v_head_dim": 2}
    sizes |= {"qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "n_routed_experts": 4}
    whole, config = tiny_model("deepseek_v3", kv_heads=8, **sizes)
    src = Rules.load("megatron:pp=2,ep=2,tp=2", config=config)
    dst = Rules.load("vllm:tp=2,expert_parallel=1", config=config)
    trained = shard_state(whole, src)
    assert_same(merged(trained, src), whole)
    served = plan_model(whole, src, dst).run(Emulator(), trained)
    assert_same(merged(served, dst), whole)
    layer = {k.removeprefix("model.layers.1."): v for k, v in whole.items()}
    mine = {k.removeprefix("model.layers.1."): v for k, v in served[1].items()}
    shared = [np.split(layer[f"mlp.shared_experts.{x}_proj.weight"], 2)[1] for x in ("gate", "up")]
    assert np.array_equal(mine["mlp.shared_experts.gate_up_proj.weight"], np.vstack(shared))
    if lora:
        both = [layer[f"self_attn.{it}.weight"] for it in ("q_a_proj", "kv_a_proj_with_mqa")]
        assert np.array_equal(mine["self_attn.fused_qkv_a_proj.weight"], np.vstack(both))


@pytest.mark.parametrize("text", ["megatron:tp=2,kv_heads=2", "vllm:tp=4,kv_heads=2"])
def test_a_number_of_heads_that_would_scramble_the_parts_is_refused(text):
    whole, config = tiny_model("llama", kv_heads=4)
    with pytest.raises(PlanError, match=r"kv_heads=2 is given, and config\.json says 4"):
        shard_state(whole, Rules.load(text, config=config))


def test_a_head_of_its_own_is_not_lost_to_a_config_that_says_tied():
    whole, config = tiny_model("llama")
    for text, ranks in [
        ("megatron:tp=2", megatron_ranks(whole, config, tp=2)),
        ("megatron", {0: megatron_whole(whole, config)}),
    ]:
        with pytest.raises(PlanError, match=r"has 'output_layer\.weight', which the rules do not"):
            merged(ranks, Rules.load(text, config=config | {"tie_word_embeddings": True}))
