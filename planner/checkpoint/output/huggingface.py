"""Make a checkpoint into a folder that transformers loads, with no weight missing or misshapen."""

from __future__ import annotations

import posixpath
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from planner.checkpoint.chunks.source import Source
from planner.checkpoint.errors import CheckpointError, tensor_named
from planner.checkpoint.folders.names import MERGED
from planner.checkpoint.formats.manifest import Tensor
from planner.checkpoint.formats.tensorfile import FLOATS, dtype_of
from planner.checkpoint.inputs.selection import check_tied, names_text, rename
from planner.checkpoint.inputs.vocabulary import EMBEDDING
from planner.checkpoint.stacked_experts import stacks_in, unstack_experts
from planner.errors import PlanError
from planner.model.families import Family, family_of, read_config
from planner.model.names import HEAD, is_optimizer_state, is_training_state, unwrapped

DEFAULT_SHARD_BYTES = 5 * 10**9
INDEX = f"{MERGED}.index.json"
# What a training script puts before the names of a model, whatever its family.
_OUTER = re.compile(r"((app|state|state_dict|model_state_dict|module)\.|model\.(?=model\.))*")


def fit_to_transformers(source: Source, document: Mapping[str, Any]) -> list[str]:
    """Give the tensors the names that transformers saves, or refuse them. Return notes."""
    if not document.get("model_type"):
        raise PlanError(
            "--hf needs the model's config.json, with its model_type: give --config or --assets"
        )
    config = read_config(document)
    family = None if "text_config" in document else family_of(config)
    if family is not None:  # transformers takes its defaults for the sizes that are left out
        family = Family(family.name, {**family.default_sizes, **config})
    notes = _keep_the_model(source, family)
    if adapters := [name for name in source.tensors if ".lora_" in name or ".base_layer." in name]:
        raise CheckpointError(
            f"transformers would not load PEFT's {names_text(adapters)} as a model's weights; "
            "merge the adapter into them first, or use --merge"
        )
    if family is None:
        if source.contents.transposed:
            raise CheckpointError(
                f"linear weights are (in, out) in {source.contents.format}, and transformers "
                "needs them transposed; give --from with rules that say which they are"
            )
        if stacks := stacks_in(source):
            notes.append(
                f"the family is not known, so its experts stay stacked: {names_text(stacks)}. "
                "transformers 5 loads them; version 4 does only if the model's own files stack them"
            )
    else:
        unstack_experts(source, family)
    _tie(source, config, family)
    if family is not None:
        _check_loadable(source, config, family)
    return notes


def _keep_the_model(source: Source, family: Family | None) -> list[str]:
    """Leave out optimizer state, and take off what stands before the model's own names."""
    plain = {n: unwrapped(n) for n in source.tensors if not is_optimizer_state(n)}
    outer = source.contents.outer_prefix
    if family is None and outer and all(n == source.origins.get(n, n) for n in source.tensors):
        prefixes = {outer}  # unless --strip-prefix has taken it off
    elif family is None:
        ends = [name for name in plain.values() if EMBEDDING.search(name)]
        prefixes = {match[0] for name in ends if (match := _OUTER.match(name))}
        if any(name.endswith(f".{HEAD}") for name in plain.values()):
            # A head lies beside the rest of its model, so what all names share is not the model's.
            shared = posixpath.commonprefix(list(plain.values()))
            shared = shared[: shared.rfind(".") + 1]
            prefixes = {shared} if shared and len(plain) > 1 else prefixes
    else:
        last = list(family.shapes().keys() - {HEAD})
        anchor = max(
            (name for name in last if name != family.prefix + family.embedding), default=""
        )
        prefixes = {name.removesuffix(anchor) for name in plain.values() if name.endswith(anchor)}
        prefixes = {prefix for prefix in prefixes if prefix[-1:] in ("", ".")}
    if len(prefixes) > 1 and "" not in prefixes:
        raise PlanError(
            f"there are several models, under {names_text(sorted(prefixes))}; choose with --only"
        )
    prefix = min(prefixes, default="")
    names = {old: new.removeprefix(prefix) for old, new in plain.items() if new.startswith(prefix)}
    others = [name for name in plain if name not in names and not is_training_state(name)]
    rename(source, names)
    return [f"left out what is not under {prefix!r}: {names_text(others)}"] if others else []


