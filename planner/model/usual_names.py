"""Check a model of an unknown family, as far as it names its tensors as Llama does.

Only what every such model obeys is checked, since a valid model must never be refused.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from placements.ranks import numbers_text
from planner.model.disagreement import OTHER_TOWER, Disagreement, lacking
from planner.model.families import generates_text, template_of
from planner.model.names import HEAD
from planner.model.tensors import Spec

_STACK = re.compile(
    r"((?:base_model\.model\.|module\.)?(?:model|language_model\.model|model\.language_model)\.)"
    r"(?:layers\.[0-9]|embed_tokens\.weight$)"
)
_EXPERT_KEYS = ("num_local_experts", "n_routed_experts", "num_experts")


def usual_prefix(specs: Mapping[str, Spec]) -> str:
    """Return what stands before the language model's `layers.` and `embed_tokens.`."""
    found = {match[1] for match in map(_STACK.match, specs) if match}
    return found.pop() if len(found) == 1 else "model."


def check_counts(specs: Mapping[str, Spec], config: Mapping[str, Any], prefix: str) -> None:
    """Refuse files that lack some of the config's layers or experts, or its untied head."""
    inside = [n[len(prefix) :] for n in specs if n.startswith(prefix) and ".lora_" not in n]
    numbers = [template_of(name)[1:] for name in inside if name.startswith("layers.")]
    layers = config.get("num_hidden_layers")
    if config.get("num_layers", layers) != layers:
        layers = None
    if type(layers) is int and isinstance(kinds := config.get("layer_types"), list):
        layers -= kinds.count("mlp")  # some configs count an MLP apart from its attention
    experts = {config[key] for key in _EXPERT_KEYS if type(config.get(key)) is int}
    counts = {"layers": layers, "experts": min(experts, default=None)}
    for at, (what, count) in enumerate(counts.items()):
        held = {n for pair in numbers if (n := pair[at]) is not None}
        if held and type(count) is int and sum(n < count for n in held) < count:
            raise lacking(
                f"config.json says {count} {what}, and the files hold {what} {numbers_text(held)}"
            )
    embedding = f"{prefix}embed_tokens.weight"
    untied = config.get("tie_word_embeddings") is False and embedding in specs
    if untied and numbers and config.get("architectures") and lacks_head(specs, config, embedding):
        raise lacking(
            f"tensor {HEAD!r} is missing, and config.json does not tie it to the embedding"
        )


def lacks_head(specs: Mapping[str, Spec], config: Mapping[str, Any], embedding: str) -> bool:
    """Tell whether a model should generate tokens, and has no output head under any name.

    A base model has no head. Where the config names no class, a classifier shows by its own.
    """
    classes, vocab = config.get("architectures"), config.get("vocab_size")
    if not generates_text(config):
        return False
    prefix = embedding.removesuffix(".weight").rpartition(".")[0] + "."
    for name, (shape, _) in specs.items():
        if ".lora_" in name or name == embedding or OTHER_TOWER.search(name):
            continue
        outside = not name.startswith(prefix)
        if "lm_head" in name or (outside and (not classes or re.search("head|out", name))):
            return False
        if type(vocab) is int and vocab in shape and "layers." not in name and len(shape) > 1:
            return False
    return True


def check_embedding(specs: Mapping[str, Spec], config: Mapping[str, Any], prefix: str) -> bool:
    """Refuse an embedding that has a multiple or a fraction of its rows.

    Return whether it is `hidden_size` wide, which shows that this size is that of its layers.
    """
    name, vocab = f"{prefix}embed_tokens.weight", config.get("vocab_size")
    if name not in specs or len(shape := specs[name][0]) != 2:
        return False
    rows = shape[0]
    stated = type(vocab) is int and vocab > 0 and rows != vocab
    if stated and vocab and (rows % vocab == 0 or 2 * rows <= vocab + 1):
        raise Disagreement(
            f"tensor {name!r} should have {vocab} rows by config.json and is {list(shape)}; "
            "shards and replicas were probably confused, or some ranks' files are missing"
        )
    return shape[1] == config.get("hidden_size")
