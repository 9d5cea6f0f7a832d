"""Adapters, quantised and multimodal models and unknown families are checked, and cut rightly."""

import json

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, verify
from planner.model import Rules, plan_model, shard_state
from tests.checkpoint.stores import read, read_ranks, same_bits, write
from tests.checkpoint.test_wholeness import CONFIG, llama, saved, tp_shards, without

NOVEL = CONFIG | {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
LORA = {"model.layers.0.self_attn.q_proj.lora_A.weight": np.ones((2, 16))}


@pytest.mark.parametrize(
    ("dims", "lost", "words"),
    [((4, 1), 2, "element [10, 0]"), ((2, 2), 3, "element [10, 8]"), ((4, 1), 3, "[15, 16]")],
)
def test_torchs_files_are_not_joined_with_one_lost(tmp_path, fails, dims, lost, words):
    name, (rows, columns) = "model.embed_tokens.weight", (20 // dims[0], 16 // dims[1])
    files = [tmp_path / f"shard-0000{n}-model-00001-of-00001.safetensors" for n in range(1, 5)]
    for file, (row, column) in zip(files, np.ndindex(dims)):
        offsets = json.dumps({name: {"saved_offsets": [row * rows, column * columns]}})
        write(file, {name: np.ones((rows, columns))}, {"DCP_SHARDING_INFO": offsets})
    saved(tmp_path, None)
    assert verify(tmp_path, allow_partial=True).tensors == 1
    files[lost].unlink()
    fails(1, [name, words], "verify", tmp_path, "--allow-partial")
    fails(1, ["one rank's shards", "give its folder"], "verify", files[1])


def under_peft(model):
    return {
        "base_model.model." + name.replace("q_proj.weight", "q_proj.base_layer.weight"): array
        for name, array in model.items()
    }


@pytest.mark.parametrize("config", [CONFIG, NOVEL])
@pytest.mark.parametrize("wrap", [dict, under_peft])
def test_only_an_adapter_alone_may_lack_layers(tmp_path, wrap, config):
    verify(saved(tmp_path, wrap(LORA), config))
    verify(saved(tmp_path, wrap(llama() | LORA), config))
    with pytest.raises(CheckpointError, match="layers 0-1;"):
        verify(saved(tmp_path, wrap(llama([0, 1]) | LORA), config))


# The weight, its shape and the dim that is cut; then each scale's shape and the dim to cut.
SCALED = [
    ("gate_up_proj", (4, 16, 16), 0, {"gate_up_proj_scale_inv": ((4, 2, 2), 0)}),
    ("down_proj_blocks", (4, 8, 2, 16), 1, {"down_proj_scales": ((4, 8, 2), 1)}),
    (
        "qweight",
        (4, 32),
        1,
        {"scales": ((2, 32), 1), "qzeros": ((2, 4), 1), "g_idx": ((32,), None)},
    ),
    ("qweight", (32, 4), 1, {"scales": ((2, 32), 1), "qzeros": ((2, 4), 1)}),  # AWQ
    ("qweight", (32, 4), 0, {"scales": ((4, 32), 0), "qzeros": ((4, 4), 0)}),
    ("weight_packed", (32, 4), 1, {"weight_scale": ((32, 4), 1)}),
    ("weight", (32, 4), 0, {"scales": ((32, 2), 0), "biases": ((32, 2), 0)}),  # MLX
    ("weight", (32, 32), 0, {"scale": ((4, 4), 0), "pre_quant_scale": ((32,), None)}),
    ("weight", (32, 32), 0, {"weight_offset": ((32, 1), 0)}),
    ("weight", (32, 32), 1, {"weight_offset": ((32, 1), None)}),
]


@pytest.mark.parametrize(("weight", "shape", "dim", "scales"), SCALED)
def test_every_kind_of_scale_follows_its_weight(tmp_path, weight, shape, dim, scales):
    cuts = {f"a.b.{name}": it for name, it in (scales | {weight: (shape, dim)}).items()}
    model = {name: np.arange(np.prod(it[0])).reshape(it[0]) for name, it in cuts.items()}
    rules = Rules({"mesh": "tp=2", "tensors": {f"*.{weight}": f"S({dim})", "*": "R"}})
    convert(saved(tmp_path / "in", model, None), out := tmp_path / "out", to=rules)
    second = {
        name: model[name] if at is None else np.split(model[name], 2, at)[1]
        for name, (_, at) in cuts.items()
    }
    assert same_bits(read_ranks(out)[1], second)
    (out / "manifest.json").unlink()
    convert(out, tmp_path / "back", merge=True, source=rules)
    assert same_bits(read(tmp_path / "back/model.safetensors"), model)


def test_gptqs_rows_are_cut_only_with_a_rule_for_g_idx():
    shapes = {"qweight": (4, 32), "scales": (2, 32), "g_idx": (32,)}
    model = {f"a.b.{name}": (shape, "int32") for name, shape in shapes.items()}
    with pytest.raises(PlanError, match=r"g_idx.*each input feature"):
        Rules({"mesh": "tp=2", "tensors": {"*.qweight": "S(0)", "*": "R"}}).layouts(model)
    own = {"*.qweight": "S(0)", "*.g_idx": "S(0)", "*.scales": "R"}
    layouts = Rules({"mesh": "tp=2", "tensors": own}).layouts(model)
    assert [it.local_shape(1) for it in layouts.values()] == [(2, 32), (2, 32), (16,)]


def test_a_multimodal_model_needs_its_untied_head(tmp_path):
    model = {f"language_model.{name}": array for name, array in llama().items()}
    model["multi_modal_projector.linear_1.weight"] = np.ones((16, 4))
    config = {"architectures": ["LlavaForConditionalGeneration"], "text_config": CONFIG}
    verify(saved(tmp_path, model, config))
    with pytest.raises(CheckpointError, match="does not tie"):
        verify(saved(tmp_path, without(model, "lm_head"), config))
    verify(saved(tmp_path, None, config | {"tie_word_embeddings": True}))


def test_an_unknown_family_is_held_to_what_the_usual_names_imply(tmp_path, fails):
    ranks = saved(tmp_path / "a", [tp_shards(llama(), rank, 2) for rank in range(2)], NOVEL)
    verify(ranks, source="llama-tp:tp=2")
    fails(1, ["should be [16]", "is [32]"], "verify", ranks, "--from", "llama-fsdp:dp=2")
    halves = {"num_hidden_layers": 8, "layer_types": ["full_attention", "mlp"] * 4}
    verify(saved(tmp_path / "halves", llama(), NOVEL | halves))
    turned = {name: a.T.copy() if "proj" in name else a for name, a in llama().items()}
    folder = saved(tmp_path / "b", turned, NOVEL)
    fails(1, ["transposed"], "convert", folder, tmp_path / "out", "--to", "llama-tp:tp=2")
    saved(folder, without(llama(), "lm_head"), NOVEL | {"tie_word_embeddings": False})
    fails(1, ["does not tie"], "verify", folder)
    expert = {"model.layers.0.mlp.experts.0.up_proj.weight": np.ones((2, 16))}
    saved(folder, llama() | expert, NOVEL | {"num_experts": 2})
    fails(1, ["says 2 experts"], "verify", folder)


@pytest.mark.parametrize("rules", ["llama-tp:pp=2", "llama-fsdp:pp=2"])
def test_a_tied_head_stands_for_the_embedding_on_both_stages(tmp_path, rules):
    model = without(llama(), "embed")
    folder = saved(tmp_path / "in", model, CONFIG | {"tie_word_embeddings": True})
    convert(folder, out := tmp_path / "out", to=rules)
    for rank in (0, 1):
        assert np.array_equal(read_ranks(out)[rank]["lm_head.weight"], model["lm_head.weight"])
    assert "lm_head.weight" not in shard_state(model, Rules.load(rules, config=CONFIG), rank=0)


def test_packed_weights_need_no_word_in_the_config(tmp_path):
    name = "model.layers.0.self_attn.q_proj.weight"
    assert "packed" in verify(saved(tmp_path, llama() | {name: np.ones((16, 8), "u1")})).unchecked
    with pytest.raises(CheckpointError, match="should be"):
        verify(saved(tmp_path, llama() | {name: np.ones((32, 16), "u1")}))


def test_transposed_integers_are_not_taken_for_packed_ones(tmp_path, fails):
    model = {
        name: np.ones(a.shape[::-1], "i1") if "proj" in name else a for name, a in llama().items()
    }
    folder = saved(
        tmp_path / "in", model, CONFIG | {"quantization_config": {"quant_method": "eetq"}}
    )
    verify(folder)
    fails(1, ["transposed"], "convert", folder, tmp_path / "out", "--to", "llama-tp:tp=2")


def test_a_target_of_too_many_runs_is_refused_before_anything_is_written(tmp_path):
    folder = saved(tmp_path / "in", {"w": np.zeros(2**19, "u1")}, None)
    to = Rules({"mesh": "x=2", "tensors": {"w": "S(0,factor=262144)"}})
    with pytest.raises(PlanError, match="split factor"):
        convert(folder, tmp_path / "out", to=to, max_memory="16MiB", progress=pytest.fail)
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_advice_to_allow_a_part_can_be_followed_in_python():
    rules, model = Rules.load("llama-tp:pp=2,layers=8"), llama()
    with pytest.raises(PlanError, match="allow_partial=True"):
        plan_model(model, rules, rules)
    assert list(plan_model(model, rules, rules, allow_partial=True).rank_ids) == [0, 1]
    last = shard_state(model, rules, rank=1, allow_partial=True)
    assert set(last) == {"model.norm.weight", "lm_head.weight"}
