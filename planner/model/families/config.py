"""Read a model's config.json, and refuse one whose sizes cannot be used."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Collection, Mapping
from typing import Any

from placements.errors import brief
from planner.errors import PlanError
from planner.files import check_local, parse_document, read_text
from planner.model.families import files

Config = Mapping[str, Any] | str | os.PathLike[str] | None
_MAX_CONFIG_BYTES = 2**20
MODELOPT = "hf_quant_config.json"  # where ModelOpt says what others say in quantization_config
_MAIN_SIZES = ("num_hidden_layers", "hidden_size", "vocab_size", "n_layer", "n_embd")
EXPERT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts")
# These are read whatever the family. A few families have a list, with a number for each stage.
_USUAL = (
    *_MAIN_SIZES,
    "num_attention_heads",
    "num_key_value_heads",
    *EXPERT_KEYS,
    "tie_word_embeddings",
)


class ModelConfig(dict[str, Any]):
    """The keys of a model's language model, with the defaults of a family that we ship.

    A multimodal model has those keys in its `text_config`, and its own type is then the key
    `wrapper_type`. `document` is the config as its file has it. With no config, both are empty.
    """

    def __init__(self, keys: Mapping[str, Any], document: Mapping[str, Any]) -> None:
        super().__init__(keys)
        self.document = document


def checked_config(config: Any) -> Config:
    """Return a config argument as a dict, a path or None. A transformers config becomes a dict."""
    if callable(getattr(config, "to_dict", None)):
        config = config.to_dict()
    if not isinstance(config, Mapping | str | os.PathLike | None):
        raise PlanError(
            f"config must be a dict, a transformers config or a path, not {brief(config)}"
        )
    return config


def is_config(document: object) -> bool:
    """Tell a model's config from a table of its tensors."""
    return isinstance(document, Mapping) and isinstance(document.get("model_type"), str)


def config_document(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a config as its file has it."""
    return parse_config(read_text(path, "model config"), os.fspath(path))


def parse_config(text: str, path: str) -> dict[str, Any]:
    """Return the config in a file's text."""
    where = f"model config {path}"
    if where.lower().endswith(".json") and not text.lstrip().startswith("{"):
        start = f"it starts with {brief(text.strip()[:30])}" if text.strip() else "it is empty"
        raise PlanError(f"{where} is not a JSON object: {start}")
    document: dict[str, Any] = parse_document(text, where)
    return document


def _config_at(path: str | os.PathLike[str]) -> tuple[Mapping[str, Any], str]:
    """Return the config that a path leads to, or {}, and the file that has it."""
    check_local(path)
    beside = os.path.join(path if os.path.isdir(path) else os.path.dirname(path), "config.json")
    is_json = os.fspath(path).lower().endswith(".json")
    if not os.path.exists(path) and (is_json or not os.path.lexists(beside)):
        raise PlanError(f"there is no config, model or folder at {os.fspath(path)}")
    is_small = is_json and os.path.isfile(path) and os.path.getsize(path) <= _MAX_CONFIG_BYTES
    if is_small and is_config(document := config_document(path)):
        return document, os.fspath(path)
    return config_document(beside) if os.path.lexists(beside) else {}, beside


def read_config(config: Config) -> ModelConfig:
    """Return a config's keys.

    A path is that of a config, of the model's folder, or of any file beside its config.json.
    """
    if isinstance(config, ModelConfig):
        return config
    if not isinstance(config, str | os.PathLike):
        return ModelConfig(_keys(config or {}, "the config"), config or {})
    document, path = _config_at(config)
    beside = os.path.join(os.path.dirname(path), MODELOPT)
    return config_of(
        document, path, lambda: config_document(beside) if os.path.isfile(beside) else None
    )


def config_of(
    document: Mapping[str, Any], path: str, quantiser: Callable[[], Mapping[str, Any] | None]
) -> ModelConfig:
    """Return the keys of a config's file. `quantiser` reads the `MODELOPT` beside it, if any."""
    keys = _keys(document, path)
    if keys and not keys.get("quantization_config") and (found := quantiser()) is not None:
        table = found.get("quantization")
        keys["quantization_config"] = {"quant_method": "modelopt", "file": MODELOPT}
        keys["quantization_config"] |= table if isinstance(table, dict) else {}
    return ModelConfig(keys, document)


def _keys(document: Mapping[str, Any], where: str) -> dict[str, Any]:
    _check_keys(document, {}, where)
    if isinstance(tower := document.get("vision_config"), Mapping):
        _check_keys(tower, {}, f"vision_config in {where}")
    keys, text = dict(document), document.get("text_config")
    if isinstance(text, Mapping):  # the wrapper is the class that was saved, and has the head
        keys |= {**text, "wrapper_type": document.get("model_type")}
        keys["architectures"] = document.get("architectures")
        keys |= {key: document.get(key) or text.get(key) for key in ("dtype", "torch_dtype")}
        if document.get("tie_word_embeddings") is True:
            keys["tie_word_embeddings"] = True
    elif borrowed := files.type_of_classes(keys):
        keys["model_type"] = borrowed
    own = text if isinstance(text, Mapping) else document
    name = files.model_types().get(str(keys.get("model_type")))
    _check_keys(own, files.keys_in_formulas(name) if name else {}, where)
    if name is None:
        return keys
    tables = files.tables(name)
    if own is text:  # a wrapper's own hidden_size is not its language model's
        keys |= {key: it for key, it in tables["nested_defaults"].items() if key not in own}
    return {**tables["defaults"], **keys}


def _check_keys(keys: Mapping[str, Any], used: Mapping[str, bool], where: str) -> None:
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
