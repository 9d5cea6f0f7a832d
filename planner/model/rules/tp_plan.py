"""A transformers `tp_plan` as rules: each rank holds what transformers would give it.

The styles are those of transformers 4.57 and 5.27.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from placements.errors import brief
from planner.errors import PlanError
from planner.model.rules.adapters import Side, lora_cuts, wrapped_names


class _Style(NamedTuple):
    """The dim of a weight that is cut, and whether it is two halves that are cut one by one."""

    dim: int | None = None
    packed: bool = False


_COLUMNS, _ROWS = _Style(-2), _Style(-1)
_STYLES = {
    name: style
    for names, style in {
        "colwise colwise_rep colwise_gather_output local_colwise": _COLUMNS,
        "rowwise rowwise_rep rowwise_split_input local_rowwise": _ROWS,
        "packed_colwise": _Style(-2, packed=True),
        "packed_rowwise local_packed_rowwise": _Style(-1, packed=True),
        "embedding_rowwise": _Style(0),
        "embedding_colwise": _Style(1),
        # These change only what a module does with its inputs and outputs.
        "replicate replicated_with_grad_allreduce sequence_parallel gather all_reduce": _Style(),
        "mla_kv_a_proj moe_tp_experts local_params local": _Style(),
    }.items()
    for name in names.split()
}
# What stands before the layers differs between a base model, its head's class and the files.
_PREFIX = re.compile(r"^(?:(?:model|language_model|transformer)\.)+")
_TOWERS = ("vision", "visual", "audio")
# transformers 5 stacks a layer's experts in memory, and saves each under a name of its own.
_UNSTACKED = {
    "experts.gate_up_proj": (_Style(-2, packed=True), ("gate_proj", "up_proj", "w1", "w3")),
    "experts.down_proj": (_ROWS, ("down_proj", "w2")),
}
_RULES_KEYS = {"mesh", "tensors", "version", "family", "tp_plan"}
_Rule = dict[str, Any]


def is_tp_plan(document: object) -> bool:
    """Tell a tp_plan, whose values are all names of styles, from rules and from layouts."""
    return (
        isinstance(document, Mapping)
        and bool(document)
        and all(isinstance(style, str) for style in document.values())
        and not _RULES_KEYS & {str(key).strip().lower() for key in document}
    )


def refuse_unsized(rules: object, what: str) -> None:
    """Refuse a bare tp_plan where nothing else says how many ranks it is for."""
    if isinstance(rules, Mapping) and is_tp_plan(rules) and _STYLES.keys() & set(rules.values()):
        raise PlanError(
            f"{what} is a tp_plan, which does not say how many ranks there are; "
            'pass Rules(tp_plan, sizes="tp=4")'
        )


def tp_plan_rules(plan: object, config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the mesh and [tensors] for a plan. What it does not name is whole on every rank."""
    if not isinstance(plan, dict) or not is_tp_plan(plan):
        raise PlanError(
            f'a tp_plan is a table such as {{"layers.*.mlp.up_proj": "colwise"}}, not {brief(plan)}'
        )
    quantised = config.get("quantization_config")
    if isinstance(quantised, Mapping) and quantised.get("quant_method") != "fp8":
        raise PlanError(
            f"a tp_plan does not say how weights packed by {brief(quantised.get('quant_method'))} "
            "are cut; write rules for them"
        )
    of_towers: dict[str, _Rule] = {}
    others: dict[str, _Rule] = {}
    # Longer keys first, since a parameter's own entry wins over its module's.
    for key in sorted(plan, key=lambda key: (-key.count("."), key.count("*"))):
        rules = of_towers if any(tower in key for tower in _TOWERS) else others
        for pattern, rule in _rules_of(_PREFIX.sub("", key), _style(key, plan)):
            for before in ("*.", ""):
                rules.setdefault(before + pattern, rule)
    # A tower's layers have names that end like the language model's.
    whole_towers = {f"*{tower}*": _rule(None) for tower in _TOWERS}
    tensors = of_towers | whole_towers | others | {"*": _rule(None)}
    return {"mesh": "dp=1,tp=1", "tensors": tensors}


def _style(key: str, plan: Mapping[str, str]) -> _Style:
    name = plan[key]
    if name not in _STYLES:
        advice = "; auto with ep= deals whole experts" * (name.startswith(("ep_", "grouped_")))
        raise PlanError(
            f"the tp_plan gives {brief(key)} the style {brief(name)}, which cannot be followed"
            f"{advice}; the styles that can are {', '.join(_STYLES)}"
        )
    if name == "local" and not any(other.startswith(f"{key}.") for other in plan):
        raise PlanError(
            f"the tp_plan gives {brief(key)} the style 'local', which divides its values by the "
            "number of ranks, and rules only move values; say 'replicate' to keep them whole"
        )
    return _STYLES[name]


def _rules_of(key: str, style: _Style) -> Iterator[tuple[str, _Rule]]:
    """Yield the patterns and rules for one entry, whose key names a module or a parameter."""
    pattern = key.replace("*", "[0-9]*")
    cuts_outputs = style.dim == -2
    weight, bias = _rule(style.dim, style.packed), _rule(-1 if cuts_outputs else None, style.packed)
    yield pattern, bias if key.endswith(".bias") else weight
    if style.dim is None:
        return
    for leaf, rule in (("weight", weight), ("bias", bias)):
        for name in (f"{pattern}.{leaf}", *wrapped_names(pattern, leaf)):
            yield name, rule
    embedding = style.dim >= 0
    side: Side = "out" if cuts_outputs or style.dim == 1 else "in"
    for name, dim in lora_cuts(pattern, side, embedding):
        yield name, _rule(dim, style.packed)
    for ending, (usual, modules) in _UNSTACKED.items():
        # Llama 4 and gpt-oss stack their experts in the files too, so those match as they are.
        if key.endswith(f"mlp.{ending}") and style == usual:
            layer = pattern.removesuffix(f"mlp.{ending}")
            for module in modules:
                yield f"{layer}*.experts.[0-9]*.{module}.weight", _rule(style.dim)


def _rule(dim: int | None, packed: bool = False) -> _Rule:
    if dim is None:
        return {"layout": "R,R"}
    return {"layout": f"R,S({dim})"} | ({"parts": [1, 1]} if packed else {})
