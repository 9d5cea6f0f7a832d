"""Refuse a config whose sizes cannot be used. Passing over one would switch its checks off."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from placements.errors import brief
from planner.errors import PlanError

_MAIN_SIZES = ("num_hidden_layers", "hidden_size", "vocab_size", "n_layer", "n_embd")
# These are read whatever the family. A few families have a list, with a number for each stage.
_USUAL = (
    *_MAIN_SIZES,
    "num_attention_heads",
    "num_key_value_heads",
    "num_local_experts",
    "n_routed_experts",
    "num_experts",
    "tie_word_embeddings",
)


def keys_in_formulas(tables: Mapping[str, Any]) -> dict[str, bool]:
    """Return the config's keys that a family's file uses, and whether each is a list."""
    formulas = [*tables["sizes"].values(), *tables["layer_sizes"].values()]
    for entry in tables["tensors"].values():
        formulas += [*entry["dims"], entry.get("when", "")]
    text = " ".join(formulas)
    names = set(re.findall(r"[a-z]\w*", text)) - {*tables["sizes"], *tables["layer_sizes"]}
    names |= {name for name, formula in tables["sizes"].items() if name in formula.split()}
    names -= {"and", "or", "not", "in", "layer"}
    return {name: f" in {name}" in text for name in sorted(names)}


def check_config(keys: Mapping[str, Any], used: Mapping[str, bool], where: str) -> None:
    """Check the usual keys, and those that `keys_in_formulas` gives for a known family."""
    if not isinstance(keys.get("model_type") or "", str):
        raise _unusable(where, "model_type", keys, "a name in quotes")
    for key in ("text_config", "vision_config"):
        if isinstance(keys.get(key), str | list):
            raise _unusable(where, key, keys, "a table of keys and values")
    for key in dict.fromkeys([*_USUAL, *used]):
        value = keys.get(key)
        if key in used and key in _MAIN_SIZES and key in keys:
            is_usable = type(value) is int and value > 0
        elif key in used:
            is_usable = _is_list(value) if used[key] else _is_count(value)
        else:
            is_usable = isinstance(value, int | Collection | None) and not isinstance(value, str)
        if not is_usable:
            is_flag = key.endswith(("_bias", "_embeddings", "_norm"))
            wanted = "a list" if used.get(key) else "true or false" if is_flag else "a whole number"
            raise _unusable(where, key, keys, f"{wanted}, with no quotes")


def _is_count(value: object) -> bool:
    return value is None or (isinstance(value, int) and value >= 0)


def _is_list(value: object) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(map(_is_count, value)))


def _unusable(where: str, key: str, keys: Mapping[str, Any], wanted: str) -> PlanError:
    value = keys[key]
    shown = json.dumps(value) if isinstance(value, bool | None) else brief(value)
    return PlanError(f"{key} in {where} is {shown}, and must be {wanted}; correct the config")