def _tie(source: Source, config: Mapping[str, Any], family: Family | None) -> None:
    """Store tied weights once, under the embedding's name."""
    tensors = source.tensors
    if not (family.tied if family else config.get("tie_word_embeddings") is True):
        return
    heads = [name for name in tensors if name == HEAD or name.endswith(f".{HEAD}")]
    embeddings = [name for name in tensors if EMBEDDING.search(name)]
    if len(heads) != 1:
        return
    names = {name: name for name in tensors if name != heads[0]}
    if len(embeddings) == 1:
        check_tied(source, heads[0], embeddings[0])
        rename(source, names)
    elif family is not None and not embeddings:
        rename(source, names | {heads[0]: family.prefix + family.embedding})


def _check_loadable(source: Source, config: Mapping[str, Any], family: Family) -> None:
    """Refuse what transformers would start at random, or fail on. It undoes no fusing."""
    tensors = source.tensors
    quantised = bool(config.get("quantization_config"))
    modules = {name.rpartition(".")[0] for name in tensors} if quantised else set()
    embedding = family.prefix + family.embedding
    headless = not any(name.startswith(family.prefix) for name in tensors)
    classes = " ".join(map(str, config.get("architectures") or ["CausalLM"]))
    for name, shape in family.shapes().items():
        if name == HEAD and name not in tensors and not re.search("CausalLM|LMHead", classes):
            continue
        name = name.removeprefix(family.prefix) if headless else name
        tensor = tensors.get(name)
        packed = tensor is None or tensor.layout.dtype.kind in "iu"
        if packed and name.rpartition(".")[0] in modules:
            continue  # packed, under names and shapes that depend on the method
        if tensor is None:
            raise CheckpointError(
                f"transformers would load this {family.name} model without {tensor_named(name)}; "
                f"the names are {names_text(tensors)}. If they are another system's, or weights "
                "are fused, give its rules with --from"
            )
        found = tensor.layout.shape
        if len(found) != len(shape) or any(n not in (None, m) for n, m in zip(shape, found)):
            cause = "transposed" if found[::-1] == shape else "padded, or another model's"
            raise CheckpointError(
                f"{tensor_named(name)} is {list(found)}, and transformers needs {list(shape)}: it "
                f"is {cause}; give --from with rules that say so, or the right --config"
                + ("; --trim-vocab cuts rows off" if name in (HEAD, embedding) else "")
            )
        if tensor.code not in FLOATS and not quantised:
            raise CheckpointError(
                f"{tensor_named(name)} is {tensor.code}, and the config has no "
                "quantization_config, so transformers would load it without its scales"
            )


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
    """Repeat under their older keys the settings that transformers 5 has moved.

    Version 4 would take its defaults for them, and for RoPE give other logits with no warning.
    """
    older: dict[str, Any] = {}
    rope = document.get("rope_parameters")
    if isinstance(rope, dict) and "rope_theta" in rope:
        older |= {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        if rope.get("rope_type", "default") != "default":
            older["rope_scaling"] = {key: it for key, it in rope.items() if key not in older}
    if document.get("model_type") == "qwen3_moe" and "num_local_experts" in document:
        older["num_experts"] = document["num_local_experts"]
    return {**document, **{key: it for key, it in older.items() if key not in document}}


def deal_into_files(tensors: Mapping[str, Tensor], most: int) -> dict[str, list[str]]:
    """Return the tensors of each file. One of over `most` bytes has a file to itself."""
    groups: list[list[str]] = [[]]
    size = 0
    for name, tensor in tensors.items():
        if groups[-1] and size + tensor.layout.nbytes > most:
            groups.append([])
            size = 0
        groups[-1].append(name)
        size += tensor.layout.nbytes
    if len(groups) == 1:
        return {MERGED: groups[0]}
    return {f"model-{n:05d}-of-{len(groups):05d}.safetensors": it for n, it in enumerate(groups, 1)}


def index_document(tensors: Mapping[str, Tensor], files: Mapping[str, list[str]]) -> dict[str, Any]:
    """Return the index of several files."""
    return {
        "metadata": {"total_size": sum(tensor.layout.nbytes for tensor in tensors.values())},
        "weight_map": dict(sorted((name, file) for file, names in files.items() for name in names)),
    }
