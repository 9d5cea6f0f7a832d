"""Files are compared with their model, and scales, towers and tied heads land where they must.

The models here are written out by hand. with_frameworks.py has those that transformers builds.
"""

import json

import ml_dtypes
import numpy as np
import pytest
import safetensors

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, verify
from planner.model import Rules
from tests.checkpoint.stores import read, read_ranks, reshard, same_bits, write

CONFIG = {
    "model_type": "llama",
    "vocab_size": 20,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
BLOCK = {
    "self_attn.q_proj": (16, 16),
    "self_attn.k_proj": (8, 16),
    "self_attn.v_proj": (8, 16),
    "self_attn.o_proj": (16, 16),
    "mlp.gate_proj": (24, 16),
    "mlp.up_proj": (24, 16),
    "mlp.down_proj": (16, 24),
    "input_layernorm": (16,),
    "post_attention_layernorm": (16,),
}
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}


def llama(layers=range(4), block=BLOCK):
    shapes = {"model.embed_tokens": (20, 16), "model.norm": (16,), "lm_head": (20, 16)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in layers for name, shape in block.items()}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.random(shape, "float32") for name, shape in shapes.items()}


def without(model, text):
    return {name: array for name, array in model.items() if text not in name}


def tp_shards(model, rank, ranks):
    def shard(name, array):
        dim = int("o_proj" in name or "down_proj" in name)
        whole = "norm" in name or array.ndim <= dim or array.shape[dim] == 1
        return array if whole else np.split(array, ranks, dim)[rank]

    return {name: shard(name, array) for name, array in model.items()}


def saved(folder, files, config=CONFIG):
    """Write one model, or a list of them as ranks."""
    for rank, model in enumerate(files if isinstance(files, list) else []):
        write(folder / f"rank{rank}.safetensors", model)
    if isinstance(files, dict):
        write(folder / "model.safetensors", files)
    if config:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (llama([0, 1]), ["says 4 layers", "layers 0-1;"]),
        (llama([0, 2, 3]), ["'model.layers.1.", "layers 0, 2-3"]),
        (without(llama(), "2.mlp.up_proj"), ["'model.layers.2.mlp.up_proj.weight' is missing"]),
        (without(llama(), "up_proj"), ["up_proj", "3 more"]),
        (without(llama(), "lm_head"), ["lm_head.weight", "does not tie"]),
        (without(llama(), "embed"), ["embed_tokens"]),
    ],
)
def test_a_part_of_a_model_is_refused_unless_it_is_asked_for(tmp_path, fails, model, words):
    ranks = saved(tmp_path / "ranks", [tp_shards(model, rank, 2) for rank in range(2)])
    plain, out, words = saved(tmp_path / "plain", model), tmp_path / "out", [*words, "--allow-p"]
    merge = ["convert", ranks, out, "--merge", "--from", "llama-tp:tp=2"]
    plan = ["model", plain, "--src", "llama-fsdp:dp=2", "--dst", "llama-tp:pp=2"]
    fails(1, words, *merge)
    fails(1, words, "verify", plain)
    fails(1, [*words, "--merge"], "convert", plain, out, "--hf")
    fails(2, words, *plan)
    with pytest.raises(CheckpointError, match="allow_partial"):
        load_sharded(plain, "llama-tp:tp=2", rank=0)
    assert not out.exists()
    assert reshard(*merge, "--allow-partial") == reshard(*plan, "--allow-partial") == 0
    assert same_bits(read(out / "model.safetensors"), model)
    loaded = load_sharded(plain, "llama-tp:tp=2", rank=1, allow_partial=True)
    assert same_bits(loaded, tp_shards(model, 1, 2))


