"""The rules of `auto`: each tensor is cut along the dim that its family's [cuts] table names."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from placements.errors import brief
from planner.errors import PlanError
from planner.model.families import Family, family_of, model_types
from planner.model.names import HEAD
from planner.model.rules.adapters import Side, lora_cuts, wrapped_names
from planner.model.rules.scales import configured_block

_Rule = dict[str, Any]
_COUNTS = ("layers", "heads", "kv_heads", "experts")
_MOST_SPARE = 100_000  # tensors
_HOW_TO_WRITE = """\
Give the model's tp_plan from transformers as a JSON file, or write a rules file such as

    mesh = "tp=2"

    [tensors]
    "*.q_proj.weight" = { layout = "S(0)", heads = 32 }
    "*.o_proj.weight" = { layout = "S(1)", heads = 32 }
    "*" = "R"

and pass its path in place of auto. docs/reference/rules.md has the syntax"""


def family_rules(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return [sizes], [stages], [experts] and [tensors] for a config from `read_config`."""
    family = _known_family(config)
    counts = [name for name in _COUNTS if name in family.formulas]
    sizes: dict[str, Any] = {name: family.config_keys(name) for name in counts}
    stack = next(name for name in family.templates if "{layer}" in name).partition("{layer}")[0]
    # A tensor's plain name comes before its adapters' names, so that it is found sooner.
    plain: dict[str, _Rule] = {}
    by_template: dict[str, _Rule] = {}
    adapted: dict[str, _Rule] = {}
    for pattern, template, place in _patterns(family):
        dims = family.head().dims if template == HEAD else family.templates[template]["dims"]
        cut = next((index for index, dim in enumerate(dims) if dim in family.cuts), None)
        keys = {} if cut is None else _cut_keys(family, dims[cut], config)
        plain[pattern] = by_template[template] = _rule(cut, keys) | place
        module, _, leaf = pattern.rpartition(".")
        if leaf in ("weight", "bias"):
            adapted |= dict.fromkeys(wrapped_names(module, leaf), plain[pattern])
        if leaf == "weight" and len(dims) == 2:
            embedding = template.endswith((family.embedding, *family.inputs))
            turned = embedding or (family.transposed and "{layer}" in template)
            sides: tuple[Side, Side] = ("in", "out") if turned else ("out", "in")
            for name, dim in lora_cuts(module, None if cut is None else sides[cut], embedding):
                adapted[name] = _rule(dim, keys) | place
    # Layers that predict further tokens go with the last. They are named in full, as a pattern
    # with a number in it would have every layer's names matched one by one.
    spare = {
        family.prefix + it.name: by_template[it.template] | {"stage": "last"}
        for it in itertools.islice(family.spare_tensors(), _MOST_SPARE)
    }
    experts = {"axis": ["dp", "tp"], "groups": "ep", "count": "experts"}
    return ({"experts": experts} if "experts" in sizes else {}) | {
        "sizes": sizes | {"tied": ["tie_word_embeddings", 0], "vpp": 1, "ep": 1},
        "stages": {
            "axis": "pp",
            "pattern": f"*{stack}{{layer}}.*",
            "layers": "layers",
            "vpp": "vpp",
        },
        "tensors": spare | plain | adapted,
    }


def _known_family(config: Mapping[str, Any]) -> Family:
    if not config:
        raise PlanError(
            "these rules take the model's family from its config.json, and there is none; keep "
            "that file beside the weights, or pass config= in Python"
        )
    if (family := family_of(config)) is None:
        raise PlanError(
            f"the model_type {brief(config.get('model_type'))} is not of a known family "
            f"({', '.join(model_types())}). {_HOW_TO_WRITE}"
        )
    return family


def _patterns(family: Family) -> Iterator[tuple[str, str, _Rule]]:
    """Yield each pattern, the family's name for its tensors, and the keys that say who has them."""
    for template in family.templates:
        if "{layer}" in template:
            yield "*" + template.format(layer="*", expert="*"), template, {}
        else:
            place = {"stage": "first" if template in family.inputs else "last"}
            if template == family.embedding:
                place = {"stage": "first", "tied": "tied"}
            for before in (f"*{family.prefix}", ""):  # a base model is saved with no prefix
                yield before + template, template, place
    yield f"*{HEAD}", HEAD, {"stage": "last"}


def _cut_keys(family: Family, dim: str, config: Mapping[str, Any]) -> _Rule:
    """Return the keys that say where a dim may be cut.

    In a block-FP8 model an MLP is dealt in whole blocks, and its bias and adapters alike.
    """
    keys, block = dict(family.cuts[dim]), configured_block(config)
    if block and dim != "vocab" and not keys.keys() & {"heads", "kv_heads"}:
        keys["block"] = math.lcm(*block)  # up_proj's rows are down_proj's columns
    return keys


def _rule(dim: int | None, keys: _Rule) -> _Rule:
    return {"layout": "R,R"} if dim is None else {"layout": f"R,S({dim})"} | keys
