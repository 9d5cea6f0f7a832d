"""The families against models that transformers saves, and the files of torch's own writer.

.ci/checks/families runs this file. It needs torch and transformers, and skips nothing.
"""

import re

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.fsdp import fully_shard

from planner.checkpoint import CheckpointError, convert, verify
from planner.model import Rules
from planner.model.families import model_types, read_config
from planner.model.from_config import config_specs
from tests.checkpoint import stores

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 3}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
LATENT = {"n_routed_experts": 4, "moe_intermediate_size": 10, "first_k_dense_replace": 1}
LATENT |= {"kv_lora_rank": 6, "qk_rope_head_dim": 2, "v_head_dim": 5, "num_key_value_heads": 4}
CASES = [(name, {}) for name in ("llama", "mistral", "qwen2", "qwen3", "phi3", "cohere", "cohere2")]
CASES += [(name, {}) for name in ("gemma", "gemma2", "gemma3_text")]
CASES += [
    ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 6}),
    ("ministral", {"head_dim": 6}),
    ("qwen2", {"tie_word_embeddings": True}),
    ("cohere", {"use_qk_norm": True}),
    ("gpt2", {"n_positions": 9}),
    ("gpt2", {"n_inner": 20, "tie_word_embeddings": False}),
    ("mixtral", EXPERTS),
    ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}),
    ("deepseek_v3", LATENT | {"q_lora_rank": 7, "n_shared_experts": 2}),
    ("deepseek_v3", LATENT | {"q_lora_rank": None}),
]


def built(model_type="llama", kind=transformers.AutoModelForCausalLM, **keys):
    return kind.from_config(transformers.AutoConfig.for_model(model_type, **SIZES | keys))


def test_every_family_has_a_case():
    assert {name for name, _ in CASES} | {"gemma3"} == set(model_types())


@pytest.mark.parametrize(("model_type", "keys"), CASES)
def test_a_family_has_the_tensors_that_transformers_saves(tmp_path, model_type, keys):
    model = built(model_type, **keys)
    model.save_pretrained(tmp_path)
    stored = stores.read(file := tmp_path / "model.safetensors")
    shapes = {name: shape for name, (shape, _) in config_specs(tmp_path / "config.json").items()}
    assert shapes == {name: array.shape for name, array in stored.items()}
    assert verify(tmp_path).unchecked == ""
    for name in list(stored)[::3]:
        stores.write(file, {other: array for other, array in stored.items() if other != name})
        with pytest.raises(CheckpointError, match=re.escape(name)):
            verify(tmp_path)
    stores.write(file, {name: tensor.numpy() for name, tensor in model.state_dict().items()})
    verify(tmp_path)  # as it is in memory, with stacked experts
    for kind in (transformers.AutoModel, transformers.AutoModelForSequenceClassification):
        if type(model.config) in kind._model_mapping:
            built(model_type, kind, **keys).save_pretrained(tmp_path)
            assert verify(tmp_path).unchecked == ""


@pytest.mark.parametrize("model_type", sorted(set(model_types()) - {"gemma3", "gpt2"}))
def test_the_defaults_are_those_of_transformers(model_type):
    real = transformers.AutoConfig.for_model(model_type).to_dict()
    ours = read_config({"text_config": {"model_type": model_type}})
    wrong = {key for key in ours if ours[key] and real.get(key, ours[key]) != ours[key]}
    assert wrong <= ({"head_dim"} if model_type == "deepseek_v3" else set())
    assert ours["tie_word_embeddings"] == real["tie_word_embeddings"]


def test_gemma_3_keeps_its_vision_tower_whole_and_its_head(tmp_path):
    vision = {"hidden_size": 12, "num_attention_heads": 3, "num_hidden_layers": 5}
    vision |= {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=SIZES, vision_config=vision, mm_tokens_per_image=4
    )
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(tmp_path / "in")
    rules = Rules.load("llama-tp:pp=2,tp=2", config=config)
    assert convert(tmp_path / "in", tmp_path / "out", to=rules).unchecked == ""
    whole, ranks = (
        stores.read(tmp_path / "in/model.safetensors"),
        stores.read_ranks(tmp_path / "out"),
    )
    published = "vision_tower.vision_model."  # as in Google's files, and as vLLM needs
    tower = {n.replace("vision_tower.", published): it for n, it in whole.items() if "vision" in n}
    assert tower and stores.same_bits({name: ranks[1][name] for name in tower}, tower)
    assert any("embed_tokens" in name for name in ranks[3])


@pytest.mark.parametrize("tower", ["clip_vision_model", "siglip_vision_model"])
def test_a_multimodal_model_needs_its_head_and_its_tower(tmp_path, tower):
    vision = {"model_type": tower, "hidden_size": 12, "num_attention_heads": 3}
    vision |= {"num_hidden_layers": 2, "intermediate_size": 8, "image_size": 8, "patch_size": 4}
    text = SIZES | {"model_type": "llama"}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    assert verify(tmp_path).unchecked == ""
    stored = stores.read(file := tmp_path / "model.safetensors")
    for lost in ("lm_head", "vision", "language", "encoder.layers.1", "0.mlp.fc2.bias"):
        stores.write(file, {name: array for name, array in stored.items() if lost not in name})
        with pytest.raises(CheckpointError, match="probably missing"):
            verify(tmp_path)


def test_a_tied_model_from_save_model(tmp_path):
    model = built("qwen2", tie_word_embeddings=True)
    model.config.save_pretrained(tmp_path / "in")
    safetensors.torch.save_model(model, tmp_path / "in/model.safetensors")
    convert(tmp_path / "in", tmp_path / "out", to="llama-tp:pp=2")
    for rank in (0, 1):
        found = stores.read_ranks(tmp_path / "out")[rank]["lm_head.weight"]
        assert (found == model.model.embed_tokens.weight.detach().numpy()).all()


def save_from_rank(rank, folder):
    """Save a real model under fully_shard with HuggingFaceStorageWriter."""
    store = torch.distributed.FileStore(f"{folder}.store", 2)
    torch.distributed.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = fully_shard(small_network(), mesh=torch.distributed.init_device_mesh("cpu", (2,)))
    writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
    dcp.save(model.state_dict(), storage_writer=writer)
    torch.distributed.destroy_process_group()


def small_network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Linear(5, 4))


def test_the_files_of_torchs_hugging_face_writer(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.start_processes(
        save_from_rank, (tmp_path / "in",), 2, start_method="fork"
    )
    expected = {name: tensor.numpy() for name, tensor in small_network().state_dict().items()}
    first, _ = sorted((tmp_path / "in").rglob("shard-*"))
    with pytest.raises(CheckpointError, match="DCP_SHARDING_INFO"):
        verify(
            first.parent,
            source=Rules(
                {"mesh": "dp=2@1,0", "tensors": {"0.*": "S(0); sizes=0:2/3", "*": "S(0)"}}
            ),
        )
    rules = Rules({"mesh": "dp=2", "tensors": {"*": "S(0)"}})
    convert(first.parent, tmp_path / "out", merge=True, source=rules)
    assert stores.same_bits(stores.read(tmp_path / "out/model.safetensors"), expected)