@pytest.mark.parametrize(
    ("ranks", "rules", "words"),
    [
        ([0, 1, 0, 1], "llama-tp:tp=4", ["should be [20, 16]", "is [40, 16]", "replicas were"]),
        ([0, 1], "llama-fsdp:dp=2", ["should be [16]", "is [32]", "--from"]),
        ([0], "llama-tp", ["should be [20, 16]", "is [10, 16]", "files are missing"]),
    ],
)
def test_rules_that_give_the_wrong_whole_shapes_are_refused(tmp_path, fails, ranks, rules, words):
    folder = saved(tmp_path / "in", [tp_shards(llama(), rank, 2) for rank in ranks])
    fails(1, words, "verify", folder, "--from", rules, "--allow-partial")


def test_an_unknown_family_has_its_layers_and_its_embedding_checked(tmp_path, fails):
    config = CONFIG | {"model_type": "novel"}
    fails(1, ["layers 0, 2-3"], "verify", saved(tmp_path / "a", llama([0, 2, 3]), config))
    folder = saved(tmp_path / "b", [tp_shards(llama(), rank % 2, 2) for rank in range(4)], config)
    fails(1, ["20 rows", "[40, 16]"], "verify", folder, "--from", "llama-tp:tp=4")


@pytest.mark.parametrize(("tensor", "rows"), [("q_proj", 16), ("qkv_proj", 32)])
@pytest.mark.parametrize("ranks", [3, 8])
def test_the_numbers_of_ranks_that_errors_suggest_all_work(tensor, rows, ranks):
    def layout(tp):
        rules = Rules.load(f"llama-tp:tp={tp}", config=CONFIG)
        return rules.layout(f"layers.0.{tensor}.weight", (rows, 16))

    with pytest.raises(PlanError, match="use at most 2 ranks") as caught:
        layout(ranks)
    for tp in [1, 2, 4] if "a multiple of 2 up to" in str(caught.value) else [1, 2]:
        assert layout(tp).local_shape(0) == (rows // tp, 16)


def test_more_layers_than_the_config_has_are_refused(tmp_path, fails):
    fails(1, ["says 4 layers", "layers.4."], "verify", saved(tmp_path, llama(range(5))))


def test_numbered_files_must_all_be_there(tmp_path, fails):
    for n in (1, 2):
        write(first := tmp_path / f"model-0000{n}-of-00004.safetensors", llama())
    for arguments in ([tmp_path], [tmp_path, "--from", "llama-fsdp:dp=2"], [first]):
        fails(1, ["one of 4 files"], "verify", *arguments)
    assert reshard("verify", first, "--allow-partial") == 0


def renamed(old, new):
    return {name.replace(old, new): array for name, array in llama().items()}


FUSED = {name: shape for name, shape in BLOCK.items() if "norm" in name or "o_" in name} | {
    "self_attn.qkv_proj": (32, 16),
    "mlp.gate_up_proj": (48, 16),
    "mlp.down_proj": (16, 24),
}
PADDED = dict.fromkeys(["lm_head.weight", "model.embed_tokens.weight"], np.ones((64, 16)))
PACKED = {name: np.ones((9, 1), "uint8") for name in llama() if "proj" in name}
VALID = {
    "whole": (llama(), {}),
    "extra tensors": (llama() | {"v_head.weight": np.ones(3), "model.x.inv_freq": np.ones(2)}, {}),
    "odd keys": (llama(), {"experts": "a", "spare_layers": [], "text_config": 3}),
    "base model": (without(renamed("model.", ""), "lm_head"), {}),
    "another prefix": (renamed("model.", "_orig_mod.model."), {}),
    "classifier": (without(llama(), "lm_head") | {"score.weight": np.ones((2, 16))}, {}),
    "tied": (without(llama(), "lm_head"), {"tie_word_embeddings": True}),
    "padded vocabulary": (llama() | PADDED, {}),
    "fused": (llama(block=FUSED), {}),
    "gptq": (renamed("_proj.weight", "_proj.qweight"), {}),
    "bitsandbytes": (llama() | PACKED, {"quantization_config": {"load_in_4bit": True}}),
    "adapter": ({"base_model.model.model.layers.0.q_proj.lora_A.weight": np.ones((2, 16))}, {}),
    "optimizer": (llama() | renamed(".weight", ".weight.exp_avg"), {}),
    "unknown family": (llama(block={"mixer": (3, 5)}), {"model_type": "novel"}),
}


@pytest.mark.parametrize("case", VALID)
def test_a_valid_model_is_not_refused(tmp_path, case):
    model, keys = VALID[case]
    summary = verify(saved(tmp_path, model, CONFIG | keys), max_memory="1GiB")
    unchecked = ("fused", "gptq", "bitsandbytes", "adapter", "unknown family")
    assert bool(summary.unchecked) == (case in unchecked)


@pytest.mark.parametrize(("layers", "notes"), [([0, 1], 0), ([2, 3], 1)])
def test_a_lack_of_config_is_noted_only_where_it_matters(tmp_path, capsys, layers, notes):
    assert "config.json" in verify(saved(tmp_path, llama(layers), None)).unchecked
    assert reshard("verify", tmp_path) == 0
    assert capsys.readouterr().out.count("note: there is no config.json") == notes


@pytest.mark.parametrize("rules", ["llama-tp:pp=2", "llama-fsdp:pp=2"])
@pytest.mark.parametrize("family", ["gemma2", "cohere", "novel"])
def test_a_head_that_is_tied_by_default_reaches_the_last_stage(tmp_path, family, rules):
    norms = {f"{when}_feedforward_layernorm": (16,) for when in ("pre", "post")}
    model = without(llama(block=BLOCK | norms), "lm_head")
    folder = saved(tmp_path, model, CONFIG | {"model_type": family, "head_dim": 4})
    name = "model.embed_tokens.weight"
    assert np.array_equal(load_sharded(folder, rules, rank=1)[name], model[name])


def test_rules_that_were_loaded_with_no_config_take_the_checkpoints(tmp_path):
    """The head is stored, so only the config says that the last stage needs the embedding."""
    name, model = "model.embed_tokens.weight", llama()
    model["lm_head.weight"] = model[name]
    folder = saved(tmp_path / "in", model, CONFIG | {"tie_word_embeddings": True})
    rules = Rules.load("llama-tp:pp=2")
    assert np.array_equal(load_sharded(folder, rules, rank=1)[name], model[name])
    convert(folder, tmp_path / "out", to=rules)
    assert np.array_equal(read_ranks(tmp_path / "out")[1][name], model[name])


@pytest.mark.parametrize("stated", [None, ["FSDPLlamaForCausalLM"]])
def test_hf_names_the_class_by_which_an_engine_chooses_its_code(tmp_path, stated):
    folder = saved(tmp_path / "in", llama(), CONFIG | {"architectures": stated})
    convert(folder, tmp_path / "out", hf=True)
    written = json.loads((tmp_path / "out/config.json").read_text())
    assert written["architectures"] == ["LlamaForCausalLM"]


def test_hf_does_not_call_a_tied_classifier_a_language_model(tmp_path):
    model = without(llama(), "lm_head") | {"score.weight": np.ones((2, 16), "float32")}
    folder = saved(tmp_path / "in", model, CONFIG | {"tie_word_embeddings": True})
    convert(folder, tmp_path / "out", hf=True)
    assert "architectures" not in json.loads((tmp_path / "out/config.json").read_text())


def test_transposed_weights_need_rules_of_their_own(tmp_path, fails):
    model = {name: a.T.copy() if "proj" in name else a for name, a in llama().items()}
    folder, out = saved(tmp_path / "in", model), tmp_path / "out"
    fails(1, ["[8, 16]", "[16, 8]", "transposed"], "convert", folder, out, "--to", "llama-tp:tp=2")
    swapped = {"*o_proj*": "S(0)", "*down_proj*": "S(0)", "*proj*": "S(1)", "*norm*": "R"}
    convert(folder, out, to=Rules({"mesh": "tp=2", "tensors": swapped | {"*": "S(0)"}}))
    expected = {n: a.T if "proj" in n else a for n, a in tp_shards(llama(), 1, 2).items()}
    assert same_bits(read_ranks(out)[1], expected)


def quantised(suffix="_scale_inv", shape=lambda rows, columns: (rows // 4, columns // 4)):
    model, rng = llama(), np.random.default_rng(1)
    for name in [name for name in model if "proj" in name]:
        model[name + suffix] = np.asarray(rng.random(shape(*model[name].shape)))
        model[name] = model[name].astype(ml_dtypes.float8_e4m3fn)
    return model


@pytest.mark.parametrize(
    ("model", "config"),
    [
        (quantised(), CONFIG | FP8),
        (quantised(), CONFIG),
        (quantised("_scale", lambda rows, columns: (rows, 1)), CONFIG),
        (quantised("_scale", lambda rows, columns: (rows,)), CONFIG),
        (quantised("_scale", lambda rows, columns: (rows, columns // 4)), CONFIG),
        (quantised("_scale", lambda rows, columns: ()), CONFIG),
    ],
)
def test_scales_follow_their_weights_there_and_back(tmp_path, model, config):
    convert(saved(tmp_path / "in", model, config), out := tmp_path / "out", to="llama-tp:tp=2")
    assert same_bits(read_ranks(out)[1], tp_shards(model, 1, 2))
    (out / "manifest.json").unlink()
    convert(out, tmp_path / "back", merge=True, source="llama-tp:tp=2")
    assert same_bits(read(tmp_path / "back" / "model.safetensors"), model)


def test_no_rule_parts_scales_from_their_weights():
    def scales(tensors, rows=576, tp=2):
        model = {"a.up.weight": ((rows, 256), "f32")}
        model["a.up.weight_scale_inv"] = ((-(-rows // 128), 2), "f32")
        layouts = Rules({"mesh": f"tp={tp}", "tensors": tensors}).layouts(model)
        return [layouts["a.up.weight_scale_inv"].owned(rank)[0] for rank in range(tp)]

    blocks = {"*.weight": {"layout": "S(0)", "block": 128}}
    assert (
        scales(blocks | {"*": "R"}) == scales(blocks | {"*_inv": "S(0)"}) == [((0, 3),), ((3, 5),)]
    )
    with pytest.raises(PlanError, match="remove that rule"):
        scales(blocks | {"*.weight_scale_inv": "R"})
    with pytest.raises(PlanError, match="cut at 288 on dim 0, inside a block of 128"):
        scales({"*.weight": "S(0)", "*": "R"})
    assert scales({"*": "S(0)"}) == [((0, 3),), ((3, 5),)]  # FSDP gathers both before use
    with pytest.raises(PlanError, match="no pattern") as caught:
        Rules.load("llama-tp").layout("layers.0.q_proj.qzeros", (4, 4))
    assert '"R"' not in str(caught.value)


def test_a_vision_tower_is_not_cut_by_the_language_models_heads():
    name = "vision_tower.vision_model.encoder.layers.9.self_attn.k_proj.weight"
    config, model = {"text_config": CONFIG}, llama() | {name: np.ones((6, 6))}
    layout = Rules.load("llama-tp:pp=2,tp=2", config=config).layouts(model)[name]
    assert layout.mesh.process_ids == (0, 1) and layout.local_shape(1) == (6, 6)
    own = {"mesh": "tp=2", "sizes": {"kv": ["num_key_value_heads"]}}
    own["tensors"] = {"*": {"layout": "S(0)", "kv_heads": "kv"}}
    with pytest.raises(PlanError, match="another tower"):
        Rules(own, config=config).layout(name, (6, 6))


def test_stages_must_leave_an_axis_and_fit_the_model(tmp_path, fails):
    table = {"mesh": "ep=4", "stages": {"axis": "ep", "layers": 4}}
    with pytest.raises(PlanError, match="no axis is left"):
        Rules(table | {"tensors": {"*": "S(0)"}}).layout("e.1.w", (8, 4))
    assert Rules(table | {"tensors": {"*": "R"}}).layout("e.1.w", (8, 4)).mesh.process_ids == (1,)
    with pytest.raises(PlanError, match="8 layers are given, and the model has only layers 0-3"):
        Rules.load("llama-tp:pp=2,layers=8").layouts(llama())
    to = [tmp_path / "out", "--to", "llama-tp:pp=2,layers=8"]
    fails(2, ["config.json says 4"], "convert", saved(tmp_path / "a", llama()), *to)
    fails(2, ["only layers 0-3"], "convert", saved(tmp_path / "b", llama(), None), *to)
    fails(2, ["inside a head"], "convert", tmp_path / "a", *to[:2], "llama-tp:tp=8,heads=8")


def test_the_advice_for_unknown_heads_can_be_followed():
    with pytest.raises(PlanError, match="add heads=N,kv_heads=N after"):
        Rules.load("llama-tp:tp=4@8-11").layouts(llama())
    for sizes in ("tp=4@8-11,heads=4,kv_heads=2", "tp=4@8,9,10,11,heads=4", "heads=4,tp=4@8-11"):
        layouts = Rules.load(f"llama-tp:{sizes}").layouts(llama())
        keys = layouts["model.layers.0.self_attn.k_proj.weight"]
        assert [keys.owned(rank)[0] for rank in range(8, 12)] == [((0, 4),)] * 2 + [((4, 8),)] * 2


def test_recorded_offsets_are_believed_and_not_passed_on(tmp_path, fails):
    whole, folder = np.arange(24).reshape(8, 3), tmp_path / "in"
    files = [folder / f"shard-0000{n}-model-00001-of-00001.safetensors" for n in range(1, 5)]
    for rank, file in enumerate(files):
        offsets = json.dumps({"w": {"saved_offsets": [2 * rank, 0]}})
        notes = {"DCP_SHARDING_INFO": offsets, "DCP_VERSION": "1.0", "step": "7"}
        write(file, {"w": whole[2 * rank : 2 * rank + 2]}, notes)
    for file in files[:2]:
        fails(1, ["one rank's shards"], "verify", file)
    for mesh, text in (("x=4@0,2,1,3", "S(0)"), ("x=4", "S(1)"), ("x=4", "S(0,factor=2)")):
        with pytest.raises(CheckpointError, match="DCP_SHARDING_INFO"):
            verify(folder, source=Rules({"mesh": mesh, "tensors": {"w": text}}))
    old, new = (Rules({"mesh": f"x={n}", "tensors": {"w": "S(0)"}}) for n in (4, 2))
    convert(folder, tmp_path / "out", source=old, to=new)
    with safetensors.safe_open(tmp_path / "out/rank-00001.safetensors", "np") as file:
        assert without(file.metadata(), "reshard_save_id") == {"step": "7"}
        assert (file.get_tensor("w") == whole[4:]).all()


def test_a_merged_file_says_its_format(tmp_path, sharded):
    convert(sharded, tmp_path / "out", merge=True)
    with safetensors.safe_open(tmp_path / "out/model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


@pytest.mark.parametrize("store", ["hub/blobs/ab", "elsewhere"])
def test_a_cache_whose_blobs_link_on_to_a_shared_store(tmp_path, store):
    repo, name = tmp_path / "hub/models--a--b", "model-00001-of-00001.safetensors"
    snapshot = repo / "snapshots/main"
    snapshot.mkdir(parents=True)
    (repo / "blobs").mkdir()
    (repo / "blobs/x").symlink_to(write(tmp_path / store / "abcd", {"w": np.ones(2)}))
    (snapshot / name).symlink_to("../../blobs/x")
    (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    assert reshard("verify", snapshot) == (2 if store == "elsewhere" else 0)
