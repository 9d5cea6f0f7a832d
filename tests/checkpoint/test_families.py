"""What a family decides, with no framework. tests/families/ has what transformers is asked."""

import json
import re
import shutil
import sys

import numpy as np
import pytest

from planner import PlanError
from planner.checkpoint import CheckpointError, convert, load_sharded, verify
from planner.model import Rules, plan_model
from planner.model.families import files
from planner.model.from_config import config_specs
from tests.checkpoint.stores import read, read_ranks, reshard, same_bits
from tests.checkpoint.test_wholeness import CONFIG, FP8, llama, saved, without
from tests.checkpoint.trainers import unpack
from tests.support.data import ROOT

DEEPSEEK = CONFIG | {"model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 8}
DEEPSEEK |= {"kv_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4}
DEEPSEEK |= {"num_hidden_layers": 1, "first_k_dense_replace": 2}


@pytest.fixture(autouse=True)
def no_transformers(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)


def random_model(config):
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, "float32") for name, (shape, _) in config_specs(config).items()}


def test_a_model_that_nothing_describes_is_refused_and_each_way_out_works(tmp_path):
    folder, config = unpack("trainer_bert", tmp_path), tmp_path / "config.json"
    with pytest.raises(PlanError, match=r"hf extra.*--assets.*--unchecked"):
        convert(folder, tmp_path / "out", hf=True, config=config)
    assert not (tmp_path / "out").exists()
    expected = read(tmp_path / "expected.safetensors")
    zeros = {name: np.zeros_like(it) for name, it in expected.items()}
    base = saved(tmp_path / "base", zeros, json.loads(config.read_text()))
    for way in ({"assets": base}, {"config": config, "unchecked": True}):
        convert(folder, tmp_path / "out", hf=True, force=True, **way)
        assert same_bits(read(tmp_path / "out/model.safetensors"), expected)


def test_the_files_of_assets_show_that_a_weight_is_gone(tmp_path):
    config = CONFIG | {"model_type": "our_own"}
    base = saved(tmp_path / "base", llama(), config)
    for name in ("modeling_ours.py", "helpers.py", "tiktoken.model"):
        (base / name).write_text("raise SystemExit\nfrom .helpers import patches")
    part = saved(tmp_path / "part", without(llama(), "2.mlp.up_proj"), config)
    with pytest.raises(CheckpointError, match=r"layers\.2\.mlp\.up_proj\.weight' is missing"):
        convert(part, tmp_path / "out", hf=True, assets=base)
    convert(saved(tmp_path / "in", llama(), config), tmp_path / "out", hf=True, assets=base)
    assert {"helpers.py", "tiktoken.model"} < {it.name for it in (tmp_path / "out").iterdir()}


@pytest.mark.parametrize("extra", ["self_attn.q_proj.bias", "self_attn.q_norm.weight"])
def test_a_weight_that_transformers_would_pass_over_is_refused(tmp_path, extra):
    more = {f"model.layers.{n}.{extra}": np.ones(16, "float32") for n in range(4)}
    folder = saved(tmp_path / "in", llama() | more)
    with pytest.raises(CheckpointError, match=f"no place for 'model.layers.0.{extra}'.*--drop"):
        convert(folder, tmp_path / "out", hf=True)
    convert(folder, tmp_path / "out", hf=True, drop=f"*.{extra}")
    assert same_bits(read(tmp_path / "out/model.safetensors"), llama())


def test_what_stands_beside_a_model_with_no_prefix(tmp_path):
    head = {"v_head.weight": np.ones(3, "float32")}
    others = {f"ref_model.{name}": it + 1 for name, it in llama().items()}
    others |= {"rng_state": np.zeros(9, "uint8"), "dataloader.idx": np.arange(4)}
    summary = convert(saved(tmp_path / "in", llama() | head | others), tmp_path / "out", hf=True)
    assert same_bits(read(tmp_path / "out/model.safetensors"), llama() | head)
    assert "ref_model." in str(summary.notes)


@pytest.mark.parametrize("start", ["", "model.", "app.model._orig_mod."])
def test_torchtitans_names_under_a_trainers_prefix(tmp_path, start):
    convert(saved(tmp_path / "hf", llama()), tmp_path / "titan", to="torchtitan")
    held = {start + name: it for name, it in read_ranks(tmp_path / "titan")[0].items()}
    folder = saved(
        tmp_path / "in",
        held | {"app.optim.state.0.exp_avg" if start else "optimizer.a": np.ones(2)},
    )
    with pytest.raises(CheckpointError, match=r"none of its layers.*--from.*torchtitan"):
        convert(folder, tmp_path / "out", hf=True)
    convert(folder, tmp_path / "out", hf=True, source="torchtitan")
    assert same_bits(read(tmp_path / "out/model.safetensors"), llama())


def test_a_stored_megatron_folder_says_that_it_is_interleaved(tmp_path):
    sample = ROOT / "tests/data/formats/megatron-interleaved"
    convert(sample, tmp_path / "out", hf=True, source="megatron")
    assert same_bits(read(tmp_path / "out/model.safetensors"), llama(range(1)))


