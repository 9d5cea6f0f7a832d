"""Refuse an engine whose config is not that of the trainer's model.

No loader would notice. It pads or trims a tensor of another size without a word, and a Gemma's
weights fit a Llama, which then computes something else with them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from typing import Any

from planner.errors import PlanError
from planner.model.families import ModelConfig

_SIZES = re.compile(
    r"((hidden|intermediate|vocab)_size|head_dim|lora_rank|^(num|n)_\w*(layers|heads|experts)"
    r"|^n_(embd|head|inner|layer|positions)|^d_model|ffn_dim)$"
)
# Numbers and switches that the forward pass uses. Those for training, such as dropout, may differ.
_SETTINGS = re.compile(
    r"^(?!.*(loss|init|drop)).*"
    r"(_eps|_epsilon|_multiplier|_scalar|_scale|_scaling|_scaling_factor|_softcapping"
    r"|experts_per_tok|norm_topk_prob|^n_group|topk_group"
    r"|^sliding_window|qk_(layer)?norm|parallel_(residual|attn))$"
)
_IF_MEANT = (
    ", so the engine would not compute what the trainer does; start it from the trainer's config, "
    "or if that is meant, pass the engine's as config="
)


def check_same_model(ours: ModelConfig, theirs: ModelConfig, overridden: Collection[str]) -> None:
    """Compare the trainer's config with the engine's.

    `overridden` are the keys of vLLM's `--hf-overrides`. The user chose those settings for the
    engine alone, such as a longer RoPE.
    """
    shared = sorted(ours.keys() & theirs.keys())
    for key in filter(_SIZES.search, shared):
        is_comparable = type(ours[key]) is type(theirs[key]) is int and "nextn" not in key
        if is_comparable and ours[key] != theirs[key]:
            raise PlanError(_difference(key, ours[key], theirs[key]))

    # Some models have a type of their own, and another family's class.
    classes = set(ours.get("architectures") or ()) & set(theirs.get("architectures") or ())
    types = ours.get("model_type"), theirs.get("model_type")
    if all(types) and types[0] != types[1] and not classes and "architectures" not in overridden:
        raise PlanError(_difference("model_type", *types) + _IF_MEANT)

    own, other = _settings(ours), _settings(theirs)
    is_rope_overridden = any(key.startswith("rope_") for key in overridden)
    for key in sorted(own.keys() & other.keys()):
        is_chosen = key in overridden or (is_rope_overridden and key.startswith("RoPE"))
        if own[key] != other[key] and not is_chosen:
            raise PlanError(_difference(key, own[key], other[key]) + _IF_MEANT)


def overridden_keys(overrides: Any) -> list[str]:
    """Return the keys of vLLM's `hf_overrides`, at any depth. A function does not show its own."""
    if not isinstance(overrides, Mapping):
        return []
    return [*overrides, *(key for inner in overrides.values() for key in overridden_keys(inner))]


def _settings(config: ModelConfig) -> dict[str, float]:
    """Return the numbers that a config states, under one name in transformers 4 and 5."""
    stated = {**config.document, **(config.document.get("text_config") or {})}
    found = {key: value for key, value in stated.items() if _SETTINGS.search(key)}
    rope = stated.get("rope_parameters") or stated.get("rope_scaling") or {}
    # Some families have a RoPE for each kind of layer.
    ropes = {f"RoPE for {kind}": it for kind, it in rope.items() if isinstance(it, Mapping)}
    for name, own in (ropes or {"RoPE": rope}).items():
        if (theta := own.get("rope_theta", stated.get("rope_theta"))) is not None:
            found |= {f"{name}: rope_theta": theta, f"{name}: factor": own.get("factor") or 1}
    return {key: value for key, value in found.items() if isinstance(value, int | float)}


def _difference(key: str, ours: Any, theirs: Any) -> str:
    return f"{key} is {ours} in the trainer and {theirs} in the engine"
