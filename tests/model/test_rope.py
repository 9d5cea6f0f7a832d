"""[rope], `like`, [checks] and the other tables that say how a trainer holds a model."""

import numpy as np
import pytest

from planner import PlanError
from planner.backends import Emulator
from planner.model import Rules, plan_model, shard_state
from tests.model.engine_oracle import interleaved, megatron_ranks, tiny_model, vllm_ranks
from tests.support.stored import assert_same, merged

Q, BIAS, SCALE = "a.q_proj.weight", "a.q_proj.bias", "a.q_proj.weight_scale"
ROWS = np.arange(16, dtype="float32")
MODEL = {Q: np.outer(ROWS, np.float32([1, 10])), BIAS: ROWS}
ORDER = [0, 4, 1, 5, 2, 6, 3, 7, 8, 12, 9, 13, 10, 14, 11, 15]
ROPE = {"interleaved": True, "heads": {"*.q_proj.weight": 2}}
PLAIN = {"mesh": "tp=1", "tensors": {"*": "R"}}


def test_heads_are_interleaved_with_their_biases_and_the_scales_of_their_rows():
    model = MODEL | {SCALE: ROWS[:, None] + 100}
    rules = Rules({"mesh": "tp=2", "tensors": {"*": "S(0)"}, "rope": ROPE})
    ranks = {r: {k: v[ORDER[8 * r : 8 * r + 8]] for k, v in model.items()} for r in range(2)}
    assert_same(shard_state(model, rules), ranks)
    assert_same(merged(ranks, rules), model)


def test_a_transposed_weight_has_its_columns_interleaved_and_block_scales_stay():
    model = {Q: MODEL[Q], SCALE: np.float32([[1], [2]])}
    rules = Rules(PLAIN | {"rope": ROPE, "stored": {"wq": {"of": Q, "transpose": True}}})
    expected = {"wq": MODEL[Q][ORDER].T.copy(), "wq_scale": model[SCALE].T}
    assert_same(shard_state(model, rules, rank=0), expected)


@pytest.mark.parametrize(
    ("changes", "more", "words"),
    [
        ({"mesh": "tp=4", "tensors": {"*": "S(0)"}}, {}, "cuts inside one of its 2 heads"),
        ({"rope": ROPE | {"heads": {Q: 16}}}, {}, "16 heads of an even length"),
        ({"rope": {"interleaved": True}}, {}, "heads is a table"),
        ({"rope": ROPE | {"heads": {"*.q_porj.weight": 2}}}, {}, "nearly matches"),
        ({"stored": {"flat": {"of": ["*"], "flat": "tp"}}}, {}, "flat buffer cannot hold"),
        ({}, {SCALE: np.ones((4, 1), "float32")}, "from these scales"),
        ({}, {"a.q_proj.qweight": MODEL[Q]}, "no weight or bias"),
    ],
)
def test_what_cannot_be_interleaved_is_refused(changes, more, words):
    with pytest.raises(PlanError, match=words):
        shard_state(MODEL | more, Rules(PLAIN | {"rope": ROPE} | changes))


def test_a_partial_rotation_is_refused():
    with pytest.raises(PlanError, match="only a part"):
        shard_state(MODEL, Rules(PLAIN | {"rope": ROPE}, config={"partial_rotary_factor": 0.5}))


@pytest.mark.parametrize("entry", [{"a.wq.weight": Q}, {"a.w*.weight": "a.*_proj.weight"}])
def test_renaming_wq_needs_the_order_said_either_way(entry):
    held, renaming = {0: {"a.wq.weight": MODEL[Q]}}, PLAIN | {"stored": entry}
    with pytest.raises(PlanError, match="interleaved = true or false"):
        merged(held, Rules(renaming))
    with pytest.raises(PlanError, match=r"no pattern for 'a\.q_proj\.weight'"):
        merged(held, Rules(renaming | {"rope": ROPE | {"heads": {"*.k_proj.weight": 2}}}))
    assert_same(merged(held, Rules(renaming | {"rope": {"interleaved": False}})), {Q: MODEL[Q]})
    assert_same(merged(held, Rules(renaming | {"rope": ROPE}))[Q][ORDER], MODEL[Q])


def test_rules_that_know_nothing_of_rope_refuse_a_run_that_interleaves():
    rules = Rules(PLAIN | {"stored": {"query": Q}}).for_args({"rotary_interleaved": True})
    with pytest.raises(PlanError, match="rotary_interleaved is set"):
        merged({0: {"query": MODEL[Q]}}, rules)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_plan_undoes_the_order_of_megatrons_biases_and_norms(family):
    whole, config = tiny_model(family)
    heads = {"q_proj": 8, "k_proj": 2, "q_norm": 1, "k_norm": 1}
    paired = {
        name: interleaved(array, count) if (count := heads.get(name.split(".")[-2])) else array
        for name, array in whole.items()
    }
    src = Rules.load("megatron:tp=4,rotary_interleaved=1", config=config)
    plan = plan_model(whole, src, Rules.load("vllm:tp=2", config=config))
    moved = plan.run(Emulator(), megatron_ranks(paired, config, tp=4))
    assert_same({rank: moved[rank] for rank in range(2)}, vllm_ranks(whole, config, tp=2))


def test_parts_can_be_stacked_on_a_new_dim():
    model = {"gate": MODEL[Q], "up": -MODEL[Q]}
    stored = {"both": {"of": ["gate", "up"], "dim": "new"}}
    rules = Rules({"mesh": "tp=2", "tensors": {"*": "S(0)"}, "stored": stored})
    halves = np.split(np.stack([model["gate"], model["up"]]), 2, axis=1)
    assert_same(
        shard_state(model, rules), ranks := {0: {"both": halves[0]}, 1: {"both": halves[1]}}
    )
    assert_same(merged(ranks, rules), model)
    with pytest.raises(PlanError, match="not a stack of 2 parts"):
        merged({rank: {"both": np.ones((4, 4, 2))} for rank in range(2)}, rules)


def test_rules_that_are_like_others_add_to_their_tables_and_lists():
    whole, config = tiny_model("llama", layers=3)
    own = {"like": "megatron", "drop": "*mtp.layers.*", "stages": {"layers": [1, 2]}}
    rules = Rules(own, sizes="pp=2", config=config)
    ranks = shard_state(whole, rules)
    layers = [{name.split(".")[2] for name in ranks[r] if ".layers." in name} for r in range(2)]
    assert layers == [{"0"}, {"0", "1"}]
    ranks[1] |= {"mtp.layers.0.enorm.weight": ROWS, "optimizer.state": ROWS}
    assert_same(merged(ranks, rules), whole)
    with pytest.raises(PlanError, match="like is one of"):
        Rules({"like": "../megatron"})


@pytest.mark.parametrize(
    ("name", "config", "words"),
    [
        ("megatron:tp=2", {"model_type": "gemma"}, "known to fit only"),
        ("megatron", {"model_type": "cohere"}, "known to fit only"),
        ("torchtitan", {"model_type": "qwen3"}, "known to fit only"),
        ("megatron", {"model_type": "deepseek_v3", "rope_interleave": False}, "rope_interleave"),
    ],
)
def test_a_model_that_the_trainer_would_compute_otherwise_is_refused(name, config, words):
    with pytest.raises(PlanError, match=words):
        Rules.load(name, config=config)