def test_a_reward_head_needs_its_number_of_labels(tmp_path):
    model = without(llama(), "lm_head") | {"score.weight": np.ones((1, 16), "float32")}
    config = CONFIG | {"architectures": ["LlamaForSequenceClassification"]}
    with pytest.raises(CheckpointError, match='say so with "num_labels"'):
        convert(saved(tmp_path / "in", model, config), tmp_path / "out", hf=True)
    convert(saved(tmp_path / "in", model, config | {"num_labels": 1}), tmp_path / "out", hf=True)
    assert same_bits(read(tmp_path / "out/model.safetensors"), model)


def test_plain_weights_under_a_quantised_config_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match="remove its quantization_config"):
        convert(saved(tmp_path / "in", llama(), CONFIG | FP8), tmp_path / "out", hf=True)


def test_modelopts_own_file_says_what_is_fp8(tmp_path):
    saved(tmp_path, None, CONFIG | {"torch_dtype": "bfloat16"})
    table = {"quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": table}))
    specs = config_specs(tmp_path / "config.json")
    for name in llama():
        assert specs[name][1].name == ("float8_e4m3fn" if "_proj" in name else "bfloat16")


def test_a_config_that_names_a_shipped_class_is_planned_as_that_family():
    kimi = DEEPSEEK | {"model_type": "kimi_k2", "architectures": ["DeepseekV3ForCausalLM"]}
    found, expected = (
        plan_model(it, Rules.load("auto", config=it), Rules.load("auto:tp=2@1-2", config=it))
        for it in (kimi, DEEPSEEK)
    )
    assert found.tensors["model.layers.0.self_attn.kv_b_proj.weight"].dst.local_shape(1) == (16, 8)
    assert found.tensors.keys() == expected.tensors.keys()


def test_vllm_is_not_given_the_layer_that_predicts_further_tokens(tmp_path):
    model = random_model(DEEPSEEK | {"num_hidden_layers": 2})
    model["model.layers.1.eh_proj.weight"] = np.ones((16, 32), "float32")
    folder = saved(tmp_path / "in", model, DEEPSEEK | {"num_nextn_predict_layers": 1})
    notes = convert(folder, tmp_path / "out", to="vllm:tp=2").notes
    assert not [name for name in read_ranks(tmp_path / "out")[0] if ".layers.1." in name]
    assert "model.layers.1." in " ".join(notes)
    convert(folder, tmp_path / "whole", hf=True)
    assert same_bits(read(tmp_path / "whole/model.safetensors"), model)


@pytest.fixture
def new_family(tmp_path, monkeypatch):
    """Add one file beside the shipped ones, with names that none of those has."""
    shutil.copytree(ROOT / "planner/model/families", tmp_path / "families")
    text = (tmp_path / "families/gpt2.toml").read_text().replace('["gpt2"]', '["novel"]')
    text = text.replace('"h.{layer}"', '"blocks.{layer}"').replace("wte.", "word_embeddings.")
    (tmp_path / "families/novel.toml").write_text(text)
    monkeypatch.setattr(files, "__file__", str(tmp_path / "families/files.py"))
    files.model_types.cache_clear()
    yield {"model_type": "novel", "vocab_size": 8, "n_embd": 4, "n_head": 2, "n_positions": 6}
    files.model_types.cache_clear()


def test_a_family_is_its_one_file(new_family, tmp_path):
    config, model = new_family | {"n_layer": 2}, random_model(new_family | {"n_layer": 3})
    with pytest.raises(CheckpointError, match="says 2 layers, and the files have"):
        verify(saved(tmp_path / "more", model, config))
    model = without(model, "blocks.2.")
    head = {"lm_head.weight": model["transformer.word_embeddings.weight"]}
    convert(folder := saved(tmp_path / "in", model | head, config), tmp_path / "out", hf=True)
    assert same_bits(read(tmp_path / "out/model.safetensors"), model)
    convert(folder, tmp_path / "stages", to="auto:pp=2")
    last = read_ranks(tmp_path / "stages")[1]
    assert {name.split(".")[2] for name in last if "blocks" in name} == {"1"}


def test_no_python_file_names_a_family():
    stems = {re.match("[a-z]+", it)[0] for it in files.model_types() if it}
    words = re.compile(rf"\b({'|'.join(stems)})(\d|\b|_)", re.IGNORECASE)
    assert words.search("if model_type == 'qwen3_moe'")
    folders = ("model", "checkpoint", "interop/torch")
    sources = [path for it in folders for path in (ROOT / "planner" / it).rglob("*.py")]
    assert not [path for path in sources if words.search(path.read_text())]


def test_the_command_says_what_loads_the_files_of_vllms_ranks(tmp_path, capsys):
    folder = saved(tmp_path / "in", llama(), CONFIG)
    assert reshard("convert", folder, tmp_path / "out", "--to", "vllm:tp=2") == 0
    assert "vLLM does not load this folder; convert with --hf" in capsys.readouterr().out
    loaded = load_sharded(tmp_path / "out", "vllm:tp=2", rank=1)
    assert same_bits(loaded, read_ranks(tmp_path / "out")[1])
