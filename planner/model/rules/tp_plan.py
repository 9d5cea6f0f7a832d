"""A transformers `tp_plan` as rules: each rank holds what transformers would give it.

The styles are those of transformers 4.57 and 5.27.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from placements.errors import brief
from planner.errors import PlanError
from planner.model.families.files import model_types, tables
from planner.model.names import TOWERS, in_tower
from planner.model.rules.adapters import Side, with_adapters
from planner.model.rules.packing import PACKINGS

Entry = dict[str, Any]  # of [tensors]


class TpStyle(NamedTuple):
    """The dim of a weight that is cut, and whether it is two halves that are cut one by one."""

    dim: int | None = None
    packed: bool = False

    @property
    def keys(self) -> Entry:
        """The other keys of its rule."""
        return {"parts": [1, 1]} if self.packed else {}

    @property
    def side(self) -> Side:
        """Whether the module's outputs are cut, or its inputs."""
        return "out" if self.dim in (-2, 1) else "in"

    def cut_of(self, leaf: str) -> int | None:
        """Return the dim that is cut of one of the module's tensors, such as "bias"."""
        return (-1 if self.dim == -2 else None) if leaf == "bias" else self.dim


_COLUMNS, _ROWS = TpStyle(-2), TpStyle(-1)
_STYLES = {
    name: style
    for names, style in {
        "colwise colwise_rep colwise_gather_output local_colwise": _COLUMNS,
        "rowwise rowwise_rep rowwise_split_input local_rowwise": _ROWS,
        "packed_colwise": TpStyle(-2, packed=True),
        "packed_rowwise local_packed_rowwise": TpStyle(-1, packed=True),
        "embedding_rowwise": TpStyle(0),
        "embedding_colwise": TpStyle(1),
        # These change only what a module does with its inputs and outputs.
        "replicate replicated_with_grad_allreduce sequence_parallel gather all_reduce": TpStyle(),
        "mla_kv_a_proj moe_tp_experts local_params local": TpStyle(),
    }.items()
    for name in names.split()
}
# What stands before the layers differs between a base model, its head's class and the files.
_PREFIX = re.compile(r"^(?:(?:model|language_model|transformer)\.)+")
_RULES_KEYS = {"mesh", "tensors", "version", "family", "tp_plan"}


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
    if isinstance(quantised, Mapping) and quantised.get("quant_method") not in ("fp8", *PACKINGS):
        raise PlanError(
            f"a tp_plan does not say how weights packed by {brief(quantised.get('quant_method'))} "
            "are cut; write rules for them"
        )
    of_towers: dict[str, Entry] = {}
    others: dict[str, Entry] = {}
    # Longer keys first, since a parameter's own entry wins over its module's.
    for key in sorted(plan, key=lambda key: (-key.count("."), key.count("*"))):
        rules = of_towers if in_tower(key) else others
        for pattern, rule in _rules_of(_PREFIX.sub("", key), style_of(key, plan)):
            for before in ("*.", ""):
                rules.setdefault(before + pattern, rule)
    # A tower's layers have names that end like the language model's.
    whole_towers = {f"*{tower}*": entry(None) for tower in TOWERS}
    tensors = of_towers | whole_towers | others | {"*": entry(None)}
    return {"mesh": "dp=1,tp=1", "tensors": tensors}


def style_of(key: str, plan: Mapping[str, str]) -> TpStyle:
    """Return the style of one of a plan's entries, or refuse it."""
    name = plan[key]
    if name not in _STYLES:
        is_for_experts = name.startswith(("ep_", "grouped_"))
        advice = "; auto with ep= deals whole experts" if is_for_experts else ""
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


def _rules_of(key: str, style: TpStyle) -> Iterator[tuple[str, Entry]]:
    """Yield the patterns and rules for one entry, whose key names a module or a parameter."""
    pattern = key.replace("*", "[0-9]*")
    weight, bias = (entry(style.cut_of(leaf), style.keys) for leaf in ("weight", "bias"))
    yield pattern, bias if key.endswith(".bias") else weight
    if style.dim is None:
        return
    yield from ((f"{pattern}.weight", weight), (f"{pattern}.bias", bias))
    for leaf in ("weight", "bias"):
        cut, is_embedding = style.cut_of(leaf), style.dim >= 0
        for name, dim in with_adapters(
            f"{pattern}.{leaf}", cut, style.side, is_embedding=is_embedding
        ):
            yield name, entry(dim, style.keys)
    # transformers stacks a layer's experts in memory, and may save each under a name of its own.
    for ending, parts in _stacks():
        if key.endswith(ending) and style == (TpStyle(-2, packed=True) if parts[1:] else _ROWS):
            for part in parts:
                yield pattern.removesuffix(ending) + part.format(expert="[0-9]*"), entry(style.dim)


def _stacks() -> Iterator[tuple[str, list[str]]]:
    for family in dict.fromkeys(model_types().values()):
        for ending, parts in tables(family).get("in_memory", {}).items():
            if "{expert}" in parts[0]:
                yield ending, [f"*.{part.partition('.')[2]}" for part in parts]


def entry(dim: int | None, keys: Entry | None = None) -> Entry:
    """Return the rule, for the axes dp and tp, of a tensor that is cut on one dim or none."""
    return {"layout": "R,R"} if dim is None else {"layout": f"R,S({dim})"} | (keys or {})
