"""Tiny random models that vLLM can run on a CPU, for the tests of EngineSync."""

import torch
import transformers

# vLLM pads this vocabulary, and its CPU attention needs heads of 32, 64 or 128.
SIZES = {"vocab_size": 150, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 256}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
_GROUPED = _ROUTED | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_GROUPED |= {"first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "q_lora_rank": 64}
_LATENT |= {"num_key_value_heads": 4, "topk_method": "noaux_tc"}
_LINEAR = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LINEAR |= {"layer_types": ["linear_attention", "full_attention"], "head_dim": 128}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"tie_word_embeddings": True},
    "gemma3_text": {"num_key_value_heads": 1},
    "phi3": {"original_max_position_embeddings": 256},
    "qwen3_moe": _ROUTED | {"num_experts": 4},
    "glm4_moe": _GROUPED | {"use_qk_norm": True},
    "deepseek_v3": _GROUPED | _LATENT,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128},
    "qwen3_next": _ROUTED | _LINEAR | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 192, "intermediate_size": 128},
}


def tiny(model_type, seed, dtype=torch.bfloat16, **keys):
    """Return a model whose every weight is random, and exact in bfloat16."""
    keys = SIZES | FAMILIES.get(model_type, {}) | keys
    config = transformers.AutoConfig.for_model(model_type, **keys)
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for tensor in model.state_dict().values():
        tensor.copy_(torch.randn(tensor.shape).mul(0.1).add(tensor).bfloat16())
    return model if dtype == torch.bfloat16 else model.to(dtype)


def saved(folder, model):
    model.save_pretrained(folder)
    return folder


def under_fsdp2(model, mesh=None, **options):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    mesh = mesh or init_device_mesh("cpu", (torch.distributed.get_world_size(),))
    for layer in [it for it in model.modules() if type(it).__name__.endswith("DecoderLayer")]:
        fully_shard(layer, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)
