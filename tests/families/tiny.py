"""Build a small random model of nearly any family of transformers, from its default config."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto

TABLES = [
    getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    for task in [
        "IMAGE_TEXT_TO_TEXT",
        "SEQ_TO_SEQ_CAUSAL_LM",
        "SPEECH_SEQ_2_SEQ",
        "MASKED_LM",
        "CAUSAL_LM",
    ]
]
MODEL_TYPES = sorted({model_type for table in TABLES for model_type in table})
MOST_PARAMETERS = 12e6

# For each small size, the keys that get it.
KEYS = {
    128: """vocab_size max_position_embeddings n_positions max_seq_len
        vocab_size_per_layer_input""",
    64: "mamba_d_ssm",
    48: """intermediate_size ffn_dim d_ff n_inner ffn_hidden_size encoder_ffn_dim decoder_ffn_dim
        dff intermediate_size_mlp mlp_dim dense_intermediate_size""",
    32: """hidden_size d_model n_embd embed_dim dim emb_dim word_embed_proj_dim embedding_size
        out_hidden_size projection_dim projector_hidden_size vision_output_dim projector_input_dim
        projector_output_dim output_proj_dims lru_width attention_hidden_size""",
    24: """moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        moe_shared_expert_intermediate_size expert_ffn_hidden_size""",
    16: """kv_lora_rank q_lora_rank qk_head_dim index_head_dim num_position_embeddings
        position_embedding_size""",
    8: """head_dim d_kv global_head_dim kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim
        index_topk linear_key_head_dim linear_value_head_dim mamba_n_heads mamba_d_head
        mamba_num_heads mamba_head_dim mamba_d_state ssm_state_size state_size mamba_chunk_size
        chunk_size sliding_window hidden_size_per_layer_input""",
    4: """num_attention_heads n_head n_heads num_heads attention_heads encoder_attention_heads
        decoder_attention_heads rotary_dim num_experts num_local_experts n_routed_experts
        moe_num_experts linear_num_value_heads mamba_dt_rank time_step_rank laurel_rank""",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk top_k_experts
        zero_expert_num index_n_heads linear_num_key_heads""",
    1: "n_group topk_group num_dense_layers n_groups mamba_n_groups",
    0: "num_kv_shared_layers",
}
SIZES = {key: size for size, keys in KEYS.items() for key in keys.split()}
DEPTHS = [
    "num_hidden_layers",
    "n_layer",
    "n_layers",
    "num_layers",
    "depth",
    "encoder_layers",
    "decoder_layers",
    "num_decoder_layers",
    "num_global_layers",
    "conf_num_hidden_layers",
]
# Keys that say which layers are special, and must name ones that are left.
FIXED = {"first_k_dense_replace": 1, "deepstack_visual_indexes": [0], "moe_layers": [1, 3]}
FIXED |= {"fullatt_block_indexes": [1]}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "falcon": {"num_kv_heads": 4},
    "gemma3n_text": {"intermediate_size": [48] * 4},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8, "head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    "qwen3_vl_moe_text": {"tie_word_embeddings": False},
    "whisper": {"max_source_positions": 8, "num_mel_bins": 8, "begin_suppress_tokens": None},
} | {it: {"head_dim": 8} for it in ("glm4_moe", "hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")}


def shrunk(config):
    """Return a config with small sizes: four layers in a language model, and two in a tower."""
    old_depth = next((config[key] for key in DEPTHS if type(config.get(key)) is int), None)
    depth, small = 4 if "vocab_size" in config else 2, {}
    for key, value in config.items():
        is_number = type(value) is int
        if isinstance(value, dict) and key.endswith("config"):
            value = shrunk(value)
        elif key in FIXED and value is not None:
            value = FIXED[key]
        elif is_number and key in DEPTHS:
            value = depth
        elif is_number and value > 0 and key in SIZES:
            value = SIZES[key]
        elif is_number and value >= 100 and key.endswith(("token_id", "token_index")):
            value = 100 + sum(key.encode()) % 27
        elif isinstance(value, list) and key == "eos_token_id":
            value = 2
        elif isinstance(value, list) and len(value) == old_depth and key != "architectures":
            kinds = [it for at, it in enumerate(value) if it not in value[:at]][:depth]
            value = kinds[:1] * (depth - len(kinds)) + kinds  # one layer at least of each kind
        small[key] = value
    small.pop("per_layer_config", None)
    if {"kv_lora_rank", "num_key_value_heads"} <= small.keys():
        small["num_key_value_heads"] = 4
    _fit_rope_sections(small)
    return small | SPECIAL.get(small.get("model_type"), {})


def _fit_rope_sections(config):
    """Some multimodal models divide a head among time, height and width."""
    rope, model_type = config.get("rope_parameters"), config.get("model_type", "")
    is_divided = any(word in model_type for word in ("_vl", "glm4v", "qwen3_5", "glm_ocr"))
    if (
        isinstance(rope, dict)
        and "vocab_size" in config
        and (is_divided or "mrope_section" in rope)
    ):
        part = rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1))
        rope["mrope_section"] = [2, 1, 1] if part == 1 or "qwen3_5" in model_type else [1, 1, 0]
        if "qwen3_5" in model_type:
            config["head_dim"] = 32


def tiny(model_type, seed=0, change=lambda config: config):
    """Return a model whose every float is random, or None if this type cannot be made small."""
    name = next(table[model_type] for table in TABLES if model_type in table)
    try:
        kind = getattr(transformers, name if isinstance(name, str) else name[0])
        config_class = transformers.CONFIG_MAPPING[model_type]
        config = config_class.from_dict(change(copy.deepcopy(shrunk(config_class().to_dict()))))
        config.architectures = [kind.__name__]
        with torch.device("meta"):
            if sum(it.numel() for it in kind(copy.deepcopy(config)).parameters()) > MOST_PARAMETERS:
                return None
        torch.manual_seed(seed)
        model = kind(config).eval().requires_grad_(False)
    except Exception:
        return None
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.nan_to_num().clamp(-3, 3) + 0.1 * torch.randn(tensor.shape))
    return model


def logits(model):
    """Run a model on some text."""
    inputs = {"input_ids": torch.arange(3, 19)[None]}
    if "use_cache" in inspect.signature(model.forward).parameters:
        inputs["use_cache"] = False
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    with torch.no_grad():
        return model.eval()(**inputs).logits
