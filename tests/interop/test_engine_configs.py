"""Which of an engine's configs count as the trainer's. These need no framework."""

import pytest

from planner import PlanError
from planner.interop.vllm.configs import check_same_model, overridden_keys
from planner.model.families import read_config

ROPE = {"rope_type": "default", "rope_theta": 10000.0}
YARN = ROPE | {"rope_type": "yarn", "factor": 4.0}
ENGINE = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "rms_norm_eps": 1e-5}
ENGINE |= {"rope_parameters": ROPE, "attention_dropout": 0.0, "max_position_embeddings": 256}


def check(ours, theirs, overrides=None):
    check_same_model(
        read_config(ENGINE | ours), read_config(ENGINE | theirs), overridden_keys(overrides)
    )


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        ({"model_type": "gemma", "architectures": None}, {}, "model_type is gemma in the trainer"),
        ({"n_head": 2}, {"n_head": 4}, "n_head is 2 in the trainer and 4 in the engine"),
        ({"rms_norm_eps": 1e-6}, {}, "rms_norm_eps"),
        ({"use_qk_norm": True}, {"use_qk_norm": False}, "use_qk_norm"),
        ({"num_experts_per_tok": 2}, {"num_experts_per_tok": 1}, "num_experts_per_tok"),
        ({"rope_parameters": YARN}, {}, "factor is 4.0 in the trainer and 1 in"),
        ({"rope_parameters": None, "rope_theta": 500}, {}, "rope_theta is 500"),
        (
            {"rope_parameters": {"full_attention": YARN}},
            {"rope_parameters": {"full_attention": ROPE}},
            "RoPE for full_attention",
        ),
    ],
)
def test_another_model_is_refused(ours, theirs, message):
    with pytest.raises(PlanError, match=message):
        check(ours, theirs)


@pytest.mark.parametrize(
    ("ours", "theirs", "overrides"),
    [
        ({"attention_dropout": 0.1, "max_position_embeddings": 64}, {}, None),
        ({"aux_loss_scale": 0.1}, {"aux_loss_scale": 0.0}, None),
        ({"rope_parameters": None, "rope_theta": 10000}, {}, None),  # as transformers 4 has it
        ({}, {"model_type": "transformer"}, None),  # as vLLM reads Mistral's params.json
        ({}, {"rope_parameters": YARN}, {"text_config": {"rope_parameters": YARN}}),
        ({}, {"rms_norm_eps": 1e-6}, {"rms_norm_eps": 1e-6}),
    ],
)
def test_the_same_model_is_taken(ours, theirs, overrides):
    check(ours, theirs, overrides)
    with pytest.raises(PlanError, match="hidden_size"):
        check(ours | {"hidden_size": 32}, theirs | {"hidden_size": 64}, overrides)
