"""Compare a multimodal model's CLIP or SigLIP vision tower with its `vision_config`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from placements.ranks import numbers_text
from planner.model.disagreement import OTHER_TOWER, Disagreement, lacking, shape_text
from planner.model.families import Expected, Family
from planner.model.tensors import Spec

_DESCRIBED = ("clip_vision_model", "siglip_vision_model")
_IN_TOWER = re.compile(
    r"(|.*?\.)(?:embeddings\.patch_embedding\.|encoder\.layers\.[0-9]+\.layer_norm1\.)"
)
_LAYER = re.compile(r"encoder\.layers\.([0-9]{1,9})\.")
_ANY_TOWER = re.compile("vis|vit|vpm|patch|encoder")


def check_tower(
    specs: Mapping[str, Spec], config: Mapping[str, Any], *, allow_partial: bool
) -> str:
    """Raise Disagreement, or return what could not be checked, which is "" if all could."""
    if not isinstance(keys := config.get("vision_config"), Mapping):
        return ""
    unchecked = "the vision tower was not checked"
    if keys.get("model_type") not in _DESCRIBED:
        return unchecked
    prefixes = {it[1] for it in map(_IN_TOWER.match, specs) if it and "text" not in it[1]}
    # A class such as Gemma3ForCausalLM is the language model alone.
    needs_both = not allow_partial and "ConditionalGeneration" in str(config.get("architectures"))
    if needs_both and not prefixes and not any(map(_ANY_TOWER.search, specs)):
        raise lacking("config.json describes a vision tower, and the files hold none of it")
    if len(prefixes) != 1:
        return unchecked
    if needs_both and all(map(OTHER_TOWER.search, specs)):
        raise lacking("config.json describes a language model, and the files hold none of it")
    prefix, family = prefixes.pop(), Family("vision", keys)
    held = {name[len(prefix) :]: it for name, it in specs.items() if name.startswith(prefix)}
    layers = {int(it[1]) for it in map(_LAYER.match, held) if it}
    count = family.sizes["layers"] - bool(config.get("drop_vision_last_layer"))
    if not allow_partial and sum(layer < count for layer in layers) < count:
        raise lacking(
            f"config.json says that the vision tower has {count} layers, and the files hold "
            f"layers {numbers_text(layers) or 'none'}"
        )
    expected = {it.name: it for it in family.tensors(min(count, len(held)))}
    for name in sorted(expected.keys() & held.keys()):
        _check_shape(prefix + name, held[name], expected[name])
    if allow_partial or not (missing := [name for name in expected if name not in held]):
        return ""
    if any(_LAYER.match(name) and ".lora_" not in name for name in held.keys() - expected.keys()):
        return "the vision tower's fused or packed weights were not checked"
    raise lacking(f"tensor {prefix + missing[0]!r} is missing, of the vision tower")


def _check_shape(name: str, spec: Spec, expected: Expected) -> None:
    """Refuse a shape that is not the config's, unless the weight is packed or transposed."""
    shape, dtype = spec
    if dtype.kind not in "iu" and not any(
        len(found) == len(expected.shape)
        and all(length in (n, None) for n, length in zip(found, expected.shape))
        for found in (shape, shape[::-1])
    ):
        raise Disagreement(
            f"tensor {name!r} should be {shape_text(expected.shape)} by vision_config in "
            f"config.json and is {list(shape)}; shards and replicas were probably confused"
        )
