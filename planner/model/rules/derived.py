"""Rules that are worked out from something else: a model's family, or a transformers tp_plan.

Each gives an ordinary rules document, so nothing after `expanded` knows where rules came from.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from placements import parse_mesh
from placements.errors import brief
from planner.errors import PlanError
from planner.model.families import Config, checked_config, read_config
from planner.model.rules.auto import family_rules
from planner.model.rules.documents import with_fallbacks
from planner.model.rules.resizing import given_sizes
from planner.model.rules.sizes import read_number
from planner.model.rules.tp_plan import is_tp_plan, tp_plan_rules


def expanded(document: Any, config: Config, sizes: Mapping[str, int] | str | None) -> Any:
    """Return a document in which `family = true` or a tp_plan is spelt out as rules.

    What the document says itself wins: its patterns come first, and its tables' keys stay.
    """
    if is_tp_plan(document):
        document = {"tp_plan": document}
    if not isinstance(document, dict) or not document.keys() & {"family", "tp_plan"}:
        return document
    own, keys = dict(document), read_config(checked_config(config))
    if "tp_plan" in own:
        derived = tp_plan_rules(own.pop("tp_plan"), keys)
    elif (family := own.pop("family")) is True:
        derived = family_rules(keys, _tensor_ranks(own.get("mesh"), sizes))
    else:
        raise PlanError(f"family can only be true, as config.json names it, not {brief(family)}")
    for key, value in derived.items():
        mine = own.setdefault(key, value)
        if isinstance(mine, dict) and isinstance(value, dict):
            own[key] = with_fallbacks(mine, value)
    return own


def _tensor_ranks(mesh: Any, sizes: Mapping[str, int] | str | None) -> int:
    """Return the size of the axis tp, as the user gives it or else as the document does."""
    if "tp" in (given := given_sizes(sizes or {})[0]):
        return read_number(given["tp"], "tp", 1)
    mesh = parse_mesh(mesh) if isinstance(mesh, str) else mesh
    return mesh.get_dim_size("tp") if "tp" in getattr(mesh, "dim_names", ()) else 1
