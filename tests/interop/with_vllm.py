"""What `reshard convert` gives each rank, against what the real vLLM's loader holds.

.ci/checks/vllm runs this file. It needs vLLM and transformers, and skips nothing.
"""

import re
import tomllib

import numpy as np
import pytest
import torch
import transformers

from planner.model.rules.documents import shipped_path
from tests.checkpoint.stores import read_ranks, reshard, same_bits
from tests.checkpoint.test_packed import AWQ, GPTQ, W4A16, saved
from tests.interop.vllm_ranks import held_after_loading

# vLLM pads this vocabulary, and its CPU attention needs heads of 32, 64 or 128.
SIZES = {"vocab_size": 150, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LATENT = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
LATENT |= {"moe_intermediate_size": 64, "first_k_dense_replace": 1, "num_key_value_heads": 4}
LATENT |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "topk_method": "noaux_tc"}
CASES = [
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("mistral", {}),
    ("mixtral", EXPERTS),
    ("qwen2", {"tie_word_embeddings": True}),
    ("qwen3", {}),
    ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    ("gemma", {"num_key_value_heads": 1}),
    ("gemma2", {}),
    ("gemma3_text", {}),
    ("cohere", {"use_qk_norm": True}),
    ("cohere2", {}),
    ("deepseek_v3", LATENT | {"q_lora_rank": 48}),
    ("deepseek_v3", LATENT | {"q_lora_rank": None}),
]
# vLLM leaves g_idx out, has one weight_shape for a fused weight, and adds scales for its KV cache.
NOT_COMPARED = re.compile(r"g_idx|weight_shape|\.attn\.")


def save_tiny(folder, model_type, keys):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | keys)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.normal_()  # norms and biases start as constants, which would hide a wrong cut
    model.save_pretrained(folder)
    return folder


def differences(ours, theirs):
    """Return the names that only one has, and those whose type, shape or bits differ."""
    both = ours.keys() & theirs.keys()
    unequal = [name for name in both if not same_bits({name: ours[name]}, {name: theirs[name]})]
    return sorted([*(ours.keys() ^ theirs.keys()), *unequal])


def test_every_family_that_the_rules_accept_has_a_case():
    with open(shipped_path("vllm"), "rb") as file:
        assert set(tomllib.load(file)["model_types"]) == {name for name, _ in CASES}


@pytest.mark.parametrize(("model_type", "keys"), CASES)
def test_each_rank_gets_what_vllm_loads(tmp_path, model_type, keys):
    folder = save_tiny(tmp_path / "model", model_type, keys)
    held = held_after_loading(folder, 2)
    assert reshard("convert", folder, tmp_path / "out", "--to", "vllm:tp=2") == 0
    ours = read_ranks(tmp_path / "out")
    assert [differences(ours[rank], held[rank]) for rank in range(2)] == [[], []]


@pytest.mark.parametrize("scheme", [AWQ, GPTQ, W4A16], ids=lambda it: it.method)
def test_packed_weights_are_cut_as_vllm_cuts_them(tmp_path, scheme):
    folder = saved(tmp_path / "model", scheme.model(), scheme.config() | {"dtype": "float16"})
    held = held_after_loading(folder, 2)
    assert reshard("convert", folder, tmp_path / "out", "--to", "llama-tp:tp=2") == 0
    outputs = 0 if scheme is W4A16 else 1
    for rank, arrays in read_ranks(tmp_path / "out").items():
        ours = as_vllm_fuses(arrays, outputs)
        assert [it for it in differences(ours, held[rank]) if not NOT_COMPARED.search(it)] == []


def as_vllm_fuses(arrays, dim):
    parts = {}
    for name in sorted(
        arrays, key=lambda name: ("q_proj" not in name, name)
    ):  # q, k, v and gate, up
        fused = re.sub(r"\.[qkv]_proj", ".qkv_proj", re.sub("(gate|up)_", "gate_up_", name))
        parts.setdefault(fused, []).append(arrays[name])
    return {name: np.concatenate(it, min(dim, it[0].ndim - 1)) for name, it in parts.items()}
