"""The rules of `auto`. A shipped family is cut as its file says, and any other by its tp_plan."""

from __future__ import annotations

import fnmatch
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

from planner.errors import PlanError
from planner.model.families import ModelConfig, family_of
from planner.model.families.files import model_types
from planner.model.families.shipped import Templates
from planner.model.names import TOWERS
from planner.model.rules.adapters import Side, with_adapters
from planner.model.rules.documents import with_fallbacks
from planner.model.rules.scales import configured_block
from planner.model.rules.tp_plan import Entry, entry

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


def family_rules(config: ModelConfig, tp: int) -> dict[str, Any]:
    """Return [sizes], [stages], [experts] and [tensors], for so many tensor-parallel ranks."""
    if not config:
        raise PlanError(
            "these rules take the model's family from its config.json, and there is none; keep "
            "that file beside the weights, or pass config= in Python"
        )
    file, family = model_types().get(str(config.get("model_type"))), family_of(config)
    if file is None and family.unknown:
        raise PlanError(f"{family.unknown}. {_HOW_TO_WRITE}")
    shipped = _shipped_rules(Templates(file, config), config) if file else {}
    if not family.class_name:
        return shipped
    from planner.model.rules.asked_cuts import AskedCuts

    asked = AskedCuts(family)
    if shipped and not fnmatch.fnmatch(
        f"{asked.saved_stack}{{layer}}.", shipped["stages"]["pattern"]
    ):
        shipped = {}  # its wrapper saves the language model under other names
    if not shipped and tp > 1 and (obstacle := asked.follow_plan()):
        raise PlanError(f"{family.class_name} cannot be cut over tp: {obstacle}. {_HOW_TO_WRITE}")
    if not shipped:
        return _document({"layers": asked.layers, "experts": []}, "*.{layer}.*", asked.entries())
    # A shipped language model in another's wrapper. All that is around it stays whole.
    whole = asked.entries()
    towers = {pattern: it for pattern, it in whole.items() if pattern in asked.outside}
    return shipped | {"tensors": with_fallbacks(towers | shipped["tensors"], whole)}


def _document(sizes: dict[str, Any], layers: str, tensors: dict[str, Entry]) -> dict[str, Any]:
    experts = {"axis": ["dp", "tp"], "groups": "ep", "count": "experts"}
    return ({"experts": experts} if "experts" in sizes else {}) | {
        "sizes": sizes | {"tied": ["tie_word_embeddings", 0], "vpp": 1, "ep": 1},
        "stages": {"axis": "pp", "pattern": layers, "layers": "layers", "vpp": "vpp"},
        "tensors": tensors,
    }


def _shipped_rules(family: Templates, config: Mapping[str, Any]) -> dict[str, Any]:
    templates, cuts = family.tables["tensors"], family.tables["cuts"]
    inputs = (family.embedding, *family.tables.get("inputs", ()))
    # A tensor's plain name comes before its adapters' names, so that it is found sooner.
    plain: dict[str, Entry] = {}
    by_template: dict[str, Entry] = {}
    adapted: dict[str, Entry] = {}
    for pattern, template, place in _patterns(family, inputs):
        dims = ("vocab", "hidden") if template == family.head else templates[template]["dims"]
        cut = next((index for index, dim in enumerate(dims) if dim in cuts), None)
        keys = {} if cut is None else _cut_keys(cuts, dims[cut], config)
        plain[pattern] = by_template[template] = entry(cut, keys) | place
        is_turned = template in inputs or (
            family.tables.get("transposed") and "{layer}" in template
        )
        sides: tuple[Side, Side] = ("in", "out") if is_turned else ("out", "in")
        side = sides[cut] if cut is not None and len(dims) == 2 else None
        for name, dim in with_adapters(pattern, cut, side, is_embedding=template in inputs):
            adapted[name] = entry(dim, keys) | place
    # Layers that predict further tokens go with the last. They are named in full, as a pattern
    # with a number in it would have every layer's names matched one by one.
    extra = (it for layer in family.spare_layers for it in family.of_layer(layer))
    spare = {
        family.prefix + name: by_template[template] | {"stage": "last"}
        for name, template, _ in itertools.islice(extra, _MOST_SPARE)
    }
    # The towers of a multimodal model have heads and layers of their own, so they stay whole.
    towers = {f"*{word}*": entry(None) | {"stage": "first"} for word in TOWERS}
    sizes = {it: _config_keys(family, it) for it in _COUNTS if it in family.tables["sizes"]}
    stack = next(name for name in templates if "{layer}" in name).partition("{layer}")[0]
    tensors = towers | spare | plain | dict(_in_memory(family, by_template)) | adapted
    return _document(sizes, f"*{stack}{{layer}}.*", tensors)


def _config_keys(family: Templates, size: str) -> list[str]:
    """Return the keys to try for a size whose formula is a choice, as in "a or b"."""
    formulas = family.tables["sizes"]
    names = formulas[size].split(" or ")
    return [key for it in names for key in (_config_keys(family, it) if it in formulas else [it])]


def _patterns(family: Templates, inputs: tuple[str, ...]) -> Iterator[tuple[str, str, Entry]]:
    """Yield each pattern, the family's name for its tensors, and the keys that say who has them."""
    for template in family.tables["tensors"]:
        if "{layer}" in template:
            yield "*" + template.format(layer="*", expert="*"), template, {}
        else:
            place = {"stage": "first" if template in inputs else "last"}
            if template == family.embedding:
                place = {"stage": "first", "tied": "tied"}
            for before in (f"*{family.prefix}", ""):  # a base model is saved with no prefix
                yield before + template, template, place
    yield f"*{family.head}", family.head, {"stage": "last"}


def _in_memory(family: Templates, saved: Mapping[str, Entry]) -> Iterator[tuple[str, Entry]]:
    """Yield the rules of the arrays that are made of saved tensors: each part is cut as saved."""
    for ending, parts in family.tables.get("in_memory", {}).items():
        template = next(it for it in saved if it.endswith(f".{parts[0]}"))
        dims, cuts = family.tables["tensors"][template]["dims"], family.tables["cuts"]
        first_dim = 1 if "{expert}" in template else 0  # dim 0 of a stack counts its experts
        cut = next((at for at, it in enumerate(dims, first_dim) if it in cuts), None)
        fused = {"parts": [1] * len(parts)} if len(parts) > 1 else {}
        pattern = "*" + template.removesuffix(parts[0]).format(layer="*") + ending
        yield pattern, saved[template] | entry(cut, fused)


def _cut_keys(cuts: Mapping[str, Entry], dim: str, config: Mapping[str, Any]) -> Entry:
    """Return the keys that say where a dim may be cut.

    In a block-FP8 model an MLP is dealt in whole blocks, and its bias and adapters alike.
    """
    keys, block = dict(cuts[dim]), configured_block(config)
    if block and dim != "vocab" and not keys.keys() & {"heads", "kv_heads"}:
        keys["block"] = math.lcm(*block)  # up_proj's rows are down_proj's columns
    return keys
