"""Make a checkpoint into a folder that transformers loads, with no weight missing or misshapen."""

from __future__ import annotations

import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib import resources
from typing import Any

from planner.checkpoint.budget import batches_within
from planner.checkpoint.chunks.source import Source
from planner.checkpoint.errors import CheckpointError
from planner.checkpoint.folders.names import MERGED
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.formats.tensorfile import FLOATS, dtype_of
from planner.checkpoint.inputs.given import Input
from planner.checkpoint.inputs.selection import names_text, rename
from planner.checkpoint.inputs.translation import left_out_notes, store_tied_once, translate
from planner.errors import PlanError
from planner.model.check import Disagreement, findings, judged
from planner.model.families import read_config
from planner.model.families.family import Family
from planner.model.families.files import model_types, tables
from planner.model.logical import logical
from planner.model.names import HEAD, is_training_state
from planner.model.rules.patterns import numbers_apart

DEFAULT_SHARD_BYTES = 5 * 10**9
_IN_ROPE_ITSELF = {"rope_theta", "partial_rotary_factor"}


def fit_to_transformers(
    source: Source, given: Input, notes: list[str], *, unchecked: bool
) -> dict[str, Any]:
    """Give the tensors the names, shapes and ties that transformers saves. Return their config."""
    if not (document := given.config.document).get("model_type"):
        raise PlanError(
            "--hf needs the model's config.json, with its model_type: give --config or --assets"
        )
    if adapters := [name for name in source.tensors if ".lora_" in name or ".base_layer." in name]:
        raise CheckpointError(
            f"transformers would not load PEFT's {names_text(adapters)} as a model's weights; "
            "merge the adapter into them first, or use --merge"
        )
    config = given.config
    if file := model_types().get(document["model_type"]):
        # transformers takes its defaults for the sizes that are left out.
        defaults = {} if "text_config" in document else tables(file)["nested_defaults"]
        if not defaults.keys() <= document.keys():
            config = read_config({**defaults, **document})
    model = logical(source.specs(), config, last_resort=given.in_assets)
    if model.family.unknown and not unchecked:
        raise PlanError(
            f"{model.family.unknown}. So the names that it would load are not known. Give --assets "
            "with a folder that has this model's own safetensors, or add --unchecked "
            "(unchecked=True) to write the tensors under the names that they have"
        )
    try:
        judged(() if unchecked else findings(model, config), allow_partial=False, to_load=True)
    except Disagreement as error:
        raise CheckpointError(f"{given.path}: {error}") from None
    model.refuse_if_unclear()
    for name in model.family.unsaved:
        model.tensors.pop(name, None)
    translate(source, model)
    # Some classes always tie, and untie as they load if the files have a head of its own.
    store_tied_once(
        source, model.family.ties, may_differ=document.get("tie_word_embeddings") is False
    )
    outer = source.contents.outer_prefix
    if model.family.unknown and all(name.startswith(outer) for name in source.tensors):
        rename(source, {name: name.removeprefix(outer) for name in source.tensors})
    notes += left_out_notes([name for name in model.aside if not is_training_state(name)])
    document = _with_class(for_both_versions(document), model.family, source.tensors)
    heads = [name for name in model.family.tensors if name.endswith(HEAD)]
    if len(heads) == 1 and not model.family.unknown and document.get("text_config"):
        # Version 4 ties by this key alone, where 5 goes by the outer one in most families.
        is_tied = heads[0] not in source.tensors
        document["text_config"] = document["text_config"] | {"tie_word_embeddings": is_tied}
    return document


def _with_class(document: dict[str, Any], family: Family, names: Iterable[str]) -> dict[str, Any]:
    """Name the model's class as `save_pretrained` does, since an engine chooses its code by it.

    A config that was saved by itself names none, and fully_shard puts FSDP before the name.
    Classes that do not generate text can have the same tensors, so none of those is guessed.
    """
    if isinstance(stated := document.get("architectures"), list) and stated:
        return document | {"architectures": [str(it).removeprefix("FSDP") for it in stated]}
    others = (it for it in names if it.endswith(".weight") and it not in family.tensors)
    has_other_head = any(not numbers_apart(name)[1] for name in others)  # such as a classifier's
    if family.generator and not family.unknown and not has_other_head:
        return document | {"architectures": [family.generator]}
    return document


def main_float(tensors: Mapping[str, Tensor]) -> str | None:
    """Return the type of float that most elements have."""
    counts: Counter[str] = Counter()
    for name, (layout, code, _) in tensors.items():
        if code in FLOATS and "scale" not in name.rpartition(".")[2]:
            counts[code] += layout.nbytes // layout.dtype.itemsize
    return max(counts, key=counts.__getitem__, default=None)


def with_dtype(document: Mapping[str, Any], code: str, *, outermost: bool = True) -> dict[str, Any]:
    """Return a config that gives a dtype, under the key of transformers 4 and under that of 5."""
    found = {
        key: with_dtype(value, code, outermost=False)
        if isinstance(value, dict) and key.endswith("_config") and "model_type" in value
        else value
        for key, value in document.items()
    }
    keys = [key for key in ("dtype", "torch_dtype") if outermost or key in document]
    return found | dict.fromkeys(keys, dtype_of(code).name)


def for_both_versions(document: Mapping[str, Any]) -> dict[str, Any]:
    """Repeat under their older keys the settings that transformers 5 has moved."""
    text = resources.files("planner.model").joinpath("older_keys.toml").read_text("utf-8")
    return _with_older_keys(document, tomllib.loads(text))


def _with_older_keys(document: Mapping[str, Any], moved: Mapping[str, Any]) -> dict[str, Any]:
    def at(path: str) -> Any:
        found: Any = document
        for key in path.split("."):
            found = found.get(key) if isinstance(found, Mapping) else None
        return found

    paths = moved["any"] | moved.get(str(document.get("model_type")), {})
    older = {key: at(path) for key, path in paths.items() if at(path) is not None}
    rope = at("rope_parameters.full_attention") or at("rope_parameters")
    if "rope_theta" in older and isinstance(rope, Mapping):
        scaling = {key: it for key, it in rope.items() if key not in _IN_ROPE_ITSELF}
        if scaling not in ({}, {"rope_type": "default"}):
            older["rope_scaling"] = scaling
    inner = {
        key: _with_older_keys(value, moved)
        for key, value in document.items()
        if isinstance(value, Mapping) and key.endswith("_config")
    }
    return {**document, **inner, **{key: it for key, it in older.items() if key not in document}}


def deal_into_files(tensors: Mapping[str, Tensor], most: int) -> dict[str, list[str]]:
    """Return the tensors of each file. One of over `most` bytes has a file to itself."""
    groups = batches_within({name: it.layout.nbytes for name, it in tensors.items()}, most)
    if len(groups) == 1:
        return {MERGED: groups[0]}
    return {f"model-{n:05d}-of-{len(groups):05d}.safetensors": it for n, it in enumerate(groups, 1)}


def index_document(tensors: Mapping[str, Tensor], files: Mapping[str, list[str]]) -> dict[str, Any]:
    """Return the index of several files."""
    return {
        "metadata": {"total_size": sum(tensor.layout.nbytes for tensor in tensors.values())},
        "weight_map": dict(sorted((name, file) for file, names in files.items() for name in names)),
    }
